"""A mixture of von Mises distributions on hue, fitted by expectation-maximization (Li and Plataniotis 2017)."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array
from wsinorm.methods.baselines.deconvolution import create_deconvolution_method
from wsinorm.methods.baselines.li_htn import estimate_stains_by_hue
from wsinorm.methods.circular import compute_von_mises_density, fit_von_mises, initialize_clusters

TOLERANCE = 1e-6
MAX_ITERATIONS = 200


def fit_von_mises_mixture(histogram: Float64Array, cluster_count: int) -> tuple[Float64Array, NDArray[np.intp]]:
    """Return each component's hue (k,) in radians, and the most probable component of each bin of `histogram`.

    An additional uniform component models the achromatic pixels, whose hue is noise.
    """
    histogram = histogram / max(histogram.sum(), 1e-300)
    mu, kappa = initialize_clusters(histogram, cluster_count)
    uniform_density = compute_von_mises_density(0.0, 0.0)
    mixing_weights = np.full(cluster_count + 1, 1 / (cluster_count + 1))
    previous_log_likelihood = -np.inf
    for _ in range(MAX_ITERATIONS):
        densities = [compute_von_mises_density(mu[index], kappa[index]) for index in range(cluster_count)]
        joint = mixing_weights[:, None] * np.array([*densities, uniform_density])
        marginal = joint.sum(0) + 1e-300
        component_histograms = joint / marginal * histogram

        mixing_weights = component_histograms.sum(1)
        for index in range(cluster_count):
            mu[index], kappa[index] = fit_von_mises(component_histograms[index])

        log_likelihood = histogram @ np.log(marginal)
        if log_likelihood - previous_log_likelihood < TOLERANCE:
            break
        previous_log_likelihood = log_likelihood
    return mu, joint[:cluster_count].argmax(0)


METHOD = create_deconvolution_method(partial(estimate_stains_by_hue, fit_von_mises_mixture))
