"""Compiled kernels that accumulate the per-superpixel sums from which features are derived.

All inputs have shape (height, width). A kernel reads a few pixels around each labeled pixel without bounds checks,
so `labels` must be -1 near the border.
"""

import numpy as np

from wsinorm._utils.jit import kernel
from wsinorm.classify.slic import LabelArray
from wsinorm.classify.tile import BoolArray, Float32Array

GRAY_LEVEL_COUNT = 8
#: In plane pixels. The paper's dark sub-objects have more than 15 pixels, which is 4 at half resolution.
MIN_DARK_OBJECT_AREA = 4


@kernel
def accumulate_local_structure(plane: Float32Array, labels: LabelArray, cell_count: int, step: int) -> Float32Array:
    """Sum terms of the gradient and the Hessian, taken as finite differences over `step` pixels.

    The result has shape (cell_count, 14), with these columns:

    - 0 and 1: the gradient magnitude and its square root.
    - 2 to 5: the peak, pit, ridge and valley responses.
    - 6 to 9: their squares.
    - 10 and 11: the gradient as a double-angle vector.
    - 12 and 13: the plane's value, weighted by the gradient magnitude and unweighted.
    """
    sums = np.zeros((cell_count, 14), np.float32)
    zero = np.float32(0)
    half = np.float32(0.5)
    for y in range(labels.shape[0]):
        above = plane[max(y - step, 0)]
        row = plane[y]
        below = plane[min(y + step, len(plane) - 1)]
        for x in range(labels.shape[1]):
            cell = labels[y, x]
            if cell < 0:
                continue
            left = x - step
            right = x + step
            value = row[x]

            dx = (row[right] - row[left]) * half
            dy = (below[x] - above[x]) * half
            magnitude = np.sqrt(dx * dx + dy * dy) + np.float32(1e-6)

            dxx = row[right] + row[left] - value - value
            dyy = below[x] + above[x] - value - value
            twice_dxy = (below[right] + above[left] - below[left] - above[right]) * half
            eigenvalue_gap = np.sqrt((dxx - dyy) * (dxx - dyy) + twice_dxy * twice_dxy)
            max_eigenvalue = (dxx + dyy + eigenvalue_gap) * half
            min_eigenvalue = (dxx + dyy - eigenvalue_gap) * half
            peak = max(-max_eigenvalue, zero)
            pit = max(min_eigenvalue, zero)
            ridge = max(-min_eigenvalue - abs(max_eigenvalue), zero)
            valley = max(max_eigenvalue - abs(min_eigenvalue), zero)

            terms = (
                magnitude,
                np.sqrt(magnitude),
                peak,
                pit,
                ridge,
                valley,
                peak * peak,
                pit * pit,
                ridge * ridge,
                valley * valley,
                (dx * dx - dy * dy) / magnitude,
                (dx + dx) * dy / magnitude,
                magnitude * value,
                value,
            )
            for index in range(14):
                sums[cell, index] += terms[index]
    return sums


@kernel
def accumulate_co_occurrences(levels: LabelArray, labels: LabelArray, cell_count: int) -> Float32Array:
    """Return each superpixel's symmetric gray-level co-occurrence matrix over four directions.

    The result has shape (cell_count, GRAY_LEVEL_COUNT ** 2). Each pixel contributes a total of 1.
    """
    matrices = np.zeros((cell_count, GRAY_LEVEL_COUNT * GRAY_LEVEL_COUNT), np.float32)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            cell = labels[y, x]
            if cell < 0:
                continue
            level = levels[y, x]
            for neighbor_level in (levels[y, x + 1], levels[y + 1, x - 1], levels[y + 1, x], levels[y + 1, x + 1]):
                matrices[cell, level * GRAY_LEVEL_COUNT + neighbor_level] += 0.125
                matrices[cell, neighbor_level * GRAY_LEVEL_COUNT + level] += 0.125
    return matrices


@kernel
def accumulate_border_contrast(plane: Float32Array, labels: LabelArray, cell_count: int) -> Float32Array:
    """Sum over the pixel pairs that cross each superpixel's border.

    The result has shape (cell_count, 4): the difference, its absolute value, the outer value and its square.
    """
    sums = np.zeros((cell_count, 4), np.float32)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            cell = labels[y, x]
            if cell < 0:
                continue
            for neighbor_y, neighbor_x in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
                if labels[neighbor_y, neighbor_x] != cell:
                    outer_value = plane[neighbor_y, neighbor_x]
                    difference = plane[y, x] - outer_value
                    terms = (difference, abs(difference), outer_value, outer_value * outer_value)
                    for index, term in enumerate(terms):
                        sums[cell, index] += term
    return sums


@kernel
def accumulate_dark_objects(dark: BoolArray, labels: LabelArray, cell_count: int) -> Float32Array:
    """Sum over the 4-connected components of `dark` within each superpixel.

    The result has shape (cell_count, 7): the count, and then the area, asymmetry and density, each followed by its
    square. Components smaller than `MIN_DARK_OBJECT_AREA` are ignored.
    """
    sums = np.zeros((cell_count, 7), np.float32)
    unvisited = dark & (labels >= 0)
    # The flood fill's offsets (dy, dx) from its seed pixel. No superpixel is larger than four cells.
    stack = np.empty((labels.size // cell_count * 4, 2), np.int64)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            if not unvisited[y, x]:
                continue
            cell = labels[y, x]
            unvisited[y, x] = False
            stack[0, 0] = 0
            stack[0, 1] = 0
            stack_size = 1
            area = sum_x = sum_y = sum_xx = sum_xy = sum_yy = 0.0
            while stack_size:
                stack_size -= 1
                dy = stack[stack_size, 0]
                dx = stack[stack_size, 1]
                area += 1
                sum_x += dx
                sum_y += dy
                sum_xx += dx * dx
                sum_xy += dx * dy
                sum_yy += dy * dy
                for next_dy, next_dx in ((dy - 1, dx), (dy + 1, dx), (dy, dx - 1), (dy, dx + 1)):
                    if unvisited[y + next_dy, x + next_dx] and labels[y + next_dy, x + next_dx] == cell:
                        unvisited[y + next_dy, x + next_dx] = False
                        stack[stack_size, 0] = next_dy
                        stack[stack_size, 1] = next_dx
                        stack_size += 1
            if area < MIN_DARK_OBJECT_AREA:
                continue
            variance_x = (sum_xx - sum_x * sum_x / area) / area
            variance_y = (sum_yy - sum_y * sum_y / area) / area
            covariance = (sum_xy - sum_x * sum_y / area) / area
            asymmetry = np.hypot(variance_x - variance_y, 2 * covariance) / (variance_x + variance_y)
            density = np.sqrt(area) / (1 + np.sqrt(variance_x + variance_y))
            for index, term in enumerate((1.0, area, area**2, asymmetry, asymmetry**2, density, density**2)):
                sums[cell, index] += term
    return sums
