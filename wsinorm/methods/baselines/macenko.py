"""Plane fitting (Macenko et al. 2009): the stains are the extreme directions in the principal plane of densities."""

import numpy as np

from wsinorm.color.density import Float64Array, normalize_rows
from wsinorm.color.weighted_stats import compute_weighted_mean, compute_weighted_quantile
from wsinorm.methods.baselines.deconvolution import create_deconvolution_method

#: The fraction of pixels that lies beyond each extreme direction.
OUTLIER_FRACTION = 0.01


def compute_principal_plane(scatter: Float64Array, mean_density: Float64Array) -> Float64Array:
    """Return orthonormal axes (2, 3) of the principal plane of `scatter` (3, 3).

    The first axis is the projection of `mean_density` (3,), so that the pixels' angles do not wrap around.
    """
    eigenvectors = np.linalg.eigh(scatter).eigenvectors
    axes = eigenvectors[:, 1:].T
    cos, sin = normalize_rows(axes @ mean_density)
    return np.array([[cos, sin], [-sin, cos]]) @ axes


def vectors_to_angles(plane: Float64Array, vectors: Float64Array) -> Float64Array:
    """Return the angles (n,), in radians, of `vectors` (n, 3) projected on `plane` (2, 3)."""
    x, y = (vectors @ plane.T).T
    return np.arctan2(y, x)


def angles_to_vectors(plane: Float64Array, angles: Float64Array) -> Float64Array:
    """Return the unit vectors (n, 3) in `plane` (2, 3) at `angles` (n,), in radians."""
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) @ plane


def compute_extreme_angles(plane: Float64Array, density: Float64Array, weights: Float64Array) -> Float64Array:
    """Return the robust minimum and maximum (2,) of the angles of optical densities (n, 3) in `plane`, in radians."""
    angles = vectors_to_angles(plane, density)
    return compute_weighted_quantile(angles, weights, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])


def estimate_stains(density: Float64Array, weights: Float64Array, expected: Float64Array) -> Float64Array:
    """Return the two extreme directions (2, 3) of optical densities (n, 3). `expected` is not used."""
    mean_density = compute_weighted_mean(density, weights)
    centered = density - mean_density
    plane = compute_principal_plane(centered.T * weights @ centered, mean_density)
    return angles_to_vectors(plane, compute_extreme_angles(plane, density, weights))


METHOD = create_deconvolution_method(estimate_stains)
