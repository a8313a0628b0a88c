"""The public function that compares normalization methods."""

from collections.abc import Mapping, Sequence

from wsinorm.engine.arguments import Compatible, Fittable, PathOrUrl, Stains, add_shared_parameters
from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.evaluate.comparison import (
    ImageFunction,
    MethodOutput,
    MethodRunner,
    Study,
    create_method_runner,
    run_study,
)
from wsinorm.evaluate.features import FeatureExtractor
from wsinorm.io import storage
from wsinorm.io.dataset import find_samples


@add_shared_parameters
def compare(
    images: PathOrUrl | Sequence[PathOrUrl],
    methods: Sequence[str] | Mapping[str, str | ImageFunction],
    *,
    masks: PathOrUrl | None = None,
    groups: PathOrUrl | None = None,
    group_column: str | None = None,
    reference: Fittable | None = None,
    stains: Stains | None = None,
    compatible: Compatible | None = None,
    encoder: str | None = None,
    cache: PathOrUrl | None = None,
) -> Study:
    """Measure how well each method reduces the color variation between images and preserves their structure.

    Parameters
    ----------
    images : path or list of paths
        Images, slides, or directories of them.
    methods : list of str, or dict
        Method names, where "none" leaves the images unchanged. A dict maps names of your own to method names, or to
        functions from one uint8 array of shape (height, width, 3) to another.
    masks : path, optional
        A directory of masks with the images' names, in which 0 is unlabeled and each other value is a class.
    groups : path, optional
        A CSV file with the columns `image` and `group`, for images that were stained alike. By default each
        directory is a group.
    group_column : str, optional
        The column that holds the group, if it is not `group` or `patient`.
    encoder : str, optional
        The timm name of a pretrained encoder, on whose features linear probes are trained. The groups are then sites,
        and their table may also have the columns `slide` and `label`.
    cache : path, optional
        A directory in which to cache the encoder's features.

    Returns
    -------
    Study
        Its `comparison.scores[method].overall` has each measure by name, and `left_out` the images that failed.
        `probes.figures[measure][method]` has an encoder's accuracies, and `verdicts` the conclusions as text.

    Examples
    --------
    >>> study = wsinorm.evaluate.compare("images", {"rfcc": "rfcc", "same": lambda rgb: rgb}, masks="masks")
    >>> round(float(study.comparison.scores["same"].overall["ssim"]), 3)
    1.0
    """
    if isinstance(methods, str) or not methods:
        raise InvalidArgumentError(
            t"{Parameter('methods')} must be a non-empty list or dict, such as ['rfcc', 'none'], got {methods!r}."
        )
    methods_by_name = methods if isinstance(methods, Mapping) else {name: name for name in methods}
    runners = {}
    for name, method in methods_by_name.items():
        if isinstance(method, str):
            runners[name] = create_method_runner(method, reference, stains=stains, compatible=compatible)
        else:
            runners[name] = _wrap_image_function(method)
    samples = find_samples(storage.to_path_list(images), masks, groups, group_column)
    extractor = FeatureExtractor(encoder, cache) if encoder else None
    return run_study(samples, runners, extractor=extractor)


def _wrap_image_function(function: ImageFunction) -> MethodRunner:
    # The function receives a copy, because it may modify its argument.
    return lambda image: MethodOutput(function(image.rgb.copy()), normalize=function)
