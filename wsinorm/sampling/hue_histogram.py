"""The terms of the weighted hue histogram (Maji and Mahapatra 2020, eq. 3 to 5), in integer arithmetic."""

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import kernel
from wsinorm.color.hsi import HUE_BIN_COUNT
from wsinorm.color.pixels import UInt8Array

#: The fixed-point value of 360 degrees. With 16-bit hues, integer overflow wraps a difference around the circle.
HUE_SCALE = 1 << 16
#: The fixed-point value of a saturation of 1.
SATURATION_SCALE = 1 << 12


@kernel
def compute_hue_and_saturation(
    rows: UInt8Array, border: int, transmittance_table: NDArray[np.float32]
) -> tuple[NDArray[np.uint16], NDArray[np.uint16]]:
    """Return the fixed-point HSI hue and saturation, each (height - 2 * border, width - 2 * border).

    `rows` (height, 3 * width) is interleaved RGB. `transmittance_table` (3, 256) is applied to each channel first.
    """
    float32 = np.float32  # Numba would promote an expression with an uncast literal to float64.
    height = rows.shape[0] - 2 * border
    width = rows.shape[1] // 3 - 2 * border
    hues = np.empty((height, width), np.uint16)
    saturations = np.empty((height, width), np.uint16)
    reds = np.empty(width, np.float32)
    greens = np.empty(width, np.float32)
    blues = np.empty(width, np.float32)
    for y in range(height):
        row = rows[y + border, 3 * border :]
        row_hues = hues[y]
        row_saturations = saturations[y]
        for x in range(width):
            reds[x], greens[x], blues[x] = (
                transmittance_table[0, row[3 * x]],
                transmittance_table[1, row[3 * x + 1]],
                transmittance_table[2, row[3 * x + 2]],
            )
        for x in range(width):
            red, green, blue = reds[x], greens[x], blues[x]
            chroma_x = red + red - green - blue
            chroma_y = float32(1.7320508) * (green - blue)

            # Hastings' polynomial for the arctangent is accurate to 0.001 degrees and, unlike atan2, vectorizes.
            tangent = min(abs(chroma_x), abs(chroma_y)) / max(abs(chroma_x), abs(chroma_y), float32(1e-20))
            square = tangent * tangent
            polynomial = float32(-0.085133) + square * float32(0.0208351)
            polynomial = float32(0.180141) + square * polynomial
            polynomial = float32(-0.3302995) + square * polynomial
            polynomial = float32(0.999866) + square * polynomial
            angle = tangent * polynomial
            # Reflect the angle from the first octant into its own.
            angle = float32(np.pi / 2) - angle if abs(chroma_y) > abs(chroma_x) else angle
            angle = float32(np.pi) - angle if chroma_x < 0 else angle
            angle = float32(2 * np.pi) - angle if chroma_y < 0 else angle

            row_hues[x] = np.int32(angle * float32(HUE_SCALE / (2 * np.pi)) + float32(0.5))
            min_to_mean_ratio = float32(3 * SATURATION_SCALE) * min(red, green, blue) / (red + green + blue)
            row_saturations[x] = np.int32(float32(SATURATION_SCALE + 0.5) - min_to_mean_ratio)
    return hues, saturations


@kernel
def _compute_bin_index(hue: int) -> np.uint32:
    """Return the index of the bin that is nearest to the fixed-point `hue`."""
    shifted_hue = (hue + HUE_SCALE // (2 * HUE_BIN_COUNT)) & (HUE_SCALE - 1)
    return np.uint32((shifted_hue * HUE_BIN_COUNT) >> 16)


@kernel
def count_hues(
    hues: NDArray[np.uint16],
    saturations: NDArray[np.uint16],
    scanned: UInt8Array,
    mask: NDArray[np.bool_],
    neighbor_weights: NDArray[np.float32],
) -> NDArray[np.int64]:
    """Accumulate the histograms of eq. 3 and eq. 5. Eq. 5 is evaluated on the circle, as a mean of wrapped differences.

    Parameters
    ----------
    hues, saturations : (height + 2, width + 2) uint16 ndarray
        Fixed-point values, with a border of 1 pixel.
    scanned : (height + 2, width + 2) uint8 ndarray
        0 for pixels that do not count as neighbors.
    mask : (height, width) bool ndarray
        The pixels to count.
    neighbor_weights : (k,) float32 ndarray
        alpha / (1 + alpha), for each alpha.

    Returns
    -------
    (1 + k, HUE_BIN_COUNT) int64 ndarray
        Row 0 sums the fixed-point saturation (eq. 3). Each other row counts the smoothed hues (eq. 5) for one weight.
    """
    height, width = mask.shape
    counts = np.zeros((1 + len(neighbor_weights), HUE_BIN_COUNT), np.int64)
    difference_sums = np.empty(width, np.int32)
    neighbor_counts = np.empty(width, np.int32)
    bin_indices = np.empty(width, np.uint16)
    # The mask is applied as an integer factor, so that the loops have no branches.
    for y in range(height):
        row_hues = hues[y + 1, 1:]
        row_saturations = saturations[y + 1, 1:]
        row_mask = mask[y]
        difference_sums[:] = 0
        neighbor_counts[:] = 0
        for neighbor in (0, 1, 2, 3, 5, 6, 7, 8):  # The 3 x 3 neighborhood in row-major order, without its center.
            neighbor_hues = hues[y + neighbor // 3, neighbor % 3 :]
            neighbor_scanned = scanned[y + neighbor // 3, neighbor % 3 :]
            for x in range(width):
                difference_sums[x] += np.int16(neighbor_hues[x] - row_hues[x]) if neighbor_scanned[x] else 0
                neighbor_counts[x] += int(neighbor_scanned[x] != 0)

        for x in range(width):
            counts[0, _compute_bin_index(row_hues[x])] += row_saturations[x] * int(row_mask[x])

        for index in range(len(neighbor_weights)):
            weight = neighbor_weights[index]
            histogram = counts[1 + index]
            for x in range(width):
                shift = weight * np.float32(difference_sums[x]) / max(np.float32(neighbor_counts[x]), np.float32(1))
                bin_indices[x] = _compute_bin_index(row_hues[x] + np.int32(shift))
            for x in range(width):
                histogram[bin_indices[x]] += int(row_mask[x])
    return counts
