"""Apply color functions on an accelerator, with results that are bit-identical to those on the CPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from wsinorm.color.linear import LinearDensityMap
from wsinorm.color.lut3d import CELL_DIAGONAL_STRIDE, DELTA_SCALE, LUT3D, WEIGHT_SCALE
from wsinorm.color.lut_cache import ColorFunction

#: Limits the temporary tensors, which take about 200 bytes per pixel.
MAX_PIXELS_PER_CALL = 1 << 22

# The bit fields of `LUT3D.packed_coordinates`: balanced level << 32 | fraction << 22 | stride << 13 | node offset.
_LEVEL_SHIFT = 32
_FRACTION_SHIFT = 22
_STRIDE_SHIFT = 13
_LOW_WORD_MASK = 0xFFFFFFFF
_STRIDE_MASK = 0x1FF
_OFFSET_MASK = 0x1FFF
# `LUT3D.packed_deltas` has one field for each channel.
_DELTA_BITS = 21
_DELTA_MASK = 0x1FFFFF

#: Maps int64 samples of shape (n, 3, pixel_count), with n color functions of one type, to levels from 0 to 255.
type _Implementation = Callable[..., Tensor]


def apply_color_functions(images: Tensor, functions: Sequence[ColorFunction | None]) -> Tensor:
    """Map each of `images`, uint8 of shape (n, 3, height, width), with its function. None leaves an image unchanged."""
    indices_by_implementation: dict[_Implementation, list[int]] = defaultdict(list)
    for index, function in enumerate(functions):
        if function is not None:
            indices_by_implementation[_select_implementation(function, images.device)].append(index)

    out = images.clone(memory_format=torch.contiguous_format)
    samples = images.flatten(2)
    images_per_call = MAX_PIXELS_PER_CALL // samples.shape[2] + 1
    for implementation, all_indices in indices_by_implementation.items():
        for group in batched(all_indices, images_per_call, strict=False):
            indices = list(group)
            levels = implementation(samples[indices].long(), [functions[index] for index in indices])
            out.flatten(2)[indices] = levels.to(torch.uint8)
    return out


def _select_implementation(function: ColorFunction, device: torch.device) -> _Implementation:
    if type(function) is LUT3D:
        return _interpolate_luts
    if type(function) is LinearDensityMap and device.type != "mps":  # Apple's GPUs do not support float64.
        return _apply_linear_maps
    return _apply_cached_luts


def _stack_on_device(arrays: Sequence[np.ndarray | float], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(arrays)).to(device)


def _interpolate_luts(samples: Tensor, luts: Sequence[LUT3D]) -> Tensor:
    """Repeat the integer tetrahedral interpolation of `wsinorm.color.lut3d` for `samples`, (n, 3, pixel_count)."""
    deltas = _stack_on_device([lut.packed_deltas for lut in luts], samples.device)
    coordinates = _stack_on_device([lut.packed_coordinates for lut in luts], samples.device).gather(2, samples)

    # The fraction is the top field of the low word, so comparing low words orders the channels by their fractions.
    low_words = coordinates & _LOW_WORD_MASK
    min_word, max_word = low_words.aminmax(dim=1)
    word_sum = low_words.sum(1)
    max_fraction = max_word >> _FRACTION_SHIFT
    median_fraction = (word_sum - max_word - min_word) >> _FRACTION_SHIFT
    min_fraction = min_word >> _FRACTION_SHIFT

    first_node = word_sum & _OFFSET_MASK
    last_node = first_node + CELL_DIAGONAL_STRIDE
    second_node = first_node + ((max_word >> _STRIDE_SHIFT) & _STRIDE_MASK)
    third_node = last_node - ((min_word >> _STRIDE_SHIFT) & _STRIDE_MASK)
    packed_sums = (
        deltas.gather(1, first_node) * (WEIGHT_SCALE - max_fraction)
        + deltas.gather(1, second_node) * (max_fraction - median_fraction)
        + deltas.gather(1, third_node) * (median_fraction - min_fraction)
        + deltas.gather(1, last_node) * min_fraction
    )

    shifted_sums = [packed_sums, packed_sums >> _DELTA_BITS, packed_sums >> (2 * _DELTA_BITS)]
    scaled_levels = (torch.stack(shifted_sums, 1) & _DELTA_MASK) + (coordinates >> _LEVEL_SHIFT)
    return (scaled_levels // (WEIGHT_SCALE * DELTA_SCALE)).clamp_(0, 255)


def _apply_linear_maps(samples: Tensor, maps: Sequence[LinearDensityMap]) -> Tensor:
    """Multiply the tabulated factors of the three input channels of `samples`, (n, 3, pixel_count)."""
    factors = _stack_on_device([linear_map.factors for linear_map in maps], samples.device).transpose(2, 3)
    offsets = _stack_on_device([linear_map.offset for linear_map in maps], samples.device)

    def gather_factors(channel: int) -> Tensor:
        channel_samples = samples[:, channel : channel + 1].expand_as(samples)
        return factors[:, channel].gather(2, channel_samples)

    product = gather_factors(0) * gather_factors(1) * gather_factors(2)
    return (product + offsets[:, None, None]).clamp_(max=255)


@lru_cache(maxsize=8)  # 64 MiB each.
def _get_device_lut(function: ColorFunction, device: torch.device) -> Tensor:
    """Return the table from packed RGB to packed RGB for `function`, with -1 for entries not yet computed."""
    with torch.inference_mode(False):  # An inference tensor could not be updated outside inference mode.
        return torch.full((1 << 24,), -1, dtype=torch.int32, device=device)


def _apply_cached_luts(samples: Tensor, functions: Sequence[ColorFunction]) -> Tensor:
    """Apply any functions to `samples`, (n, 3, pixel_count), like CachedLUT. Only uncached colors go to the CPU."""
    packed_images = []
    for (red, green, blue), function in zip(samples, functions, strict=True):
        lut = _get_device_lut(function, samples.device)
        keys = red | (green << 8) | (blue << 16)
        missing_keys = keys[lut[keys] < 0].unique()
        if len(missing_keys):
            colors = missing_keys.int().cpu().numpy().view(np.uint8).reshape(-1, 4)[:, :3]
            entries = np.pad(function(colors), ((0, 0), (0, 1))).view(np.int32)[:, 0]
            lut[missing_keys] = torch.from_numpy(entries).to(lut.device)
        packed_images.append(lut[keys])
    packed = torch.stack(packed_images)
    return torch.stack([packed, packed >> 8, packed >> 16], 1) & 0xFF
