"""K-means on the saturation-weighted hue histogram, then non-negative factorization (Li and Plataniotis 2015)."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array
from wsinorm.color.hsi import HUE_BIN_CENTERS, HUE_BIN_COUNT, compute_hue_bins, rgb_to_hsi
from wsinorm.methods.baselines.deconvolution import create_deconvolution_method
from wsinorm.methods.circular import fit_von_mises, initialize_clusters
from wsinorm.methods.nmf import compute_cluster_centroids, factorize_densities

#: Maps a hue histogram and a number of clusters to each cluster's hue (k,) in radians, and each bin's cluster.
type HueClusterer = Callable[[Float64Array, int], tuple[Float64Array, NDArray[np.intp]]]

MAX_ITERATIONS = 100


def estimate_stains_by_hue(
    cluster: HueClusterer, density: Float64Array, weights: Float64Array, expected: Float64Array
) -> Float64Array:
    """Return stain vectors (k, 3) of optical densities (n, 3), by a factorization that starts at the hue clusters."""
    transmittance = np.exp(-density)
    hue, saturation, _ = rgb_to_hsi(transmittance)
    histogram = np.bincount(compute_hue_bins(hue), weights * saturation, HUE_BIN_COUNT).astype(np.float64)
    mu, labels = cluster(histogram, len(expected))
    centroids, _ = compute_cluster_centroids(transmittance, weights, mu, labels)
    return factorize_densities(density, weights, centroids)


def fit_circular_k_means(histogram: Float64Array, cluster_count: int) -> tuple[Float64Array, NDArray[np.intp]]:
    """Return each cluster's hue (k,) in radians, and the nearest cluster of each bin of `histogram`."""
    mu = initialize_clusters(histogram, cluster_count)[0]
    labels = np.full(HUE_BIN_COUNT, -1)
    for _ in range(MAX_ITERATIONS):
        nearest = np.cos(HUE_BIN_CENTERS - mu[:, None]).argmax(0)
        if np.array_equal(nearest, labels):
            break
        labels = nearest
        for index in range(cluster_count):
            mu[index] = fit_von_mises(np.where(labels == index, histogram, 0.0))[0]
    return mu, labels


METHOD = create_deconvolution_method(partial(estimate_stains_by_hue, fit_circular_k_means))
