"""Nonlinear mapping (Khan et al. 2014): classify pixels, deconvolve, and map each stain through a spline."""

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import kernel
from wsinorm.color.density import (
    Float64Array,
    compute_angle_degrees,
    compute_unmixing_matrix,
    create_density_projection,
    normalize_rows,
)
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.pixels import UInt8Array
from wsinorm.color.weighted_stats import compute_otsu_threshold, compute_weighted_mean, compute_weighted_quantile
from wsinorm.methods.baselines.deconvolution import (
    compute_fit_densities,
    compute_tints,
    create_white_balance,
    fit_stain_vectors,
    get_tinted_stains,
    is_stain_missing,
)
from wsinorm.methods.interface import Method
from wsinorm.methods.passthrough import create_passthrough
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import LANDMARKS, MAX_GAIN
from wsinorm.sampling.statistics import PixelStatistics

SEGMENT_COUNT = 64
#: The weight of the spline's curvature penalty.
STIFFNESS = 0.003
#: Below about this optical density, a pixel's color does not identify its stain.
FAINT_DENSITY = 0.3
#: Class means are mixtures. At a smaller angle they are moved apart, or unmixing would amplify noise.
MIN_ANGLE_DEGREES = 6.0


def classify_colors(density: Float64Array, weights: Float64Array, expected: Float64Array) -> list[NDArray[np.bool_]]:
    """Return a mask (n,) of optical densities (n, 3) for each of the two stains. Neither mask is empty.

    Otsu's threshold on the first stain's fraction replaces the paper's trained classifier.
    """
    norms = np.linalg.norm(density, axis=1)
    fractions = density @ compute_unmixing_matrix(expected)[:, 0] / (norms + FAINT_DENSITY)
    threshold = compute_otsu_threshold(fractions, weights * norms)
    return [fractions >= min(threshold, fractions.max()), fractions <= max(threshold, fractions.min())]


def estimate_stains(density: Float64Array, weights: Float64Array, expected: Float64Array) -> Float64Array:
    """Return the unit mean optical density of each class, as (2, 3)."""
    masks = classify_colors(density, weights, expected)
    stains = normalize_rows([compute_weighted_mean(density[mask], weights[mask]) for mask in masks])
    center = stains.mean(axis=0)
    angle_degrees = float(compute_angle_degrees(stains[0], stains[1]))
    expansion = max(MIN_ANGLE_DEGREES / max(angle_degrees, 1), 1)
    return normalize_rows(center + (stains - center) * expansion)


def fit_landmarks(statistics: PixelStatistics, base: Profile) -> Profile:
    """Fit the stain vectors, and the parameters "landmarks" and "tints"."""
    density, weights = compute_fit_densities(statistics, base)
    profile = fit_stain_vectors(estimate_stains, density, weights, base)
    concentrations = density @ compute_unmixing_matrix(profile.stains)
    landmarks = np.empty((2, 2, 3))
    for class_index, mask in enumerate(classify_colors(density, weights, base.stains)):
        low, high = compute_weighted_quantile(concentrations[mask], weights[mask], [0.05, 0.95])
        mean = compute_weighted_mean(concentrations[mask], weights[mask])
        landmarks[:, class_index] = np.stack([low, mean, high], axis=1)
    parameters = {
        "landmarks": landmarks.clip(LANDMARKS.minimum, LANDMARKS.maximum),
        "tints": compute_tints(density, weights, profile.stains),
    }
    return profile.updated(parameters=parameters)


def fit_spline(source: Float64Array, reference: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Fit an increasing smoothing spline through the origin that maps landmarks `source` (m,) near `reference` (m,).

    Return its nodes x and y, each (SEGMENT_COUNT + 1,), in optical density.
    """
    extent = max(np.abs(source).max(), 0.01)
    x = np.linspace(-extent, extent, SEGMENT_COUNT + 1)
    step = 2 * extent / SEGMENT_COUNT
    # The unknowns are the segments' slopes. A landmark's value is their integral from 0 to the landmark.
    design = source[:, None].clip(x[:-1], x[1:]) - np.clip(0, x[:-1], x[1:])
    slope_differences = np.diff(np.eye(SEGMENT_COUNT), axis=0)
    penalty = STIFFNESS * extent**2 * SEGMENT_COUNT * slope_differences.T @ slope_differences
    normal_matrix = design.T @ design + penalty + 1e-9 * np.eye(SEGMENT_COUNT)
    slopes = 1 + np.linalg.solve(normal_matrix, design.T @ (reference - source))
    slopes = slopes.clip(1 / MAX_GAIN, MAX_GAIN)
    y = np.concatenate([[0], np.cumsum(slopes * step)])
    return x, y - y[SEGMENT_COUNT // 2]


def create_spline_map(source: Profile, reference: Profile) -> ColorFunction:
    """Return the function that maps each stain's density through its spline, and preserves the residual."""
    if is_stain_missing(source, reference):
        return create_white_balance(source, reference)
    unmixing_matrix = compute_unmixing_matrix(source.stains)
    residual_matrix = np.eye(3) - unmixing_matrix @ get_tinted_stains(source)
    decompose = create_density_projection(source.white, np.hstack([unmixing_matrix, residual_matrix]))
    landmark_pairs = zip(source.parameters["landmarks"], reference.parameters["landmarks"], strict=True)
    splines = np.array([fit_spline(inputs.ravel(), outputs.ravel()) for inputs, outputs in landmark_pairs])
    reference_stains = get_tinted_stains(reference)
    apply_passthrough = create_passthrough(source, reference)

    def map_colors(colors: UInt8Array) -> UInt8Array:
        normalized = _render_colors(decompose(colors), splines, reference_stains, reference.white)
        return apply_passthrough(colors, normalized)

    return map_colors


@kernel
def _evaluate_spline(x: Float64Array, y: Float64Array, value: float) -> float:
    """Interpolate the nodes linearly at `value`, and extrapolate with a slope of 1."""
    clamped = min(max(value, x[0]), x[SEGMENT_COUNT])
    position = (clamped - x[0]) / (x[1] - x[0])
    node = min(int(position), SEGMENT_COUNT - 1)
    return y[node] + (position - node) * (y[node + 1] - y[node]) + value - clamped


@kernel
def _render_colors(
    components: Float64Array, splines: Float64Array, stains: Float64Array, white: Float64Array
) -> UInt8Array:
    """Return RGB (n, 3) for `components` (n, 5): two stain densities, and then the residual optical density."""
    rgb = np.empty((len(components), 3), np.uint8)
    first_x, first_y = splines[0, 0], splines[0, 1]
    second_x, second_y = splines[1, 0], splines[1, 1]
    for index in range(len(components)):
        first = _evaluate_spline(first_x, first_y, components[index, 0])
        second = _evaluate_spline(second_x, second_y, components[index, 1])
        for channel in range(3):
            density = first * stains[0, channel] + second * stains[1, channel] + components[index, 2 + channel]
            rgb[index, channel] = int(min(white[channel] * np.exp(-density) + 0.5, 255.0))
    return rgb


METHOD = Method(fit_landmarks, create_spline_map)
