"""Neighborhood descriptors of evenly distributed sample points.

Color alone confuses the pale interior of a large nucleus with cytoplasm, a dark fiber with a nucleus, and a fold with
both. A descriptor has 33 columns:

======= ===============================================================================
0 - 17  Mean red, green and blue in a square of each of MEAN_RADII
18 - 21 Mean red of the darkest pair of opposite squares, for each of RING_RADII
22 - 25 The same for the lightest pair
26 - 29 The largest difference in mean red within a pair, for each of RING_RADII
30 - 32 The standard deviation of red in a square of each of DEVIATION_RADII
======= ===============================================================================
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm._utils.jit import kernel
from wsinorm.color.pixels import UInt8Array

# Radii are in pixels. A square of radius r is 2 * r + 1 pixels wide.
MEAN_RADII = (0, 1, 3, 7, 15, 31)
DEVIATION_RADII = (3, 7, 15)
#: A ring is eight squares around the point. Opposite squares distinguish a blob from a fiber and from an edge.
RING_RADII = (1, 2, 5, 10)
#: The distance from a point to the farthest row or column that its descriptor reads.
DESCRIPTOR_RADIUS = 31

DESCRIPTOR_LENGTH = 33
COLOR_COLUMNS = slice(0, 18)
RING_COLUMNS = slice(18, 26)
CONTRAST_COLUMNS = slice(26, DESCRIPTOR_LENGTH)
# The first column of each group.
_CONTEXT_COLOR_COLUMN = 3 * MEAN_RADII.index(15)
_DARKEST_PAIR_COLUMN = 18
_LIGHTEST_PAIR_COLUMN = 22
_PAIR_DIFFERENCE_COLUMN = 26
_DEVIATION_COLUMN = 30

#: The fixed-point value of one 8-bit level.
DESCRIPTOR_SCALE = 64
#: The number of points is this factor times the square root of the tissue area in pixels.
POINT_COUNT_FACTOR = 7
#: A point is dropped as background if its neighborhood has at least this transmittance in every channel.
MIN_BACKGROUND_TRANSMITTANCE = 0.96

# The increments of Roberts's R2 low-discrepancy sequence, as fractions of 2^32.
_R2_X_INCREMENT = 3242174889
_R2_Y_INCREMENT = 2447445414

# The summed-area table has two uint64 words per pixel: count | red << 12 | red^2 << 32, and green | blue << 32.
_RED_WORD = 0
_GREEN_BLUE_WORD = 1
_COUNT_MASK = 0xFFF
_RED_SHIFT = 12
_RED_MASK = 0xFFFFF


@dataclass(frozen=True, eq=False)
class PointDescriptors:
    """Sample points and their descriptors."""

    #: (n,): y << 32 | x in level-0 pixels, ascending.
    positions: NDArray[np.int64]
    #: (n, DESCRIPTOR_LENGTH), in 8-bit levels times DESCRIPTOR_SCALE.
    vectors: NDArray[np.uint16]
    #: The number of pixels that each point represents.
    pixels_per_point: float

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, PointDescriptors)
            and np.array_equal(self.positions, other.positions)
            and np.array_equal(self.vectors, other.vectors)
        )


EMPTY_DESCRIPTORS = PointDescriptors(np.empty(0, np.int64), np.empty((0, DESCRIPTOR_LENGTH), np.uint16), 1.0)


def compute_descriptors(
    rows: UInt8Array, scanned: UInt8Array, region: Region, background: Sequence[float], tissue_area: float
) -> PointDescriptors:
    """Select and describe the sample points in `region`.

    Parameters
    ----------
    rows : (height, 3 * width) uint8 ndarray
        The interleaved RGB pixels of ``region.pad(DESCRIPTOR_RADIUS)``.
    scanned : (height, width) uint8 ndarray
        0 for pixels to ignore.
    region : Region
        In level-0 pixels.
    background : sequence of float
        The background color, from 0 to 255.
    tissue_area : float
        The slide's tissue area in level-0 pixels, which determines the spacing of the points.
    """
    pixels_per_point = max(tissue_area**0.5 / POINT_COUNT_FACTOR, 1.0)
    ys, xs = _select_points(region.x, region.y, region.width, region.height, int(2**32 / pixels_per_point))
    vectors, is_valid = describe_points(rows, scanned, ys, xs, background)
    positions = (ys + region.y) << 32 | (xs + region.x)
    return PointDescriptors(positions[is_valid], vectors[is_valid], pixels_per_point)


def describe_points(
    rows: UInt8Array, scanned: UInt8Array, ys: NDArray[np.int64], xs: NDArray[np.int64], background: Sequence[float]
) -> tuple[NDArray[np.uint16], NDArray[np.bool_]]:
    """Return the descriptors (n, DESCRIPTOR_LENGTH) at `ys` and `xs` (n,) in a region, and which are valid (n,).

    The other parameters are those of `compute_descriptors`.
    """
    background_thresholds = MIN_BACKGROUND_TRANSMITTANCE * DESCRIPTOR_SCALE * np.array(background, np.float64)
    return _describe_points(_compute_summed_area_table(rows, scanned), ys, xs, background_thresholds)


def merge_descriptors(tiles: Sequence[PointDescriptors]) -> PointDescriptors:
    """Concatenate the points of disjoint `tiles` of one slide, and sort them by position."""
    positions = np.concatenate([tile.positions for tile in tiles])
    vectors = np.concatenate([tile.vectors for tile in tiles])
    order = np.argsort(positions)
    return PointDescriptors(positions[order], vectors[order], tiles[0].pixels_per_point)


@kernel
def _select_points(
    left: int, top: int, width: int, height: int, threshold: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Select a fraction `threshold` / 2^32 of the pixels by R2 dithering. Return their y and x (n,) in the region.

    The selection depends only on a pixel's position in the slide, and a higher `threshold` selects a superset.
    """
    indices = np.empty(width * height + 1, np.int32)
    count = 0
    for y in range(height):
        row_phase = (top + y) * _R2_Y_INCREMENT + left * _R2_X_INCREMENT
        for x in range(width):
            # To avoid a branch, write every index, and advance only past the selected ones.
            indices[count] = y * width + x
            phase = (row_phase + x * _R2_X_INCREMENT) & 0xFFFFFFFF
            count += int(phase < threshold)
    ys = np.empty(count, np.int64)
    xs = np.empty(count, np.int64)
    for point in range(count):
        ys[point] = indices[point] // width
        xs[point] = indices[point] % width
    return ys, xs


