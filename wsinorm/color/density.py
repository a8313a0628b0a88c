"""Optical density and its decomposition into stain concentrations (the Beer-Lambert law)."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.pixels import UInt8Array

Float64Array = NDArray[np.float64]
#: Maps uint8 (n, 3) to float32 (n, stain_count). The result for a row must not depend on the other rows.
DensityFunction = Callable[[UInt8Array], NDArray[np.float32]]

#: Added to the diagonal of a Gram matrix, so that it is invertible even if stains are collinear.
_GRAM_REGULARIZATION = 1e-12


def normalize_rows(vectors: ArrayLike) -> Float64Array:
    """Scale `vectors` (..., m) to unit length along the last axis. Zero vectors remain zero."""
    rows = np.asarray(vectors, np.float64)
    norms = np.sqrt((rows * rows).sum(-1, keepdims=True))
    return rows / np.maximum(norms, 1e-300)


def compute_angle_degrees(first: ArrayLike, second: ArrayLike) -> Float64Array:
    """Return the angles (...) in degrees between the vectors `first` and `second`, both (..., m)."""
    cosines = (normalize_rows(first) * normalize_rows(second)).sum(-1)
    return np.degrees(np.arccos(np.clip(cosines, -1, 1)))


def compute_min_stain_angle(stains: Float64Array) -> float:
    """Return the smallest angle, in degrees, between one of the unit `stains` (k, 3) and the span of the others.

    Near 0, the stains cannot be separated.
    """
    if len(stains) == 2:
        gram = (stains @ stains.T).tolist()
        squared_norm_product = gram[0][0] * gram[1][1]
        if not squared_norm_product > 0:
            return 0.0
        cosine = abs(gram[0][1]) / max(math.sqrt(squared_norm_product), 1e-300)
        return math.degrees(math.acos(min(cosine, 1.0)))
    inverse_squared_sines = np.diag(np.linalg.inv(_compute_gram_matrix(stains)))
    min_sine = np.abs(inverse_squared_sines).max() ** -0.5
    return float(np.degrees(np.arcsin(min(1.0, min_sine))))


def srgb_to_linear(rgb: ArrayLike) -> Float64Array:
    """Convert sRGB values of any shape to linear RGB. Both range from 0 to 255."""
    encoded = np.asarray(rgb, np.float64) / 255
    return 255 * np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def linear_to_srgb(linear_rgb: Float64Array) -> Float64Array:
    """Convert linear RGB values of any shape to sRGB. Both range from 0 to 255, and negative values become 0."""
    linear = np.maximum(linear_rgb, 0) / 255
    return 255 * np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def rgb_to_density(rgb: ArrayLike, white: ArrayLike, linear: bool = False) -> Float64Array:
    """Return the optical density, -ln(max(rgb, 1) / white).

    Parameters
    ----------
    rgb : (..., 3) array_like
        Colors from 0 to 255.
    white : (3,) array_like
        The background color, from 0 to 255.
    linear : bool
        Whether to convert both to linear RGB first.

    Returns
    -------
    (..., 3) ndarray
        Negative where a color is brighter than `white`.
    """
    values = np.maximum(np.asarray(rgb, np.float64), 1)
    if linear:
        return np.log(srgb_to_linear(white) / srgb_to_linear(values))
    return np.log(np.asarray(white) / values)


def density_to_rgb(density: Float64Array, white: ArrayLike, linear: bool = False) -> UInt8Array:
    """Invert `rgb_to_density` for `density` (..., 3), then clip and round to uint8."""
    transmittance = np.exp(-np.maximum(density, -20))
    values = linear_to_srgb(srgb_to_linear(white) * transmittance) if linear else np.asarray(white) * transmittance
    return np.rint(np.minimum(values, 255)).astype(np.uint8)


def compute_density_table(white: ArrayLike, linear: bool = False) -> Float64Array:
    """Return the optical density (256, 3) of each 8-bit value in each channel."""
    return rgb_to_density(np.arange(256)[:, None], white, linear)


def compute_unmixing_matrix(stains: Float64Array) -> Float64Array:
    """Return the (3, k) matrix that maps optical density to the least-squares concentrations of `stains` (k, 3)."""
    return np.asarray(np.linalg.solve(_compute_gram_matrix(stains), stains), np.float64).T


def _compute_gram_matrix(stains: Float64Array) -> Float64Array:
    """Return the regularized Gram matrix (k, k) of `stains` (k, 3)."""
    return stains @ stains.T + _GRAM_REGULARIZATION * np.eye(len(stains))


def matmul_deterministic(rows: Float64Array, matrix: Float64Array) -> Float64Array:
    """Return `rows` (n, k) @ `matrix` (k, m). Unlike with BLAS, a row's result does not depend on the batch."""
    product = rows[:, :1] * matrix[0]
    for index in range(1, len(matrix)):
        product += rows[:, index : index + 1] * matrix[index]
    return product


def create_density_projection(
    white: ArrayLike, matrix: Float64Array, linear: bool = False
) -> Callable[[UInt8Array], Float64Array]:
    """Return a table-based function from uint8 colors (n, 3) to their optical density @ `matrix` (3, m)."""
    channel_terms = np.ascontiguousarray(compute_density_table(white, linear).T[:, :, None] * matrix[:, None, :])

    def project_colors(colors: UInt8Array) -> Float64Array:
        return _sum_channel_terms(as_read_only(colors), channel_terms)

    return project_colors


@kernel
def _sum_channel_terms(colors: UInt8Array, terms: Float64Array) -> Float64Array:
    """Look up each channel of `colors` (n, 3) in `terms` (3, 256, m), and return the sums (n, m)."""
    sums = np.empty((len(colors), terms.shape[2]))
    for row in range(len(colors)):
        for column in range(terms.shape[2]):
            red_term = terms[0, colors[row, 0], column]
            green_term = terms[1, colors[row, 1], column]
            blue_term = terms[2, colors[row, 2], column]
            sums[row, column] = red_term + green_term + blue_term
    return sums
