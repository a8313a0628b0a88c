"""Plane fitting with priors on the stains' directions, after McCann et al. (2014)."""

import numpy as np

from wsinorm.color.density import Float64Array
from wsinorm.color.weighted_stats import compute_weighted_mean
from wsinorm.methods.baselines.deconvolution import create_deconvolution_method
from wsinorm.methods.baselines.macenko import (
    angles_to_vectors,
    compute_extreme_angles,
    compute_principal_plane,
    vectors_to_angles,
)

#: The weight of each expected stain in the plane fit, as a multiple of the scatter that no plane explains.
PRIOR_WEIGHT = 5.0
#: The maximum angle between a stain and the projection of its expected vector on the plane.
MAX_DEVIATION_RADIANS = np.radians(10)


def estimate_stains(density: Float64Array, weights: Float64Array, expected: Float64Array) -> Float64Array:
    """Return the extreme directions (2, 3) of optical densities (n, 3), constrained to be near `expected` (2, 3)."""
    scatter = density.T * weights @ density
    noise = np.linalg.eigvalsh(scatter)[0] + 1e-6 * np.trace(scatter)
    prior_scatter = PRIOR_WEIGHT * noise * expected.T @ expected
    plane = compute_principal_plane(scatter + prior_scatter, compute_weighted_mean(density, weights))
    prior_angles = np.sort(vectors_to_angles(plane, expected))
    angles = compute_extreme_angles(plane, density, weights)
    angles = angles.clip(prior_angles - MAX_DEVIATION_RADIANS, prior_angles + MAX_DEVIATION_RADIANS)
    return angles_to_vectors(plane, angles)


METHOD = create_deconvolution_method(estimate_stains)
