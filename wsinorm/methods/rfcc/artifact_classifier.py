"""Classification of sample points as H&E-stained tissue or as artifacts."""

from types import ModuleType

import numpy as np

from wsinorm.methods.rfcc.features import NOISE_FLOOR, PointFeatures, normalize_weights
from wsinorm.methods.rfcc.weights import MLP, Array

TISSUE_CLASS = 0
#: Blood, pigment and mucin within the section.
FOREIGN_MATTER_CLASS = 1
#: Ink, folds and dirt on the section.
SURFACE_ARTIFACT_CLASS = 2


def compute_artifact_features(features: PointFeatures, xp: ModuleType = np) -> Array:
    """Return the inputs (..., 25, n) of the artifact network."""
    log_contrasts = xp.log(features.contrasts + NOISE_FLOOR / 4) / 2 + 1
    return xp.concatenate([features.log_depth + 1, 2 * features.red_tints, 2 * features.blue_tints, log_contrasts], -2)


def classify_points(features: PointFeatures, network: MLP, xp: ModuleType = np) -> Array:
    """Return each point's probability of the three classes, as (..., 3, n)."""
    logits = network(compute_artifact_features(features, xp), normalize_weights(features.stain_weights), None, xp)
    odds = xp.exp((logits - xp.amax(logits, -2)[..., None, :]).clip(-10, None))
    return odds / odds.sum(-2)[..., None, :]


def compute_tissue_weights(features: PointFeatures, probabilities: Array) -> Array:
    """Return each point's weight (..., 1, n) in the fit, given its class `probabilities` (..., 3, n).

    The tissue probability is squared, so that many ambiguous points cannot outweigh unambiguous tissue.
    """
    return features.stain_weights * probabilities[..., TISSUE_CLASS, None, :] ** 2
