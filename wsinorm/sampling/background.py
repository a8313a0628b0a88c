"""Estimation of the background color: the flat, unstained and brightest part of a bright-field image.

Every criterion is a weight that changes gradually, so the result is a continuous function of the image.
Brightness is compared only as a ratio, because the exposure is unknown.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import UInt8Array

#: Red, green and blue, from 0 to 255.
Color = tuple[float, float, float]

#: A pixel's level is the rounded mean of its channels.
LEVEL_COUNT = 256

# In each range, the weight is 0 at the first value and 1 at the second.
#: The darkest channel of pure white, which is either a scanner's fill or an overexposed background.
WHITE_RANGE = (251.0, 255.0)
#: The darkest channel of a background that pure white is part of.
NEARLY_WHITE_RANGE = (241.0, 251.0)
#: A flat pixel's largest difference from its neighbors, as a fraction of its level plus NOISE_OFFSET.
STEP_RANGE = (0.026, 0.012)
NOISE_OFFSET = 60
#: How much less green there is than the mean of red and blue. Hematoxylin and eosin absorb green.
GREEN_DEFICIT_RANGE = (0.14, 0.05)
#: The ratio of the lesser of red and green to the brightest channel.
RED_GREEN_RATIO_RANGE = (0.74, 0.86)
#: The ratio of blue to the brightest channel. It can be lower, because mounting medium turns yellow with age.
BLUE_RATIO_RANGE = (0.4, 0.55)
#: Of all pixels near a level, the fraction that is flat and unstained. Pale tissue is flat only in places.
FLAT_FRACTION_RANGE = (0.03, 0.2)
#: The light in brighter pixels, relative to what `_compute_level_weights` allows.
EXCESS_LIGHT_RANGE = (1.0, 0.2)
#: The level of a background. It must be higher by up to DARK_FIELD_OFFSET if the image is largely black.
LEVEL_RANGE = (35.0, 50.0)
DARK_FIELD_OFFSET = 45
BLACK_FRACTION_RANGE = (0.15, 0.35)
#: The mean weight of the background's pixels.
MEAN_WEIGHT_RANGE = (0.0, 0.6)

#: The color approaches that of the background exponentially, on this scale of the fraction of the image that it covers.
AREA_SCALE = 0.0012
#: Pixels belong to the same background if their levels differ by less than this fraction.
LEVEL_TOLERANCE = 0.035
#: A pure white pixel's weight as evidence against a darker background, relative to any other bright pixel.
WHITE_PIXEL_WEIGHT = 0.0002


def estimate_background(rgb: UInt8Array, scanned: NDArray[np.bool_]) -> tuple[Color, float]:
    """Estimate the background of the thumbnail `rgb` (height, width, 3) from its `scanned` (height, width) pixels.

    Returns
    -------
    color : tuple of float
        From 0 to 255. It fades to pure white as `fraction` approaches 0.
    fraction : float
        The fraction of the scanned pixels that are background, each weighted by the confidence that it is. A pure white
        fill counts only if there is no other background.
    """
    pixel_counts, candidate_sums, white_count = _compute_level_histograms(as_read_only(rgb), scanned)
    total_count = max(int(np.count_nonzero(scanned)), 1)
    level_weights = _compute_level_weights(pixel_counts, candidate_sums[:, 0], white_count)
    background_count, *channel_sums = level_weights @ candidate_sums
    if background_count == 0:
        return (255.0, 255.0, 255.0), round(float(white_count / total_count), 5)
    mean_color = np.array(channel_sums) / background_count

    # A large area must not make up for low weights, because then a small change in them would decide the color.
    mean_weight = level_weights**2 @ candidate_sums[:, 0] / background_count * _compute_color_weight(*mean_color)
    weight_confidence = _compute_ramp(mean_weight, MEAN_WEIGHT_RANGE)
    # Beside pure white, a small flat area is more likely to be fluid on an overexposed background.
    area_fraction = weight_confidence * background_count / (total_count + 4 * white_count)
    confidence = weight_confidence * (1 - np.exp(-area_fraction / AREA_SCALE))
    color = confidence * mean_color + (1 - confidence) * 255

    # Fits use the fraction as their confidence in the color, so it must fade before the color does.
    background_count *= weight_confidence**4
    background_count += white_count * max(1 - confidence, _compute_ramp(color.min(), NEARLY_WHITE_RANGE))
    red, green, blue = color.round(2).tolist()
    return (red, green, blue), round(float(background_count / total_count), 5)


def _compute_level_weights(
    pixel_counts: Float64Array, candidate_counts: Float64Array, white_count: float
) -> Float64Array:
    """Return the confidence that the candidates at each level are background. All arrays are (LEVEL_COUNT,)."""
    is_near, is_darker, excess_light = _create_level_comparisons()
    near_counts = is_near @ candidate_counts + 1e-9
    flatness = np.interp(near_counts / (is_near @ pixel_counts + 1e-6), FLAT_FRACTION_RANGE, (0, 1))

    # A specimen only absorbs light. Around a gray fill, a pool of fluid or the offset of a dark field, there is more.
    light = excess_light @ pixel_counts + excess_light[:, -1] * WHITE_PIXEL_WEIGHT * white_count
    allowed_light = 0.3 * np.minimum(near_counts, is_darker @ pixel_counts) + 0.03 * near_counts
    is_brightest = np.interp(light / allowed_light, EXCESS_LIGHT_RANGE[::-1], (1, 0))

    black_count = float(pixel_counts @ np.interp(np.arange(LEVEL_COUNT), LEVEL_RANGE, (1, 0)))
    offset = DARK_FIELD_OFFSET * _compute_ramp(black_count / max(pixel_counts.sum(), 1), BLACK_FRACTION_RANGE)
    is_lit = np.interp(np.arange(LEVEL_COUNT) - offset, LEVEL_RANGE, (0, 1))
    return np.asarray(flatness * is_brightest * is_lit)


@cache
def _create_level_comparisons() -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return three matrices (LEVEL_COUNT, LEVEL_COUNT) that compare the level of a column with that of a row.

    They are the weights with which it is near and darker, and how much brighter it is in units of LEVEL_TOLERANCE.
    """
    levels = np.arange(LEVEL_COUNT) + float(NOISE_OFFSET)
    differences = (levels / levels[:, None] - 1) / LEVEL_TOLERANCE
    is_near = np.clip(2 - 2 * np.abs(differences), 0, 1)
    is_darker = np.clip(-differences - 1, 0, 1)
    excess_light = np.maximum(differences - 0.5, 0)
    return is_near, is_darker, excess_light


