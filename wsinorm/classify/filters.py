"""Filters on float32 planes, with zero padding.

Each output value depends only on its neighborhood, bit for bit, so overlapping blocks give identical results.
"""

import math

import numpy as np

from wsinorm._utils.jit import kernel
from wsinorm.classify.tile import Float32Array


def blur(plane: Float32Array, sigma: float, radius: int | None = None) -> Float32Array:
    """Apply a Gaussian filter to an array (height, width) or (height, width, channels).

    `sigma` and `radius` are in pixels. The kernel is truncated at `radius`, by default 2.5 times `sigma`.
    """
    radius = radius or math.ceil(2.5 * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    normalized_taps = (taps / taps.sum()).astype(np.float32)
    rows = np.ascontiguousarray(plane, np.float32).reshape(len(plane), -1)
    channel_count = math.prod(plane.shape[2:])
    return _convolve_separable(rows, normalized_taps, channel_count).reshape(plane.shape)


def dilate(plane: Float32Array, size: int) -> Float32Array:
    """Apply a maximum filter to an array (height, width), over a square window of odd `size`."""
    result = np.pad(plane, size // 2)
    window_size = 1
    while window_size < size:
        step = min(window_size, size - window_size)
        result = np.maximum(result[step:], result[:-step])
        result = np.maximum(result[:, step:], result[:, :-step])
        window_size += step
    return result


def erode(plane: Float32Array, size: int) -> Float32Array:
    """Apply a minimum filter to an array (height, width), over a square window of odd `size`."""
    return -dilate(-plane, size)


def compute_gradient(plane: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return the unscaled central differences along x and y of an array (height, width), with 0 at the border."""
    dx = np.zeros_like(plane)
    dx[:, 1:-1] = plane[:, 2:] - plane[:, :-2]
    dy = np.zeros_like(plane)
    dy[1:-1] = plane[2:] - plane[:-2]
    return dx, dy


def get_shifted_views(grid: Float32Array, radius: int) -> Float32Array:
    """Return every shift of a grid (rows, columns, ...) by up to `radius` cells.

    The result has shape (2 * radius + 1, 2 * radius + 1, rows, columns, ...). Its element
    [radius + dy, radius + dx, y, x] is grid[y + dy, x + dx].
    """
    padded = np.pad(grid, [(radius, radius)] * 2 + [(0, 0)] * (grid.ndim - 2))
    window_size = 2 * radius + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, (window_size, window_size), axis=(0, 1))
    return np.moveaxis(windows, (-2, -1), (0, 1))


def sum_neighborhoods(values: Float32Array, weights: Float32Array) -> Float32Array:
    """Return the weighted sum of `values` (rows, columns, channels) over each cell's neighborhood, in that shape.

    `weights` has the layout of `get_shifted_views`: (2 * radius + 1, 2 * radius + 1, rows, columns).
    """
    return _sum_neighborhoods(np.ascontiguousarray(values, np.float32), np.ascontiguousarray(weights, np.float32))


@kernel
def _sum_neighborhoods(values: Float32Array, weights: Float32Array) -> Float32Array:
    row_count, column_count, channel_count = values.shape
    radius = len(weights) // 2
    result = np.zeros_like(values)
    for y in range(row_count):
        for neighbor_y in range(max(y - radius, 0), min(y + radius + 1, row_count)):
            for x in range(column_count):
                for neighbor_x in range(max(x - radius, 0), min(x + radius + 1, column_count)):
                    weight = weights[neighbor_y - y + radius, neighbor_x - x + radius, y, x]
                    for channel in range(channel_count):
                        result[y, x, channel] += weight * values[neighbor_y, neighbor_x, channel]
    return result


@kernel
def _convolve_separable(rows: Float32Array, taps: Float32Array, channel_count: int) -> Float32Array:
    """Convolve an array (height, width * channel_count) with `taps`, vertically and then horizontally."""
    height, row_length = rows.shape
    radius = len(taps) // 2
    result = np.zeros_like(rows)
    padded_row = np.zeros(row_length + 2 * radius * channel_count, np.float32)
    for y in range(height):
        vertical_sums = padded_row[radius * channel_count :]
        vertical_sums[:row_length] = 0
        for source_y in range(max(y - radius, 0), min(y + radius + 1, height)):
            source = rows[source_y]
            tap = taps[source_y - y + radius]
            for x in range(row_length):
                vertical_sums[x] += tap * source[x]
        target = result[y]
        for tap_index in range(len(taps)):
            source = padded_row[tap_index * channel_count :]
            tap = taps[tap_index]
            for x in range(row_length):
                target[x] += tap * source[x]
    return result
