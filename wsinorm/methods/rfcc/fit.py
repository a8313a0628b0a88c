"""The fit of H&E, from sample points to anchors, for one image or a batch, in NumPy or in PyTorch."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from wsinorm.methods.rfcc.anchors import AnchorInputs, compute_anchor_inputs, estimate_anchors
from wsinorm.methods.rfcc.artifact_classifier import classify_points, compute_tissue_weights
from wsinorm.methods.rfcc.features import compute_point_features, compute_point_mean, normalize_weights
from wsinorm.methods.rfcc.hues import HueClusters, compute_point_hues, compute_rough_fuzzy_clusters
from wsinorm.methods.rfcc.missing_stains import add_missing_stains
from wsinorm.methods.rfcc.weights import MLP, Array, ModelWeights

type ClusterFunction = Callable[[Array, ModuleType], HueClusters]


class PointBatch(NamedTuple):
    """The sample points of any number of images, padded to one length n. All arrays are float32."""

    #: (..., DESCRIPTOR_LENGTH, n)
    vectors: Array
    #: (..., 1, n): 1 for a point, and 0 for padding. Every image has at least one point.
    is_valid: Array
    #: (..., 1, 1)
    pixels_per_point: Array
    #: (..., 3, 1): RGB from 0 to 255, from `estimate_white_point`.
    white: Array


class TissueAnalysis(NamedTuple):
    """The steps of a fit that precede the anchors."""

    #: (..., 3, 1): the fraction of the stained area in each class of `artifact_classifier`.
    class_fractions: Array
    #: (..., 1, HUE_BIN_COUNT)
    hue_histogram: Array
    clusters: HueClusters
    anchor_inputs: AnchorInputs


def analyze_tissue(
    points: PointBatch,
    artifact_network: MLP,
    cluster_hues: ClusterFunction = compute_rough_fuzzy_clusters,
    xp: ModuleType = np,
) -> TissueAnalysis:
    """Exclude the artifacts among `points`, and cluster the hues of the remaining tissue."""
    features = compute_point_features(points.vectors, points.is_valid, points.white, xp)
    probabilities = classify_points(features, artifact_network, xp)
    tissue_weights = compute_tissue_weights(features, probabilities)
    hues, histogram = compute_point_hues(features, tissue_weights, xp)
    clusters = cluster_hues(histogram, xp)
    return TissueAnalysis(
        class_fractions=compute_point_mean(probabilities, normalize_weights(features.stain_weights)),
        hue_histogram=histogram,
        clusters=clusters,
        anchor_inputs=compute_anchor_inputs(features, tissue_weights, hues, clusters, points.pixels_per_point, xp),
    )


def fit_anchors(
    points: PointBatch,
    model: ModelWeights,
    cluster_hues: ClusterFunction = compute_rough_fuzzy_clusters,
    xp: ModuleType = np,
) -> tuple[Array, TissueAnalysis]:
    """Return the polar anchors (..., 3, 2) of each image in `points`, and the analysis that they rest on."""
    analysis = analyze_tissue(points, model.foreign, cluster_hues, xp)
    inputs = analysis.anchor_inputs
    anchors = estimate_anchors(inputs, model, xp)
    return add_missing_stains(anchors, inputs.transmittance, inputs.point_weights, model.constants, xp), analysis
