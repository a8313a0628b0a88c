"""Distil a network: fit the 3D LUT that best reproduces its output from each pixel's color alone."""

import logging
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array
from wsinorm.color.lab import rgb_to_lab
from wsinorm.color.pixels import UInt8Array
from wsinorm.io.readers.slide import ArraySlide
from wsinorm.learned.lut import DistilledModel
from wsinorm.learned.network import Network
from wsinorm.learned.training_data import TILE_SIZE, TrainingTile

logger = logging.getLogger(__name__)

MAX_TILE_COUNT = 64
MAX_PIXEL_COUNT = 1 << 19
#: Every fourth band of this many rows is held out from the fit, to measure the error on.
BAND_HEIGHT = 8
#: The number of nodes along each axis of the LUT.
LUT_SIZE = 33
#: A difference between adjacent nodes costs as much as an equal error on this fraction of the pixels.
SMOOTHNESS_WEIGHT = 2e-5
#: The corresponding cost of the shift itself, so that colors far from any sample remain unchanged.
SHRINKAGE_WEIGHT = 1e-6


def distil_network(network: Network, tiles: Sequence[TrainingTile], seed: int) -> DistilledModel:
    """Fit a distilled model to the output of `network` on a random subset of `tiles`.

    The header's "distance" is the CIE76 difference between the two models' results on held-out tissue pixels.
    """
    rng = np.random.default_rng(seed)
    is_held_out_row = np.arange(TILE_SIZE) // BAND_HEIGHT % 4 == 3
    is_held_out = np.broadcast_to(is_held_out_row[:, None], (TILE_SIZE, TILE_SIZE))

    training_pairs = []
    test_pairs = []
    for index in rng.permutation(len(tiles))[:MAX_TILE_COUNT]:
        tile = tiles[index]
        slide = ArraySlide(tile.pixels)
        network_output = np.empty((TILE_SIZE, TILE_SIZE, 3), np.uint8)
        network.transform_region(slide.read, slide.size.region, network_output)
        color_pairs = np.stack([tile.pixels.rgb, network_output], axis=2)
        is_training = ~is_held_out
        if tile.pixels.alpha is not None:
            is_training = is_training & (tile.pixels.alpha == 255)
        training_pairs.append(color_pairs[is_training])
        test_pairs.append(color_pairs[tile.tissue & is_held_out])

    training_inputs, training_targets = _sample_color_pairs(training_pairs)
    shifts = _fit_shifts(training_inputs, training_targets)
    model = DistilledModel(shifts, network.header | {"mpp": network.mpp})

    test_inputs, test_targets = _sample_color_pairs(test_pairs)
    distances = np.linalg.norm(rgb_to_lab(model.map_colors(test_inputs)) - rgb_to_lab(test_targets), axis=1)
    model.header["distance"] = {
        "mean": round(float(distances.mean()), 2),
        "percentile_95": round(float(np.quantile(distances, 0.95)), 2),
        "pixels": len(distances),
    }
    logger.debug("Distilled from %d pixels, with distance %s", len(training_inputs), model.header["distance"])
    return model


def _sample_color_pairs(pairs_per_tile: Sequence[UInt8Array]) -> tuple[UInt8Array, UInt8Array]:
    """Return at most MAX_PIXEL_COUNT evenly spaced inputs and targets, each (n, 3), from arrays of (m, 2, 3)."""
    pairs = np.concatenate(pairs_per_tile)
    step = len(pairs) // MAX_PIXEL_COUNT + 1
    return pairs[::step, 0], pairs[::step, 1]


def _fit_shifts(inputs: UInt8Array, targets: UInt8Array) -> NDArray[np.float32]:
    """Fit the shifts that map `inputs` to `targets`, both of shape (n, 3), by regularized least squares.

    The result has shape (LUT_SIZE, LUT_SIZE, LUT_SIZE, 3) and is in 8-bit units.
    """
    from scipy import sparse
    from scipy.sparse.linalg import cg

    sample_count = len(inputs)
    node_count = LUT_SIZE**3
    node_indices, weights = _compute_trilinear_weights(inputs)
    row_starts = np.arange(0, node_indices.size + 1, node_indices.shape[1])
    design = sparse.csr_array((weights.ravel(), node_indices.ravel(), row_starts), shape=(sample_count, node_count))

    differences = sparse.eye_array(LUT_SIZE - 1, LUT_SIZE, k=1) - sparse.eye_array(LUT_SIZE - 1, LUT_SIZE)
    laplacian_1d = differences.T @ differences
    laplacian_3d = sparse.kronsum(sparse.kronsum(laplacian_1d, laplacian_1d), laplacian_1d)

    normal_matrix = (
        design.T @ design / sample_count
        + SMOOTHNESS_WEIGHT * laplacian_3d
        + SHRINKAGE_WEIGHT * sparse.eye_array(node_count)
    )
    right_hand_sides = design.T @ (targets.astype(np.float64) - inputs) / sample_count
    preconditioner = sparse.diags_array(1 / normal_matrix.diagonal())
    channel_shifts = [cg(normal_matrix, column, rtol=1e-7, M=preconditioner)[0] for column in right_hand_sides.T]
    return np.stack(channel_shifts, axis=-1).reshape(LUT_SIZE, LUT_SIZE, LUT_SIZE, 3).astype(np.float32)


def _compute_trilinear_weights(colors: UInt8Array) -> tuple[NDArray[np.intp], Float64Array]:
    """Return the flat indices and weights, both of shape (n, 8), of the nodes around `colors`, of shape (n, 3)."""
    positions = colors * ((LUT_SIZE - 1) / 255)
    first_nodes = np.minimum(positions.astype(np.intp), LUT_SIZE - 2)
    fractions = positions - first_nodes
    corner_offsets = np.array(list(product((0, 1), repeat=3)))
    strides = np.array([LUT_SIZE**2, LUT_SIZE, 1])
    node_indices = (first_nodes @ strides)[:, None] + corner_offsets @ strides
    weights = [np.abs(1 - offset - fractions).prod(axis=1) for offset in corner_offsets]
    return node_indices, np.stack(weights, axis=1)