@kernel
def _compute_summed_area_table(rows: UInt8Array, scanned: UInt8Array) -> NDArray[np.uint64]:
    """Return the packed summed-area table (height + 1, 2 * (width + 1)) of the `scanned` pixels.

    The sums overflow, which cancels in the total of a square. Black pixels are a scanner's padding, and are skipped.
    """
    height, width = scanned.shape
    table = np.empty((height + 1, 2 * width + 2), np.uint64)
    table[0] = 0
    for y in range(height):
        row = rows[y]
        row_scanned = scanned[y]
        previous_sums = table[y]
        current_sums = table[y + 1]
        current_sums[0] = current_sums[1] = np.uint64(0)
        red_word = green_blue_word = np.uint64(0)
        for x in range(width):
            red, green, blue = np.int64(row[3 * x]), np.int64(row[3 * x + 1]), np.int64(row[3 * x + 2])
            if row_scanned[x] and red | green | blue:
                red_word += np.uint64(1 | red << _RED_SHIFT | (red * red) << 32)
                green_blue_word += np.uint64(green | blue << 32)
            red_total = previous_sums[2 * x + 2] + red_word
            green_blue_total = previous_sums[2 * x + 3] + green_blue_word
            current_sums[2 * x + 2] = red_total
            current_sums[2 * x + 3] = green_blue_total
    return table


@kernel
def _sum_square(table: NDArray[np.uint64], y: int, x: int, radius: int, word: int) -> np.int64:
    """Return one packed `word` of the sums over the square that is centered on (x, y)."""
    top = np.uint64(y - radius)
    bottom = np.uint64(y + radius + 1)
    left = np.uint64(2 * (x - radius) + word)
    right = np.uint64(2 * (x + radius + 1) + word)
    return np.int64(table[bottom, right] - table[bottom, left] - table[top, right] + table[top, left])


