"""The conventions of TIAToolbox and torchstain: their optical density, tissue selection and rounding."""

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array, rgb_to_density
from wsinorm.color.lab import rgb_to_lab
from wsinorm.color.linear import LinearDensityMap
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.weighted_stats import compute_weighted_quantile
from wsinorm.methods.settings import Compatible
from wsinorm.sampling.statistics import PixelStatistics

#: The value of `FitSettings.compatible` for torchstain. True selects TIAToolbox.
TORCHSTAIN = "torchstain"
#: Both tools take this quantile, over all pixels, as a stain's maximum density.
MAX_DENSITY_QUANTILE = 0.99
TORCHSTAIN_WHITE = 240.0
TORCHSTAIN_MIN_DENSITY = 0.15
TIATOOLBOX_MAX_LIGHTNESS = 80.0


def compute_tool_densities(
    statistics: PixelStatistics, tool: Compatible
) -> tuple[Float64Array, Float64Array, NDArray[np.bool_]]:
    """Return the optical densities (n, 3) and weights (n,) of all colors, and the tool's tissue mask (n,)."""
    colors, weights = statistics.all_pixels.get_weighted_colors()
    density = _rgb_to_tool_density(colors, tool)
    if tool == TORCHSTAIN:
        is_tissue = density.min(1) >= TORCHSTAIN_MIN_DENSITY
    else:
        is_tissue = _find_tiatoolbox_tissue(colors, weights)
    if not is_tissue.any():
        # Both tools raise an error here, but pale tissue can still be fitted.
        is_tissue = np.ones_like(is_tissue)
    return density, weights, is_tissue


def create_tool_map(matrix: Float64Array, tool: Compatible) -> ColorFunction:
    """Return the function that multiplies optical density by `matrix` (3, 3). Both tools truncate the result."""
    white = np.full(3, TORCHSTAIN_WHITE if tool == TORCHSTAIN else 255.0)
    channel_values = np.arange(256.0)[:, None].repeat(3, 1)
    return LinearDensityMap(_rgb_to_tool_density(channel_values, tool), matrix, white, rounded=False)


def _rgb_to_tool_density(colors: Float64Array, tool: Compatible) -> Float64Array:
    if tool == TORCHSTAIN:
        return rgb_to_density(colors + 1, TORCHSTAIN_WHITE)
    return rgb_to_density(colors, 255)


def _find_tiatoolbox_tissue(colors: Float64Array, weights: Float64Array) -> NDArray[np.bool_]:
    """Threshold the lightness of `colors` (n, 3), after stretching the 2nd to 98th percentile over the full range."""
    low, high = compute_weighted_quantile(colors.ravel(), np.repeat(weights, 3), [0.02, 0.98])
    stretched = ((colors - low) / max(high - low, 1)).clip(0, 1) * 255
    return rgb_to_lab(stretched)[:, 0] < TIATOOLBOX_MAX_LIGHTNESS
