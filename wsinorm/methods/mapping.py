"""Color and density functions of profiles, and the checks and diagnostics of a (source, reference) pair."""

from typing import Any

import numpy as np

from wsinorm.color.density import DensityFunction, Float64Array, compute_unmixing_matrix, create_density_projection
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.errors import Parameter, ProfileMismatchError
from wsinorm.methods.identity import create_background_balance
from wsinorm.methods.loaders import select_method
from wsinorm.methods.profile import Profile
from wsinorm.methods.references import check_reference
from wsinorm.methods.registry import IDENTITY_METHOD, MAX_GAIN, get_method_spec
from wsinorm.methods.settings import FitSettings

MAX_CLIPPED_FRACTION = 0.05


def create_color_function(source: Profile, reference: Profile, method: str | None = None) -> ColorFunction:
    """Return the function that normalizes the source's uint8 colors (n, 3). `method` defaults to the reference's."""
    check_profile_pair(source, reference, method or reference.method)
    if "blank" in source.flags and source.method != IDENTITY_METHOD:
        return create_background_balance(source, reference)
    return select_method(source.fitted_with).create_color_function(source, reference)


def create_density_function(source: Profile) -> DensityFunction:
    """Return the function from uint8 colors (n, 3) to each stain's float32 optical density (n, k).

    This solves eq. 13 of Maji and Mahapatra (2020) by least squares, and clips negative densities to 0.
    """
    linear = get_method_spec(source.method).linear
    unmix = create_density_projection(source.white, compute_unmixing_matrix(source.stains), linear)
    return lambda colors: np.maximum(unmix(colors), 0, dtype=np.float32)


def compute_diagnostics(source: Profile, reference: Profile, function: ColorFunction | None = None) -> dict[str, Any]:
    """Return the source's diagnostics and flags, with the gains and clipping of this pair, as JSON values.

    "gains" is None if the method has none. Pass the pair's color function as `function` to avoid creating it again.
    """
    clipped_fraction = _compute_clipped_fraction(source, reference, function)
    gains = _compute_gains(source, reference)
    flags = list(source.flags)
    if gains is not None and (np.maximum(gains, 1 / gains) > MAX_GAIN * (1 - 1e-5)).any():
        flags.append("gain-limited")
    if clipped_fraction > MAX_CLIPPED_FRACTION:
        flags.append("clipped")
    return {
        **source.diagnostics,
        "gains": None if gains is None else np.round(gains, 3).tolist(),
        "clipped_share": round(clipped_fraction, 3),
        "flags": flags,
    }


def check_profile_pair(source: Profile, reference: Profile, method: str) -> None:
    """Raise ProfileMismatchError unless both profiles were fitted with `method`, and with matching settings."""
    get_method_spec(method)  # Validates the name.
    for role, profile in (("reference", reference), ("source", source)):
        if profile.method != method:
            raise ProfileMismatchError(
                t"the {role} profile was fitted for {profile.method}, not {method}. "
                t"Fit its image again with {Parameter('method', method)}, or give the image itself as the {role}."
            )
    if "blank" in reference.flags:
        check_reference(reference)
    check_stains_match(source.fitted_with, reference.fitted_with)
    if source.fitted_with.compatible != reference.fitted_with.compatible:
        raise ProfileMismatchError(
            t"the source and the reference differ in {Parameter('compatible')}: {source.fitted_with.compatible} and "
            t"{reference.fitted_with.compatible}. Fit both with the same value."
        )


def check_stains_match(source: FitSettings, reference: FitSettings) -> None:
    """Raise ProfileMismatchError if the numbers of stains differ, or if both name their stains and the names differ.

    A source with a signal needs a reference with the same names, because unnamed stains are all matched in intensity.
    """
    requires_names = source.preserves_signal or (source.stain_set and reference.stain_set)
    names_differ = requires_names and source.stain_names != reference.stain_names
    if source.stain_count != reference.stain_count or names_differ:
        raise ProfileMismatchError(
            t"the source has {' + '.join(source.stain_names)}, but the reference has "
            t"{' + '.join(reference.stain_names)}. Fit both with the same {Parameter('stains')}."
        )


def _compute_gains(source: Profile, reference: Profile) -> Float64Array | None:
    compute_gains = select_method(source.fitted_with).compute_gains
    if compute_gains is None or "blank" in source.flags:
        return None
    return compute_gains(source, reference)


def _compute_clipped_fraction(source: Profile, reference: Profile, function: ColorFunction | None) -> float:
    """Return the fraction of the source's palette that normalization pushes to 0 or 255 in some channel."""
    before = source.palette.astype(np.uint8)
    if len(before) == 0:
        return 0.0
    function = function or create_color_function(source, reference)
    after = function(before)
    is_clipped_low = (after == 0) & (before > 0)
    is_clipped_high = (after == 255) & (before < 255) & (reference.white < 250)
    return float((is_clipped_low | is_clipped_high).any(1).mean())
