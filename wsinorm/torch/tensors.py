"""Convert between the image types of a data loader and 8-bit RGB."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.pixels import UInt8Array, convert_to_pixels
from wsinorm.errors import UnsupportedInputError

#: Floats may exceed the range from 0 to 1 by this much, since resizing can overshoot.
RANGE_TOLERANCE = 0.25
#: The float of each 8-bit value. A lookup gives the same result on every device, whereas a division may not.
UINT8_TO_FLOAT = np.arange(256) / 255
OUT_OF_RANGE_MESSAGE = (
    "the images have float values outside the range 0 to 1. Pass uint8 or floats from 0 to 1, "
    "and put this transform before torchvision's Normalize."
)


def apply_as_batch(images: object, transform: Callable[[Tensor], Tensor]) -> Tensor | Image.Image:
    """Apply `transform` to a Pillow image or a tensor (..., 3, height, width), and return the same type and shape.

    `transform` maps a plain tensor of shape (n, 3, height, width), uint8 or floating-point, to another like it.
    """
    if isinstance(images, Image.Image):
        rgb = np.array(convert_to_pixels(images).composite_over((255, 255, 255)))
        batch = torch.from_numpy(rgb).permute(2, 0, 1)[None]
        return Image.fromarray(transform(batch)[0].permute(1, 2, 0).numpy())

    if not isinstance(images, Tensor):
        raise UnsupportedInputError(
            f"expected a tensor or a Pillow image, got {type(images).__name__}. For arrays, call wsinorm.normalize."
        )
    if images.ndim < 3 or images.shape[-3] != 3:
        raise UnsupportedInputError(
            f"the images have shape {tuple(images.shape)}. Pass RGB as (..., 3, height, width)."
        )
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise UnsupportedInputError(f"the images have dtype {images.dtype}. Pass uint8, or floats from 0 to 1.")
    if images.numel() == 0:
        return images.clone()

    batch = images.as_subclass(Tensor).detach().reshape(-1, *images.shape[-3:])
    result = transform(batch).reshape(images.shape)
    if type(images) is not Tensor:
        # Subclasses such as MONAI's MetaTensor keep their metadata in instance attributes.
        result = result.as_subclass(type(images))
        result.__dict__.update(deepcopy(images.__dict__))
    return result


def convert_to_uint8(images: Tensor) -> Tensor:
    """Round floats from 0 to 1 to uint8, on any device and in any shape. uint8 is returned as it is."""
    if images.dtype == torch.uint8:
        return images
    minimum, maximum = images.aminmax()
    if not -RANGE_TOLERANCE <= float(minimum) <= float(maximum) <= 1 + RANGE_TOLERANCE:
        raise UnsupportedInputError(OUT_OF_RANGE_MESSAGE)
    return (images.float() * 255).add_(0.5).clamp_(0, 255).to(torch.uint8)


def convert_from_uint8(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert uint8 to `dtype`, on any device and in any shape. Floats range from 0 to 1."""
    if dtype == torch.uint8:
        return images
    lookup_table = torch.from_numpy(UINT8_TO_FLOAT).to(dtype).to(images.device)
    return lookup_table[images.int()]


def convert_to_rgb(image: Tensor) -> UInt8Array:
    """Convert a CPU tensor (3, height, width), uint8 or floats from 0 to 1, to a uint8 array (height, width, 3)."""
    if image.dtype == torch.uint8:
        planes = image.numpy()
        is_channels_last = planes.strides[0] == 1
        if is_channels_last:
            return planes.transpose(1, 2, 0)
        samples = as_read_only(planes).reshape(-1)
    else:
        floats = as_read_only(image.float().numpy()).reshape(-1)
        samples = np.empty(len(floats), np.uint8)
        if not _quantize_floats(floats, samples):
            raise UnsupportedInputError(OUT_OF_RANGE_MESSAGE)
    rgb = np.empty((*image.shape[1:], 3), np.uint8)
    _pack_channels(as_read_only(samples), rgb.reshape(-1))
    return rgb


def copy_rgb_to_tensor(rgb: UInt8Array, out: Tensor) -> None:
    """Copy `rgb`, (height, width, 3), to the contiguous CPU tensor `out`, (3, height, width), in its dtype."""
    planes = out.numpy() if out.dtype == torch.uint8 else np.empty(out.shape, np.uint8)
    _unpack_channels(as_read_only(rgb).reshape(-1), planes.reshape(-1))
    if out.dtype == torch.float32:
        _convert_to_float32(planes.reshape(-1), out.numpy().reshape(-1))
    elif out.dtype != torch.uint8:
        out.copy_(convert_from_uint8(torch.from_numpy(planes), out.dtype))


@kernel
def _quantize_floats(floats: NDArray[np.float32], out: UInt8Array) -> bool:
    """Round flat `floats` from 0 to 1 into `out`. Return False if a value is out of range or NaN."""
    # The loop has no branch, and casts every value to 32 bits, so that it vectorizes.
    half = np.float32(0.5)
    max_distance = np.float32(0.5 + RANGE_TOLERANCE)
    any_invalid = np.int32(0)
    for index in range(len(floats)):
        is_invalid = not abs(floats[index] - half) <= max_distance
        any_invalid = np.int32(any_invalid | np.int32(is_invalid))
        level = np.int32(floats[index] * np.float32(255) + half)
        out[index] = min(max(level, np.int32(0)), np.int32(255))
    return bool(any_invalid == 0)


@kernel
def _convert_to_float32(samples: UInt8Array, out: NDArray[np.float32]) -> None:
    """Scale flat `samples` to the range from 0 to 1."""
    for index in range(len(samples)):
        out[index] = np.float32(samples[index]) / np.float32(255)


@kernel
def _pack_channels(planar: UInt8Array, out: UInt8Array) -> None:
    """Reorder flat samples from planar (RR..GG..BB..) to interleaved (RGBRGB..)."""
    pixel_count = len(planar) // 3
    red = planar[:pixel_count]
    green = planar[pixel_count:]
    blue = planar[2 * pixel_count :]
    for index in range(pixel_count):
        out[3 * index], out[3 * index + 1], out[3 * index + 2] = red[index], green[index], blue[index]


@kernel
def _unpack_channels(interleaved: UInt8Array, out: UInt8Array) -> None:
    """Reorder flat samples from interleaved (RGBRGB..) to planar (RR..GG..BB..)."""
    pixel_count = len(interleaved) // 3
    for channel in range(3):
        plane = out[channel * pixel_count :]
        channel_samples = interleaved[channel:]
        for index in range(pixel_count):
            plane[index] = channel_samples[3 * index]
