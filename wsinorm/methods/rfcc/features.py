"""Optical-density features of a slide's sample points, from which the inputs of both networks are built."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from wsinorm.methods.rfcc.weights import Array
from wsinorm.sampling.descriptors import COLOR_COLUMNS, CONTRAST_COLUMNS, DESCRIPTOR_SCALE, MEAN_RADII, RING_COLUMNS

#: Added to transmittance and density before a logarithm or a ratio, to suppress the noise near 0.
NOISE_FLOOR = 0.06


class PointFeatures(NamedTuple):
    """The features of n sample points. An axis of length 6 runs over `descriptors.MEAN_RADII`."""

    #: (..., 6, 3, n): RGB as fractions of the white point.
    transmittance: Array
    #: (..., 6, n): the logarithm of the mean density.
    log_depth: Array
    #: (..., 6, n): green minus red density, relative to the mean density.
    red_tints: Array
    #: (..., 6, n): the same for blue. Blood and pigment absorb more blue than either stain.
    blue_tints: Array
    #: (..., 14, n): for the radii, and then for the rings. Red density is mostly due to hematoxylin.
    log_red_density: Array
    #: (..., 7, n): contrasts in red density, relative to the red density around the point.
    contrasts: Array
    #: (..., 1, n): from nearly 0 for background to 1 for stained tissue, and 0 for padding.
    stain_weights: Array


def compute_point_features(vectors: Array, is_valid: Array, white: Array, xp: ModuleType = np) -> PointFeatures:
    """Compute the features of descriptor `vectors` (..., DESCRIPTOR_LENGTH, n), relative to `white` (..., 3, 1).

    `is_valid` (..., 1, n) is 1 for a point and 0 for padding.
    """
    scale = 1 / (DESCRIPTOR_SCALE * white)
    red_scale = scale[..., :1, :]
    colors = vectors[..., COLOR_COLUMNS, :].reshape(*vectors.shape[:-2], len(MEAN_RADII), 3, -1)
    transmittance = colors * scale[..., None, :, :]
    density = _transmittance_to_density(transmittance, xp)
    red = density[..., 0, :]
    green = density[..., 1, :]
    blue = density[..., 2, :]
    depth = (red + green + blue) / 3
    ring_density = _transmittance_to_density(vectors[..., RING_COLUMNS, :] * red_scale, xp)
    contrast_scale = red_scale / ((transmittance[..., 3:4, 0, :] + NOISE_FLOOR) * red[..., 3:4, :])
    return PointFeatures(
        transmittance=transmittance,
        log_depth=xp.log(depth),
        red_tints=(green - red) / depth,
        blue_tints=(green - blue) / depth,
        log_red_density=xp.log(xp.concatenate([red, ring_density], -2)),
        contrasts=vectors[..., CONTRAST_COLUMNS, :] * contrast_scale,
        stain_weights=(1 - (NOISE_FLOOR / depth[..., 1:2, :]) ** 2).clip(1e-6, None) * is_valid,
    )


def normalize_weights(weights: Array) -> Array:
    """Scale `weights` (..., n) so that they sum to 1."""
    return weights / weights.sum(-1)[..., None]


def compute_point_mean(values: Array, point_weights: Array) -> Array:
    """Return the means (..., m, 1) of `values` (..., m, n), given `point_weights` (..., 1, n) that sum to 1."""
    return (values * point_weights).sum(-1)[..., None]


def _transmittance_to_density(transmittance: Array, xp: ModuleType) -> Array:
    """Return optical densities of the same shape, which are at least NOISE_FLOOR."""
    return NOISE_FLOOR - xp.log((transmittance.clip(None, 1) + NOISE_FLOOR) / (1 + NOISE_FLOOR))
