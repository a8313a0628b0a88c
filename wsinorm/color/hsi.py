"""The HSI color space. Hue is in radians, from red through green. Saturation is 1 - min / mean."""

import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array

HUE_BIN_COUNT = 360
#: In radians. Bin k is centered on k degrees.
HUE_BIN_CENTERS = np.radians(np.arange(HUE_BIN_COUNT, dtype=np.float64))


def rgb_to_hsi(rgb: Any, xp: ModuleType = np) -> tuple[Any, Any, Any]:
    """Return the hue, saturation and intensity (...) of floating-point `rgb` (..., 3) on any scale.

    `xp` is the namespace of the arrays: NumPy or PyTorch.
    """
    red, green, blue = rgb[..., 0], rgb[..., 1], rgb[..., 2]
    intensity = (red + green + blue) / 3
    hue = xp.arctan2(math.sqrt(3) * (green - blue), 2 * red - green - blue) % (2 * math.pi)
    saturation = 1 - xp.minimum(xp.minimum(red, green), blue) / intensity.clip(1e-12, None)
    return hue, saturation, intensity


def hsi_to_rgb(hue: Float64Array, saturation: Float64Array, intensity: Float64Array) -> Float64Array:
    """Return the colors (n, 3), on the scale of `intensity`, for three arrays of shape (n,)."""
    cosines = np.cos(hue[:, None] - np.radians([0, 120, 240]))
    return intensity[:, None] * (1 - saturation[:, None] * cosines / cosines.min(1, keepdims=True))


def compute_hue_bins(hue: Float64Array) -> NDArray[np.intp]:
    """Return the index of the nearest bin for each `hue`, in radians and of any shape."""
    return np.rint(np.degrees(hue)).astype(np.intp) % HUE_BIN_COUNT
