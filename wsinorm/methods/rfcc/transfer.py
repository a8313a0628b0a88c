"""The color map of H&E, which takes a slide's two anchors to the reference's.

By the Beer-Lambert law a tissue color is a mixture of the anchors, and should become the same mixture of the
reference's anchors. The map interpolates between the anchors, saturates beyond them, and preserves colors that are
unlike the tissue. Anchors are polar columns (..., 3, 2): non-nuclear tissue, and then nuclei.
"""

import math
from dataclasses import replace
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from wsinorm.color.density import Float64Array
from wsinorm.color.lut3d import LUT3D, LUT_NODES
from wsinorm.methods.registry import MAX_GAIN
from wsinorm.methods.rfcc.polar import (
    HUE,
    SATURATION,
    TONE,
    opponent_to_polar,
    opponent_to_transmittance,
    transmittance_to_opponent,
)
from wsinorm.methods.rfcc.weights import Array, ModelConstants, ModelWeights, load_model_weights, multiply_matrices

#: Real backgrounds have shading and glare up to about this depth, which the simulations in training lack.
MIN_FADE_DEPTH = 0.042
#: In radians of polar hue: the red limit of ordinary eosin, and the distance beyond it at which a color is half blood.
REDDEST_EOSIN_HUE = -0.45
BLOOD_HUE_MARGIN = 0.35
_MAX_SHIFT = math.log(MAX_GAIN)
#: These indices keep the indexed axis, so that the results broadcast.
_NON_NUCLEAR = np.s_[..., :1]
_NUCLEI = np.s_[..., 1:]
_FIRST_ROW = np.s_[..., :1, :]  # Tone of polar coordinates, or depth of opponent coordinates.
_CHROMA_ROWS = np.s_[..., 1:, :]


class _Projection(NamedTuple):
    """Colors, relative to the midpoint of the anchors, projected on the axis from non-nuclear tissue to nuclei."""

    dot_product: Array  # (..., 1, n)
    squared_length: Array  # (..., 1, 1), of the axis.


class _Adjustments(NamedTuple):
    """The outputs of the transfer network, each (..., 1, n)."""

    #: Added to the position at which the gain is interpolated.
    gain_position: Array
    #: Added to the log gain, per unit of difference between the two anchors' shifts in hue.
    gain_per_hue: Array
    #: Added to the position at which chroma is interpolated.
    chroma_position: Array
    #: Added to that position in the output alone, per unit of difference between the anchors' shifts in tone.
    chroma_position_per_tone: Array
    #: Scales the squared distance from the tissue's colors, with which the map fades out.
    log_fade_scale: Array


def create_anchor_lut(
    source_anchors: Float64Array, target_anchors: Float64Array, source_white: Float64Array, target_white: Float64Array
) -> LUT3D:
    """Tabulate `transfer_colors` for polar anchors (3, 2) and RGB white points (3,)."""
    model = load_model_weights()
    model = model._replace(
        constants=replace(model.constants, fade_depth=max(model.constants.fade_depth, MIN_FADE_DEPTH))
    )
    opponent, polar = _get_lut_nodes(model.constants)
    transferred = transfer_colors(
        opponent, polar, source_anchors.astype(np.float32), target_anchors.astype(np.float32), model
    )
    transferred += _compute_blood_weights(polar, source_anchors) * (opponent - transferred)
    return LUT3D(opponent_to_transmittance(transferred, model.constants), source_white, target_white)


def _compute_blood_weights(polar: Array, anchors: Float64Array) -> Array:
    """Return weights (n,) that approach 1 for `polar` colors (3, n) that are redder than this slide's and any eosin.

    In congested tissue the non-nuclear anchor is close to blood, so the margin of `_compute_tissue_weight` is too wide.
    """
    eosin_hue = min(float(anchors[HUE][0]), REDDEST_EOSIN_HUE)
    excess = ((eosin_hue - polar[HUE]).clip(0, None) / BLOOD_HUE_MARGIN) ** 4
    return excess / (1 + excess)


def compute_anchor_gains(source_anchors: Float64Array, target_anchors: Float64Array) -> Float64Array:
    """Return the factors (2,) on the depth of nuclei and of non-nuclear tissue, given polar anchors (3, 2)."""
    tone_shifts = (target_anchors - source_anchors)[TONE].clip(-_MAX_SHIFT, _MAX_SHIFT)
    return np.exp(tone_shifts)[::-1]


