"""PixelStatistics agree with plain NumPy and SciPy implementations, for any tiling of the image."""

import numpy as np
import pytest
from helpers.slides import create_tissue_image
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from wsinorm._utils.geometry import Size
from wsinorm.color.pixels import Pixels
from wsinorm.engine.fit import compute_tissue_masks
from wsinorm.io.readers.slide import ArraySlide
from wsinorm.methods.settings import FitSettings
from wsinorm.sampling.descriptors import COLOR_COLUMNS, DESCRIPTOR_SCALE, DEVIATION_RADII, MEAN_RADII
from wsinorm.sampling.regions import SAMPLED_TILE_COUNT, select_fit_regions
from wsinorm.sampling.statistics import (
    HALO,
    SamplingConfig,
    compute_image_statistics,
    compute_tile_statistics,
    merge_statistics,
)
from wsinorm.sampling.tissue_mask import TissueMasks

GREEN_INK = (20, 130, 70)


def compute_expected_hue_histogram(rgb, alpha):
    """Evaluate eq. 6 of Maji and Mahapatra 2020 over all pixels, with a circular mean in eq. 5."""
    red, green, blue = np.maximum(rgb, 1).astype(float).transpose(2, 0, 1)
    hue = np.degrees(np.arctan2(np.sqrt(3) * (green - blue), 2 * red - green - blue))
    saturation = 1 - 3 * np.minimum(np.minimum(red, green), blue) / (red + green + blue)
    height, width = hue.shape
    padded = np.pad(hue, 1, constant_values=np.nan)
    neighbors = [padded[y : y + height, x : x + width] for y in range(3) for x in range(3) if (y, x) != (1, 1)]
    differences = (np.array(neighbors) - hue + 180) % 360 - 180
    smoothed_hue = hue + alpha / (1 + alpha) * np.nanmean(differences, 0)

    def compute_histogram(hues, weights=None):
        return np.bincount(np.rint(hues).astype(int).ravel() % 360, weights, 360)

    return (compute_histogram(hue, saturation.ravel()) + compute_histogram(smoothed_hue)) / 2


def compute_box_mean(plane, radius):
    """Return the mean of the pixels of `plane` (height, width) in the square around each pixel."""
    size = 2 * radius + 1
    coverage = ndimage.uniform_filter(np.ones(plane.shape), size, mode="constant")
    return ndimage.uniform_filter(np.float64(plane), size, mode="constant") / coverage


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1.0])
def test_hue_histogram_matches_the_published_equations(alpha):
    rgb = create_tissue_image(200, 150, margin=0)
    statistics, _ = compute_image_statistics(rgb, SamplingConfig(all_pixels=True))
    expected = compute_expected_hue_histogram(rgb, alpha)
    # A hue within rounding error of a bin edge may fall into either bin.
    assert np.abs(statistics.get_hue_histogram(alpha) - expected).sum() < 0.005 * expected.sum()


def test_hue_smoothing_wraps_around_zero_degrees():
    checkerboard = np.indices((16, 16)).sum(0)[..., None] % 2
    rgb = np.where(checkerboard, [200, 102, 100], [200, 100, 102]).astype(np.uint8)
    statistics, _ = compute_image_statistics(rgb, SamplingConfig(all_pixels=True))
    assert set(np.flatnonzero(statistics.get_hue_histogram(1.0))) == {359, 0, 1}


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(17, 200), st.integers(17, 150), st.sampled_from(["rfcc", "rfcc-paper"]), st.randoms())
def test_merged_tiles_equal_whole_image_for_any_size_and_order(tile_width, tile_height, method, rng):
    rgb = create_tissue_image(200, 150).copy()
    rgb[:, 90:120] = GREEN_INK
    config = FitSettings(method).sampling_config
    expected, masks = compute_image_statistics(rgb, config)

    slide = ArraySlide(Pixels(rgb))
    bounds = slide.size.region
    tiles = [tile.intersect(bounds) for tile in bounds.iter_tiles(tile_width, tile_height)]
    rng.shuffle(tiles)
    tile_statistics = []
    for tile in tiles:
        padded_tile = tile.pad(HALO)
        tile_statistics.append(compute_tile_statistics(slide.read(padded_tile), tile, masks.crop(padded_tile), config))
    assert merge_statistics(tile_statistics) == expected


