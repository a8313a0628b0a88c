"""What normalization leaves unchanged, apart from balancing the background: background pixels, ink, and DAB's strength.

A gain would amplify background noise into specks that look like tissue. Green and blue ink unmix as dense hematoxylin,
and would be rendered as hematoxylin. DAB's strength is the measurement of an immunostain, so only a control slide may
change it.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.density import Float64Array, compute_density_table
from wsinorm.color.pixels import UInt8Array
from wsinorm.color.stains import SIGNAL_STAINS, classify_stain
from wsinorm.methods.profile import Profile

#: A color is background up to the first optical density in its densest channel, and tissue from the second.
MAX_BACKGROUND_DENSITY = 0.05
MIN_TISSUE_DENSITY = 0.16
#: No named stain has a higher ratio of red to green density.
MAX_RED_TO_GREEN_RATIO = 1.3
#: A color is stain up to the first red density in excess of that ratio, and ink from the second.
MAX_STAIN_EXCESS = 0.15
MIN_INK_EXCESS = 0.45


def create_passthrough(source: Profile, reference: Profile) -> Callable[[UInt8Array, UInt8Array], UInt8Array]:
    """Return a function that restores background and ink in normalized colors.

    The function takes the source colors (..., 3) and their normalized values (..., 3). It modifies the latter in place
    if they are contiguous, and returns them.
    """
    background_table, ink_table = _compute_weight_tables(source)
    scale = reference.white / source.white

    def apply_passthrough(colors: UInt8Array, normalized: UInt8Array) -> UInt8Array:
        normalized = np.ascontiguousarray(normalized)
        _blend_source(as_read_only(colors).reshape(-1), normalized.reshape(-1), background_table, ink_table, scale)
        return normalized

    return apply_passthrough


def create_passthrough_weights(source: Profile) -> Callable[[UInt8Array], Float64Array]:
    """Return a function from the source's colors (n, 3) to weights (n,): 1 for background and ink, and 0 for tissue."""
    background_table, ink_table = _compute_weight_tables(source)

    def compute_weights(colors: UInt8Array) -> Float64Array:
        background_weights = background_table[np.arange(3), colors].min(1)
        ink_weights = ink_table[0, colors[:, 0]] + ink_table[1, colors[:, 1]]
        return np.maximum(background_weights, ink_weights).clip(0, 1)

    return compute_weights


def _compute_weight_tables(source: Profile) -> tuple[Float64Array, Float64Array]:
    """Return the unclipped weights by channel and value: of background as (3, 256), and of ink as (2, 256)."""
    density = compute_density_table(source.white).T
    background_table = (MIN_TISSUE_DENSITY - density) / (MIN_TISSUE_DENSITY - MAX_BACKGROUND_DENSITY)
    background_table = np.ascontiguousarray(background_table)
    excess_terms = np.array([density[0] - MAX_STAIN_EXCESS, -MAX_RED_TO_GREEN_RATIO * density[1]])
    ink_table = excess_terms / (MIN_INK_EXCESS - MAX_STAIN_EXCESS)
    if source.fitted_with.stain_set is None:
        ink_table[:] = 0  # An unnamed stain may have any color.
    return background_table, ink_table


@kernel
def _blend_source(
    source: UInt8Array,
    normalized: UInt8Array,
    background_table: Float64Array,
    ink_table: Float64Array,
    scale: Float64Array,
) -> None:
    """Blend flat RGB `source` (3n,), times `scale` (3,), into `normalized` (3n,) in place.

    `background_table` (3, 256) and `ink_table` (2, 256) give the blend weight by channel and value.
    """
    for pixel in range(len(source) // 3):
        red = source[3 * pixel]
        green = source[3 * pixel + 1]
        blue = source[3 * pixel + 2]
        background_weight = min(background_table[0, red], background_table[1, green], background_table[2, blue])
        ink_weight = ink_table[0, red] + ink_table[1, green]
        weight = min(max(background_weight, ink_weight), 1.0)
        if weight > 0:
            for channel in range(3):
                index = 3 * pixel + channel
                balanced = min(source[index] * scale[channel], 255.0)
                normalized[index] = np.int32(weight * balanced + (1 - weight) * normalized[index] + 0.5)


def find_signal_stains(profile: Profile) -> NDArray[np.bool_]:
    """Return whether each stain (k,) is one that a control calibrates: DAB, PAS, or an unnamed stain that is brown."""
    if profile.fitted_with.stain_set:
        return np.array([name in SIGNAL_STAINS for name in profile.stain_names])
    return np.array([classify_stain(vector) == "dab" for vector in profile.stains])


def replace_dab_gains(gains: Float64Array, source: Profile, reference: Profile) -> Float64Array:
    """Return `gains` (k,) with the signal's replaced by `reference.dab_gain`.

    Counted stains are all matched in intensity, unless a control has set that gain.
    """
    if isinstance(source.fitted_with.stains, int) and reference.dab_gain == 1:
        return gains
    return np.where(find_signal_stains(reference), reference.dab_gain, gains)
