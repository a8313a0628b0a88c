"""Sparse color histograms with integer sums, which merge exactly."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.buffers import allocate_pooled_array
from wsinorm._utils.jit import kernel
from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import UInt8Array

#: A bin is a cube of 4 x 4 x 4 colors, which is finer than a scanner's noise.
COLOR_BIN_COUNT = 1 << 18

_thread_state = threading.local()


@dataclass(frozen=True, eq=False)
class ColorHistogram:
    """The non-empty bins of the RGB cube."""

    #: (n,), ascending.
    bin_indices: NDArray[np.int32]
    #: (n, 4): each bin's pixel count, and its sums of red, green and blue.
    sums: NDArray[np.int64]

    @property
    def pixel_count(self) -> int:
        """The total over all bins."""
        return int(self.sums[:, 0].sum())

    def get_weighted_colors(self, max_count: int | None = None) -> tuple[Float64Array, Float64Array]:
        """Return the bins' mean colors (n, 3), from 0 to 255, and their weights (n,) in pixels.

        If there are more than `max_count` bins, return those of a systematic sample of `max_count` pixels.
        """
        sums = self.sums
        weights = sums[:, 0].astype(np.float64)
        if max_count is not None and len(sums) > max_count:
            interval = weights.sum() / max_count
            indices, draw_counts = _sample_systematically(weights, interval)
            sums = sums.take(indices, 0)
            weights = draw_counts * interval
        return sums[:, 1:] / sums[:, :1], weights

    def __add__(self, other: ColorHistogram) -> ColorHistogram:
        return merge_histograms([self, other])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ColorHistogram)
            and np.array_equal(self.bin_indices, other.bin_indices)
            and np.array_equal(self.sums, other.sums)
        )


@kernel
def _sample_systematically(weights: Float64Array, interval: float) -> tuple[NDArray[np.int64], Float64Array]:
    """Draw at every `interval` of the cumulative `weights` (n,). Return the drawn indices and their draw counts."""
    indices = np.empty(len(weights), np.int64)
    draw_counts = np.empty(len(weights))
    count = 0
    distance_to_draw = interval / 2
    for index in range(len(weights)):
        distance_to_draw -= weights[index]
        if distance_to_draw < 0:
            indices[count] = index
            draw_counts[count] = np.ceil(-distance_to_draw / interval)
            distance_to_draw += draw_counts[count] * interval
            count += 1
    return indices[:count], draw_counts[:count]


def merge_histograms(histograms: Sequence[ColorHistogram]) -> ColorHistogram:
    """Return the exact sum of `histograms`."""
    input_bins = np.concatenate([histogram.bin_indices for histogram in histograms])
    input_sums = np.concatenate([histogram.sums for histogram in histograms])
    is_occupied = np.zeros(COLOR_BIN_COUNT, np.bool_)
    is_occupied[input_bins] = True
    bin_indices = np.flatnonzero(is_occupied).astype(np.int32)
    row_by_bin = allocate_pooled_array((COLOR_BIN_COUNT,), np.intp)
    row_by_bin[bin_indices] = np.arange(len(bin_indices))
    output_rows = row_by_bin[input_bins]
    # bincount adds in float64, which is exact far beyond the sums of the largest slide.
    sums = np.column_stack([np.bincount(output_rows, column) for column in input_sums.T])
    return ColorHistogram(bin_indices, sums.astype(np.int64))


def compute_histograms(
    keys: NDArray[np.uint32], rows: UInt8Array, border: int, class_count: int
) -> list[ColorHistogram]:
    """Return one histogram for each class of pixels.

    Parameters
    ----------
    keys : (height, width) uint32 ndarray
        Each pixel's class * COLOR_BIN_COUNT + bin index. Pixels whose class equals `class_count` are ignored.
    rows : (height + 2 * border, 3 * (width + 2 * border)) uint8 ndarray
        Interleaved RGB.
    border : int
        The width in pixels of the margin of `rows` that is not counted.
    class_count : int
    """
    # Each thread reuses its slot table, because allocating one costs more than counting a patch. The table is detached
    # while it is in use, so that an interrupted call cannot leave stale slots for the next one.
    slot_count = (class_count + 1) * COLOR_BIN_COUNT
    slots = vars(_thread_state).pop("slots", None)
    if slots is None or len(slots) != slot_count:
        slots = np.zeros(slot_count, np.uint32)
    unique_keys, sums = _accumulate_by_key(keys, rows, border, slots)
    slots[unique_keys] = 0
    _thread_state.slots = slots

    # Sorting key << 32 | index is several times faster than argsort.
    packed = np.sort(unique_keys.astype(np.int64) << 32 | np.arange(len(unique_keys)))
    sorted_keys = (packed >> 32).astype(np.int32)
    sorted_sums = sums.take(packed & 0xFFFFFFFF, 0)
    boundaries = np.searchsorted(sorted_keys, COLOR_BIN_COUNT * np.arange(class_count + 1)).tolist()
    histograms = []
    for index in range(class_count):
        span = slice(boundaries[index], boundaries[index + 1])
        histograms.append(ColorHistogram(sorted_keys[span] - index * COLOR_BIN_COUNT, sorted_sums[span]))
    return histograms


@kernel
def _accumulate_by_key(
    keys: NDArray[np.uint32], rows: UInt8Array, border: int, slots: NDArray[np.uint32]
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Return the distinct keys (n,) in order of appearance, and their pixel counts and RGB sums (n, 4).

    `slots` must be all zero. It receives the 1-based row of each key.
    """
    unique_keys = np.empty(min(keys.size, len(slots)), np.int32)
    sums = np.empty((len(unique_keys) + 1, 4), np.int64)
    key_count = 0
    for y in range(len(keys)):
        row = rows[y + border, 3 * border :]
        row_keys = keys[y]
        for x in range(len(row_keys)):
            slot = slots[row_keys[x]]
            if slot == 0:
                unique_keys[key_count] = row_keys[x]
                key_count += 1
                slot = np.uint32(key_count)
                slots[row_keys[x]] = slot
                for column in range(4):
                    sums[slot, column] = 0
            sums[slot, 0] += 1
            sums[slot, 1] += row[3 * x]
            sums[slot, 2] += row[3 * x + 1]
            sums[slot, 3] += row[3 * x + 2]
    return unique_keys[:key_count], sums[1 : key_count + 1]
