"""Loading and validating a dataset of images and masks, and training a model on it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

from wsinorm._utils.geometry import Size
from wsinorm.classify.classifier import TrainingOptions
from wsinorm.classify.model import Model, preprocess_pixels
from wsinorm.classify.registry import get_classifier_class
from wsinorm.classify.tile import BoolArray, TrainingExample, create_training_example
from wsinorm.classify.tone_anchors import measure_tone_anchors
from wsinorm.classify.tone_map import ToneMap, create_tone_map, estimate_tone_anchors, has_anchors
from wsinorm.color.density import Float64Array
from wsinorm.engine.profile_resolver import resolve_profile
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.errors import InputError, InputNotFoundError, ModelError, UnsupportedInputError, prefix_errors
from wsinorm.io import storage
from wsinorm.io.dataset import find_samples
from wsinorm.io.file_types import get_slide_stem
from wsinorm.io.readers.masks import read_mask
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.readers.resample import compute_resampling_scale, resample_to_mpp
from wsinorm.io.readers.slide import Slide, SlideInfo
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import FitOptions

logger = logging.getLogger(__name__)

#: Features are computed for a whole training image at once, which takes about 100 bytes per pixel.
MAX_IMAGE_PIXELS = 25_000_000


def train_model(
    images: storage.PathOrUrl,
    masks: storage.PathOrUrl,
    classifier: str,
    *,
    on_read: Callable[[], object] = lambda: None,
    **option_values: Any,
) -> Model:
    """Train a model with `TrainingOptions(**option_values)`, and call `on_read` each time an image is loaded."""
    options = TrainingOptions(**option_values)
    classifier_class = get_classifier_class(classifier)
    options.validate(classifier_class)

    pairs = find_image_mask_pairs(images, masks)
    slide_infos = _validate_dataset(pairs, storage.normalize_path(masks), options)
    mpp = options.mpp or _compute_median_mpp(list(slide_infos.values()))
    for image_path, info in slide_infos.items():
        _check_image_size(image_path, info, mpp)

    normalizer = None
    if options.method != "none":
        fit_options = FitOptions(method=options.method, stains=options.stains)
        normalizer = Normalizer.from_options(options.reference, fit_options=fit_options)
    reference = normalizer.reference if normalizer else None
    tone_anchors = estimate_tone_anchors(reference) if reference and has_anchors(reference) else None
    logger.debug("Training the %s classifier on %d images at mpp=%s with %s", classifier, len(pairs), mpp, options)
    examples = _LazyExamples(pairs, normalizer, tone_anchors, replace(options, mpp=mpp), on_read)
    return Model(classifier_class.train(examples, options), reference, mpp, tone_anchors)


def find_image_mask_pairs(images: storage.PathOrUrl, masks: storage.PathOrUrl) -> list[tuple[str, str]]:
    """Return (image path, mask path) pairs. Raise `InputNotFoundError` if an image has no mask."""
    samples = find_samples([images], masks)
    unmasked = [sample.path for sample in samples if not sample.mask]
    if unmasked:
        others = f" (nor for {len(unmasked) - 1} more)" if len(unmasked) > 1 else ""
        raise InputNotFoundError(
            f"{unmasked[0]}: there is no mask for it in {masks}{others}. Add {get_slide_stem(unmasked[0])}.png "
            "to that directory, or remove the image."
        )
    return [(sample.path, str(sample.mask)) for sample in samples]


def read_class_masks(path: str, image_size: Size, unlabeled_value: int | None = None) -> tuple[BoolArray, BoolArray]:
    """Return the epithelium and stroma masks (height, width). The mask file must have `image_size`."""
    values = read_mask(path)
    height, width = values.shape
    if (width, height) != image_size:
        raise InputError(
            f"{path}: the mask is {width} x {height} px, but its image is {image_size.width} x {image_size.height}. "
            "Export the mask at the image's size."
        )
    stroma = values == 0
    epithelium = ~stroma
    if unlabeled_value is not None:
        epithelium &= values != unlabeled_value
    return epithelium, stroma


@dataclass
class _LazyExamples(Sequence[TrainingExample]):
    """Loads each example on access, so that memory use does not grow with the number of images."""

    pairs: list[tuple[str, str]]
    normalizer: Normalizer | None
    tone_anchors: Float64Array | None
    options: TrainingOptions
    on_read: Callable[[], object]
    _profile_cache: dict[str, Profile] = field(default_factory=dict)
    _tone_map_cache: dict[str, ToneMap | None] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> TrainingExample:  # type: ignore[override]  # Slices are not supported.
        image_path, mask_path = self.pairs[index]
        original = open_slide(image_path, source_mpp=self.options.source_mpp)
        slide = resample_to_mpp(original, self.options.mpp)
        with prefix_errors(image_path):
            normalizer = self._create_normalizer(image_path, original)
            rgb, tissue, scanned = preprocess_pixels(slide.read(slide.size.region), normalizer)
        epithelium, stroma = read_class_masks(mask_path, original.size, self.options.unlabelled)
        epithelium = _resize_mask(epithelium, slide.size)
        stroma = _resize_mask(stroma, slide.size)
        self.on_read()
        return create_training_example(rgb, tissue, epithelium, stroma, scanned)

    def _create_normalizer(self, image_path: str, slide: Slide) -> ToneMap | Normalizer | None:
        if self.normalizer is None:
            return None
        if image_path not in self._profile_cache:
            self._profile_cache[image_path] = resolve_profile(image_path, self.normalizer.fit_settings)
        profile = self._profile_cache[image_path]
        if self.tone_anchors is not None and image_path not in self._tone_map_cache:
            self._tone_map_cache[image_path] = create_tone_map(profile, measure_tone_anchors(slide), self.tone_anchors)
        return self._tone_map_cache.get(image_path) or self.normalizer.with_single_use_source(profile)


def _resize_mask(mask: BoolArray, size: Size) -> BoolArray:
    return np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))


def _validate_dataset(
    pairs: list[tuple[str, str]], mask_directory: str, options: TrainingOptions
) -> dict[str, SlideInfo]:
    """Check all images and masks before training starts, and return each image's metadata by path."""
    slide_infos = {}
    class_names = set()
    for image_path, mask_path in pairs:
        info = open_slide(image_path, source_mpp=options.source_mpp).info
        slide_infos[image_path] = info
        # The size is checked first, so that the mask of an oversized image is never loaded.
        native_mpp = info.mpp[0] if info.mpp else None
        _check_image_size(image_path, info, options.mpp or native_mpp)
        epithelium, stroma = read_class_masks(mask_path, info.size, options.unlabelled)
        if epithelium.any():
            class_names.add("epithelium")
        if stroma.any():
            class_names.add("stroma")
    if len(class_names) < 2:
        content = f"a single class, {class_names.pop()}" if class_names else "no labeled pixel"
        raise ModelError(
            f"{mask_directory}: the masks contain {content}. Training requires both classes: 0 for stroma, and any "
            "other value for epithelium."
        )
    return slide_infos


def _compute_median_mpp(slide_infos: Sequence[SlideInfo]) -> float | None:
    known_mpps = [info.mpp[0] for info in slide_infos if info.mpp]
    return median(known_mpps) if known_mpps else None


def _check_image_size(image_path: str, info: SlideInfo, mpp: float | None) -> None:
    """Raise `UnsupportedInputError` if the image exceeds `MAX_IMAGE_PIXELS` after resampling to `mpp`."""
    with prefix_errors(image_path):
        scale_x, scale_y = compute_resampling_scale(info, mpp)
        pixel_count = info.size.area / (scale_x * scale_y)
        if pixel_count > MAX_IMAGE_PIXELS:
            raise UnsupportedInputError(
                f"the image has {pixel_count / 1e6:.0f} MPx at the training pixel size, but the maximum is "
                f"{MAX_IMAGE_PIXELS / 1e6:.0f} MPx. Export its labeled regions as separate images."
            )
