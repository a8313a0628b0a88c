"""Stain augmentation: random changes to the color and intensity of each stain, for training."""

import math
from numbers import Real
from typing import Any

import numpy as np

from wsinorm.color.density import (
    Float64Array,
    compute_density_table,
    compute_min_stain_angle,
    compute_unmixing_matrix,
    normalize_rows,
)
from wsinorm.color.linear import LinearDensityMap
from wsinorm.color.pixels import Pixels, UInt8Array, convert_to_pixels
from wsinorm.engine.arrays import get_per_image_sources
from wsinorm.engine.profile_resolver import resolve_profile
from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import FitSettings

MAX_STRENGTH = 2.0
#: The maximum change to each element of a unit stain vector, at a strength of 1.
MAX_STAIN_VECTOR_SHIFT = 0.25
#: For stains that are closer than this, unequal gains would amplify noise into color.
MIN_STAIN_ANGLE_DEGREES = 8.0
#: Explicit stains turn a stain mismatch into a flag, so that no patch raises in the middle of an epoch. The fitted
#: vectors still follow the image's actual stains.
SOURCE_FIT_SETTINGS = FitSettings(stains="he")
#: Only the stain vectors are needed, and Macenko's method finds them in half the time.
_PATCH_FIT_SETTINGS = FitSettings("macenko", "he")


def check_strength(strength: float) -> None:
    """Raise InvalidArgumentError unless `strength` is a number from 0 to MAX_STRENGTH."""
    if not (isinstance(strength, Real) and 0 <= float(strength) <= MAX_STRENGTH):
        raise InvalidArgumentError(
            t"{Parameter('strength')} must be a number from 0 (no change) to {MAX_STRENGTH:g}, got {strength!r}."
        )


def augment(rgb: Any, source: Any, strength: float, rng: np.random.Generator | int | None) -> UInt8Array:
    """Augment each image of `rgb`, (..., height, width, 3 or 4), independently. Return uint8 (..., height, width, 3).

    `source` is as for `transform_array`, except that None fits each image separately.
    """
    check_strength(strength)
    colors, alpha = convert_to_pixels(rgb)
    rng = np.random.default_rng(rng)
    batch_shape = colors.shape[:-3]
    sources = get_per_image_sources(source, colors.shape)
    if sources is None:
        shared_profile = None if source is None else resolve_profile(source, SOURCE_FIT_SETTINGS)
        sources = [shared_profile] * math.prod(batch_shape)

    out = np.empty(colors.shape, np.uint8)
    if out.size == 0:
        return out
    for index, image_source in zip(np.ndindex(batch_shape), sources, strict=True):
        image = Pixels(colors[index], None if alpha is None else alpha[index])
        if image_source is None:
            profile = resolve_profile(image.composite_over((255, 255, 255)), _PATCH_FIT_SETTINGS)
        else:
            profile = resolve_profile(image_source, SOURCE_FIT_SETTINGS)
        stain_map = create_random_stain_map(get_augmentation_stains(profile), profile.white, strength, rng)
        out[index] = stain_map(image.composite_over(profile.white))
    if alpha is not None:
        out[alpha == 0] = 255
    return out


def get_augmentation_stains(profile: Profile) -> Float64Array:
    """Return the profile's stain vectors, of shape (k, 3), or the expected ones if its own are nearly parallel."""
    if compute_min_stain_angle(profile.stains) >= MIN_STAIN_ANGLE_DEGREES:
        return profile.stains
    return profile.fitted_with.expected_stains


def create_random_stain_map(
    stains: Float64Array, white: Float64Array, strength: float, rng: np.random.Generator
) -> LinearDensityMap:
    """Return a map that replaces `stains` with randomly perturbed ones, and preserves the residual density.

    `stains` holds unit optical density vectors as (k, 3), and `white` is the background's RGB from 0 to 255.
    """
    perturbations = strength * rng.uniform(-1, 1, (len(stains), 4))
    gains = np.exp(perturbations[:, :1])
    shifted_stains = stains + MAX_STAIN_VECTOR_SHIFT * perturbations[:, 1:]
    # No element becomes negative, or more negative than it is.
    directions = normalize_rows(np.maximum(shifted_stains, np.minimum(stains, 0)))
    matrix = np.eye(3) + compute_unmixing_matrix(stains) @ (gains * directions - stains)
    return LinearDensityMap(compute_density_table(white), matrix, white)
