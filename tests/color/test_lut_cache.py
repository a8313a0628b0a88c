"""CachedLUT returns what its color function returns, and evaluates it once per color."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.slides import create_tissue_image
from hypothesis import given, settings
from hypothesis import strategies as st

import wsinorm
from wsinorm.color.lut_cache import CachedLUT
from wsinorm.methods import METHODS, create_color_function

ALLOCATORS = {
    "rgb": lambda height, width: np.zeros((height, width, 3), np.uint8),
    "rgba": lambda height, width: np.zeros((height, width, 4), np.uint8),
    "rgb with a padding byte": lambda height, width: np.zeros((height, width, 4), np.uint8)[..., :3],
    "planar": lambda height, width: np.zeros((3, height, width), np.uint8).transpose(1, 2, 0),
    "planar rgba": lambda height, width: np.zeros((4, height, width), np.uint8).transpose(1, 2, 0),
    "reversed": lambda height, width: np.zeros((height, width, 3), np.uint8)[::-1, :, ::-1],
    "column-major": lambda height, width: np.zeros((width, height, 3), np.uint8).transpose(1, 0, 2),
}
SENTINEL = 7


def hash_colors(colors):
    return (colors.astype(int) @ [[3, 1, 7], [5, 11, 1], [1, 13, 2]] % 256).astype(np.uint8)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 40), st.integers(1, 70), st.sampled_from(list(ALLOCATORS)))
def test_lookup_equals_function_in_every_memory_layout(height, width, layout):
    rgb = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    canvas = ALLOCATORS[layout](height + 2, width + 2)
    out = canvas[1:-1, 1:-1]
    cold_lut = CachedLUT(hash_colors)
    warm_lut = CachedLUT(hash_colors)
    assert np.array_equal(warm_lut(rgb), hash_colors(rgb))
    for lut in (cold_lut, warm_lut):
        canvas[...] = SENTINEL
        assert lut(rgb, out) is out
        assert np.array_equal(out[..., :3], hash_colors(rgb))
        assert (out[..., 3:] == 255).all()
        out[...] = SENTINEL
        assert (canvas == SENTINEL).all(), "pixels outside of out were modified"


def test_no_two_colors_share_an_entry():
    all_colors = np.arange(1 << 24, dtype=np.uint32).view(np.uint8).reshape(4096, 4096, 4)[..., :3]
    lut = CachedLUT(np.invert)
    for state in ("cold", "warm"):
        assert np.array_equal(lut(all_colors), ~all_colors), state


@pytest.mark.parametrize("method", METHODS)
def test_result_for_a_color_is_independent_of_its_batch(method):
    source = wsinorm.fit(create_tissue_image(), method)
    reference = wsinorm.fit(create_tissue_image(seed=1, strength=1.2, stains="he"), method)
    function = create_color_function(source, reference)
    colors = np.random.default_rng(0).integers(0, 256, (40_000, 3), np.uint8)
    expected = function(colors)
    assert np.array_equal(CachedLUT(function)(colors[None, ::-1])[0, ::-1], expected)
    single_color_results = [function(colors[index : index + 1]) for index in range(200)]
    assert np.array_equal(np.concatenate(single_color_results), expected[:200])


def test_each_color_is_computed_once_across_threads():
    batch_sizes = []

    def record_batch(colors):
        batch_sizes.append(len(colors))
        return hash_colors(colors)

    lut = CachedLUT(record_batch)
    images = np.random.default_rng(0).integers(0, 40, (16, 100, 100, 3), np.uint8)
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lut, images)), hash_colors(images))
    assert sum(batch_sizes) == len(np.unique(images.reshape(-1, 3), axis=0))


def test_pooled_table_has_no_stale_entries():
    image = create_tissue_image()
    for shift in range(6):
        # The LUT is a temporary, so its table returns to the pool before the next iteration.
        actual = CachedLUT(lambda colors, shift=shift: colors >> shift)(image)
        assert np.array_equal(actual, image >> shift)


def test_failed_call_leaves_no_invalid_entries():
    errors = [MemoryError]

    def fail_once(colors):
        if errors:
            raise errors.pop()
        return hash_colors(colors)

    image = create_tissue_image()
    lut = CachedLUT(fail_once)
    with pytest.raises(MemoryError):
        lut(image)
    assert np.array_equal(lut(image), hash_colors(image))
