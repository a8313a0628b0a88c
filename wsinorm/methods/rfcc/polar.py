"""The default method's two color spaces, both derived from optical density.

Opponent coordinates are depth (a weighted mean density) and two chroma axes. Polar coordinates are tone, saturation
and hue, in which a larger amount of the same stains changes only the tone. Colors are columns: (..., 3, n).
"""

from types import ModuleType

import numpy as np

from wsinorm.color.density import Float64Array
from wsinorm.methods.rfcc.weights import Array, ModelConstants

#: Indices of the opponent coordinates. Chroma is the excess of green density, and red minus blue density.
DEPTH = np.s_[..., 0, :]
GREEN_CHROMA = np.s_[..., 1, :]
RED_BLUE_CHROMA = np.s_[..., 2, :]
#: Indices of the polar coordinates. Tone and saturation are logarithms. Hue is in radians: eosin is near -0.3, and
#: hematoxylin near 0.9.
TONE = np.s_[..., 0, :]
SATURATION = np.s_[..., 1, :]
HUE = np.s_[..., 2, :]

_SQRT_3 = 3**0.5
#: The lower bound of depth and saturation, which keeps the logarithms of background and grays finite.
_EPSILON = 1e-3


def transmittance_to_opponent(transmittance: Array, constants: ModelConstants, xp: ModuleType = np) -> Array:
    """Convert fractions of the background color (..., 3, n) to opponent coordinates (..., 3, n)."""
    density = xp.log((1 + constants.flare) / (transmittance + constants.flare))
    red = density[..., 0, :]
    green = density[..., 1, :]
    blue = density[..., 2, :]
    depth = _compute_depth(red, green, blue, constants)
    return xp.stack([depth, green - (red + blue) / 2, (red - blue) * (_SQRT_3 / 2)], -2)


def opponent_to_transmittance(opponent: Array, constants: ModelConstants, xp: ModuleType = np) -> Array:
    """Convert opponent coordinates (..., 3, n) to fractions of the background color (..., 3, n)."""
    green_offset = opponent[GREEN_CHROMA]
    red_offset = opponent[RED_BLUE_CHROMA] / _SQRT_3
    log_gray = _compute_depth(red_offset, green_offset, -red_offset, constants) - opponent[DEPTH]
    negative_density = xp.stack([log_gray - red_offset, log_gray - green_offset, log_gray + red_offset], -2)
    return (1 + constants.flare) * xp.exp(negative_density) - constants.flare


def opponent_to_polar(opponent: Array, xp: ModuleType = np) -> Array:
    """Convert opponent coordinates (..., 3, n) to polar coordinates (..., 3, n)."""
    depth = opponent[DEPTH].clip(_EPSILON, None)
    x = opponent[GREEN_CHROMA]
    y = opponent[RED_BLUE_CHROMA]
    saturation = xp.log((x * x + y * y) / (depth * depth) + _EPSILON**2) / 2
    return xp.stack([xp.log(depth), saturation, xp.arctan2(y, x + 1e-9)], -2)


def polar_to_opponent(polar: Array, xp: ModuleType = np) -> Array:
    """Convert polar coordinates (..., 3, n) to opponent coordinates (..., 3, n)."""
    chroma = xp.exp(polar[TONE] + polar[SATURATION])
    return xp.stack([xp.exp(polar[TONE]), chroma * xp.cos(polar[HUE]), chroma * xp.sin(polar[HUE])], -2)


def rgb_to_polar(rgb: Float64Array, white: Float64Array, constants: ModelConstants) -> Float64Array:
    """Convert RGB rows (n, 3), on the scale of `white` (3,), to polar columns (3, n)."""
    return opponent_to_polar(transmittance_to_opponent((rgb / white).T, constants))


def polar_to_rgb(polar: Float64Array, white: Float64Array, constants: ModelConstants) -> Float64Array:
    """Convert polar columns (3, n) to unclipped RGB rows (n, 3), on the scale of `white` (3,)."""
    return opponent_to_transmittance(polar_to_opponent(polar), constants).T * white


def _compute_depth(red: Array, green: Array, blue: Array, constants: ModelConstants) -> Array:
    weighted_sum = constants.red_weight * red + green + constants.blue_weight * blue
    return weighted_sum / (constants.red_weight + 1 + constants.blue_weight)
