"""A memory pool for large temporary arrays.

Dask configures its workers' allocator to return each freed block to the operating system immediately. The page faults
of a new block for each tile and chunk would then cost a third of a slide's time, and a library cannot reconfigure the
allocator of its caller's process.
"""

import weakref
from collections import deque
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

#: The log2 of the pooled buffer sizes in bytes. Smaller buffers are cheap to allocate, and larger ones are rare.
POOLED_LOG2_SIZES = range(17, 24)
MAX_FREE_BUFFERS_PER_SIZE = 8

_free_buffers: dict[int, deque[memoryview]] = {
    log2_size: deque(maxlen=MAX_FREE_BUFFERS_PER_SIZE) for log2_size in POOLED_LOG2_SIZES
}


def allocate_pooled_array(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """Allocate like `np.empty`. The memory returns to the pool once the array and all its views are unreferenced."""
    element_count = prod(shape)
    byte_count = int(element_count * np.dtype(dtype).itemsize)
    log2_size = (byte_count - 1).bit_length()
    if log2_size not in POOLED_LOG2_SIZES:
        return np.empty(shape, dtype)
    pool = _free_buffers[log2_size]
    try:
        buffer = pool.pop()
    except IndexError:
        buffer = np.empty(1 << log2_size, np.uint8).data
    base_array = np.frombuffer(buffer, dtype, element_count)  # Every view keeps a reference to this array.
    finalizer = weakref.finalize(base_array, pool.append, buffer)
    finalizer.atexit = False
    return base_array.reshape(shape)
