"""The common part of the deconvolution methods, which differ only in how they estimate stain vectors.

Each stain's density is scaled so that a high percentile matches the reference's, and is rendered with the reference's
vector. The residual that the stains do not explain, such as red cells, pigment and ink, is preserved.
"""

from collections.abc import Callable
from functools import partial
from typing import override

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import (
    Float64Array,
    compute_density_table,
    compute_min_stain_angle,
    compute_unmixing_matrix,
    normalize_rows,
    rgb_to_density,
)
from wsinorm.color.linear import LinearDensityMap
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.pixels import UInt8Array
from wsinorm.color.stains import find_stain_order
from wsinorm.color.weighted_stats import compute_weighted_mean, compute_weighted_quantile
from wsinorm.errors import InvalidArgumentError
from wsinorm.methods.baselines import compatible
from wsinorm.methods.interface import Method
from wsinorm.methods.passthrough import create_passthrough, replace_dab_gains
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import MAX_DENSITIES, MAX_GAIN, TINTS
from wsinorm.methods.settings import check_stain_vectors
from wsinorm.sampling.statistics import PixelStatistics

#: Maps optical densities (n, 3), their weights (n,) and the expected stains (k, 3) to stains (k, 3) in any order.
type StainEstimator = Callable[[Float64Array, Float64Array, Float64Array], Float64Array]

MAX_COLOR_COUNT = 2048
#: The other tools' 99th percentile follows a slide's few darkest objects, and agrees less well between labs.
MAX_DENSITY_QUANTILE = 0.95
#: A stain with a lower maximum density is noise.
MIN_PRESENT_DENSITY = 0.03
#: Between stain vectors at a smaller angle, unmixing amplifies noise into color.
PARALLEL_DEGREES = 5.0


def create_deconvolution_method(estimate: StainEstimator) -> Method:
    """Return the method that estimates its stain vectors with `estimate`."""
    return Method(partial(fit_deconvolution, estimate), create_deconvolution_map, compute_gains, _get_stain_strengths)


def fit_deconvolution(estimate: StainEstimator, statistics: PixelStatistics, base: Profile) -> Profile:
    """Fit the stain vectors, and the parameters "max_densities" and "tints"."""
    tool = base.fitted_with.compatible
    if tool:
        density, weights, is_tissue = compatible.compute_tool_densities(statistics, tool)
        stains = _estimate_ordered_stains(estimate, density[is_tissue], weights[is_tissue], base)
        profile = base.updated(stains=stains) if _is_valid(stains) else base.updated(flags=["parallel-stains"])
        concentrations = density @ compute_unmixing_matrix(profile.stains)
        max_densities = compute_weighted_quantile(concentrations, weights, compatible.MAX_DENSITY_QUANTILE)
    else:
        density, weights = compute_fit_densities(statistics, base)
        profile = fit_stain_vectors(estimate, density, weights, base)
        concentrations = density @ compute_unmixing_matrix(profile.stains)
        # Tissue outside the stains' cone has negative concentrations, which a gain amplifies too.
        max_densities = compute_weighted_quantile(np.abs(concentrations), weights, MAX_DENSITY_QUANTILE)
    parameters = {
        "max_densities": max_densities.clip(MAX_DENSITIES.minimum, MAX_DENSITIES.maximum),
        "tints": compute_tints(density, weights, profile.stains),
    }
    return profile.updated(parameters=parameters)


def get_fit_colors(statistics: PixelStatistics, base: Profile) -> tuple[Float64Array, Float64Array]:
    """Return RGB colors (n, 3) and their weights (n,): of all pixels with `compatible`, and otherwise of tissue."""
    if base.fitted_with.compatible:
        return statistics.all_pixels.get_weighted_colors()
    return statistics.tissue.get_weighted_colors(MAX_COLOR_COUNT)


def compute_fit_densities(statistics: PixelStatistics, base: Profile) -> tuple[Float64Array, Float64Array]:
    """Return the optical densities (n, 3) and weights (n,) of `get_fit_colors`."""
    colors, weights = get_fit_colors(statistics, base)
    return rgb_to_density(colors, base.white), weights


def fit_stain_vectors(estimate: StainEstimator, density: Float64Array, weights: Float64Array, base: Profile) -> Profile:
    """Return `base` with the stains of optical densities (n, 3). Absent or parallel stains keep the expected vector."""
    if base.fitted_with.given_stains is not None:
        return base
    if "one-stain" in base.flags:
        stains = _replace_present_stain(base.stains, density, weights)
    else:
        stains = _estimate_ordered_stains(estimate, density, weights, base)
    if stains.min() < 0:
        # Noise around the background color can have any direction, but no stain emits light.
        stains = normalize_rows(np.maximum(stains, 0))
    if compute_min_stain_angle(stains) >= PARALLEL_DEGREES:
        return base.updated(stains=stains)
    return base.updated(flags=["parallel-stains"])


