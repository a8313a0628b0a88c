"""Map the colors of each image of a batch with its own function, on the CPU's threads or on an accelerator."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.torch.device_lut import apply_color_functions
from wsinorm.torch.tensors import convert_from_uint8, convert_to_rgb, convert_to_uint8, copy_rgb_to_tensor

#: Returns an image as uint8 (height, width, 3). It is lazy, since it may have to copy the batch from an accelerator.
type RgbGetter = Callable[[], UInt8Array]
#: Returns the mapping for one image, or None to leave the image unchanged.
type MappingFactory = Callable[[RgbGetter], Normalizer | ColorFunction | None]


def map_batch_colors(batch: Tensor, factories: Sequence[MappingFactory], max_threads: int | None = None) -> Tensor:
    """Map each image of `batch`, (n, 3, height, width), with the result of its factory.

    `batch` is uint8 or floats from 0 to 1. The result is contiguous, with the same shape, dtype and device.
    """
    # PyTorch limits a DataLoader worker to one thread.
    thread_count = min(torch.get_num_threads(), len(batch), max_threads or len(batch))
    if batch.device.type == "cpu":
        return _map_on_cpu(batch, factories, thread_count)
    return _map_on_accelerator(batch, factories, thread_count)


def _map_on_cpu(batch: Tensor, factories: Sequence[MappingFactory], thread_count: int) -> Tensor:
    # NumPy requests huge pages. Without them, page faults take as long as the mapping itself.
    buffer = np.empty(batch.nbytes, np.uint8)
    out = torch.from_numpy(buffer).view(batch.dtype).reshape(batch.shape)
    input_images = batch.unbind()
    output_images = out.unbind()
    is_inference_mode = torch.is_inference_mode_enabled()

    def map_image(index: int) -> None:
        with torch.inference_mode(is_inference_mode):  # The mode is thread-local.
            rgb = convert_to_rgb(input_images[index])
            mapping = factories[index](lambda: rgb)
            if mapping is None:
                output_images[index].copy_(input_images[index])
            elif isinstance(mapping, Normalizer):
                copy_rgb_to_tensor(mapping(Pixels(rgb)), output_images[index])
            else:
                copy_rgb_to_tensor(mapping(rgb), output_images[index])

    _run_for_each_index(map_image, len(batch), thread_count)
    return out


def _map_on_accelerator(batch: Tensor, factories: Sequence[MappingFactory], thread_count: int) -> Tensor:
    uint8_batch = convert_to_uint8(batch)
    functions: list[ColorFunction | None] = [None] * len(batch)

    @cache
    def copy_batch_to_cpu() -> UInt8Array:
        return uint8_batch.permute(0, 2, 3, 1).contiguous().cpu().numpy()

    def create_function(index: int) -> None:
        mapping = factories[index](lambda: copy_batch_to_cpu()[index])
        functions[index] = mapping.color_function if isinstance(mapping, Normalizer) else mapping

    _run_for_each_index(create_function, len(batch), thread_count)
    out = convert_from_uint8(apply_color_functions(uint8_batch, functions), batch.dtype)
    # An unchanged image keeps its original floats, without rounding to 8 bits.
    unchanged_indices = [index for index, function in enumerate(functions) if function is None]
    if unchanged_indices:
        out[unchanged_indices] = batch[unchanged_indices]
    return out


def _run_for_each_index(function: Callable[[int], None], count: int, thread_count: int) -> None:
    """Call `function` with each index below `count`, in one task per thread."""

    def run_shard(first_index: int) -> None:
        for index in range(first_index, count, thread_count):
            function(index)

    if thread_count == 1:
        run_shard(0)
    else:
        pool = _get_thread_pool(os.getpid(), torch.get_num_threads())
        list(pool.map(run_shard, range(thread_count)))


@cache
def _get_thread_pool(pid: int, max_workers: int) -> ThreadPoolExecutor:
    """Return a shared pool. `pid` is only part of the cache key, since threads do not survive a fork."""
    return ThreadPoolExecutor(max_workers, "wsinorm-batch")