@kernel
def _compute_mean_red(table: NDArray[np.uint64], y: int, x: int, radius: int, default: np.float32) -> np.float32:
    """Return the fixed-point mean red of a square, or `default` if none of its pixels count."""
    red_word = _sum_square(table, y, x, radius, _RED_WORD)
    if not red_word:
        return default
    return np.float32((red_word >> _RED_SHIFT & _RED_MASK) * DESCRIPTOR_SCALE) / np.float32(red_word & _COUNT_MASK)


@kernel
def _describe_points(
    table: NDArray[np.uint64], ys: NDArray[np.int64], xs: NDArray[np.int64], background_thresholds: NDArray[np.float64]
) -> tuple[NDArray[np.uint16], NDArray[np.bool_]]:
    """Return the descriptors (n, DESCRIPTOR_LENGTH) of the points, and which of them are valid (n,).

    A point is invalid if it is unscanned, or lies in the background or in a fill of one constant color.
    """
    vectors = np.empty((len(ys), DESCRIPTOR_LENGTH), np.uint16)
    is_valid = np.zeros(len(ys), np.bool_)
    for point in range(len(ys)):
        y = ys[point] + DESCRIPTOR_RADIUS
        x = xs[point] + DESCRIPTOR_RADIUS
        vector = vectors[point]
        if not _sum_square(table, y, x, 0, _RED_WORD):
            continue

        for index, radius in enumerate(MEAN_RADII):
            red_word = _sum_square(table, y, x, radius, _RED_WORD)
            green_blue_word = _sum_square(table, y, x, radius, _GREEN_BLUE_WORD)
            scale = DESCRIPTOR_SCALE / (red_word & _COUNT_MASK)
            vector[3 * index] = (red_word >> _RED_SHIFT & _RED_MASK) * scale
            vector[3 * index + 1] = (green_blue_word & 0xFFFFFFFF) * scale
            vector[3 * index + 2] = (green_blue_word >> 32) * scale

        for index, radius in enumerate(DEVIATION_RADII):
            red_word = _sum_square(table, y, x, radius, _RED_WORD)
            count = red_word & _COUNT_MASK
            red_sum = red_word >> _RED_SHIFT & _RED_MASK
            squared_red_sum = red_word >> 32
            scaled_variance = squared_red_sum * count - red_sum * red_sum
            vector[_DEVIATION_COLUMN + index] = np.sqrt(scaled_variance) * DESCRIPTOR_SCALE / count

        has_texture = vector[_DEVIATION_COLUMN + 1] > 0
        is_valid[point] = has_texture and (
            vector[_CONTEXT_COLOR_COLUMN] < background_thresholds[0]
            or vector[_CONTEXT_COLOR_COLUMN + 1] < background_thresholds[1]
            or vector[_CONTEXT_COLOR_COLUMN + 2] < background_thresholds[2]
        )
        if not is_valid[point]:
            continue

        context_red = np.float32(vector[_CONTEXT_COLOR_COLUMN])
        for index, radius in enumerate(RING_RADII):
            axial = 2 * radius + 1
            diagonal = (3 * radius + 2) // 2
            min_pair_sum = np.float32(np.inf)
            max_pair_sum = np.float32(0)
            max_difference = np.float32(0)
            for dy, dx in ((0, axial), (axial, 0), (diagonal, diagonal), (diagonal, -diagonal)):
                red = _compute_mean_red(table, y + dy, x + dx, radius, context_red)
                opposite_red = _compute_mean_red(table, y - dy, x - dx, radius, context_red)
                min_pair_sum = min(min_pair_sum, red + opposite_red)
                max_pair_sum = max(max_pair_sum, red + opposite_red)
                max_difference = max(max_difference, abs(red - opposite_red))
            vector[_DARKEST_PAIR_COLUMN + index] = min_pair_sum / 2
            vector[_LIGHTEST_PAIR_COLUMN + index] = max_pair_sum / 2
            vector[_PAIR_DIFFERENCE_COLUMN + index] = max_difference
    return vectors, is_valid
