"""The Wndchrm classifier: weighted neighbor distances on a feature bank with Fisher weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray

from wsinorm.classify.classifier import NamedArrays, TrainingOptions
from wsinorm.classify.feature_bank import compute_feature_bank
from wsinorm.classify.patches import PATCH_RADIUS, PatchClassifier, apply_in_batches, sample_patches
from wsinorm.classify.tile import BoolArray, Float32Array, TrainingExample
from wsinorm.color.pixels import UInt8Array

DEFAULT_PATCH_COUNT = 10_000
#: The fraction of the feature bank that is selected by Fisher score.
SELECTED_FEATURE_FRACTION = 0.15


@dataclass(frozen=True, eq=False)
class WndchrmClassifier(PatchClassifier):
    """Classifies a patch by its distances to all training patches."""

    name = "patch"
    supported_options = ("patches",)
    stride = 16
    receptive_radius = PATCH_RADIUS + stride

    #: The selected columns of the feature bank, with shape (features,).
    feature_indices: NDArray[np.intp]
    #: The minimum, the range and the weight of each selected feature in training, each with shape (features,).
    minima: Float32Array
    ranges: Float32Array
    weights: Float32Array
    #: The scaled and weighted features of stroma and then of epithelium, with shape (2, patches, features).
    training_features: Float32Array

    @classmethod
    @override
    def train(cls, examples: Sequence[TrainingExample], options: TrainingOptions) -> Self:
        patch_count = DEFAULT_PATCH_COUNT if options.patches is None else options.patches
        patches, labels = sample_patches(examples, patch_count, options.seed)
        return cls.fit(apply_in_batches(compute_feature_bank, patches), labels)

    @classmethod
    def fit(cls, features: Float32Array, labels: BoolArray) -> Self:
        """Fit on `features` (n, bank_size) and `labels` (n,). Both classes must have the same number of rows."""
        minima = features.min(axis=0)
        ranges = np.ptp(features, axis=0) + 1e-9
        scaled = (features - minima) / ranges
        scores = _compute_fisher_scores(scaled, labels)
        selected_count = max(round(SELECTED_FEATURE_FRACTION * len(scores)), 1)
        selected = np.argsort(-scores, kind="stable")[:selected_count]
        weights = scores[selected] / (scores.max() + 1e-9)
        weighted = scaled[:, selected] * weights
        training_features = np.stack([weighted[~labels], weighted[labels]])
        return cls(selected, minima[selected], ranges[selected], weights, training_features)

    @override
    def predict_batch(self, patches: UInt8Array) -> Float32Array:
        return self.predict_features(compute_feature_bank(patches))

    def predict_features(self, features: Float32Array) -> Float32Array:
        """Convert `features` (n, bank_size) to probabilities (n,)."""
        scaled = (features[:, self.feature_indices] - self.minima) / self.ranges
        weighted = np.clip(scaled, 0, 1) * self.weights
        # Without centering, float32 cancellation would erase the small distances, which dominate the result.
        center = self.training_features.mean(axis=(0, 1))
        queries = weighted - center
        stroma_features, epithelium_features = self.training_features - center
        stroma_similarity = _compute_similarity(queries, stroma_features)
        epithelium_similarity = _compute_similarity(queries, epithelium_features)
        return epithelium_similarity / (stroma_similarity + epithelium_similarity)

    @override
    def serialize(self) -> tuple[dict[str, Any], NamedArrays]:
        return {}, {
            "columns": self.feature_indices,
            "least": self.minima,
            "span": self.ranges,
            "weights": self.weights,
            "known": self.training_features,
        }

    @classmethod
    @override
    def deserialize(cls, header: Mapping[str, Any], arrays: NamedArrays) -> Self:
        return cls(
            feature_indices=arrays["columns"],
            minima=arrays["least"],
            ranges=arrays["span"],
            weights=arrays["weights"],
            training_features=arrays["known"],
        )


def _compute_fisher_scores(features: Float32Array, labels: BoolArray) -> Float32Array:
    """Return the ratio of between-class to within-class variance for each column of `features` (n, bank_size)."""
    classes = (features[labels], features[~labels])
    between_variance = np.var([samples.mean(axis=0) for samples in classes], axis=0, ddof=1)
    within_variance = np.mean([samples.var(axis=0) for samples in classes], axis=0)
    return between_variance / (within_variance + 1e-9)


def _compute_similarity(queries: Float32Array, samples: Float32Array) -> Float32Array:
    """For each of `queries` (n, features), average the squared distances to `samples` raised to the power -5."""
    squared_distances = (queries**2).sum(axis=1)[:, None] + (samples**2).sum(axis=1) - 2 * queries @ samples.T
    reciprocals = 1 / np.maximum(squared_distances, 1e-6)
    return (np.square(np.square(reciprocals)) * reciprocals).mean(axis=1)