def test_descriptors_match_box_filters():
    rgb = create_tissue_image(200, 150, margin=0)
    statistics, _ = compute_image_statistics(rgb, FitSettings().sampling_config)
    ys = statistics.descriptors.positions >> 32
    xs = statistics.descriptors.positions & 0xFFFFFFFF
    actual = statistics.descriptors.vectors / DESCRIPTOR_SCALE
    tolerance = 2 / DESCRIPTOR_SCALE

    means = [compute_box_mean(rgb[..., channel], radius)[ys, xs] for radius in MEAN_RADII for channel in range(3)]
    assert actual[:, COLOR_COLUMNS] == pytest.approx(np.transpose(means), abs=tolerance)

    red = np.float64(rgb[..., 0])
    variances = [compute_box_mean(red**2, radius) - compute_box_mean(red, radius) ** 2 for radius in DEVIATION_RADII]
    deviations = [np.sqrt(variance[ys, xs]) for variance in variances]
    assert actual[:, -3:] == pytest.approx(np.transpose(deviations), abs=tolerance)

    # The smallest ring, for points away from the border.
    mean_red = compute_box_mean(red, 1)
    pairs = [
        [np.roll(mean_red, sign * np.array(offset), (0, 1))[ys, xs] for sign in (1, -1)]
        for offset in ((0, 3), (3, 0), (2, 2), (2, -2))
    ]
    pair_means = np.mean(pairs, 1)
    expected = np.column_stack([pair_means.min(0), pair_means.max(0), np.ptp(pairs, axis=1).max(0)])
    is_interior = (np.minimum(ys, 149 - ys) > 4) & (np.minimum(xs, 199 - xs) > 4)
    assert actual[is_interior][:, [18, 22, 26]] == pytest.approx(expected[is_interior], abs=tolerance)

    # Each quadrant has a quarter of the points, except for those that fall into lumens.
    assert np.histogram2d(ys, xs, 2)[0] == pytest.approx(len(actual) / 4, rel=0.1)


def test_every_pixel_is_counted_once():
    rgb = create_tissue_image(300, 200).copy()
    rgb[80:120] = GREEN_INK
    statistics, _ = compute_image_statistics(rgb, SamplingConfig())
    assert statistics.masked.pixel_count >= 40 * 300
    assert statistics.background.pixel_count > 0
    assert statistics.tissue.pixel_count > 0
    assert statistics.all_pixels.sums.sum(0).tolist() == [300 * 200, *rgb.sum((0, 1))]


@pytest.mark.parametrize("padding_value", [0, 255])
def test_scanner_padding_is_not_classified_as_background(padding_value):
    rgb = np.pad(create_tissue_image(), ((0, 0), (0, 900), (0, 0)), constant_values=padding_value)
    assert compute_tissue_masks(ArraySlide(Pixels(rgb))).background == pytest.approx((238, 234, 228), abs=1)


def test_image_without_background_defaults_to_pure_white():
    rgb = np.minimum(create_tissue_image(margin=0), np.uint8([230, 170, 220]))
    assert compute_tissue_masks(ArraySlide(Pixels(rgb))).background == (255, 255, 255)


def test_sampled_tiles_are_proportional_to_the_area_of_each_tissue_piece():
    tissue = np.zeros((800, 800), bool)
    tissue[:320, :480] = True
    tissue[640:, 480:] = True
    masks = TissueMasks((240, 240, 240), tissue, ink=~tissue, step=32, size=Size(25600, 25600))
    regions = select_fit_regions(masks, select_all=False)
    assert len(set(regions)) == SAMPLED_TILE_COUNT
    assert all(tissue[region.y // 32, region.x // 32] for region in regions)
    lower_regions = [region for region in regions if region.y > 12800]
    assert len(lower_regions) == pytest.approx(SAMPLED_TILE_COUNT / 4, abs=2)
