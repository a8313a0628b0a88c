"""Pixel statistics: the input of a fit, computed per tile and merged exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size
from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.density import Float64Array, srgb_to_linear
from wsinorm.color.hsi import HUE_BIN_COUNT
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.sampling.color_histogram import COLOR_BIN_COUNT, ColorHistogram, compute_histograms, merge_histograms
from wsinorm.sampling.descriptors import (
    DESCRIPTOR_RADIUS,
    EMPTY_DESCRIPTORS,
    PointDescriptors,
    compute_descriptors,
    merge_descriptors,
)
from wsinorm.sampling.hue_histogram import SATURATION_SCALE, compute_hue_and_saturation, count_hues
from wsinorm.sampling.tissue_mask import (
    TissueMasks,
    compute_background_thresholds,
    compute_thumbnail_step,
    detect_tissue,
)

#: The margin, in pixels, that must be read around each tile.
HALO = DESCRIPTOR_RADIUS
#: The neighborhood weights from which the paper selects alpha.
ALPHAS = tuple(tenths / 10 for tenths in range(1, 11))

# Pixel classes. Each class before UNSCANNED has a color histogram.
TISSUE, BACKGROUND, MASKED, UNSCANNED = range(4)


class SamplingConfig(NamedTuple):
    """The statistics that a method requires."""

    #: The neighborhood weights of eq. 5. If empty, no hues are computed.
    alphas: tuple[float, ...] = ALPHAS
    #: Compute hues from linear RGB.
    linear: bool = False
    #: Compute hues from all pixels without white balance, instead of from white-balanced tissue.
    all_pixels: bool = False
    #: Disabled for stains of unknown color, which could be classified as ink.
    mask_ink: bool = True
    #: Also mask single green and cyan pixels, which H&E does not have.
    mask_artifacts: bool = True
    #: An upper bound, in pixels, on the tissue area that determines the point spacing. 0 disables descriptors.
    descriptor_area: float = 0
    #: The same for the descriptors from which the stain is recognized.
    recognition_area: float = 0


@dataclass(frozen=True, eq=False)
class PixelStatistics:
    """The statistics of a set of tiles. Each scanned pixel is in exactly one of the three color histograms."""

    tissue: ColorHistogram
    background: ColorHistogram
    #: Ink, folds and black padding.
    masked: ColorHistogram
    #: Points outside the background and outside the ink or artifact mask.
    descriptors: PointDescriptors
    #: Points outside the background, masked or not. The masks can cover blue-green stains and dense DAB.
    unmasked_descriptors: PointDescriptors
    alphas: tuple[float, ...]
    #: (1 + len(alphas), HUE_BIN_COUNT). Row 0 sums the fixed-point saturation per hue (eq. 3). Row 1 + k counts the
    #: smoothed hues (eq. 5) for alphas[k].
    hue_counts: NDArray[np.int64]

    @property
    def all_pixels(self) -> ColorHistogram:
        """The histogram of all scanned pixels."""
        return merge_histograms([self.tissue, self.background, self.masked])

    @property
    def saturation_histogram(self) -> Float64Array:
        """The saturation-weighted hue histogram (HUE_BIN_COUNT,) of eq. 3."""
        return self.hue_counts[0] / SATURATION_SCALE

    def get_hue_histogram(self, alpha: float) -> Float64Array:
        """Return the weighted hue histogram (HUE_BIN_COUNT,) of eq. 6. `alpha` must be in `alphas`."""
        return (self.saturation_histogram + self.hue_counts[1 + self.alphas.index(alpha)]) / 2

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, PixelStatistics)
            and (self.tissue, self.background, self.masked) == (other.tissue, other.background, other.masked)
            and (self.descriptors, self.alphas) == (other.descriptors, other.alphas)
            and self.unmasked_descriptors == other.unmasked_descriptors
            and np.array_equal(self.hue_counts, other.hue_counts)
        )


def compute_tile_statistics(
    pixels: Pixels, region: Region, masks: TissueMasks, config: SamplingConfig
) -> PixelStatistics:
    """Return the statistics of the level-0 `region`. `pixels` covers `region.pad(HALO)`, with alpha 0 if unscanned."""
    rgb = pixels.composite_over(masks.background)
    rows = as_read_only(rgb).reshape(rgb.shape[0], -1)
    scanned = as_read_only(np.ones(rgb.shape[:2], np.uint8) if pixels.alpha is None else pixels.alpha)
    ink = masks.get_ink_mask(region.pad(HALO))
    if not config.mask_ink:
        ink[:] = False
    background_thresholds = compute_background_thresholds(masks.background).astype(np.int32)
    classes, keys = _classify_pixels(rows, scanned, ink, background_thresholds, config.mask_artifacts)
    tissue, background, masked = compute_histograms(keys, rows, HALO, class_count=UNSCANNED)

    def describe_points(included: UInt8Array, max_area: float) -> PointDescriptors:
        if not max_area:
            return EMPTY_DESCRIPTORS
        return compute_descriptors(rows, included, region, masks.background, min(masks.stained_area, max_area))

    unmasked_descriptors = describe_points(scanned, config.recognition_area)
    descriptors = unmasked_descriptors
    if config.descriptor_area != config.recognition_area or ink.any():
        # Exclude ink from the neighborhoods, because any tissue next to it would appear locally pale.
        descriptors = describe_points(as_read_only(scanned * ~ink), config.descriptor_area)

    hue_counts = np.zeros((1, HUE_BIN_COUNT), np.int64)
    if config.alphas:
        hue_mask = classes != UNSCANNED if config.all_pixels else classes == TISSUE
        alphas = np.array(config.alphas, np.float32)
        border = HALO - 1  # Keep one pixel of the halo, for the 3 x 3 neighborhoods.
        hues, saturations = compute_hue_and_saturation(rows, border, _compute_transmittance_table(masks, config))
        cropped_scanned = as_read_only(scanned[border:-border, border:-border])
        hue_counts = count_hues(hues, saturations, cropped_scanned, hue_mask, alphas / (1 + alphas))
    return PixelStatistics(tissue, background, masked, descriptors, unmasked_descriptors, config.alphas, hue_counts)


def merge_statistics(tiles: Sequence[PixelStatistics]) -> PixelStatistics:
    """Merge the statistics of disjoint `tiles`. The result is exact, so their order and grouping do not affect it."""
    if len(tiles) == 1:
        return tiles[0]
    return PixelStatistics(
        tissue=merge_histograms([tile.tissue for tile in tiles]),
        background=merge_histograms([tile.background for tile in tiles]),
        masked=merge_histograms([tile.masked for tile in tiles]),
        descriptors=merge_descriptors([tile.descriptors for tile in tiles]),
        unmasked_descriptors=merge_descriptors([tile.unmasked_descriptors for tile in tiles]),
        alphas=tiles[0].alphas,
        hue_counts=np.sum([tile.hue_counts for tile in tiles], axis=0),
    )


def compute_image_statistics(rgb: UInt8Array, config: SamplingConfig) -> tuple[PixelStatistics, TissueMasks]:
    """Return the statistics and masks of a small opaque image (height, width, 3), such as a phantom, as one tile."""
    size = Size(rgb.shape[1], rgb.shape[0])
    step = compute_thumbnail_step(size)
    masks = detect_tissue(Pixels(_downsample_by_mean(rgb, step)), step, size)
    padded_rgb = np.pad(rgb, ((HALO, HALO), (HALO, HALO), (0, 0)))
    padded_alpha = np.pad(np.full(rgb.shape[:2], 255, np.uint8), HALO)
    return compute_tile_statistics(Pixels(padded_rgb, padded_alpha), size.region, masks, config), masks


def _downsample_by_mean(rgb: UInt8Array, step: int) -> UInt8Array:
    """Return the rounded means of the `step` x `step` blocks of `rgb` (height, width, 3), including partial blocks."""
    height, width = rgb.shape[:2]
    tops = np.arange(0, height, step)
    lefts = np.arange(0, width, step)
    sums = np.add.reduceat(np.add.reduceat(rgb, tops, 0, np.uint32), lefts, 1)
    areas = np.outer(np.diff(tops, append=height), np.diff(lefts, append=width))
    return (sums / areas[..., None] + 0.5).astype(np.uint8)


def _compute_transmittance_table(masks: TissueMasks, config: SamplingConfig) -> NDArray[np.float32]:
    """Return the transmittance (3, 256) of each 8-bit value in each channel."""
    values = np.maximum(np.arange(256.0), 1)
    white = np.full(3, 255.0) if config.all_pixels else np.asarray(masks.background, np.float64)
    if config.linear:
        values = srgb_to_linear(values)
        white = srgb_to_linear(white)
    return (values / white[:, None]).astype(np.float32)


@kernel
def _classify_pixels(
    rows: UInt8Array,
    scanned: UInt8Array,
    ink: NDArray[np.bool_],
    background_thresholds: NDArray[np.int32],
    mask_green: bool,
) -> tuple[UInt8Array, NDArray[np.uint32]]:
    """Return each pixel's class and its key, class * COLOR_BIN_COUNT + bin index, for the tile without its halo.

    `rows` is (height, 3 * width), and `scanned` and `ink` are (height, width), all including the halo. With
    `mask_green`, green and cyan pixels are MASKED even outside `ink`.
    """
    shape = (ink.shape[0] - 2 * HALO, ink.shape[1] - 2 * HALO)
    classes = np.empty(shape, np.uint8)
    keys = np.empty(shape, np.uint32)
    min_red, min_green, min_blue = background_thresholds[0], background_thresholds[1], background_thresholds[2]
    for y in range(len(keys)):
        row = rows[y + HALO, 3 * HALO :]
        row_scanned = scanned[y + HALO, HALO:]
        row_ink = ink[y + HALO, HALO:]
        row_classes = classes[y]
        row_keys = keys[y]
        # `&` and `|` do not short-circuit, so this loop vectorizes.
        for x in range(len(row_keys)):
            red, green, blue = np.int32(row[3 * x]), np.int32(row[3 * x + 1]), np.int32(row[3 * x + 2])
            # With transmittances r and g, g^5 > r^3 means that red density exceeds 5/3 of green density.
            r = np.float32(red) * np.float32(1 / 245)
            g = np.float32(green) * np.float32(1 / 245)
            is_cyan = g * g * g * g * g > r * r * r
            is_masked_green = mask_green & (green > red + 20) & ((green + 8 > blue) | is_cyan)
            is_black = (red | green | blue) == 0
            pixel_class = MASKED if row_ink[x] | is_masked_green | is_black else TISSUE
            is_background = (red >= min_red) & (green >= min_green) & (blue >= min_blue)
            pixel_class = BACKGROUND if is_background else pixel_class
            row_classes[x] = pixel_class if row_scanned[x] else UNSCANNED
            row_keys[x] = row_classes[x] * COLOR_BIN_COUNT | (red >> 2) << 12 | (green >> 2) << 6 | blue >> 2
    return classes, keys
