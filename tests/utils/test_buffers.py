"""The pool of array buffers."""

import numpy as np

from wsinorm._utils.buffers import allocate_pooled_array


def test_buffer_is_reused_only_after_its_last_view_is_released():
    array = allocate_pooled_array((600, 600, 3))
    array[...] = 7
    address = array.ctypes.data
    view = array.transpose(2, 0, 1)[1, 5:]
    del array
    other_arrays = [allocate_pooled_array((600, 600, 3)) for _ in range(20)]
    for other_array in other_arrays:
        other_array[...] = 0
    assert (view == 7).all()
    del view
    assert allocate_pooled_array((500, 600), np.float32).ctypes.data == address
