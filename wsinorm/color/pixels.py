"""The pixel representation that all stages share, and the conversion of user arrays to it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.errors import UnsupportedInputError

if TYPE_CHECKING:
    from PIL.Image import Image

UInt8Array = NDArray[np.uint8]

#: Pillow modes whose raw values would be misread as gray, RGB or RGBA.
_NON_RGB_MODES = ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB")


class Pixels(NamedTuple):
    """An 8-bit RGB image with optional alpha. Both arrays may be views, so they must not be modified."""

    #: (height, width, 3)
    rgb: UInt8Array
    #: (height, width), or None if all pixels are opaque. It is 0 for pixels that are unscanned or outside the slide.
    alpha: UInt8Array | None = None

    def crop(self, rows: slice, columns: slice) -> Pixels:
        """Return a view of the given rows and columns."""
        alpha = None if self.alpha is None else self.alpha[rows, columns]
        return Pixels(self.rgb[rows, columns], alpha)

    def flatten_leading_axes(self) -> Pixels:
        """Reshape (..., width, 3) to one image of shape (height, width, 3)."""
        width = self.rgb.shape[-2] if self.rgb.ndim > 1 else 1
        height = self.rgb.size // max(3 * width, 1)
        alpha = None if self.alpha is None else self.alpha.reshape(height, width)
        return Pixels(self.rgb.reshape(height, width, 3), alpha)

    def composite_over(self, background: Sequence[float] | NDArray[Any]) -> UInt8Array:
        """Return `rgb` alpha-composited over the color `background` (3,), from 0 to 255."""
        if self.alpha is None:
            return self.rgb
        rgb = np.array(self.rgb, order="C")
        _composite_samples(rgb.reshape(-1), self.alpha.flatten(), np.array(background, np.float64))
        return rgb


@kernel
def _composite_samples(samples: UInt8Array, alpha: UInt8Array, background: NDArray[np.float64]) -> None:
    """Composite interleaved RGB `samples` (3 * n,), which have `alpha` (n,), over `background` (3,), in place."""
    rounded = np.rint(background).astype(np.uint8)
    for pixel in range(len(alpha)):
        offset = 3 * pixel
        if alpha[pixel] == 0:
            samples[offset], samples[offset + 1], samples[offset + 2] = rounded[0], rounded[1], rounded[2]
        elif alpha[pixel] < 255:
            opacity = alpha[pixel] / 255
            for channel in range(3):
                blended = samples[offset + channel] * opacity + background[channel] * (1 - opacity)
                samples[offset + channel] = np.rint(blended)


def split_alpha(image: UInt8Array) -> Pixels:
    """Convert a uint8 `image` (..., 3) or (..., 4) to Pixels. A fully opaque alpha channel is dropped."""
    if image.shape[-1] == 3:
        return Pixels(image)
    rgb = np.empty((*image.shape[:-1], 3), np.uint8)
    alpha = np.empty(image.shape[:-1], np.uint8)
    _split_rgba(as_read_only(image).reshape(-1), rgb.reshape(-1), alpha.reshape(-1))
    is_opaque = alpha.min(initial=255) == 255
    return Pixels(rgb, None if is_opaque else alpha)


@kernel
def _split_rgba(rgba: UInt8Array, rgb: UInt8Array, alpha: UInt8Array) -> None:
    """Copy interleaved `rgba` (4 * n,) into `rgb` (3 * n,) and `alpha` (n,)."""
    for pixel in range(len(alpha)):
        red, green, blue = rgba[4 * pixel], rgba[4 * pixel + 1], rgba[4 * pixel + 2]
        rgb[3 * pixel] = red
        rgb[3 * pixel + 1] = green
        rgb[3 * pixel + 2] = blue
        alpha[pixel] = rgba[4 * pixel + 3]


def check_channels(shape: tuple[int, ...]) -> None:
    """Raise UnsupportedInputError, with the likely cause, unless `shape` is (..., 3) or (..., 4)."""
    if shape and shape[-1] in (3, 4):
        return
    if len(shape) >= 3 and shape[-3] in (3, 4):
        raise UnsupportedInputError(
            f"the array of shape {shape} has its channels first; expected (..., 3) or (..., 4). "
            "Pass np.moveaxis(array, -3, -1)."
        )
    raise UnsupportedInputError(
        f"the array of shape {shape} is not in color, so its stains cannot be separated. Pass RGB as (..., 3)."
    )


def infer_full_scale(values: NDArray[Any]) -> int:
    """Return the value that represents white: 1, 255 or 65535. Raise UnsupportedInputError if it is ambiguous."""
    if values.dtype == np.uint8 or values.size == 0:
        return 255
    if values.dtype.kind not in "uif":
        raise UnsupportedInputError(
            f"an array of dtype {values.dtype} has no colors; expected integers or floats. Pass uint8 RGB."
        )
    min_value = float(values.min())
    max_value = float(values.max())
    if values.dtype.kind == "f" and min_value >= 0 and max_value <= 1:
        return 1
    # A bright-field image comes close to its full scale. That distinguishes 8 bits from 16, and both from 10, 12 or 14.
    if min_value >= 0 and 16 <= max_value <= 255:
        return 255
    if values.dtype.kind == "u" and values.dtype.itemsize == 2 and max_value >= 2**14:
        return 65535
    raise UnsupportedInputError(
        f"the {values.dtype} values range from {min_value:g} to {max_value:g}, so their scale is unclear. "
        "Pass uint8, floats from 0 to 1, or 16-bit values that use the full range."
    )


def convert_to_uint8(values: NDArray[Any], full_scale: int) -> UInt8Array:
    """Rescale `values` of any shape from 0..`full_scale` to 0..255. A uint8 array is returned unchanged."""
    if values.dtype == np.uint8:
        return values
    scaled = values.astype(np.float32) * np.float32(255 / full_scale)
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def convert_to_pixels(array: ArrayLike | Image) -> Pixels:
    """Convert a user's array or Pillow image, (..., 3) or (..., 4), to Pixels with the same leading axes."""
    # Checking the attribute, not the type, avoids importing Pillow for callers that pass arrays.
    if getattr(array, "mode", "RGB") in _NON_RGB_MODES:
        image = cast("Image", array)
        array = image.convert("RGBA" if image.has_transparency_data else "RGB")
    values = np.asarray(array)
    check_channels(values.shape)
    return split_alpha(convert_to_uint8(values, infer_full_scale(values)))