def _replace_present_stain(expected: Float64Array, density: Float64Array, weights: Float64Array) -> Float64Array:
    """Return `expected` (k, 3) with the most similar row replaced by the mean direction of `density` (n, 3)."""
    direction = normalize_rows(compute_weighted_mean(density, weights))
    # Compare the red fraction, not the angle: scanners record eosin with so much blue that it is as near hematoxylin.
    red_fractions = expected[:, 0] / expected.sum(1)
    index = np.argmin(np.abs(red_fractions - direction[0] / direction.sum()))
    stains = expected.copy()
    stains[index] = direction
    return stains


def _is_valid(stains: Float64Array) -> bool:
    """Return whether a profile with `stains` could be loaded again. The other tools use any estimate."""
    try:
        check_stain_vectors(stains)
    except InvalidArgumentError:
        return False
    return True


def _estimate_ordered_stains(
    estimate: StainEstimator, density: Float64Array, weights: Float64Array, base: Profile
) -> Float64Array:
    if base.fitted_with.given_stains is not None:
        return base.stains
    stains = estimate(density, weights, base.stains)
    return stains[find_stain_order(stains, base.stains if base.fitted_with.stain_set else None)]


def compute_tints(density: Float64Array, weights: Float64Array, stains: Float64Array) -> Float64Array:
    """Return the mean residual optical density (k, 3) per unit of each stain, by ridge regression.

    This part of the residual is due to the staining, so it is replaced by the reference's. Only the rest is preserved.
    """
    concentrations = density @ compute_unmixing_matrix(stains)
    residual = density - concentrations @ stains
    weighted = concentrations.T * (weights / weights.sum())
    tints = np.linalg.solve(weighted @ concentrations + 1e-4 * np.eye(len(stains)), weighted @ residual)
    return tints.clip(TINTS.minimum, TINTS.maximum)


def get_tinted_stains(profile: Profile) -> Float64Array:
    """Return the stain vectors plus their tints, as (k, 3)."""
    return profile.stains + profile.parameters["tints"]


def compute_gains(source: Profile, reference: Profile) -> Float64Array:
    """Return the factor (k,) on each stain's density. With `compatible` it is the plain ratio of the maxima."""
    ratios = reference.parameters["max_densities"] / source.parameters["max_densities"]
    if source.fitted_with.compatible:
        return ratios
    gains = replace_dab_gains(ratios.clip(1 / MAX_GAIN, MAX_GAIN), source, reference)
    return np.where(_find_present_stains(source) & _find_present_stains(reference), gains, 1)


def _get_stain_strengths(profile: Profile) -> Float64Array:
    return np.where(_find_present_stains(profile), profile.parameters["max_densities"], 0.0)


def _find_present_stains(profile: Profile) -> NDArray[np.bool_]:
    max_densities = profile.parameters["max_densities"]
    if "one-stain" not in profile.flags:
        return max_densities >= MIN_PRESENT_DENSITY
    if len(max_densities) == 2:
        return max_densities == max_densities.max()
    # A single stain cannot be identified reliably among three.
    return np.zeros(len(max_densities), np.bool_)


def compute_density_change(source: Profile, reference: Profile, gains: Float64Array) -> Float64Array:
    """Return the optical density (k, 3) that is added to a pixel per unit of each stain, given `gains` (k,)."""
    change = gains[:, None] * get_tinted_stains(reference) - get_tinted_stains(source)
    is_in_both = _find_present_stains(source) & _find_present_stains(reference)
    return np.where(is_in_both[:, None], change, 0.0)


def create_deconvolution_map(source: Profile, reference: Profile) -> ColorFunction:
    """Return the function that scales each stain's density and renders it with the reference's vector."""
    unmixing_matrix = compute_unmixing_matrix(source.stains)
    gains = compute_gains(source, reference)
    tool = source.fitted_with.compatible
    if tool:
        return compatible.create_tool_map(unmixing_matrix @ (gains[:, None] * reference.stains), tool)
    matrix = np.eye(3) + unmixing_matrix @ compute_density_change(source, reference, gains)
    return _TissueOnlyMap(matrix, source, reference)


class _TissueOnlyMap(LinearDensityMap):
    """A linear map of optical density that passes background and ink through."""

    def __init__(self, matrix: Float64Array, source: Profile, reference: Profile) -> None:
        super().__init__(compute_density_table(source.white), matrix, reference.white)
        self._apply_passthrough = create_passthrough(source, reference)

    @override
    def __call__(self, colors: UInt8Array) -> UInt8Array:
        return self._apply_passthrough(colors, super().__call__(colors))


def is_stain_missing(source: Profile, reference: Profile) -> bool:
    """Return whether either profile has only one stain."""
    return "one-stain" in source.flags or "one-stain" in reference.flags


def create_white_balance(source: Profile, reference: Profile) -> ColorFunction:
    """Return the function that only balances the background.

    If a stain is missing, this is the only safe map for a method whose statistics mix the stains.
    """
    return LinearDensityMap(compute_density_table(source.white), np.eye(3), reference.white)
