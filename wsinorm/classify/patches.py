"""The base class and the sampling for classifiers that label a pixel from the patch centered on it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import override

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, ceil_div
from wsinorm.classify.classifier import Classifier, check_class_counts
from wsinorm.classify.tile import BoolArray, Float32Array, Tile, TrainingExample
from wsinorm.color.pixels import UInt8Array

#: In pixels.
PATCH_SIZE = 31
PATCH_RADIUS = PATCH_SIZE // 2
_BATCH_SIZE = 256


class PatchClassifier(Classifier):
    """Classifies patches on a grid anchored to the slide, and interpolates bilinearly between them."""

    #: The grid spacing in pixels.
    stride: int

    @abstractmethod
    def predict_batch(self, patches: UInt8Array) -> Float32Array:
        """Return the probabilities (n,) of one batch of patches (n, PATCH_SIZE, PATCH_SIZE, 3)."""

    def predict_patches(self, patches: UInt8Array) -> Float32Array:
        """Return the probabilities (n,) of any number of patches (n, PATCH_SIZE, PATCH_SIZE, 3)."""
        return apply_in_batches(self.predict_batch, patches)

    def predict_grid(self, rgb: UInt8Array, required: BoolArray) -> Float32Array:
        """Return the probabilities (rows, columns) of the patches of `rgb` that start at multiples of `stride`.

        Values are only guaranteed where `required` (rows, columns) is true.
        """
        patches = _get_patch_view(rgb)[:: self.stride, :: self.stride]
        probabilities = np.zeros(required.shape, np.float32)
        probabilities[required] = self.predict_patches(patches[required])
        return probabilities

    @override
    def predict(self, tile: Tile, region: Region) -> Float32Array:
        aligned = region.align_to_grid(self.stride)
        tissue = tile.crop(aligned).tissue
        cells = tissue.reshape(aligned.height // self.stride, self.stride, aligned.width // self.stride, self.stride)
        has_tissue = np.pad(cells.any(axis=(1, 3)), 1)
        # A grid point is required if any of its four adjacent cells has tissue.
        required = has_tissue[1:, 1:] | has_tissue[1:, :-1] | has_tissue[:-1, 1:] | has_tissue[:-1, :-1]

        patch_centers = Region(aligned.x, aligned.y, aligned.width + 1, aligned.height + 1)
        grid = self.predict_grid(tile.crop(patch_centers.pad(PATCH_RADIUS)).rgb, required)
        upsampled_in_y = _interpolate_rows(grid, self.stride)
        probabilities = _interpolate_rows(upsampled_in_y.T, self.stride).T
        return (probabilities * tissue)[region.get_slices_within(aligned)]


def apply_in_batches(function: Callable[[UInt8Array], Float32Array], patches: UInt8Array) -> Float32Array:
    """Apply `function` to batches of `patches` (n, ...) to bound memory use, and concatenate the results."""
    starts = range(0, len(patches), _BATCH_SIZE)
    return np.concatenate([function(patches[start : start + _BATCH_SIZE]) for start in starts])


def extract_patches(tile: Tile, flat_indices: NDArray[np.intp]) -> UInt8Array:
    """Return the patches (n, PATCH_SIZE, PATCH_SIZE, 3) centered on the tissue pixels at `flat_indices` (n,)."""
    rows, columns = np.unravel_index(flat_indices, tile.tissue.shape)
    return _get_patch_view(tile.rgb)[rows - PATCH_RADIUS, columns - PATCH_RADIUS]


def sample_patches(examples: Sequence[TrainingExample], max_count: int, seed: int) -> tuple[UInt8Array, BoolArray]:
    """Return up to `max_count` patches (n, PATCH_SIZE, PATCH_SIZE, 3) in random order, and their labels (n,).

    Stroma and epithelium alternate, and each image has the same quota per class.
    """
    rng = np.random.default_rng(seed)
    quota = ceil_div(max_count, 2 * len(examples))

    def sample_from_mask(tile: Tile, mask: BoolArray) -> UInt8Array:
        candidates = np.flatnonzero(mask)
        return extract_patches(tile, rng.choice(candidates, min(quota, len(candidates)), replace=False))

    stroma_patches = []
    epithelium_patches = []
    for example in examples:
        stroma_patches.append(sample_from_mask(example.tile, example.stroma))
        epithelium_patches.append(sample_from_mask(example.tile, example.epithelium))
    stroma_count = sum(map(len, stroma_patches))
    epithelium_count = sum(map(len, epithelium_patches))
    check_class_counts(stroma_count, epithelium_count, "patches")

    patches = np.concatenate(stroma_patches + epithelium_patches)
    labels = np.repeat([False, True], [stroma_count, epithelium_count])
    count_per_class = min(stroma_count, epithelium_count, max_count // 2)
    stroma_indices = rng.choice(np.flatnonzero(~labels), count_per_class, replace=False)
    epithelium_indices = rng.choice(np.flatnonzero(labels), count_per_class, replace=False)
    order = rng.permutation([stroma_indices, epithelium_indices], axis=1).T.ravel()
    return patches[order], labels[order]


def _get_patch_view(rgb: UInt8Array) -> UInt8Array:
    """Return a view (rows, columns, PATCH_SIZE, PATCH_SIZE, 3), indexed by each patch's top-left pixel."""
    return np.lib.stride_tricks.sliding_window_view(rgb, (PATCH_SIZE, PATCH_SIZE, 3))[:, :, 0]


def _interpolate_rows(values: Float32Array, factor: int) -> Float32Array:
    """Interpolate an array (rows + 1, columns) linearly to (rows * factor, columns)."""
    fractions = np.arange(factor, dtype=np.float32)[:, None] / factor
    interpolated = values[:-1, None] * (1 - fractions) + values[1:, None] * fractions
    return interpolated.reshape(-1, values.shape[1])
