"""Downsampling from one pyramid level to the next, by 2 x 2 means. Integer means round half up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm._utils.jit import kernel
from wsinorm.color.pixels import UInt8Array


def downsample_2x(chunk: NDArray[Any], region: Region, out: NDArray[Any], row: int = 0, column: int = 0) -> None:
    """Downsample a whole chunk by a factor of 2, and write the result into `out`.

    Parameters
    ----------
    chunk : (size, size, channels) array
        Its padding, beyond the width and height of `region`, may be overwritten.
    region : Region
        Its width and height give the part of `chunk` that holds image pixels.
    out : (height, width, channels) array
        It must have the dtype of `chunk`, and be planar or interleaved as `chunk` is.
    row, column : int
        The position in `out`, in pixels, of the result's top left corner.
    """
    # At an odd edge, repeating the last row or column makes the mean that of the pixels that exist.
    if region.height % 2:
        chunk[region.height] = chunk[region.height - 1]
    if region.width % 2:
        chunk[:, region.width] = chunk[:, region.width - 1]

    chunk_size = len(chunk)
    planes = chunk.transpose(2, 0, 1)
    if chunk.dtype != np.uint8:
        half_size = chunk_size // 2
        row_sums = chunk[0::2] + chunk[1::2]
        out[row : row + half_size, column : column + half_size] = (row_sums[:, 0::2] + row_sums[:, 1::2]) / 4
    elif planes.flags.c_contiguous:
        _downsample_planar(planes, out.transpose(2, 0, 1), row, column)
    elif len(planes) == 4:
        _downsample_rgbx(chunk.view(np.uint32)[..., 0], out.view(np.uint32)[..., 0], row, column)
    else:
        _downsample_rgb(chunk.reshape(chunk_size, -1), out.reshape(len(out), -1), row, column)


@kernel
def _downsample_planar(planes: UInt8Array, out: UInt8Array, row: int, column: int) -> None:
    """Downsample (channels, size, size) `planes` into (channels, height, width) `out`."""
    half_size = planes.shape[1] // 2
    for channel in range(len(planes)):
        for y in range(half_size):
            upper = planes[channel, 2 * y]
            lower = planes[channel, 2 * y + 1]
            out_row = out[channel, row + y, column:]
            for x in range(half_size):
                out_row[x] = (upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1] + 2) >> 2


@kernel
def _downsample_rgbx(pixels: NDArray[np.uint32], out: NDArray[np.uint32], row: int, column: int) -> None:
    """Downsample (size, size) `pixels`, each with four channels in one word, into (height, width) `out`.

    Masking every other byte leaves room for a sum of four, so each addition handles two channels.
    """
    half_size = len(pixels) // 2
    mask = 0x00FF00FF
    rounding = 0x00020002
    for y in range(half_size):
        upper = pixels[2 * y]
        lower = pixels[2 * y + 1]
        out_row = out[row + y, column:]
        for x in range(half_size):
            a, b = upper[2 * x], upper[2 * x + 1]
            c, d = lower[2 * x], lower[2 * x + 1]
            even_sums = np.uint32((a & mask) + (b & mask) + (c & mask) + (d & mask) + rounding)
            odd_sums = np.uint32((a >> 8 & mask) + (b >> 8 & mask) + (c >> 8 & mask) + (d >> 8 & mask) + rounding)
            out_row[x] = (even_sums >> 2 & mask) | (odd_sums >> 2 & mask) << 8


@kernel
def _downsample_rgb(rows: UInt8Array, out: UInt8Array, row: int, column: int) -> None:
    """Downsample (size, 3 * size) interleaved `rows` into (height, 3 * width) `out`."""
    half_size = len(rows) // 2
    means = np.empty(6 * half_size, np.uint8)
    for y in range(half_size):
        upper = rows[2 * y]
        lower = rows[2 * y + 1]
        out_row = out[row + y, 3 * column :]
        # A mean at every position is twice the arithmetic, but this loop vectorizes. The next keeps every other pixel.
        for index in range(6 * half_size - 3):
            means[index] = (upper[index] + upper[index + 3] + lower[index] + lower[index + 3] + 2) >> 2
        for x in range(half_size):
            red, green, blue = means[6 * x], means[6 * x + 1], means[6 * x + 2]
            out_row[3 * x] = red
            out_row[3 * x + 1] = green
            out_row[3 * x + 2] = blue
