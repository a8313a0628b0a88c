"""LUT3D approximates the function that its nodes sample."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from wsinorm.color.lut3d import LUT3D, LUT_NODES

COLORS = np.random.default_rng(0).integers(0, 256, (20000, 3), np.uint8)


def generate_white_points(min_level):
    level = st.floats(min_level, 255)
    return st.tuples(level, level, level).map(np.array)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(generate_white_points(64))
def test_identity_nodes_preserve_all_colors(white):
    assert np.array_equal(LUT3D(LUT_NODES, white, white)(COLORS), COLORS)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(generate_white_points(233), generate_white_points(233), st.integers(0, 99))
def test_linear_function_is_reproduced_to_the_nearest_level(input_white, output_white, seed):
    matrix = np.eye(3) + np.random.default_rng(seed).uniform(-0.25, 0.25, (3, 3))
    expected = ((COLORS / input_white) @ matrix.T * output_white).clip(0, 255)
    actual = LUT3D(matrix @ LUT_NODES, input_white, output_white)(COLORS)
    assert np.abs(actual - expected).max() < 0.65


def test_grays_depend_only_on_gray_nodes():
    white = np.full(3, 240.0)
    grays = np.arange(256, dtype=np.uint8).repeat(3).reshape(-1, 3)
    is_gray_node = np.ptp(LUT_NODES, axis=0) == 0
    output_nodes = np.where(is_gray_node, LUT_NODES, np.random.default_rng(0).uniform(0, 1, LUT_NODES.shape))
    assert np.array_equal(LUT3D(output_nodes, white, white)(grays), grays)
