"""Stain vectors from hue clusters, by non-negative matrix factorization (Maji and Mahapatra 2020, section II-D)."""

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array, compute_unmixing_matrix, normalize_rows
from wsinorm.color.hsi import compute_hue_bins, hsi_to_rgb, rgb_to_hsi

TOLERANCE = 1e-4
MAX_ITERATIONS = 100


def compute_cluster_centroids(
    transmittance: Float64Array, weights: Float64Array, mu: Float64Array, labels: NDArray[np.intp]
) -> tuple[Float64Array, Float64Array]:
    """Return each cluster's optical density (k, 3) and saturation (k,), as in Li and Plataniotis (2015).

    The means are weighted by `weights` (n,) and by saturation. `transmittance` (n, 3) is each color as a fraction of
    the background, `mu` (k,) is each cluster's hue in radians, and `labels` is each hue bin's cluster.
    """
    hue, saturation, intensity = rgb_to_hsi(transmittance)
    color_labels = labels[compute_hue_bins(hue)]
    saturation_weights = weights * saturation
    total = np.bincount(color_labels, saturation_weights, len(mu)) + 1e-12
    mean_saturation = np.bincount(color_labels, saturation_weights * saturation, len(mu)) / total
    mean_intensity = np.bincount(color_labels, saturation_weights * intensity, len(mu)) / total
    centroids = hsi_to_rgb(mu, mean_saturation, mean_intensity).clip(1e-4, 0.999)
    return -np.log(centroids), mean_saturation


def factorize_densities(density: Float64Array, weights: Float64Array, initial_stains: Float64Array) -> Float64Array:
    """Return unit stain vectors (k, 3) that minimize eq. 14 for optical densities (n, 3) with `weights` (n,)."""
    target = (np.maximum(density, 0) * np.sqrt(weights)[:, None]).T
    stains = normalize_rows(np.maximum(initial_stains, 1e-6))
    concentrations = np.maximum(compute_unmixing_matrix(stains).T @ target, 0)
    for _ in range(MAX_ITERATIONS):
        previous_stains = stains.copy()
        _update_factor(concentrations, stains, target)
        _update_factor(stains, concentrations, target.T)
        if np.abs(normalize_rows(stains) - normalize_rows(previous_stains)).max() < TOLERANCE:
            break
    return normalize_rows(stains)


def _update_factor(factor: Float64Array, fixed_factor: Float64Array, target: Float64Array) -> None:
    """Update `factor` (k, m) in place, row by row, so that `fixed_factor.T @ factor` approaches `target` (l, m)."""
    gram = fixed_factor @ fixed_factor.T
    projection = fixed_factor @ target
    for row in range(len(factor)):
        if gram[row, row] > 1e-12:
            step = (projection[row] - gram[row] @ factor) / gram[row, row]
            factor[row] = np.maximum(factor[row] + step, 1e-12)
