"""Detection of marks on a slide: pen, margin ink, coverslip edges and folds.

A mark has a color that no stain has, or adds more optical density to the tissue than any structure does. Tissue that
is merely unusual, such as blood, mucin or a lymph node, is not a mark.

Unless stated otherwise, arrays have one element per cell of a grid over the thumbnail, as (rows, columns), and
densities are (3, rows, columns).
"""

from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.density import Float64Array, compute_density_table, normalize_rows
from wsinorm.color.pixels import UInt8Array
from wsinorm.sampling.background import Color

BoolArray = NDArray[np.bool_]

#: The thumbnail is analyzed in square cells of at least this many level-0 pixels.
MIN_CELL_SIZE = 8
MAX_CELL_COUNT = 1 << 16

#: The densities at which blue or green, black and red ink score 1: in the red, the palest and the green channel.
INK_DENSITIES = (0.5, 1.0, 1.1)
#: The same for the density that ink adds to typical tissue.
ADDED_INK_DENSITIES = (1.0, 1.2, 1.3)
#: A fold scores 1 at this multiple of the typical tissue's density, and at this mean density.
FOLD_DENSITY_RATIO = 2.0
FOLD_DENSITY = 1.0
#: The largest angle between the densities of a fold and of typical tissue.
MAX_FOLD_DEGREES = 8
#: A mark is a connected area that scores above this, and has a core that scores above 1.
MIN_EDGE_SCORE = 0.6
#: In cells.
MIN_CORE_AREA = 4
#: Unless it has a score above CERTAIN_SCORE, a mark is longer than a clump of red cells or DAB. In cells.
MIN_MARK_LENGTH = 12
CERTAIN_SCORE = 2
#: In cells. A mark extends this far over dense tissue of any hue.
MAX_GAP_RADIUS = 3
#: The square of a fold's length, divided by its area.
MIN_FOLD_ASPECT_RATIO = 4
#: Pen on the coverslip is out of focus: its texture is below this fraction of its density.
MAX_PEN_TEXTURE = 0.05
#: A lossily compressed black fill has at least this density, which is that of an 8-bit value of 4.
BLACK_FILL_DENSITY = 4.1


class Marks(NamedTuple):
    """The marks in a thumbnail."""

    #: (height, width), like the thumbnail.
    mask: BoolArray
    #: The fraction of the stained area that is a mark. A scanner's black fill is in `mask`, but does not count.
    marked_fraction: float
    #: The fraction of the section that lies under a mark. A mark on the background does not count.
    covered_fraction: float


