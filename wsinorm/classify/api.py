"""The public functions of the classifiers."""

from collections.abc import Sequence

from wsinorm._utils.console import show_log
from wsinorm.classify.inference import ClassificationTransform
from wsinorm.classify.model import Model
from wsinorm.classify.training import train_model
from wsinorm.engine.arguments import Fittable, PathOrUrl, Stains, add_shared_parameters
from wsinorm.engine.cohort import write_cohort
from wsinorm.engine.options import Options, list_paths
from wsinorm.engine.result import Outcome


@add_shared_parameters
def train(
    images: PathOrUrl,
    masks: PathOrUrl,
    classifier: str = "superpixel",
    *,
    method: str | None = None,
    reference: Fittable | None = None,
    stains: Stains | None = None,
    mpp: float | None = None,
    source_mpp: float | None = None,
    unlabelled: int | None = None,
    seed: int = 0,
    features: int | None = None,
    patches: int | None = None,
    steps: int | None = None,
    encoder: str | None = None,
) -> Model:
    """Train a classifier that separates epithelium from stroma.

    Parameters
    ----------
    images : path
        A directory of H&E images.
    masks : path
        A directory of masks with the images' names, in which 0 is stroma and any other value is epithelium.
    classifier : {"superpixel", "patch", "cnn", "encoder"}
        The type of classifier. "cnn" requires PyTorch, and "encoder" requires timm.
    method : str, optional
        The normalization method, by default "rfcc". "none" disables normalization.
    mpp : float, optional
        The pixel size to train at, in micrometers. The default is the median of the images.
    unlabelled : int, optional
        A mask value that belongs to neither class.
    seed : int
        The seed for sampling and for weight initialization.
    features : int, optional
        For "superpixel", the number of features to keep.
    patches : int, optional
        For "patch", the number of patches to keep.
    steps : int, optional
        For "cnn" and "encoder", the number of optimizer steps.
    encoder : str, optional
        For "encoder", the timm name of the encoder, by default "resnet18.a1_in1k".

    Returns
    -------
    Model
        The trained classifier, with its normalization reference and pixel size.

    Examples
    --------
    >>> model = wsinorm.classify.train("images", "masks", source_mpp=0.5, features=10)
    >>> model.mpp
    0.5
    >>> model.save("glands.model")
    """
    return train_model(
        images,
        masks,
        classifier,
        method=method,
        reference=reference,
        stains=stains,
        mpp=mpp,
        source_mpp=source_mpp,
        unlabelled=unlabelled,
        seed=seed,
        features=features,
        patches=patches,
        steps=steps,
        encoder=encoder,
    )


@add_shared_parameters
def apply(
    inputs: PathOrUrl | Sequence[PathOrUrl],
    out: PathOrUrl,
    model: Model | PathOrUrl,
    source: Fittable | None = None,
    *,
    stains: Stains | None = None,
    survey: str | None = None,
    icc: bool = False,
    scene: int | None = None,
    mpp: float | None = None,
    source_mpp: float | None = None,
    format: str | None = None,
    ngff: str = "0.4",
    lossless: bool = False,
    quality: int | None = None,
    chunk_size: int | None = None,
    overwrite: bool = False,
    manifest: PathOrUrl | None = None,
    keep_folders: bool = False,
    pooled: bool = False,
    part: tuple[int, int] = (1, 1),
    workers: int | None = None,
    scheduler: str | None = None,
    dashboard: str | int | None = None,
    wait: float = 20.0,
    tls: tuple[str | None, str | None, str | None] = (None, None, None),
    progress: bool = False,
) -> list[Outcome]:
    """Write a map of the probability of epithelium, from 0 to 255, for each input.

    Parameters
    ----------
    out : path
        The output file for one input, whose suffix selects the format, or a directory for several inputs.
    model : Model or path
        A trained classifier. Each input is normalized and resampled as its training images were.

    Returns
    -------
    list of Outcome
        `epithelial_share(outcome.totals)` is the fraction of the tissue that is epithelium.

    Examples
    --------
    >>> model = wsinorm.classify.train("images", "masks", source_mpp=0.5, features=10)
    >>> [outcome] = wsinorm.classify.apply("slide.svs", "map.zarr", model)
    >>> 0 < wsinorm.classify.epithelial_share(outcome.totals) < 1
    True
    """
    loaded_model = model if isinstance(model, Model) else Model.load(model)
    transform = ClassificationTransform.from_options(loaded_model, source, icc, stains, survey)
    options = Options(
        mpp=mpp,
        source_mpp=source_mpp,
        icc=icc,
        scene=scene,
        format=format,
        ngff=ngff,
        lossless=lossless,
        quality=quality,
        chunk_size=chunk_size,
        overwrite=overwrite,
        manifest=manifest,
        keep_folders=keep_folders,
        pooled=pooled,
        part=part,
        workers=workers,
        scheduler=scheduler,
        dashboard=dashboard,
        wait=wait,
        tls=tls,
        progress=progress,
        protected_paths=list_paths(source, model),
    )
    with show_log(progress):
        return write_cohort(transform, inputs, out, options)
