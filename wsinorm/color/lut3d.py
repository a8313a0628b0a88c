"""A 3D LUT for smooth color functions, with tetrahedral interpolation in integer arithmetic."""

from typing import override

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.density import Float64Array
from wsinorm.color.linear import DirectColorFunction
from wsinorm.color.pixels import UInt8Array

#: The transmittance of the nodes along each axis. Grays lie on the diagonal, so only gray nodes determine them.
KNOTS = np.array([0, 4, 10, 17, 25, 33, 41, 49, 57, 64, 71, 77, 83, 88, 92, 95, 97.5, 100, 110]) / 100
KNOT_COUNT = len(KNOTS)
#: The transmittance (3, KNOT_COUNT ** 3) of every node.
LUT_NODES = np.stack(np.meshgrid(KNOTS, KNOTS, KNOTS, indexing="ij")).reshape(3, -1).astype(np.float32)
#: The difference between the node indices of a cell's first and last corner.
CELL_DIAGONAL_STRIDE = KNOT_COUNT * KNOT_COUNT + KNOT_COUNT + 1

# A node's three deltas (output minus input) share one int64, with 21 bits each. That holds a delta of -256 to 255
# levels, with 4 fractional bits, times an 8-bit interpolation weight.
#: The fixed-point value of an interpolation weight of 1.
WEIGHT_SCALE = 255
#: The fixed-point value of a delta of one 8-bit level.
DELTA_SCALE = 16
#: Added to each delta, in levels, so that it is non-negative.
_DELTA_BIAS = 256
_DELTA_BITS = 21
_DELTA_MASK = (1 << _DELTA_BITS) - 1

# The bit fields of `LUT3D.packed_coordinates`.
_LEVEL_SHIFT = 32
_FRACTION_SHIFT = 22
_STRIDE_SHIFT = 13
_STRIDE_MASK = 0x1FF
_NODE_OFFSET_MASK = 0x1FFF

#: The number of pixels that each of the kernel's loops processes at a time.
_BATCH_SIZE = 256


class LUT3D(DirectColorFunction):
    """A color function that is defined by its values at LUT_NODES.

    Parameters
    ----------
    output_nodes : (3, KNOT_COUNT ** 3) ndarray
        The output transmittance at each of LUT_NODES, relative to `output_white`.
    input_white, output_white : (3,) ndarray
        The background colors, from 0 to 255. The first is mapped to the second.

    Attributes
    ----------
    packed_deltas : (KNOT_COUNT ** 3,) int64 ndarray
        The biased fixed-point deltas of each node: red | green << 21 | blue << 42.
    packed_coordinates : (3, 256) int64 ndarray
        For each channel and input value: white-balanced level << 32 | fraction of the cell << 22 |
        the axis's stride << 13 | the cell's node offset along the axis.
    """

    def __init__(
        self, output_nodes: NDArray[np.floating], input_white: Float64Array, output_white: Float64Array
    ) -> None:
        self.packed_deltas = _pack_deltas(output_nodes, output_white)
        self.packed_coordinates = _pack_coordinates(input_white, output_white)

    @override
    def __call__(self, colors: UInt8Array) -> UInt8Array:
        out = np.empty(colors.shape, np.uint8)
        samples = as_read_only(colors).reshape(-1)
        _interpolate_tetrahedral(samples, self.packed_deltas, self.packed_coordinates, out.reshape(-1))
        return out


def _pack_deltas(output_nodes: NDArray[np.floating], output_white: Float64Array) -> NDArray[np.int64]:
    deltas = (output_nodes - LUT_NODES) * (output_white[:, None] * DELTA_SCALE).astype(np.float32)
    biased_deltas = deltas + (_DELTA_BIAS * DELTA_SCALE + 0.5)
    red, green, blue = biased_deltas.clip(0, 2 * _DELTA_BIAS * DELTA_SCALE - 1).astype(np.int64)
    return red | green << _DELTA_BITS | blue << (2 * _DELTA_BITS)


