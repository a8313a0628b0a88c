"""The anchors: the colors of a slide's nuclei and of its non-nuclear tissue, independent of their relative areas."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from wsinorm.methods.rfcc.features import PointFeatures, compute_point_mean, normalize_weights
from wsinorm.methods.rfcc.hues import HueClusters, compute_hue_features
from wsinorm.methods.rfcc.polar import (
    opponent_to_polar,
    transmittance_to_opponent,
)
from wsinorm.methods.rfcc.weights import AnchorPrior, Array, ModelWeights, multiply_matrices

#: The indices of the two anchors.
NON_NUCLEAR = 0
NUCLEI = 1
#: The area of tissue, in pixels, whose evidence is 1.
UNIT_AREA = 1 << 16


class AnchorInputs(NamedTuple):
    """All that `estimate_anchors` needs to know of an image."""

    #: (..., 37, n): features that identify nuclei under any staining.
    point_features: Array
    #: (..., 3, 1): how far the features can be trusted, as the logarithms of the scales that they were divided by.
    feature_scales: Array
    #: (..., 3, n): each point's color, as a fraction of the white point.
    transmittance: Array
    #: (..., 1, n), which sum to 1.
    point_weights: Array
    #: (..., 1, 1): the area of the tissue, in pixels.
    area: Array


def compute_anchor_inputs(
    features: PointFeatures,
    tissue_weights: Array,
    hues: Array,
    clusters: HueClusters,
    pixels_per_point: Array,
    xp: ModuleType = np,
) -> AnchorInputs:
    """Standardize `features` within each image, and relate the points' `hues` (..., scales, n) to its `clusters`.

    `tissue_weights` is (..., 1, n), and `pixels_per_point` (..., 1, 1).
    """
    point_weights = normalize_weights(tissue_weights)
    red, red_deviation = _subtract_mean(features.log_red_density, point_weights, xp)
    depth, _ = _subtract_mean(features.log_depth, point_weights, xp)
    blue_tints, blue_deviation = _subtract_mean(features.blue_tints[..., :5, :], point_weights, xp)

    shape_features = xp.concatenate([red, depth[..., 1::2, :], 2 * features.contrasts], -2) / red_deviation
    hue_features, log_cluster_distance = compute_hue_features(hues, clusters, xp)
    blue_features = 2 * xp.tanh(blue_tints[..., 1:, :] / (3 * blue_deviation))
    return AnchorInputs(
        point_features=xp.concatenate([shape_features, hue_features, blue_features, tissue_weights], -2).clip(-6, 6),
        feature_scales=xp.concatenate([xp.log(red_deviation), xp.log(blue_deviation), log_cluster_distance], -2) + 1.5,
        transmittance=features.transmittance[..., 0, :, :],
        point_weights=point_weights,
        area=tissue_weights.sum(-1)[..., None] * pixels_per_point,
    )


def _subtract_mean(values: Array, point_weights: Array, xp: ModuleType) -> tuple[Array, Array]:
    """Subtract the mean of row 1 from `values` (..., radii, n). Also return that row's deviation (..., 1, 1)."""
    centered = values - compute_point_mean(values[..., 1:2, :], point_weights)
    return centered, xp.sqrt(compute_point_mean(centered[..., 1:2, :] ** 2, point_weights) + 1e-3)


def estimate_anchors(inputs: AnchorInputs, model: ModelWeights, xp: ModuleType = np) -> Array:
    """Return the anchors in polar coordinates, as (..., 3, 2)."""
    # The first two outputs are the logits of each point's weight in the two classes. The rest describe the tissue.
    outputs = model.classes(inputs.point_features, inputs.point_weights, inputs.feature_scales, xp)
    class_weights = inputs.point_weights / (1 + xp.exp(-outputs[..., :2, :].clip(-15, 15)))
    class_fractions = class_weights.sum(-1)[..., None, :]
    opponent = transmittance_to_opponent(inputs.transmittance, model.constants, xp)
    means = opponent_to_polar(multiply_matrices(opponent, class_weights.mT) / class_fractions, xp)

    log_area = xp.log(inputs.area / UNIT_AREA).clip(-8, 4)
    summary = [
        multiply_matrices(outputs[..., 2:, :], inputs.point_weights.mT),
        inputs.feature_scales,
        xp.log(class_fractions).mT / 2 + 1,
        2 * (means[..., NUCLEI, None] - means[..., NON_NUCLEAR, None]).clip(-2, 2),
        log_area / 2,
    ]
    corrections = model.corrections(xp.concatenate(summary, -2), xp).reshape(*means.shape[:-2], 7, 2)

    # Blur mixes the classes, so each mean is extrapolated away from the other.
    extrapolation = xp.tanh(corrections[..., :1, :])
    measured = means + extrapolation * (means - means[..., [NUCLEI, NON_NUCLEAR]]) + xp.tanh(corrections[..., 1:4, :])
    log_class_areas = xp.log(class_fractions * inputs.area / UNIT_AREA)
    log_evidence = (corrections[..., 4:, :] + model.constants.evidence_power * log_class_areas).clip(-12, 12)
    return _compute_posterior_mean(measured, log_evidence, model.prior, xp)


def _compute_posterior_mean(measured: Array, log_evidence: Array, prior: AnchorPrior, xp: ModuleType) -> Array:
    """Combine polar anchors (..., 3, 2) with the prior, given the `log_evidence` (..., 3, 2) for each value.

    A class that a patch barely contains is thus inferred from the other class, and from typical slides.
    """
    column_shape = (*measured.shape[:-2], 6, 1)
    noise_variance = xp.exp(prior.noise - log_evidence.reshape(column_shape))
    covariance = prior.factor @ prior.factor.mT + noise_variance * xp.eye(6, device=measured.device)
    scaled_innovation = xp.linalg.solve(covariance, measured.reshape(column_shape) - prior.mean)
    return measured - (noise_variance * scaled_innovation).reshape(measured.shape)
