"""The lookup that all methods share: a color function, memoized in a table of all 2^24 colors.

A color is packed as red | green << 8 | blue << 16. A table entry is 0 if it is empty, PENDING_ENTRY while it is being
computed, and otherwise the packed output color | VALID_BITS, which is also an opaque RGBA pixel.
"""

import os
import queue
import threading
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.buffers import allocate_pooled_array
from wsinorm._utils.jit import as_read_only, get_flat_memory, kernel, load_uint32, store_uint32
from wsinorm.color.pixels import UInt8Array

#: Maps uint8 (n, 3) to uint8 (n, 3). The result for a row must not depend on the other rows.
ColorFunction = Callable[[UInt8Array], UInt8Array]
UInt32Array = NDArray[np.uint32]
#: (n,): for each pixel whose color has no valid entry, its byte offset in the output << 24 | its key.
CacheMisses = NDArray[np.int64]

VALID_BITS = 0xFF000000
PENDING_ENTRY = 1
KEY_MASK = 0xFFFFFF
#: A packed color times this, masked, is its key: red, green - red and blue - green. Adjacent pixels differ mostly in
#: brightness, so their entries share a CPU cache line.
COLOR_TO_KEY = 0xFFFF01
#: The inverse of COLOR_TO_KEY modulo 2^24.
KEY_TO_COLOR = 0x010101

#: Colors per call of the color function. At this size its temporary arrays stay in the CPU cache.
BATCH_SIZE = 1 << 14
#: A large image is processed in strips of rows, so that later strips reuse the entries of the previous ones.
MAX_STRIP_PIXELS = 1 << 20

# Clearing a table's used entries costs far less than the page faults of a new table, which matter for small patches.
MAX_POOLED_TABLES = 2
MAX_CLEARED_ENTRIES = 1 << 19
_table_pool: queue.SimpleQueue[UInt32Array] = queue.SimpleQueue()
_instances: weakref.WeakSet[CachedLUT] = weakref.WeakSet()


