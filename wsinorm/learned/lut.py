"""A distilled model: a 3D LUT of color shifts over the RGB cube, with trilinear interpolation."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.lut_cache import CachedLUT
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.io.model_io import ModelFile

DISTILLED_KIND = "distilled"


class DistilledModel:
    """A per-pixel color function that approximates a network.

    Parameters
    ----------
    shifts : array of shape (n, n, n, 3)
        The color shift in 8-bit units at each node. The nodes are evenly spaced from 0 to 255 in red, green and blue.
    header : mapping
        The header of the model file.
    """

    def __init__(self, shifts: NDArray[np.float32], header: Mapping[str, Any]) -> None:
        size = len(shifts)
        if size < 2 or shifts.shape != (size, size, size, 3) or not np.isfinite(shifts).all():
            raise ValueError(f"shifts must be finite and of shape (n, n, n, 3) with n >= 2, got shape {shifts.shape}")
        self.shifts = shifts.astype(np.float32)
        self.header = dict(header)

    @cached_property
    def checksum(self) -> str:
        """The SHA-256 of the header and the shifts."""
        return self.to_model_file().checksum

    @cached_property
    def _cached_lut(self) -> CachedLUT:
        return CachedLUT(self.map_colors)

    def to_model_file(self) -> ModelFile:
        """Return the model in its stored form."""
        return ModelFile(DISTILLED_KIND, self.header, {"shifts": self.shifts})

    def map_colors(self, colors: UInt8Array) -> UInt8Array:
        """Return `colors`, of shape (n, 3), with their interpolated shifts added."""
        return _add_interpolated_shifts(as_read_only(colors), self.shifts)

    def transform_region(self, read_region: Callable[[Region], Pixels], region: Region, out: UInt8Array) -> None:
        """Write the result for `region` to `out`, of shape (height, width, 3). Unscanned pixels become white."""
        pixels = read_region(region)
        self._cached_lut(pixels.composite_over((255, 255, 255)), out)
        if pixels.alpha is not None:
            out[pixels.alpha == 0] = 255


@kernel
def _add_interpolated_shifts(colors: UInt8Array, shifts: NDArray[np.float32]) -> UInt8Array:
    """Interpolate `shifts` trilinearly at `colors`, of shape (n, 3), and return the rounded, clipped sums."""
    out = np.empty(colors.shape, np.uint8)
    last_node = len(shifts) - 1
    scale = last_node / 255
    for index in range(len(colors)):
        # The color in node coordinates, and the first node of its cell.
        red = colors[index, 0] * scale
        green = colors[index, 1] * scale
        blue = colors[index, 2] * scale
        i = min(int(red), last_node - 1)
        j = min(int(green), last_node - 1)
        k = min(int(blue), last_node - 1)
        for channel in range(3):
            value = colors[index, channel] + 0.5
            for red_offset in range(2):
                for green_offset in range(2):
                    lower = shifts[i + red_offset, j + green_offset, k, channel]
                    upper = shifts[i + red_offset, j + green_offset, k + 1, channel]
                    red_weight = abs(1 - red_offset - (red - i))
                    green_weight = abs(1 - green_offset - (green - j))
                    value += red_weight * green_weight * (lower + (upper - lower) * (blue - k))
            out[index, channel] = min(max(value, 0.0), 255.0)
    return out
