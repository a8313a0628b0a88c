"""Color functions that are linear in optical density. Each output channel is a product of three table entries."""

from abc import ABC, abstractmethod
from typing import override

import numpy as np

from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import UInt8Array

#: The product of three factors exp(MAX_EXPONENT) is still finite in float64.
MAX_EXPONENT = 230


class DirectColorFunction(ABC):
    """A ColorFunction that costs little more than a CachedLUT lookup, so that a single image is faster uncached."""

    @abstractmethod
    def __call__(self, colors: UInt8Array) -> UInt8Array:
        """Map uint8 `colors` (..., 3) to uint8 colors of the same shape."""


class LinearDensityMap(DirectColorFunction):
    """The color function white * exp(-density @ matrix).

    Parameters
    ----------
    densities : (256, 3) ndarray
        The optical density of each 8-bit value in each channel.
    matrix : (3, 3) ndarray
        Maps input density to output density.
    white : (3,) ndarray
        The output's background color, from 0 to 255.
    rounded : bool
        Whether to round the output. Otherwise it is truncated.
    """

    def __init__(
        self, densities: Float64Array, matrix: Float64Array, white: Float64Array, rounded: bool = True
    ) -> None:
        exponents = -densities.T[:, :, None] * matrix[:, None, :]
        #: (3, 256, 3), indexed by input channel, input value and output channel.
        self.factors = np.exp(exponents.clip(-MAX_EXPONENT, MAX_EXPONENT), order="C")
        self.factors[0] *= white
        #: Added to each product before it is truncated.
        self.offset = 0.5 if rounded else 0.0

    @override
    def __call__(self, colors: UInt8Array) -> UInt8Array:
        samples = as_read_only(colors).reshape(-1)
        return _multiply_factors(samples, self.factors, self.offset).reshape(colors.shape)


@kernel
def _multiply_factors(samples: UInt8Array, factors: Float64Array, offset: float) -> UInt8Array:
    """Map interleaved RGB `samples` (3 * n,) to an array of the same shape."""
    out = np.empty(len(samples), np.uint8)
    for pixel in range(len(samples) // 3):
        red, green, blue = samples[3 * pixel], samples[3 * pixel + 1], samples[3 * pixel + 2]
        for channel in range(3):
            product = factors[0, red, channel] * factors[1, green, channel] * factors[2, blue, channel]
            out[3 * pixel + channel] = np.int32(min(product + offset, 255.0))
    return out
