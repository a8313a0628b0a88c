"""The public functions."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, Unpack, overload

import numpy as np

from wsinorm.engine import augmentation
from wsinorm.engine.arguments import (
    CohortOptions,
    Compatible,
    Fittable,
    ImageLike,
    PathOrUrl,
    Stains,
    add_shared_parameters,
)
from wsinorm.engine.arrays import transform_array
from wsinorm.engine.cohort import write_cohort
from wsinorm.engine.dry_run import DryRunResult, dry_run_cohort
from wsinorm.engine.normalized_slide import NormalizedSlide
from wsinorm.engine.options import Options, list_paths
from wsinorm.engine.planning import RowTransformFactory
from wsinorm.engine.profile_resolver import check_icc_setting, resolve_profile, resolve_requested_profile
from wsinorm.engine.result import FailedOutcome, Outcome
from wsinorm.engine.transforms.normalizer_factory import resolve_normalizer, resolve_row_normalizer
from wsinorm.engine.transforms.separator import Separator
from wsinorm.engine.transforms.transform import Transform
from wsinorm.engine.verification import Verdict, verify_output
from wsinorm.errors import InvalidArgumentError, Parameter, prefix_errors
from wsinorm.io import storage
from wsinorm.io.discovery import find_inputs
from wsinorm.io.readers.registry import list_scene_sizes
from wsinorm.io.readers.scenes import resolve_scene_number
from wsinorm.io.slide_ref import SlideRef
from wsinorm.methods.baselines import external_reference
from wsinorm.methods.profile import Profile, warn_about_cohort_flags, warn_about_flags
from wsinorm.methods.settings import FitOptions


@add_shared_parameters
def fit(
    image: Fittable,
    method: str | None = None,
    *,
    stains: Stains | None = None,
    survey: str | None = None,
    compatible: Compatible | None = None,
    icc: bool = False,
    scene: int | None = None,
) -> Profile:
    """Measure the colors of a slide or an image.

    Parameters
    ----------
    image : path, uint8 array of shape (height, width, 3), or list of those
        A list or a directory gives one pooled profile, which is robust to outliers. A batch of shape
        (n, height, width, 3) is fitted as patches of one slide.

    Returns
    -------
    Profile
        It serves as a `reference` and as a `source`. Each warning flag is also issued as a `WsinormWarning`.

    Examples
    --------
    >>> profile = wsinorm.fit("ref.svs")
    >>> profile.stain_names, profile.stains.shape
    (('hematoxylin', 'eosin'), (2, 3))
    >>> profile.save("ref.json")
    """
    profile = resolve_requested_profile(
        image, icc, scene, fit_options=FitOptions(method=method, stains=stains, survey=survey, compatible=compatible)
    )
    warn_about_flags(profile.flags)
    return profile


@add_shared_parameters
def normalize(
    rgb: ImageLike,
    reference: Fittable | None = None,
    source: Fittable | None = None,
    method: str | None = None,
    *,
    stains: Stains | None = None,
    survey: str | None = None,
    compatible: Compatible | None = None,
    control: Fittable | None = None,
) -> np.ndarray:
    """Give an image the colors of a reference.

    With no `source` the image itself is fitted. Patches that get their slide's profile as `source` equal the
    whole-slide output, and are much quicker.

    Parameters
    ----------
    rgb : array of shape (..., 3), or Pillow image
        RGB or RGBA, as uint8 or as floats from 0 to 1. A batch of images needs a `source`.
    source : Profile, path, array, list of those, or "each", optional
        A fit to use instead of the input's own, such as that of the slide from which a patch was cut. A list has
        one for each image of a batch of shape (n, height, width, 3), and "each" fits each image by itself.

    Returns
    -------
    uint8 array of shape (..., 3)
        For a Dask array it is a lazy Dask array, with one fit for the whole.

    Examples
    --------
    >>> patch = np.array(Image.open("patches/0.png"))
    >>> out = wsinorm.normalize(patch, reference="ref.svs", source="slide.svs")
    >>> out.shape, out.dtype
    ((256, 256, 3), dtype('uint8'))
    """
    fit_options = FitOptions(method=method, stains=stains, survey=survey, compatible=compatible)
    result, flags = transform_array(
        lambda image_source: resolve_normalizer(reference, image_source, False, control, fit_options), rgb, source
    )
    warn_about_flags(flags)
    return result


@add_shared_parameters
def separate(
    rgb: ImageLike,
    source: Fittable | None = None,
    method: str | None = None,
    *,
    stains: Stains | None = None,
    survey: str | None = None,
) -> np.ndarray:
    """Measure how much of each stain every pixel holds.

    Parameters
    ----------
    rgb : array of shape (..., 3), or Pillow image
        As for `normalize`.

    Returns
    -------
    float32 array of shape (..., k)
        Optical densities, as natural logarithms, in the order of the profile's `stain_names`.

    Examples
    --------
    >>> densities = wsinorm.separate(Image.open("patches/0.png"))
    >>> densities.shape
    (256, 256, 2)
    """
    result, flags = transform_array(
        partial(Separator.from_options, fit_options=FitOptions(method=method, stains=stains, survey=survey)),
        rgb,
        source,
    )
    warn_about_flags(flags)
    return result


@add_shared_parameters
def augment(
    rgb: ImageLike, source: Fittable | None = None, strength: float = 0.3, rng: int | np.random.Generator | None = None
) -> np.ndarray:
    """Show an image as another lab might have stained it, for training. The background is unchanged.

    Parameters
    ----------
    rgb : array of shape (..., 3), or Pillow image
        Each image of a batch of shape (n, height, width, 3) is treated as if it had come alone.
    strength : float
        From 0 to 2. Each stain's density is multiplied by a factor between exp(-strength) and exp(strength), and its
        vector is perturbed.
    rng : int or numpy.random.Generator, optional
        A seed, or the generator to draw from.

    Returns
    -------
    uint8 array of shape (..., 3)

    Examples
    --------
    >>> patch = np.array(Image.open("patches/0.png"))
    >>> np.array_equal(wsinorm.augment(patch, rng=0), wsinorm.augment(patch, rng=0))
    True
    """
    return augmentation.augment(rgb, source, strength, rng)


@add_shared_parameters
def open(
    slide: PathOrUrl,
    reference: Fittable | None = None,
    source: Fittable | None = None,
    method: str | None = None,
    *,
    stains: Stains | None = None,
    survey: str | None = None,
    compatible: Compatible | None = None,
    control: Fittable | None = None,
    icc: bool = False,
    source_mpp: float | None = None,
    scene: int | None = None,
) -> NormalizedSlide:
    """Open a slide that is normalized as it is read, with no copy on disk.

    It is fitted here, once, unless `source` is given.

    Parameters
    ----------
    slide : path
        A slide or an image. An SVS, a tiled TIFF or an OME-Zarr may be at a URL.

    Returns
    -------
    NormalizedSlide
        It has OpenSlide's interface, and can be pickled.

    Examples
    --------
    >>> with wsinorm.open("slide.svs", reference="ref.svs") as slide:
    ...     slide.read_array((0, 0), 0, (512, 256)).shape
    (256, 512, 3)
    """
    transform = resolve_normalizer(
        reference,
        source,
        icc,
        control,
        fit_options=FitOptions(method=method, stains=stains, survey=survey, compatible=compatible),
    )
    check_icc_setting(transform.source, icc)
    ref = SlideRef.from_path(slide, source_mpp, icc, scene).pin()
    ref.open()
    normalizer = transform.with_source(transform.source or resolve_profile(slide, transform.fit_request, icc, scene))
    warn_about_flags(normalizer.compute_diagnostics()["flags"], f" ({ref.path})")
    return NormalizedSlide(ref, normalizer)


@add_shared_parameters
def normalize_slide(
    slide: PathOrUrl,
    out: PathOrUrl,
    reference: Fittable | None = None,
    source: Fittable | None = None,
    method: str | None = None,
    *,
    stains: Stains | None = None,
    survey: str | None = None,
    compatible: Compatible | None = None,
    control: Fittable | None = None,
    model: PathOrUrl | None = None,
    icc: bool = False,
    scene: int | None = None,
    mpp: float | None = None,
    source_mpp: float | None = None,
    format: str | None = None,
    ngff: str = "0.4",
    lossless: bool = False,
    quality: int | None = None,
    chunk_size: int | None = None,
    clear_glass: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    dashboard: str | int | None = None,
    wait: float = 20.0,
    tls: tuple[str | None, str | None, str | None] = (None, None, None),
    progress: bool = False,
) -> Outcome:
    """Write one normalized slide. Calling it again resumes an unfinished output, and skips a finished one.

    Parameters
    ----------
    out : path
        The output, whose suffix picks the format, or a directory for it. A pyramid may be in an object store.

    Returns
    -------
    Outcome
        A failure is raised as a `WsinormError`.

    Examples
    --------
    >>> outcome = wsinorm.normalize_slide("slide.svs", "slide.zarr", reference="ref.svs")
    >>> outcome.status, outcome.mpp
    ('done', (0.5, 0.5))
    """
    transform, _ = create_normalizer(
        reference,
        source,
        control,
        model,
        icc,
        fit_options=FitOptions(method=method, stains=stains, survey=survey, compatible=compatible),
    )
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
        clear_glass=clear_glass,
        overwrite=overwrite,
        workers=workers,
        scheduler=scheduler,
        dashboard=dashboard,
        wait=wait,
        tls=tls,
        progress=progress,
        protected_paths=list_paths(reference, source, control, model),
    )
    outcome = _write_single_slide(transform, slide, out, options)
    warn_about_flags(outcome.flags, f" ({outcome.input})")
    return outcome


@overload
def normalize_cohort(
    inputs: PathOrUrl | Sequence[PathOrUrl],
    out: PathOrUrl,
    reference: Fittable | None = None,
    source: Fittable | None = None,
    method: str | None = None,
    *,
    dry_run: Literal[False] = False,
    **options: Unpack[CohortOptions],
) -> list[Outcome]: ...


@overload
def normalize_cohort(
    inputs: PathOrUrl | Sequence[PathOrUrl],
    out: PathOrUrl,
    reference: Fittable | None = None,
    source: Fittable | None = None,
    method: str | None = None,
    *,
    dry_run: Literal[True],
    **options: Unpack[CohortOptions],
) -> list[DryRunResult]: ...


@overload
def normalize_cohort(
    inputs: PathOrUrl | Sequence[PathOrUrl],
    out: PathOrUrl,
    reference: Fittable | None = None,
    source: Fittable | None = None,
    method: str | None = None,
    *,
    dry_run: bool,
    **options: Unpack[CohortOptions],
) -> list[Outcome] | list[DryRunResult]: ...


@add_shared_parameters
def normalize_cohort(
    inputs: PathOrUrl | Sequence[PathOrUrl],
    out: PathOrUrl,
    reference: Fittable | None = None,
    source: Fittable | None = None,
    method: str | None = None,
    *,
    stains: Stains | None = None,
    survey: str | None = None,
    compatible: Compatible | None = None,
    control: Fittable | None = None,
    model: PathOrUrl | None = None,
    icc: bool = False,
    scene: int | None = None,
    mpp: float | None = None,
    source_mpp: float | None = None,
    format: str | None = None,
    ngff: str = "0.4",
    lossless: bool = False,
    quality: int | None = None,
    chunk_size: int | None = None,
    clear_glass: bool = False,
    overwrite: bool = False,
    manifest: PathOrUrl | None = None,
    profiles: PathOrUrl | None = None,
    keep_folders: bool = False,
    pooled: bool = False,
    part: tuple[int, int] = (1, 1),
    workers: int | None = None,
    scheduler: str | None = None,
    dashboard: str | int | None = None,
    wait: float = 20.0,
    tls: tuple[str | None, str | None, str | None] = (None, None, None),
    progress: bool = False,
    dry_run: bool = False,
) -> list[Outcome] | list[DryRunResult]:
    """Write many normalized slides, several at a time. Calling it again resumes the run.

    Parameters
    ----------
    out : path
        The directory for the outputs and for `summary.csv`.
    dry_run : bool
        Write nothing, and return what the run would do. Errors that would stop the whole run are still raised.

    Returns
    -------
    list of Outcome
        In the order of the inputs. A slide that fails has that as its status, and the others continue.
    list of DryRunResult
        With `dry_run`: each slide's `action`, the `cause` of a refusal, and estimates of its bytes and time.

    Examples
    --------
    >>> outcomes = wsinorm.normalize_cohort("slides", "out", reference="ref.svs", format="tiff")
    >>> [(Path(outcome.output).name, outcome.status) for outcome in outcomes]
    [('a.tiff', 'done')]
    """
    transform, row_transform_factory = create_normalizer(
        reference,
        source,
        control,
        model,
        icc,
        fit_options=FitOptions(method=method, stains=stains, survey=survey, compatible=compatible),
    )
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
        clear_glass=clear_glass,
        overwrite=overwrite,
        manifest=manifest,
        profiles=profiles,
        keep_folders=keep_folders,
        pooled=pooled,
        part=part,
        workers=workers,
        scheduler=scheduler,
        dashboard=dashboard,
        wait=wait,
        tls=tls,
        progress=progress,
        protected_paths=list_paths(reference, source, control, model),
    )
    if dry_run:
        return list(dry_run_cohort(transform, storage.to_path_list(inputs), out, options, row_transform_factory))
    outcomes = write_cohort(transform, inputs, out, options, create_row_transform=row_transform_factory)
    warn_about_cohort_flags({outcome.input: outcome.flags for outcome in outcomes})
    return outcomes


@add_shared_parameters
def separate_slide(
    slide: PathOrUrl,
    out: PathOrUrl,
    source: Fittable | None = None,
    method: str | None = None,
    *,
    stains: Stains | None = None,
    survey: str | None = None,
    compatible: Compatible | None = None,
    icc: bool = False,
    scene: int | None = None,
    mpp: float | None = None,
    source_mpp: float | None = None,
    format: str | None = None,
    ngff: str = "0.4",
    chunk_size: int | None = None,
    clear_glass: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    dashboard: str | int | None = None,
    wait: float = 20.0,
    tls: tuple[str | None, str | None, str | None] = (None, None, None),
    progress: bool = False,
) -> Outcome:
    """Write a Zarr pyramid with a float32 channel of optical density for each stain.

    Parameters
    ----------
    out : path
        The output, whose name ends in `.zarr`, or a directory for it.

    Returns
    -------
    Outcome
        A failure is raised as a `WsinormError`.

    Examples
    --------
    >>> wsinorm.separate_slide("slide.svs", "densities.zarr").status
    'done'
    """
    transform = Separator.from_options(
        source, icc, fit_options=FitOptions(method=method, stains=stains, survey=survey, compatible=compatible)
    )
    options = Options(
        mpp=mpp,
        source_mpp=source_mpp,
        icc=icc,
        scene=scene,
        format=format,
        ngff=ngff,
        chunk_size=chunk_size,
        clear_glass=clear_glass,
        overwrite=overwrite,
        workers=workers,
        scheduler=scheduler,
        dashboard=dashboard,
        wait=wait,
        tls=tls,
        progress=progress,
        protected_paths=list_paths(source),
    )
    outcome = _write_single_slide(transform, slide, out, options)
    warn_about_flags(outcome.flags, f" ({outcome.input})")
    return outcome


@add_shared_parameters
def verify(output: PathOrUrl, workers: int | None = None) -> Verdict:
    """Check every chunk of an output against its checksum.

    Damaged blocks are marked in the output's metadata, so that running the job again redoes just them.

    Parameters
    ----------
    output : path
        One output of wsinorm's.
    workers : int, optional
        How many cores to use, by default all.

    Returns
    -------
    Verdict
        Its `fault` is None for a valid output.

    Examples
    --------
    >>> outcome = wsinorm.normalize_slide("slide.svs", "slide.tiff")
    >>> wsinorm.verify(outcome.output).fault is None
    True
    """
    return verify_output(output, workers)


@add_shared_parameters
def reference_from_stains(
    stain_matrix: Sequence[Sequence[float]] | np.ndarray | str,
    max_densities: Sequence[float] | np.ndarray | str,
    method: str = "macenko",
) -> Profile:
    """Make a reference from another tool's fit. The method then behaves as that tool does.

    Parameters
    ----------
    stain_matrix : array of shape (2, 3) or (3, 2)
        TIAToolbox's `stain_matrix_target`, or torchstain's `HERef`. Hematoxylin comes first.
    max_densities : array of two floats
        TIAToolbox's `maxC_target`, or torchstain's `maxCRef`.
    method : str
        One that needs no more than these numbers, such as "macenko" or "vahadane".

    Returns
    -------
    Profile

    Examples
    --------
    >>> wsinorm.reference_from_stains([[0.56, 0.72, 0.41], [0.22, 0.80, 0.56]], [1.97, 1.03]).method
    'macenko'
    """
    return external_reference.create_external_reference(stain_matrix, max_densities, method)


def create_normalizer(
    reference: object, source: object, control: object, model: PathOrUrl | None, icc: bool, fit_options: FitOptions
) -> tuple[Transform, RowTransformFactory | None]:
    """Return the run's transform, which maps to a reference or applies `model`, and a factory for manifest rows."""
    if model is None:
        normalizer = resolve_normalizer(reference, source, icc, control, fit_options)
        return normalizer, partial(
            resolve_row_normalizer, normalizer, icc=icc, control=control, fit_options=fit_options
        )
    if any(value is not None for value in (reference, source, control, *fit_options.get_stated_fields().values())):
        raise InvalidArgumentError(
            t"a {Parameter('model')} has its own colors, so it takes no reference, source, control or method, "
            t"and no stains. Omit those."
        )
    from wsinorm.learned.inference import LearnedNormalizer

    return LearnedNormalizer.load(model), None


def _write_single_slide(transform: Transform, slide: PathOrUrl, out: PathOrUrl, options: Options) -> Outcome:
    """Write one slide, and raise its error if it fails."""
    if not storage.is_path_or_url(slide):
        raise InvalidArgumentError(
            f"slide is a {type(slide).__name__}, and not one path. For an array, call {transform.name}."
        )
    path = storage.normalize_path(slide)
    if [item.path for item in find_inputs([path])] != [path]:
        advice = "normalize_cohort" if transform.name == "normalize" else "this once for each"
        raise InvalidArgumentError(f"{path}: this is a directory of slides, and not one slide. Call {advice}.")
    with prefix_errors(path):
        resolve_scene_number(list_scene_sizes(path), options.scene)
    [outcome] = write_cohort(transform, slide, out, options)
    if isinstance(outcome, FailedOutcome):
        raise outcome.error
    return outcome
