"""The white point of optical densities: the background if enough is visible, and otherwise the gaps in the tissue.

In a small image, pale tissue or mucin can pass for background, and a narrow gap is tinted by the tissue around it. A
small network therefore weighs the candidates. Colors are RGB columns (..., 3, 1), from 0 to 255.
"""

from types import ModuleType

import numpy as np

from wsinorm.methods.rfcc.features import compute_point_mean, normalize_weights
from wsinorm.methods.rfcc.weights import Array, SmoothMLP
from wsinorm.sampling.descriptors import DESCRIPTOR_SCALE

#: The level of a typical scanner's background.
TYPICAL_LEVEL = 243.0
#: The fractions of the sample points, starting from the lightest, that represent gaps and pale tissue.
GAP_FRACTION = 0.005
PALE_FRACTION = 0.1


def compute_light_colors(vectors: Array, is_valid: Array, xp: ModuleType = np) -> Array:
    """Return the mean colors (..., 3, 3) of the gaps, of pale tissue and of all points, as columns.

    The arguments are those of `compute_point_features`.
    """
    colors = vectors[..., 3:6, :] / DESCRIPTOR_SCALE
    lightness = colors.sum(-2)[..., None, :] * is_valid
    ranks = xp.asarray(xp.argsort(xp.argsort(-lightness, stable=True)), dtype=vectors.dtype)
    point_count = is_valid.sum(-1)[..., None]
    means = [
        compute_point_mean(colors, normalize_weights((1 + fraction * point_count - ranks).clip(0, 1) * is_valid))
        for fraction in (GAP_FRACTION, PALE_FRACTION, 1)
    ]
    return xp.concatenate(means, -1).clip(1, None)


def estimate_white_point(
    background: Array, background_fraction: Array, light_colors: Array, network: SmoothMLP, xp: ModuleType = np
) -> Array:
    """Blend `background`, which covers `background_fraction` (..., 1, 1), with estimates from `light_colors`."""
    gap_color = light_colors[..., :1]
    gap_level = xp.amax(gap_color, -2)[..., None]
    background_level = xp.amax(background, -2)[..., None]
    log_fraction = xp.log(background_fraction + 1e-3)
    log_ratios = [
        15 * xp.log(background / background_level),
        15 * xp.log(gap_color / gap_level),
        15 * xp.log(gap_color / background),
        8 * xp.log(light_colors[..., 1:2] / gap_color),
        3 * xp.log(light_colors[..., 2:] / gap_color),
        10 * xp.log(gap_level / TYPICAL_LEVEL),
    ]
    logits = network(xp.concatenate([xp.arcsinh(xp.concatenate(log_ratios, -2)), log_fraction / 2 + 1.5], -2), xp)
    # Whatever its color, a background becomes more credible with its area.
    odds = xp.exp(xp.concatenate([logits[..., :1, :] + 1.5 * log_fraction + 6, logits[..., 1:, :]], -2))

    ones = xp.ones_like(gap_color)
    candidates = xp.concatenate([background, gap_color, gap_level * ones, TYPICAL_LEVEL * ones], -1)
    # In a harmonic mean, a small weight on the typical level does not brighten an underexposed background.
    return 1 / compute_point_mean(1 / candidates, normalize_weights(odds.mT))
