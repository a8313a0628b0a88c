"""Anchors for an image that lacks one stain, which must not be invented.

The missing stain is added to the anchors at its typical strength, so that the image is mapped as the part of a
well-stained slide that has only the other stain. The addition fades out as the stain appears.
"""

import math
from types import ModuleType

import numpy as np

from wsinorm.methods.rfcc.anchors import NON_NUCLEAR, NUCLEI
from wsinorm.methods.rfcc.features import NOISE_FLOOR, compute_point_mean
from wsinorm.methods.rfcc.polar import (
    opponent_to_polar,
    opponent_to_transmittance,
    polar_to_opponent,
    transmittance_to_opponent,
)
from wsinorm.methods.rfcc.weights import Array, ModelConstants

# In each range, a stain is absent up to the first value and present from the second.
#: The difference in the anchors' red density, over the square root of the tissue's green density, as noise scales.
HEMATOXYLIN_CONTRAST_RANGE = (0.055, 0.18)
#: The ratio of the tissue's green density to its red density.
EOSIN_RATIO_RANGE = (1.03, 1.13)
#: The optical density (3, 2) that each stain adds to the two anchors of a well-stained slide.
TYPICAL_HEMATOXYLIN = ((0.16, 0.55), (0.18, 0.62), (0.08, 0.27))
TYPICAL_EOSIN = ((0.06, 0.06), (0.33, 0.33), (0.15, 0.15))
_RED = np.s_[..., :1, :]
_GREEN = np.s_[..., 1:2, :]


def add_missing_stains(
    anchors: Array, colors: Array, point_weights: Array, constants: ModelConstants, xp: ModuleType = np
) -> Array:
    """Return the polar `anchors` (..., 3, 2) with each stain that the image lacks added.

    `colors` (..., 3, n) are its tissue as fractions of the white point, and their `point_weights` (..., 1, n) sum to 1.
    """
    transmittance = opponent_to_transmittance(polar_to_opponent(anchors, xp), constants, xp)
    red_density = -xp.log(transmittance[_RED].clip(1e-3, None))
    point_density = -xp.log(colors.clip(NOISE_FLOOR, 1))
    mean_density = compute_point_mean(point_density, point_weights) + 1e-3

    contrast = (red_density[..., NUCLEI, None] - red_density[..., NON_NUCLEAR, None]) / xp.sqrt(mean_density[_GREEN])
    hematoxylin = xp.asarray(TYPICAL_HEMATOXYLIN, dtype=anchors.dtype, device=anchors.device)
    hematoxylin = hematoxylin * _compute_absence(contrast, HEMATOXYLIN_CONTRAST_RANGE, xp)
    eosin = xp.asarray(TYPICAL_EOSIN, dtype=anchors.dtype, device=anchors.device)
    eosin = eosin * _compute_absence(mean_density[_GREEN] / mean_density[_RED], EOSIN_RATIO_RANGE, xp)
    return opponent_to_polar(transmittance_to_opponent(transmittance * xp.exp(-hematoxylin - eosin), constants, xp), xp)


def _compute_absence(evidence: Array, bounds: tuple[float, float], xp: ModuleType) -> Array:
    """Return a weight that falls from 1 to 0 as `evidence` rises through `bounds`.

    The gain on a stain is inversely proportional to its amount, so an exponent above 1 evens out the change.
    """
    absent, present = bounds
    return (xp.log(present / evidence.clip(absent, present)) / math.log(present / absent)) ** 1.3