@kernel
def _compute_ramp(value: float, bounds: tuple[float, float]) -> float:
    """Return a weight that goes linearly from 0 at the first of `bounds` to 1 at the second."""
    return min(max((value - bounds[0]) / (bounds[1] - bounds[0]), 0.0), 1.0)


@kernel
def _compute_color_weight(red: float, green: float, blue: float) -> float:
    """Return the confidence, from 0 to 1, that a color is unstained. It does not depend on the exposure."""
    brightest = max(red, green, blue, 1.0)
    weight = _compute_ramp(1 - 2 * green / max(red + blue, 1.0), GREEN_DEFICIT_RANGE)
    weight *= _compute_ramp(min(red, green) / brightest, RED_GREEN_RATIO_RANGE)
    return weight * _compute_ramp(blue / brightest, BLUE_RATIO_RANGE)


@kernel
def _compute_level_histograms(rgb: UInt8Array, scanned: NDArray[np.bool_]) -> tuple[Float64Array, Float64Array, float]:
    """Return two weighted histograms of the scanned pixels' levels, and the number of pure white pixels.

    The first (LEVEL_COUNT,) counts the pixels. The second (LEVEL_COUNT, 4) has the count and the red, green and blue
    sums of the background candidates: the flat and unstained pixels. Both omit pure white and its blurred edge.
    """
    height, width, _ = rgb.shape
    pixel_counts = np.zeros(LEVEL_COUNT)
    candidate_sums = np.zeros((LEVEL_COUNT, 4))
    white_count = 0.0
    for y in range(height):
        for x in range(width):
            if not scanned[y, x]:
                continue
            red, green, blue = np.int64(rgb[y, x, 0]), np.int64(rgb[y, x, 1]), np.int64(rgb[y, x, 2])
            darkest = min(red, green, blue)
            max_step = 0
            max_darkest = darkest
            for row, column in (
                (max(y - 1, 0), x),
                (min(y + 1, height - 1), x),
                (y, max(x - 1, 0)),
                (y, min(x + 1, width - 1)),
            ):
                other_red, other_green, other_blue = rgb[row, column, 0], rgb[row, column, 1], rgb[row, column, 2]
                max_step = max(max_step, abs(other_red - red), abs(other_green - green), abs(other_blue - blue))
                max_darkest = max(max_darkest, np.int64(min(other_red, other_green, other_blue)))

            level = (red + green + blue + 1) // 3
            weight = 1.0
            if max_darkest > WHITE_RANGE[0]:
                white_count += _compute_ramp(float(darkest), WHITE_RANGE)
                weight -= _compute_ramp(float(max_darkest), WHITE_RANGE)
            pixel_counts[level] += weight

            weight *= _compute_ramp(max_step / (level + NOISE_OFFSET), STEP_RANGE)
            if weight > 0:
                weight *= _compute_color_weight(float(red), float(green), float(blue))
                for index, value in enumerate((np.int64(1), red, green, blue)):
                    candidate_sums[level, index] += weight * value
    return pixel_counts, candidate_sums, white_count
