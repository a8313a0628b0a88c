"""Backward feature elimination and L1-regularized logistic regression."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.classify.tile import BoolArray, Float32Array

#: Standardized features are clipped to this magnitude, so that one outlier cannot determine a prediction.
MAX_Z_SCORE = 4
#: Without it, elimination keeps nearly collinear feature pairs whose difference overfits the training patients.
RIDGE_PENALTY = 0.3


class LinearModel(NamedTuple):
    """A linear function of standardized features. Model files store the field names."""

    #: Each has shape (features,).
    means: Float32Array
    deviations: Float32Array
    weights: Float32Array
    #: Shape (1,).
    intercept: Float32Array

    def compute_logits(self, features: Float32Array) -> Float32Array:
        """Convert `features` (..., features) to logits (...)."""
        # A BLAS product is avoided, because its rounding of one row depends on the batch.
        return (_standardize(features, self.means, self.deviations) * self.weights).sum(axis=-1) + self.intercept


def fit_logistic_regression(features: Float32Array, labels: BoolArray, penalty: float) -> LinearModel:
    """Minimize the class-balanced mean log loss plus `penalty` times the L1 norm of the weights.

    `features` has shape (samples, features), and `labels` has shape (samples,).
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    feature_count = features.shape[1]
    means, deviations = _compute_mean_and_std(features)
    standardized = _standardize(features, means, deviations).astype(np.float64)
    signs = np.where(labels, 1.0, -1.0)
    sample_weights = 0.5 / np.bincount(labels)[labels.astype(int)]

    # The parameters are the weights' positive parts, their negative parts and the intercept.
    # With both parts bounded at 0, the L1 norm is their sum, which is differentiable.
    def compute_loss_and_gradient(parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        weights = parameters[:feature_count] - parameters[feature_count:-1]
        margins = signs * (standardized @ weights + parameters[-1])
        loss = sample_weights @ np.logaddexp(0, -margins) + penalty * parameters[:-1].sum()
        logit_gradient = -sample_weights * signs * expit(-margins)
        weight_gradient = logit_gradient @ standardized
        return loss, np.concatenate([penalty + weight_gradient, penalty - weight_gradient, [logit_gradient.sum()]])

    bounds = [(0, None)] * 2 * feature_count + [(None, None)]
    initial_parameters = np.zeros(2 * feature_count + 1)
    result = minimize(compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", bounds=bounds)
    parameters = result.x.astype(np.float32)
    weights = parameters[:feature_count] - parameters[feature_count:-1]
    return LinearModel(means, deviations, weights, intercept=parameters[-1:])


def rank_by_backward_elimination(features: Float32Array, labels: BoolArray) -> NDArray[np.intp]:
    """Return the column indices of `features` (samples, features), from the last eliminated to the first.

    Each step eliminates the feature whose removal least increases the loss of a refitted ridge regression on
    `labels` (samples,).
    """
    sample_count = len(features)
    standardized = _standardize(features, *_compute_mean_and_std(features))
    standardized -= standardized.mean(axis=0)
    covariance = (standardized.T @ standardized).astype(np.float64) / sample_count
    precision = np.linalg.inv(covariance + RIDGE_PENALTY * np.eye(len(covariance)))
    weights = precision @ (standardized.T @ labels.astype(np.float32)) / sample_count

    remaining = np.arange(len(weights))
    eliminated = []
    while len(remaining):
        index = int(np.argmin(weights**2 / np.diag(precision)))
        eliminated.append(remaining[index])
        # A rank-one update gives the fit without that feature.
        keep = np.arange(len(remaining)) != index
        pivot_row = precision[index] / precision[index, index]
        weights = (weights - pivot_row * weights[index])[keep]
        precision = (precision - np.outer(pivot_row, precision[index]))[keep][:, keep]
        remaining = remaining[keep]
    return np.array(eliminated[::-1])


def _compute_mean_and_std(features: Float32Array) -> tuple[Float32Array, Float32Array]:
    means = features.mean(axis=0, dtype=np.float64)
    deviations = features.std(axis=0, dtype=np.float64) + 1e-4
    return means.astype(np.float32), deviations.astype(np.float32)


def _standardize(features: Float32Array, means: Float32Array, deviations: Float32Array) -> Float32Array:
    return np.clip((features - means) / deviations, -MAX_Z_SCORE, MAX_Z_SCORE)