def detect_marks(rgb: UInt8Array, stained: BoolArray, background: Color, step: int) -> Marks:
    """Find the marks in a thumbnail.

    Parameters
    ----------
    rgb : (height, width, 3) uint8 ndarray
    stained : (height, width) bool ndarray
        The pixels that are darker than the background.
    background : tuple of float
        The background color, from 0 to 255.
    step : int
        Level-0 pixels per thumbnail pixel.
    """
    cell_size = max(MIN_CELL_SIZE // step, isqrt(stained.size // MAX_CELL_COUNT), 1)
    features = _compute_cell_features(as_read_only(rgb), stained, compute_density_table(background), cell_size)
    is_stained = features[4] > 0.5
    density = features[:3] * is_stained
    is_textured = features[3] > MAX_PEN_TEXTURE * density[1]

    ink_scores = _score_ink(density, INK_DENSITIES)
    is_tissue = is_stained & (ink_scores < MIN_EDGE_SCORE)
    typical_density = np.median(density[:, is_tissue], axis=1) if is_tissue.any() else np.zeros(3)
    is_dye = _detect_green_dye(density, is_textured, is_tissue, typical_density)
    added_density = density - typical_density[:, None, None]
    ink_scores = np.maximum(ink_scores, _score_ink(added_density, ADDED_INK_DENSITIES))
    # A dye is an edge without a core, so that the smooth parts of a stained area are not separate marks.
    marks = _select_marks(np.where(is_dye, np.minimum(ink_scores, 1), ink_scores), min_aspect_ratio=0)
    marks |= _select_marks(_score_folds(density, typical_density), MIN_FOLD_ASPECT_RATIO)

    if not marks.any():
        return Marks(np.zeros_like(stained), 0.0, 0.0)
    # Over nuclei, ink loses its hue but not its density.
    is_dense = added_density.max(0) > min(ADDED_INK_DENSITIES)
    for _ in range(MAX_GAP_RADIUS):
        marks |= is_dense & (_sum_neighborhoods(marks) > 0)
    padded_marks = _sum_neighborhoods(marks) > 0
    mask = padded_marks.repeat(cell_size, 0).repeat(cell_size, 1)[: len(stained), : stained.shape[1]]
    is_visible = is_stained & (density.min(0) < BLACK_FILL_DENSITY)
    marked_fraction = _compute_fraction(padded_marks, is_visible)
    covered_fraction = _compute_covered_fraction(padded_marks & is_visible, is_visible & ~padded_marks)
    return Marks(mask, marked_fraction, covered_fraction)


def _is_blue_or_green(density: Float64Array) -> BoolArray:
    """Return which cells have a hue between blue and green that hematoxylin does not have."""
    red, green, blue = density
    # As some scanners record it, hematoxylin has a red density of up to 1.5 times its green density.
    return (red > 1.3 * green) & ((blue > 0.6 * green) | (red > 1.6 * green))


def _score_ink(density: Float64Array, ink_densities: tuple[float, float, float]) -> Float64Array:
    """Return the density of the cells with the hue of an ink, relative to `ink_densities`. Other cells score 0."""
    red, green, blue = density
    palest = density.min(0)
    # Dense DAB is nearly gray, but absorbs more blue than red.
    is_gray = (palest > 0.8 * density.max(0)) & (blue < 1.1 * red)
    # Blood absorbs less blue than green, and DAB absorbs more red.
    is_red = (blue > 0.85 * green) & (red < 0.3 * green)
    blue_green_density, black_density, red_density = ink_densities
    scores = np.where(_is_blue_or_green(density), red / blue_green_density, 0)
    scores = np.where(is_gray, palest / black_density, scores)
    return np.where(is_red, green / red_density, scores)


def _score_folds(density: Float64Array, typical_density: Float64Array) -> Float64Array:
    """Return the scores of the cells that have the hue of `typical_density` (3,), if that is pink or purple."""
    red, green, blue = typical_density
    if green <= max(red, blue):
        return np.zeros(density.shape[1:])
    # Average over the nuclei and the gaps between them.
    smooth_density = _sum_neighborhoods(density) / 9
    projections = np.tensordot(normalize_rows(typical_density), smooth_density, 1)
    has_same_hue = projections > np.cos(np.radians(MAX_FOLD_DEGREES)) * np.linalg.norm(smooth_density, axis=0)
    fold_density = max(FOLD_DENSITY_RATIO * float(typical_density.mean()), FOLD_DENSITY)
    return np.where(has_same_hue, smooth_density.mean(0) / fold_density, 0)


def _detect_green_dye(
    density: Float64Array, is_textured: BoolArray, is_tissue: BoolArray, typical_density: Float64Array
) -> BoolArray:
    """Return the cells whose blue or green color is a stain, such as a trichrome's."""
    is_blue_green = _is_blue_or_green(density)
    is_dye = is_blue_green & is_textured
    # Ink on tissue is textured too, but it can only add to the tissue's density, and it covers less than half.
    if np.count_nonzero(is_dye) < np.count_nonzero(is_tissue):
        is_dye &= density[1] < typical_density[1]
    if not is_dye.any():
        return is_dye
    return is_blue_green & (2 * _sum_neighborhoods(is_dye) > _sum_neighborhoods(is_blue_green))


def _select_marks(scores: Float64Array, min_aspect_ratio: float) -> BoolArray:
    """Return the connected areas of high `scores` that have the size and shape of a mark."""
    is_core = scores > 1
    if np.count_nonzero(is_core) < MIN_CORE_AREA:
        return np.zeros_like(is_core)
    is_candidate = scores > MIN_EDGE_SCORE
    is_candidate &= _sum_neighborhoods(is_candidate) >= 4
    is_core &= is_candidate
    if np.count_nonzero(is_core) < MIN_CORE_AREA:
        return np.zeros_like(is_core)

    from scipy import ndimage  # Importing it would add a fifth to the time of a small slide without marks.

    labels, label_count = ndimage.label(is_candidate)
    areas = np.bincount(labels.ravel())
    core_areas = np.bincount(labels[is_core], minlength=label_count + 1)
    certain_areas = np.bincount(labels[is_core & (scores > CERTAIN_SCORE)], minlength=label_count + 1)
    lengths = np.zeros(label_count + 1)
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        lengths[label] = np.hypot(rows.stop - rows.start, columns.stop - columns.start)
    is_mark = core_areas >= np.maximum(MIN_CORE_AREA, areas / 3)
    is_mark &= (lengths >= MIN_MARK_LENGTH) | (certain_areas > 0)
    is_mark &= lengths**2 >= min_aspect_ratio * areas
    return np.asarray(is_mark[labels])


def _compute_covered_fraction(marks: BoolArray, is_tissue: BoolArray) -> float:
    """Return the fraction of the section under `marks`. Each counts by the fraction of its outline that is tissue."""
    from scipy import ndimage

    labels, label_count = ndimage.label(marks)
    outline_labels = ndimage.maximum_filter(labels, 5) * ~marks
    outline_lengths = np.bincount(outline_labels.ravel(), minlength=label_count + 1)[1:]
    tissue_lengths = np.bincount(outline_labels[is_tissue], minlength=label_count + 1)[1:]
    areas = np.bincount(labels.ravel())[1:]
    covered_area = float(areas @ (tissue_lengths / np.maximum(outline_lengths, 1)))
    return covered_area / max(covered_area + int(is_tissue.sum()), 1)


def _compute_fraction(selected: BoolArray, cells: BoolArray) -> float:
    """Return the fraction of `cells` that are `selected`, or 0 if there are none."""
    return int(np.count_nonzero(selected & cells)) / max(int(np.count_nonzero(cells)), 1)


def _sum_neighborhoods(values: BoolArray | Float64Array) -> Float64Array:
    """Return the sum of each 3 x 3 neighborhood of `values` (..., rows, columns), with edge padding."""
    sums = values.astype(np.float64)
    for _ in range(2):
        padded = np.concatenate([sums[..., :1], sums, sums[..., -1:]], -1)
        sums = (padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]).swapaxes(-1, -2)
    return sums