def transfer_colors(
    opponent: Array,
    polar: Array,
    source_anchors: Array,
    target_anchors: Array,
    model: ModelWeights,
    xp: ModuleType = np,
) -> Array:
    """Map colors as `source_anchors` map to `target_anchors`, and return opponent coordinates (..., 3, n).

    `opponent` and `polar` (..., 3, n) are the same colors in both spaces. The anchors are polar, (..., 3, 2).
    """
    constants = model.constants
    shifts = (target_anchors - source_anchors).clip(-_MAX_SHIFT, _MAX_SHIFT)
    source_chroma = _compute_unit_chroma(source_anchors, xp)
    target_chroma = _compute_unit_chroma(source_anchors + shifts, xp)
    tone_projection = _project_tone(polar, source_anchors)
    chroma = _compute_unit_chroma(polar, xp)
    chroma_projection = _project_chroma(chroma, source_chroma)
    projections = (tone_projection, chroma_projection)
    outputs = model.transfer(_compute_adjustment_inputs(polar, chroma, source_anchors, source_chroma, xp), xp)
    adjustments = _Adjustments(*[outputs[..., index, None, :] for index in range(len(_Adjustments._fields))])
    shift_difference = shifts[_NUCLEI] - shifts[_NON_NUCLEAR]

    # Depth is scaled by a gain that is interpolated between those of the anchors.
    gain_position = _compute_position(
        *projections,
        constants.tone_for_gain,
        constants.gain_lower_margin,
        constants.gain_upper_margin,
        constants.ridge,
        xp,
    )
    log_gain = _interpolate(shifts[_FIRST_ROW], gain_position + adjustments.gain_position)
    log_gain = log_gain + adjustments.gain_per_hue * shift_difference[HUE][..., None]
    depth = opponent[_FIRST_ROW].clip(0, None)
    new_depth = xp.exp(log_gain) * depth

    # Chroma is a mixture of the anchors, which is replaced, plus a residual, which follows their mean change.
    chroma_position = _compute_position(
        *projections,
        constants.tone_for_chroma,
        constants.chroma_lower_margin,
        constants.chroma_upper_margin,
        constants.ridge,
        xp,
    )
    chroma_position = chroma_position + adjustments.chroma_position
    residual = opponent[_CHROMA_ROWS] - depth * _interpolate(source_chroma, chroma_position)
    mean_shift = (shifts[_NON_NUCLEAR] + shifts[_NUCLEI]) / 2
    residual = multiply_matrices(_compute_residual_transform(mean_shift, constants, xp), residual)
    lost_depth = (depth - new_depth).clip(0, None)
    residual = residual * xp.exp(constants.common_gain * log_gain - constants.dark_noise * lost_depth)
    chroma_position = chroma_position + adjustments.chroma_position_per_tone * shift_difference[_FIRST_ROW]
    new_chroma = new_depth * _interpolate(target_chroma, chroma_position) + residual

    transferred = xp.concatenate([new_depth, new_chroma], -2)
    log_fade_scale = adjustments.log_fade_scale[..., 0, :]
    tissue_weight = _compute_tissue_weight(polar, source_anchors, log_fade_scale, constants, xp)[..., None, :]
    return opponent + tissue_weight * (transferred - opponent)


@lru_cache(maxsize=1)
def _get_lut_nodes(constants: ModelConstants) -> tuple[Array, Array]:
    """Return the LUT's nodes in opponent and in polar coordinates, each (3, n)."""
    opponent = transmittance_to_opponent(LUT_NODES, constants)
    return opponent, opponent_to_polar(opponent)


def _interpolate(anchor_values: Array, position: Array) -> Array:
    """Interpolate `anchor_values` (..., m, 2) linearly at `position` (..., 1, n), to give (..., m, n)."""
    return anchor_values[_NON_NUCLEAR] + position * (anchor_values[_NUCLEI] - anchor_values[_NON_NUCLEAR])


def _compute_unit_chroma(polar: Array, xp: ModuleType) -> Array:
    """Return the chroma (..., 2, n) that polar colors (..., 3, n) have at a depth of 1."""
    saturation = xp.exp(polar[SATURATION].clip(None, 1))
    return xp.stack([saturation * xp.cos(polar[HUE]), saturation * xp.sin(polar[HUE])], -2)


