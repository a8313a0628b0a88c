"""Statistics of weighted values, where a weight is typically a pixel count."""

import numpy as np
from numpy.typing import ArrayLike

from wsinorm.color.density import Float64Array


def compute_weighted_quantile(values: Float64Array, weights: Float64Array, levels: ArrayLike) -> Float64Array:
    """Return interpolated quantiles of `values` (n,), or of each column of `values` (n, m), under `weights` (n,).

    `levels` range from 0 to 1. The result has their shape, followed by an axis of length m if `values` is 2D.
    """
    if values.ndim == 2:
        return np.stack([compute_weighted_quantile(column, weights, levels) for column in values.T], -1)
    order = np.argsort(values)
    sorted_weights = weights[order]
    cumulative_weights = np.cumsum(sorted_weights)
    midpoints = cumulative_weights - sorted_weights / 2
    return np.asarray(np.interp(np.asarray(levels) * cumulative_weights[-1], midpoints, values[order]))


def compute_weighted_mean(values: Float64Array, weights: Float64Array) -> Float64Array:
    """Return the mean of `values` (n,) or (n, m) along the first axis, under `weights` (n,)."""
    return weights @ values / weights.sum()


def compute_otsu_threshold(values: Float64Array, weights: Float64Array) -> float:
    """Return the threshold that minimizes the within-class variance of `values` (n,), under `weights` (n,)."""
    order = np.argsort(values)
    best_index = int(np.argmax(compute_between_class_variance(values[order], weights[order])))
    return float(values[order[best_index : best_index + 2]].mean())


def compute_between_class_variance(sorted_values: Float64Array, weights: Float64Array) -> Float64Array:
    """Return Otsu's criterion (n,) for a threshold just above each of the ascending `sorted_values` (n,)."""
    lower_weights = np.cumsum(weights)
    upper_weights = lower_weights[-1] - lower_weights
    lower_moments = np.cumsum((sorted_values - compute_weighted_mean(sorted_values, weights)) * weights)
    return lower_moments**2 / np.maximum(lower_weights * upper_weights, 1e-12)
