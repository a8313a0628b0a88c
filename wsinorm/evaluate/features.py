"""Sampling labeled patches from an image, and extracting their features with a pretrained encoder."""

import io
import logging
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm.color.pixels import UInt8Array
from wsinorm.engine.augmentation import augment
from wsinorm.evaluate.images import FOREGROUND_CLASS, UNLABELED_CLASS, EvaluationImage, format_class_name
from wsinorm.io import storage
from wsinorm.io.dataset import Sample
from wsinorm.io.readers.masks import read_mask
from wsinorm.io.readers.resample import compute_resampling_scale, resample_to_mpp
from wsinorm.sampling.regions import compute_tissue_grid, sample_evenly, sample_with_fixed_seed

logger = logging.getLogger(__name__)

PATCH_SIZE = 224
#: Images with a known pixel size are resampled to this one. Otherwise the scale alone would identify the site.
PATCH_MPP = 0.5
#: An image yields one patch per `PIXELS_PER_PATCH` pixels, within these limits.
MIN_PATCH_COUNT = 8
MAX_PATCH_COUNT = 64
PIXELS_PER_PATCH = 1 << 20
MAX_CANDIDATE_COUNT = 4096
MIN_TISSUE_FRACTION = 0.5
#: A patch has a label if one class covers at least this fraction of it.
MIN_PURITY = 0.75
#: In masks with at least two other classes, this value means "unknown".
UNKNOWN_MASK_VALUE = 255

#: The name of the baseline in which the probe is trained on unnormalized patches and their stain-augmented copies.
AUGMENTATION_METHOD = "augmentation"
AUGMENTED_COPY_COUNT = 2
AUGMENTATION_STRENGTH = 0.3


class LabeledPatches(NamedTuple):
    """The patches of one image."""

    #: Shape (n, size, size, 3).
    rgb: UInt8Array
    #: The empty string marks a patch without a class.
    labels: list[str]
    #: The patches' positions in `EvaluationImage.rgb`, or None if that is not the whole image at the same scale.
    regions: list[Region] | None


class PatchFeatures(NamedTuple):
    """The encoder features of one image's patches."""

    labels: list[str]
    #: Shape (patches, features) for each method.
    by_method: dict[str, NDArray[np.float32]]
    #: Shape (AUGMENTED_COPY_COUNT, patches, features).
    augmented: NDArray[np.float32]


class FeatureExtractor:
    """A pretrained encoder with an optional file cache, keyed by the pixels and the encoder's configuration."""

    def __init__(self, name: str, cache: storage.PathOrUrl | None) -> None:
        from wsinorm.learned.encoders import load_encoder

        self.encoder = load_encoder(name)
        self._cache_directory = storage.normalize_path(cache) if cache else None

    def __call__(self, patches: UInt8Array) -> NDArray[np.float32]:
        """Convert patches (n, size, size, 3) to features (n, features)."""
        if self._cache_directory is None:
            return self.encoder.embed_patches(patches)
        key = xxhash.xxh3_128(f"{self.encoder.cache_key}{patches.shape}".encode() + patches.tobytes()).hexdigest()
        cache_path = f"{self._cache_directory}/{key}.npy"
        try:
            return np.asarray(np.load(io.BytesIO(storage.read_bytes(cache_path))))
        except (FileNotFoundError, ValueError, EOFError) as error:
            logger.debug("Feature cache miss for %s: %s", key, type(error).__name__)
        features = self.encoder.embed_patches(patches)
        buffer = io.BytesIO()
        np.save(buffer, features)
        storage.make_directory(self._cache_directory)
        storage.write_bytes(cache_path, buffer.getvalue())
        return features

    def extract_augmented(self, patches: UInt8Array) -> NDArray[np.float32]:
        """Return the features (AUGMENTED_COPY_COUNT, n, features) of stain-augmented patches (n, size, size, 3)."""
        # The seed derives from the pixels, so that an image's copies do not depend on the other images.
        rng = np.random.default_rng(xxhash.xxh3_64_intdigest(patches.tobytes()))
        return np.stack([self(augment(patches, None, AUGMENTATION_STRENGTH, rng)) for _ in range(AUGMENTED_COPY_COUNT)])


def sample_labeled_patches(image: EvaluationImage, sample: Sample) -> LabeledPatches:
    """Sample tissue patches evenly over the image, with the same quota for each class in its mask."""
    mpp = PATCH_MPP if image.slide.mpp else None
    slide = resample_to_mpp(image.slide, mpp)
    scale = compute_resampling_scale(image.slide.info, mpp)
    patch_size = min(PATCH_SIZE, *slide.size)

    stride = max(patch_size // 2, int((slide.size.area / MAX_CANDIDATE_COUNT / 16) ** 0.5), 1)
    origins = compute_tissue_grid(image.tissue_masks, slide.size, scale, patch_size, stride, MIN_TISSUE_FRACTION)
    origins = origins[sample_with_fixed_seed(range(len(origins)), MAX_CANDIDATE_COUNT)]
    candidates = [Region(x, y, patch_size, patch_size) for x, y in origins.tolist()]
    labels = np.full(len(candidates), sample.label, object)
    if sample.mask and not sample.label:
        mask = read_mask(sample.mask)
        labels[:] = [
            _classify_patch(mask[_scale_region(region, scale).slices], sample.classes) for region in candidates
        ]

    patch_count = int(np.clip(slide.size.area // PIXELS_PER_PATCH, MIN_PATCH_COUNT, MAX_PATCH_COUNT))
    class_names = sorted(set(labels) - {""}) or [""]
    quota = max(patch_count // len(class_names), 1)
    indices_by_class = [sample_evenly(np.flatnonzero(labels == name), quota) for name in class_names]
    indices = np.unique(np.concatenate(indices_by_class))
    regions = [candidates[index] for index in indices]

    patches = [slide.read(region).composite_over(image.tissue_masks.background) for region in regions]
    rgb = np.array(patches, np.uint8).reshape(-1, patch_size, patch_size, 3)
    height, width, _ = image.rgb.shape
    is_same_grid = (width, height) == slide.size == image.slide.size
    return LabeledPatches(rgb, labels[indices].tolist(), regions if is_same_grid else None)


def _scale_region(region: Region, scale: tuple[float, float]) -> Region:
    scale_x, scale_y = scale
    return Region(
        round(region.x * scale_x),
        round(region.y * scale_y),
        round(region.width * scale_x),
        round(region.height * scale_y),
    )


def _classify_patch(mask: NDArray[np.int32], class_values: tuple[int, ...]) -> str:
    """Return the dominant class of a patch's mask (height, width), or the empty string if there is none."""
    values = mask[::4, ::4]
    if len(class_values) != 2:
        class_values = tuple(value for value in class_values if value != UNKNOWN_MASK_VALUE)
    if class_values:
        class_masks = {format_class_name(value): values == value for value in class_values}
    else:
        class_masks = {FOREGROUND_CLASS: values != 0, UNLABELED_CLASS: values == 0}
    for name, class_mask in class_masks.items():
        if class_mask.mean() >= MIN_PURITY:
            return name
    return ""