class CachedLUT:
    """Apply `function` to images, evaluating it once for each color that occurs. Thread-safe and fork-safe."""

    def __init__(self, function: ColorFunction) -> None:
        self._function = function
        self._lock = threading.Lock()
        #: The keys to clear before the table is reused. Recording stops once they exceed MAX_CLEARED_ENTRIES.
        self._used_keys: list[UInt32Array] = []
        self._entry_count = 0
        try:
            self._table = _table_pool.get_nowait()
        except queue.Empty:
            self._table = np.zeros(1 << 24, np.uint32)
        finalizer = weakref.finalize(self, _release_table, self._table, self._used_keys)
        finalizer.atexit = False
        _instances.add(self)

    def __call__(self, rgb: UInt8Array, out: UInt8Array | None = None) -> UInt8Array:
        """Map an image.

        Parameters
        ----------
        rgb : (height, width, 3) uint8 ndarray
        out : (height, width, 3 or 4) uint8 ndarray, optional
            Interleaved or planar, and possibly a view of a larger image. If its pixel stride is 4 bytes, the fourth
            byte is set to 255, even if `out` has only three channels.

        Returns
        -------
        ndarray
            `out`, or a new array with the shape of `rgb`.
        """
        if out is None:
            out = np.empty(rgb.shape, np.uint8)
        height, width, channel_count = out.shape
        row_stride, pixel_stride, channel_stride = out.strides
        if not out.size:
            return out
        is_interleaved = pixel_stride in (3, 4) and channel_stride == 1
        is_planar = pixel_stride == 1
        if not (is_interleaved or is_planar) or min(out.strides) < 0:
            out[...] = self(rgb, np.empty(out.shape, np.uint8))
            return out

        has_alpha = pixel_stride == 4 or channel_count == 4
        rows = as_read_only(rgb).reshape(height, -1)
        row_buffer = np.empty(4 * width, np.uint8)
        strip_height = min(max(MAX_STRIP_PIXELS // width, 1), height)
        miss_buffer = allocate_pooled_array((strip_height * width,), np.int64)
        for top in range(0, height, strip_height):
            strip = slice(top, top + strip_height)
            out_memory = get_flat_memory(out[strip])
            miss_count = _lookup_pixels(
                rows[strip],
                self._table,
                out_memory,
                row_stride,
                pixel_stride,
                channel_stride,
                channel_count,
                row_buffer,
                miss_buffer,
            )
            if miss_count:
                misses = miss_buffer[:miss_count]
                self._compute_missing_entries(misses)
                _write_missed_pixels(misses, self._table, out_memory, channel_stride, has_alpha)
        return out

    def _compute_missing_entries(self, misses: CacheMisses) -> None:
        with self._lock:
            key_buffer = allocate_pooled_array(misses.shape, np.uint32)
            key_count = _mark_pending_keys(misses, self._table, key_buffer)
            keys = key_buffer[:key_count].copy()
            if self._entry_count <= MAX_CLEARED_ENTRIES and keys.size:
                self._used_keys.append(keys)
            self._entry_count += keys.size
            try:
                for start in range(0, keys.size, BATCH_SIZE):
                    batch_keys = keys[start : start + BATCH_SIZE]
                    packed_colors = batch_keys * np.uint32(KEY_TO_COLOR)
                    colors = packed_colors.view(np.uint8).reshape(-1, 4)[:, :3]
                    _store_entries(self._table, batch_keys, as_read_only(self._function(colors)))
            except BaseException:
                self._table[keys] = 0  # No later call would compute an entry that stayed pending.
                raise


def _reset_locks_after_fork() -> None:
    """Discard the locks and pending entries of threads that exist only in the parent process."""
    for lut in _instances:
        if lut._lock.locked():
            lut._lock = threading.Lock()
            lut._table[lut._table == PENDING_ENTRY] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks_after_fork)


def _release_table(table: UInt32Array, used_keys: list[UInt32Array]) -> None:
    """Clear `table` and return it to the pool, unless it has too many entries or the pool is full."""
    entry_count = sum(map(len, used_keys))
    if entry_count <= MAX_CLEARED_ENTRIES and _table_pool.qsize() < MAX_POOLED_TABLES:
        for keys in used_keys:
            table[keys] = 0
        _table_pool.put(table)


@kernel
def _compute_key(row: UInt8Array, x: int) -> int:
    """Return the key of pixel `x` in an interleaved RGB `row` (3 * width,)."""
    packed_color = row[3 * x] | row[3 * x + 1] << 8 | row[3 * x + 2] << 16
    return packed_color * COLOR_TO_KEY & KEY_MASK


@kernel
def _lookup_pixels(
    rows: UInt8Array,
    table: UInt32Array,
    out: UInt8Array,
    row_stride: int,
    pixel_stride: int,
    channel_stride: int,
    channel_count: int,
    row_buffer: UInt8Array,
    misses: CacheMisses,
) -> int:
    """Write the entry of each pixel in `rows` (height, 3 * width) to `out`. Fill `misses`, and return their count.

    `out` is flat memory with the given strides in bytes, and `row_buffer` has 4 * width bytes. The loops are separate
    and branch-free, because a combined loop takes twice as long.
    """
    width = rows.shape[1] // 3
    miss_count = 0
    for y in range(len(rows)):
        row = rows[y]
        row_offset = y * row_stride
        entries = out[row_offset:] if pixel_stride == 4 else row_buffer
        common_valid_bits = np.uint32(VALID_BITS)
        for x in range(width - 1):  # A 4-byte load at the last pixel would read past the end of the row.
            entry = table[np.uint32(load_uint32(row, 3 * x) * COLOR_TO_KEY & KEY_MASK)]
            common_valid_bits = np.uint32(common_valid_bits & entry)
            store_uint32(entries, 4 * x, entry)
        store_uint32(entries, 4 * (width - 1), table[_compute_key(row, width - 1)])

        if pixel_stride == 3:
            out_row = out[row_offset:]
            for x in range(width):
                entry = load_uint32(row_buffer, 4 * x)
                out_row[3 * x] = entry
                out_row[3 * x + 1] = entry >> 8
                out_row[3 * x + 2] = entry >> 16
        if pixel_stride == 1:
            for channel in range(channel_count):
                plane_row = out[row_offset + channel * channel_stride :]
                shift = np.uint32(8 * channel)
                for x in range(width):
                    plane_row[x] = load_uint32(row_buffer, 4 * x) >> shift

        first_unchecked_x = width - 1 if common_valid_bits else 0
        for x in range(first_unchecked_x, width):
            if load_uint32(entries, 4 * x) < VALID_BITS:
                misses[miss_count] = (row_offset + x * pixel_stride) << 24 | _compute_key(row, x)
                miss_count += 1
    return miss_count


@kernel
def _mark_pending_keys(misses: CacheMisses, table: UInt32Array, keys: UInt32Array) -> int:
    """Mark the empty entries of `misses` as pending. Write their distinct keys to `keys`, and return the count."""
    key_count = 0
    for miss in misses:
        key = miss & KEY_MASK
        if table[key] == 0:
            table[key] = PENDING_ENTRY
            keys[key_count] = key
            key_count += 1
    return key_count


@kernel
def _store_entries(table: UInt32Array, keys: UInt32Array, colors: UInt8Array) -> None:
    """Store the output `colors` (n, 3) under `keys` (n,)."""
    for index in range(keys.size):
        table[keys[index]] = colors[index, 0] | colors[index, 1] << 8 | colors[index, 2] << 16 | VALID_BITS


@kernel
def _write_missed_pixels(
    misses: CacheMisses, table: UInt32Array, out: UInt8Array, channel_stride: int, has_alpha: bool
) -> None:
    """Write the entries of `misses`, which are now valid, to the flat memory `out`."""
    for miss in misses:
        entry = table[miss & KEY_MASK]
        offset = np.uint64(miss >> 24)
        out[offset] = entry
        out[offset + np.uint64(channel_stride)] = entry >> 8
        out[offset + np.uint64(2 * channel_stride)] = entry >> 16
        if has_alpha:
            out[offset + np.uint64(3 * channel_stride)] = 255