def _project_tone(polar: Array, anchors: Array) -> _Projection:
    anchor_tones = anchors[_FIRST_ROW]
    axis = anchor_tones[_NUCLEI] - anchor_tones[_NON_NUCLEAR]
    offsets = polar[_FIRST_ROW] - anchor_tones[_NON_NUCLEAR] - axis / 2
    return _Projection(axis * offsets, axis * axis)


def _project_chroma(chroma: Array, anchor_chroma: Array) -> _Projection:
    axis = anchor_chroma[_NUCLEI] - anchor_chroma[_NON_NUCLEAR]
    offsets = chroma - anchor_chroma[_NON_NUCLEAR] - axis / 2
    return _Projection(multiply_matrices(axis.mT, offsets), axis.mT @ axis)


def _compute_adjustment_inputs(
    polar: Array, chroma: Array, anchors: Array, anchor_chroma: Array, xp: ModuleType
) -> Array:
    """Return the inputs (..., 8, n) of the transfer network: where each color lies, relative to the anchors."""
    tone = polar[_FIRST_ROW]
    anchor_tones = anchors[_FIRST_ROW]
    offsets = [
        tone - anchor_tones[_NON_NUCLEAR],
        tone - anchor_tones[_NUCLEI],
        2 * (chroma - anchor_chroma[_NON_NUCLEAR]),
        2 * (chroma - anchor_chroma[_NUCLEI]),
        tone + 0.5,
        xp.exp(tone.clip(None, 1)) - 0.7,
    ]
    return xp.concatenate(offsets, -2).clip(-3, 3)


def _compute_position(
    tone: _Projection,
    chroma: _Projection,
    tone_weight: float,
    lower_margin: float,
    upper_margin: float,
    ridge: float,
    xp: ModuleType,
) -> Array:
    """Return each color's position (..., 1, n), from 0 at the non-nuclear anchor to 1 at the nuclear anchor.

    The position saturates smoothly at -`lower_margin` and 1 + `upper_margin`.
    """
    dot_product = tone_weight * tone.dot_product + chroma.dot_product
    squared_length = tone_weight * tone.squared_length + chroma.squared_length + ridge
    half_range = (1 + upper_margin + lower_margin) / 2
    scaled = (dot_product / squared_length - (upper_margin - lower_margin) / 2) / half_range
    squared = scaled * scaled
    return half_range - lower_margin + half_range * scaled / xp.sqrt(xp.sqrt(1 + squared * squared))


def _compute_residual_transform(shift: Array, constants: ModelConstants, xp: ModuleType) -> Array:
    """Return the rotation and scaling (..., 2, 2) of chroma for a polar `shift` (..., 3, 1).

    This models a scanner, which changes the hue and saturation of all colors equally.
    """
    scale = xp.exp(constants.common_saturation * shift[SATURATION])
    angle = constants.common_rotation * shift[HUE]
    cos = scale * xp.cos(angle)
    sin = scale * xp.sin(angle)
    return xp.concatenate([cos, -sin, sin, cos], -1).reshape(*angle.shape[:-1], 2, 2)


def _compute_tissue_weight(
    polar: Array, anchors: Array, log_scale: Array, constants: ModelConstants, xp: ModuleType
) -> Array:
    """Return weights (..., n) from 1 for this slide's tissue colors to 0 for background, grays, pigment and ink."""
    redness = (anchors[HUE][_NON_NUCLEAR] - polar[HUE]).clip(0, None) / constants.red_hue_margin
    blueness = (polar[HUE] - anchors[HUE][_NUCLEI]).clip(0, None) / constants.blue_hue_margin
    min_saturation = xp.minimum(anchors[SATURATION][_NON_NUCLEAR], anchors[SATURATION][_NUCLEI])
    grayness = constants.fade_saturation * xp.exp(min_saturation - polar[SATURATION])
    faintness = constants.fade_depth * xp.exp(-polar[TONE])
    squared_distance = (
        xp.exp(log_scale) * (redness * redness + blueness * blueness + grayness * grayness) + faintness * faintness
    )
    return 1 / (1 + squared_distance * squared_distance)
