"""CIELAB for sRGB colors under D65. Euclidean distance in this space is the CIE76 color difference."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from wsinorm._utils.jit import kernel
from wsinorm.color.density import Float64Array, linear_to_srgb, srgb_to_linear
from wsinorm.color.pixels import UInt8Array

PURE_WHITE = (255.0, 255.0, 255.0)

#: Maps linear RGB from 0 to 255 to XYZ relative to the white point.
_RGB_TO_XYZ = np.array([[0.412453, 0.212671, 0.019334], [0.357580, 0.715160, 0.119193], [0.180423, 0.072169, 0.950227]])
_RGB_TO_XYZ /= 255 * _RGB_TO_XYZ.sum(0)
_XYZ_TO_RGB = np.linalg.inv(_RGB_TO_XYZ)
_SRGB_TO_LINEAR_TABLE = srgb_to_linear(np.arange(256))
#: CIELAB's function f(t) is a cube root above f(t) = _DELTA, and linear below.
_DELTA = 6 / 29
#: The last index of the linear-to-sRGB table. Where the curve is steepest, one step is 1/20 of an 8-bit level.
_MAX_TABLE_INDEX = 65535


def rgb_to_lab(rgb: np.ndarray, white: ArrayLike = PURE_WHITE) -> Float64Array:
    """Convert `rgb` (n, 3), from 0 to 255, to L, a and b (n, 3), after balancing `white` to pure white."""
    is_uint8 = rgb.dtype == np.uint8
    linear_rgb = _SRGB_TO_LINEAR_TABLE.take(rgb) if is_uint8 else np.ascontiguousarray(srgb_to_linear(rgb))
    return _linear_rgb_to_lab(linear_rgb, _RGB_TO_XYZ * 255 / srgb_to_linear(white)[:, None])


def lab_to_rgb(lab: Float64Array, white: ArrayLike = PURE_WHITE) -> UInt8Array:
    """Invert `rgb_to_lab` for `lab` (n, 3), then clip and round to uint8."""
    xyz_to_table_index = _XYZ_TO_RGB * srgb_to_linear(white) * (_MAX_TABLE_INDEX / 255**2)
    return _lab_to_srgb(lab, xyz_to_table_index, _get_srgb_table())


@cache
def _get_srgb_table() -> UInt8Array:
    """Return the sRGB values (_MAX_TABLE_INDEX + 1,) of evenly spaced linear values."""
    return np.rint(linear_to_srgb(np.linspace(0, 255, _MAX_TABLE_INDEX + 1))).astype(np.uint8)


@kernel
def _linear_rgb_to_lab(rgb: Float64Array, matrix: Float64Array) -> Float64Array:
    """Convert linear `rgb` (n, 3) to CIELAB (n, 3). `matrix` (3, 3) maps it to relative XYZ."""
    lab = np.empty(rgb.shape)
    for row in range(len(rgb)):
        for axis in range(3):
            value = rgb[row, 0] * matrix[0, axis] + rgb[row, 1] * matrix[1, axis] + rgb[row, 2] * matrix[2, axis]
            lab[row, axis] = value ** (1 / 3) if value > _DELTA**3 else value / (3 * _DELTA**2) + 4 / 29
        f_x, f_y, f_z = lab[row, 0], lab[row, 1], lab[row, 2]
        lab[row, 0] = 116 * f_y - 16
        lab[row, 1] = 500 * (f_x - f_y)
        lab[row, 2] = 200 * (f_y - f_z)
    return lab


@kernel
def _invert_lab_curve(value: float) -> float:
    """Return the t for which CIELAB's f(t) is `value`."""
    return value * value * value if value > _DELTA else 3 * _DELTA**2 * (value - 4 / 29)


@kernel
def _lab_to_srgb(lab: Float64Array, matrix: Float64Array, srgb_table: UInt8Array) -> UInt8Array:
    """Convert `lab` (n, 3) to sRGB (n, 3). `matrix` (3, 3) maps relative XYZ to indices of `srgb_table`."""
    rgb = np.empty(lab.shape, np.uint8)
    for row in range(len(lab)):
        f_y = (lab[row, 0] + 16) / 116
        x = _invert_lab_curve(f_y + lab[row, 1] / 500)
        y = _invert_lab_curve(f_y)
        z = _invert_lab_curve(f_y - lab[row, 2] / 200)
        for channel in range(3):
            position = x * matrix[0, channel] + y * matrix[1, channel] + z * matrix[2, channel] + 0.5
            index = int(min(position, _MAX_TABLE_INDEX)) if position > 0 else 0
            rgb[row, channel] = srgb_table[index]
    return rgb
