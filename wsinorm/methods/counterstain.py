"""The map of every method for a stain set with a signal: the counterstains are matched, and the signal is preserved.

Tools unmix a signal with published vectors, and differ in the third: QuPath and scikit-image's `hdx_from_rgb` and
`hpx_from_rgb` take the cross product, and `rgb2hed` takes eosin. Published hematoxylin is the only direction of optical
density that none of them reads as signal, so the map changes the counterstain along it.
"""

from dataclasses import replace

import numpy as np

from wsinorm.color.density import Float64Array, create_density_projection, normalize_rows, rgb_to_density
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.pixels import UInt8Array
from wsinorm.methods.interface import Method
from wsinorm.methods.passthrough import create_passthrough_weights
from wsinorm.methods.profile import Profile
from wsinorm.methods.published_unmixing import compute_baselines, measure_stains
from wsinorm.methods.registry import MAX_GAIN
from wsinorm.sampling.statistics import PixelStatistics

#: No channel is darkened below this value, under which rounding would change the signal.
MIN_CHANNEL_VALUE = 8.0
#: A larger residual per unit of hematoxylin is not the counterstain's color.
MAX_RESIDUAL_RATIO = 0.2
#: With a lower confidence, a counterstain is flagged as missing and a control's signal is refused.
MIN_PRESENT_CONFIDENCE = 0.5
#: These flags concern fitted stain vectors, which this map does not use. A negative slide is an ordinary result.
_STAIN_VECTOR_FLAGS = ("one-stain", "missing-stain", "parallel-stains")


def fit_strengths(statistics: PixelStatistics, profile: Profile) -> Profile:
    """Add `registry.SIGNAL_PARAMETERS` to the `profile` that a method has fitted."""
    colors, weights = statistics.tissue.get_weighted_colors()
    measured = measure_stains(rgb_to_density(colors, profile.white), weights, profile.fitted_with)
    flags = [flag for flag in profile.flags if flag not in _STAIN_VECTOR_FLAGS]
    if measured["confidences"][:-1].min() < MIN_PRESENT_CONFIDENCE:
        flags.append("missing-stain")
    return replace(profile, flags=tuple(flags), parameters={**profile.parameters, **measured})


def compute_gains(source: Profile, reference: Profile) -> Float64Array:
    """Return the factor (k,) on each counterstain above its baseline, followed by the factor on the signal."""
    baselines = source.parameters["baselines"]
    source_excess = np.maximum(source.parameters["strengths"] - baselines, 1e-6)
    target_excess = np.maximum(reference.parameters["strengths"] - baselines, 1e-6)
    confidences = source.parameters["confidences"] * reference.parameters["confidences"]
    gains = (target_excess / source_excess).clip(1 / MAX_GAIN, MAX_GAIN) ** confidences
    return np.append(gains[:-1], reference.dab_gain)


def create_counterstain_map(source: Profile, reference: Profile) -> ColorFunction:
    """Return the function that balances the background, and changes each stain along its published vector."""
    settings = source.fitted_with
    stain_count = settings.stain_count
    basis = settings.expected_stains
    if stain_count == 2:
        basis = np.vstack([basis, normalize_rows(np.cross(*basis))])
    gains = compute_gains(source, reference)
    unmix = create_density_projection(source.white, np.linalg.inv(basis))
    compute_passthrough_weights = create_passthrough_weights(source)
    scale = reference.white / source.white

    def map_colors(colors: UInt8Array) -> UInt8Array:
        coordinates = unmix(colors)
        amounts = coordinates[:, :stain_count].copy()
        amounts[:, :-1] -= compute_baselines(amounts, settings)[:, :-1]
        amounts = np.maximum(amounts, 0) * (1 - compute_passthrough_weights(colors))[:, None]

        values = colors * scale
        for index in np.flatnonzero(gains != 1):
            changes = amounts[:, index] * abs(gains[index] - 1)
            if gains[index] > 1:
                values = _add_density(values, changes, basis[index])
            elif index == 0 and stain_count == 2:
                values = _remove_density(values, changes, _compute_removed_colors(coordinates, basis), reference.white)
            else:
                values = _remove_density(values, changes, basis[index], reference.white)
        return np.rint(np.minimum(values, 255)).astype(np.uint8)

    return map_colors


def _compute_removed_colors(coordinates: Float64Array, basis: Float64Array) -> Float64Array:
    """Return hematoxylin's vector plus each pixel's residual per unit of it, as (n, 3).

    `coordinates` (n, 3) refer to the rows of `basis` (3, 3): hematoxylin, the signal and their cross product. If the
    residual stayed while the hematoxylin is removed, blue nuclei would turn teal. Only `rgb2hed` reads a part of it as
    DAB, and that reading moves toward the other tools'.
    """
    residual_ratios = coordinates[:, 2] / np.maximum(coordinates[:, 0], 1e-9)
    return basis[0] + residual_ratios.clip(-MAX_RESIDUAL_RATIO, MAX_RESIDUAL_RATIO)[:, None] * basis[2]


def _add_density(values: Float64Array, amounts: Float64Array, stain: Float64Array) -> Float64Array:
    """Add `amounts` (n,) of `stain` (3,) to RGB `values` (n, 3), as far as MIN_CHANNEL_VALUE allows."""
    limits = np.log(np.maximum(values, MIN_CHANNEL_VALUE) / MIN_CHANNEL_VALUE) / stain
    return values * np.exp(-_compute_smooth_minimum(amounts, limits.min(1))[:, None] * stain)


def _remove_density(
    values: Float64Array, amounts: Float64Array, stain: Float64Array, white: Float64Array
) -> Float64Array:
    """Remove `amounts` (n,) of `stain`, (3,) or (n, 3), from RGB `values` (n, 3), as far as `white` (3,) allows."""
    limits = np.log(white / values.clip(1, white)) / stain
    # A channel at 0 has the optical density of one at 1, and must brighten with the others.
    floored = np.where(amounts[:, None] > 0, np.maximum(values, 1), values)
    return floored * np.exp(_compute_smooth_minimum(amounts, limits.min(1))[:, None] * stain)


def _compute_smooth_minimum(amounts: Float64Array, limits: Float64Array) -> Float64Array:
    """Return a smooth minimum (n,) of `amounts` and `limits`. Clipping one channel instead would change the signal."""
    squared_ratios = np.square(amounts / np.maximum(limits, 1e-9))
    return amounts / np.sqrt(np.sqrt(1 + np.square(squared_ratios)))


def get_stain_strengths(profile: Profile) -> Float64Array:
    """Return each stain's typical optical density (k,), or 0 if it is too uncertain to calibrate by."""
    is_present = profile.parameters["confidences"] >= MIN_PRESENT_CONFIDENCE
    return np.where(is_present, profile.parameters["strengths"], 0.0)


METHOD = Method(fit_strengths, create_counterstain_map, compute_gains, get_stain_strengths)