@kernel
def _compute_cell_features(
    rgb: UInt8Array, stained: BoolArray, density_table: Float64Array, cell_size: int
) -> Float64Array:
    """Return the features (5, rows, columns) of the cells of `rgb` (height, width, 3).

    They are the mean red, green and blue density and the mean texture of the `stained` pixels, and their fraction.
    Texture is the second derivative of the density in the smoother of two directions, so a stroke's edge has little.
    """
    height, width = stained.shape
    features = np.zeros((5, (height + cell_size - 1) // cell_size, (width + cell_size - 1) // cell_size))
    for row in range(features.shape[1]):
        for column in range(features.shape[2]):
            red_sum = green_sum = blue_sum = horizontal_sum = vertical_sum = 0.0
            stained_count = pixel_count = 0.0
            for y in range(row * cell_size, min(row * cell_size + cell_size, height)):
                for x in range(column * cell_size, min(column * cell_size + cell_size, width)):
                    pixel_count += 1
                    if stained[y, x]:
                        green = density_table[rgb[y, x, 1], 1]
                        red_sum += density_table[rgb[y, x, 0], 0]
                        green_sum += green
                        blue_sum += density_table[rgb[y, x, 2], 2]
                        left = density_table[rgb[y, max(x - 1, 0), 1], 1]
                        right = density_table[rgb[y, min(x + 1, width - 1), 1], 1]
                        above = density_table[rgb[max(y - 1, 0), x, 1], 1]
                        below = density_table[rgb[min(y + 1, height - 1), x, 1], 1]
                        horizontal_sum += abs(green - (left + right) / 2)
                        vertical_sum += abs(green - (above + below) / 2)
                        stained_count += 1
            for feature, total in enumerate((red_sum, green_sum, blue_sum, min(horizontal_sum, vertical_sum))):
                features[feature, row, column] = total / max(stained_count, 1)
            features[4, row, column] = stained_count / pixel_count
    return features
