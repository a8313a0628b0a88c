"""The inputs of the stain classifier: features of each sample point, and a summary of the whole image.

No input depends on the ink mask, the method or the stain set, so every fit of an image recognizes the same stain.
Functions on arrays allow leading batch axes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.sampling.descriptors import (
    COLOR_COLUMNS,
    CONTRAST_COLUMNS,
    DESCRIPTOR_SCALE,
    MEAN_RADII,
    RING_COLUMNS,
)
from wsinorm.sampling.statistics import PixelStatistics
from wsinorm.sampling.tissue_mask import TissueMasks

Float32Array = NDArray[np.float32]

#: Added to a transmittance or a density before a logarithm or a ratio, to suppress the noise near 0.
_EPSILON = 0.05
#: The evidence grows from 0 to 1 with the logarithm of the stained area, between these areas in pixels.
MIN_EVIDENCE_AREA = 2**9
MAX_EVIDENCE_AREA = 2**23
#: The index of the evidence in a summary.
EVIDENCE_INDEX = 0
SUMMARY_LENGTH = 6
POINT_FEATURE_COUNT = 33


class PointMeasurements(NamedTuple):
    """The colors and shapes around n points. A change of dye or of scanner changes `density`, and hardly `shape`."""

    #: (..., 6, 3, n): the optical density in each square of MEAN_RADII.
    density: Float32Array
    #: (..., 15, n): the rings and contrasts of the descriptors, relative to the red density around the point.
    shape: Float32Array


class ClassifierInputs(NamedTuple):
    """The arguments of the network for images of n points each."""

    #: (..., POINT_FEATURE_COUNT, n)
    points: Float32Array
    #: (..., n), summing to 1. Points on the background have little weight.
    weights: Float32Array
    #: (..., SUMMARY_LENGTH)
    summary: Float32Array


def measure_points(vectors: NDArray[np.uint16], white: NDArray[np.floating]) -> PointMeasurements:
    """Convert descriptors (..., n, DESCRIPTOR_LENGTH), given the 8-bit background color `white` (..., 3)."""
    values = np.ascontiguousarray(vectors.mT, np.float32)
    scale = (1 / (DESCRIPTOR_SCALE * white)).astype(np.float32)
    red_scale = scale[..., :1, None]
    colors = values[..., COLOR_COLUMNS, :].reshape(*values.shape[:-2], len(MEAN_RADII), 3, -1)
    transmittance = colors * scale[..., None, :, None]
    density = _transmittance_to_density(transmittance)

    context_index = MEAN_RADII.index(7)
    context_transmittance = transmittance[..., context_index, :1, :] + _EPSILON
    context_density = density[..., context_index, :1, :] + _EPSILON
    ring_density = _transmittance_to_density(values[..., RING_COLUMNS, :] * red_scale) + _EPSILON
    contrasts = values[..., CONTRAST_COLUMNS, :] * red_scale / (context_transmittance * context_density)
    shape = np.concatenate([2 * np.log(ring_density / context_density), np.log(contrasts + _EPSILON) + 1], -2)
    return PointMeasurements(density, shape)


def compute_classifier_inputs(measurements: PointMeasurements, summary: Float32Array) -> ClassifierInputs:
    """Express each density as a depth and two tints, and weight the points by their depth."""
    red, green, blue = np.moveaxis(measurements.density, -2, 0)
    mean_density = (red + green + blue) / 3
    depth = mean_density + _EPSILON
    # Both tints are near 0 for the purple of H&E, and are scaled to a standard deviation of about 1.
    green_tint = 2.5 * (2 * green - red - blue) / depth - 2
    red_blue_tint = 3 * (red - blue) / depth
    points = np.concatenate([np.log(depth) + 1, green_tint, red_blue_tint, measurements.shape], -2)
    weights = mean_density[..., 1, :] / depth[..., 1, :] + 1e-3
    return ClassifierInputs(points, weights / weights.sum(-1, keepdims=True), summary)


def compute_evidence(stained_area: float) -> float:
    """Return the amount of evidence, from 0 to 1, in `stained_area` pixels. A 224-pixel patch has up to 0.47."""
    log_areas = np.log([MIN_EVIDENCE_AREA, MAX_EVIDENCE_AREA])
    return float(np.interp(np.log(stained_area + 1), log_areas, (0, 1)))


def compute_summary(statistics: PixelStatistics, masks: TissueMasks) -> Float32Array:
    """Return the evidence, the fraction of black pixels, and the visibility and color of the background."""
    black_count = 0
    pixel_count = 0
    for histogram in (statistics.tissue, statistics.masked, statistics.background):
        pixel_count += histogram.pixel_count
        if len(histogram.bin_indices) and histogram.bin_indices[0] == 0:
            black_count += histogram.sums[0, 0]
    black_fraction = black_count / max(pixel_count, 1)
    background_visibility = min(masks.background_fraction / 0.02, 1)
    background_density = np.log(255 / np.array(masks.background))
    summary = [compute_evidence(masks.stained_area), black_fraction, background_visibility, *background_density]
    return np.array(summary, np.float32)


def _transmittance_to_density(transmittance: Float32Array) -> Float32Array:
    """Return finite, non-negative optical densities of the same shape."""
    return np.asarray(np.log((1 + _EPSILON) / (np.minimum(transmittance, 1) + _EPSILON)), np.float32)