def _pack_coordinates(input_white: Float64Array, output_white: Float64Array) -> NDArray[np.int64]:
    transmittance = np.arange(256) / input_white[:, None]
    positions = np.interp(transmittance, KNOTS, np.arange(KNOT_COUNT))
    cell_indices = np.minimum(positions.astype(np.int64), KNOT_COUNT - 2)
    fractions = np.rint((positions - cell_indices) * WEIGHT_SCALE).astype(np.int64)
    strides = np.array([[KNOT_COUNT * KNOT_COUNT], [KNOT_COUNT], [1]])
    balanced_levels = transmittance * output_white[:, None] + 0.5 - _DELTA_BIAS
    fixed_point_levels = np.rint(balanced_levels * WEIGHT_SCALE * DELTA_SCALE).astype(np.int64)
    # Sorting the low 32 bits orders the channels by fraction, and keeps each channel's stride with its fraction.
    low_bits = fractions << _FRACTION_SHIFT | strides << _STRIDE_SHIFT | cell_indices * strides
    return fixed_point_levels << _LEVEL_SHIFT | low_bits


@kernel
def _interpolate_tetrahedral(
    samples: UInt8Array, packed_deltas: NDArray[np.int64], packed_coordinates: NDArray[np.int64], out: UInt8Array
) -> None:
    """Map interleaved RGB `samples` (3 * n,) into `out` (3 * n,).

    Table lookups and arithmetic are in separate loops, so that the arithmetic vectorizes. The int32 casts stop Numba
    from widening it to 64 bits.
    """
    int32 = np.int32
    coordinates = np.empty((3, _BATCH_SIZE), np.int64)
    weighted_deltas = np.empty(_BATCH_SIZE, np.int64)
    vertices = np.empty((3, _BATCH_SIZE), np.uint32)
    weights = np.empty((4, _BATCH_SIZE), np.int32)
    levels = np.empty((3, _BATCH_SIZE), np.uint8)
    for start in range(0, len(samples), 3 * _BATCH_SIZE):
        batch = samples[start : start + 3 * _BATCH_SIZE]
        batch_out = out[start:]
        pixel_count = len(batch) // 3

        for x in range(pixel_count):
            coordinates[0, x] = packed_coordinates[0, batch[3 * x]]
            coordinates[1, x] = packed_coordinates[1, batch[3 * x + 1]]
            coordinates[2, x] = packed_coordinates[2, batch[3 * x + 2]]

        # Select the tetrahedron. Its fourth vertex is always the cell's last corner.
        for x in range(pixel_count):
            red, green, blue = int32(coordinates[0, x]), int32(coordinates[1, x]), int32(coordinates[2, x])
            largest = max(red, max(green, blue))
            smallest = min(red, min(green, blue))
            first_vertex = int32(red + green + blue) & _NODE_OFFSET_MASK
            max_fraction = largest >> _FRACTION_SHIFT
            median_fraction = int32(red ^ green ^ blue ^ largest ^ smallest) >> _FRACTION_SHIFT
            min_fraction = smallest >> _FRACTION_SHIFT
            vertices[0, x] = first_vertex
            vertices[1, x] = first_vertex + (largest >> _STRIDE_SHIFT & _STRIDE_MASK)
            vertices[2, x] = first_vertex + CELL_DIAGONAL_STRIDE - (smallest >> _STRIDE_SHIFT & _STRIDE_MASK)
            weights[0, x] = WEIGHT_SCALE - max_fraction
            weights[1, x] = max_fraction - median_fraction
            weights[2, x] = median_fraction - min_fraction
            weights[3, x] = min_fraction

        # Interpolate the three packed channels at once.
        for x in range(pixel_count):
            weighted_deltas[x] = (
                packed_deltas[vertices[0, x]] * weights[0, x]
                + packed_deltas[vertices[1, x]] * weights[1, x]
                + packed_deltas[vertices[2, x]] * weights[2, x]
                + packed_deltas[np.uint32(vertices[0, x] + CELL_DIAGONAL_STRIDE)] * weights[3, x]
            )

        for channel in range(3):
            shift = np.uint64(_DELTA_BITS * channel)
            channel_coordinates = coordinates[channel]
            channel_levels = levels[channel]
            for x in range(pixel_count):
                delta = int32(int32(np.uint64(weighted_deltas[x]) >> shift) & _DELTA_MASK)
                level = int32(delta + int32(channel_coordinates[x] >> _LEVEL_SHIFT))
                # This equals integer division: the 0.5 keeps the quotient further from an integer than the
                # float32 rounding error.
                quotient = (np.float32(level) + np.float32(0.5)) * np.float32(1 / (WEIGHT_SCALE * DELTA_SCALE))
                channel_levels[x] = min(max(int32(quotient), int32(0)), int32(255))

        for x in range(pixel_count):
            batch_out[3 * x], batch_out[3 * x + 1], batch_out[3 * x + 2] = levels[0, x], levels[1, x], levels[2, x]
