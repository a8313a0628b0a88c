"""Reference profiles: built in, pooled from several slides, or calibrated by a control slide."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from wsinorm.color.density import compute_min_stain_angle, normalize_rows
from wsinorm.errors import InvalidArgumentError, Parameter, ProfileError, ProfileMismatchError
from wsinorm.methods.fitting import fit_profile
from wsinorm.methods.he_references import create_he_reference
from wsinorm.methods.identity import create_background_reference, create_identity_profile
from wsinorm.methods.loaders import select_method
from wsinorm.methods.passthrough import find_signal_stains
from wsinorm.methods.phantom import draw_phantom
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import IDENTITY_METHOD, MAX_GAIN
from wsinorm.methods.settings import OTHER_STAINS, FitSettings
from wsinorm.methods.signal_references import SIGNAL_REFERENCE_STAIN_SETS, create_signal_reference
from wsinorm.methods.validation import MIN_REFERENCE_PIXELS
from wsinorm.sampling.statistics import compute_image_statistics

logger = logging.getLogger(__name__)

#: The staining strength of each built-in reference, for stains other than H&E.
_BUILTIN_STRENGTHS = {"default": 0.85, "light": 0.65, "dark": 1.1}
BUILTIN_REFERENCE_NAMES = tuple(_BUILTIN_STRENGTHS)


@lru_cache(maxsize=32)
def get_builtin_reference(name: str | None, settings: FitSettings) -> Profile:
    """Return the built-in reference `name` (None for "default"), fitted with `settings`."""
    name = name or "default"
    if name not in _BUILTIN_STRENGTHS:
        raise InvalidArgumentError(
            t"there is no built-in {Parameter('reference')} {name!r}. Choose from {', '.join(BUILTIN_REFERENCE_NAMES)}."
        )
    if settings.method == IDENTITY_METHOD:
        return create_identity_profile()
    if settings.stains == OTHER_STAINS:
        return create_background_reference(replace(settings, survey="sample"))
    if settings.stain_set == "he":
        return create_he_reference(name, settings)
    if settings.stain_set in SIGNAL_REFERENCE_STAIN_SETS:
        return create_signal_reference(settings, _BUILTIN_STRENGTHS[name] / _BUILTIN_STRENGTHS["default"])
    if isinstance(settings.stains, int):
        raise InvalidArgumentError(
            t"no built-in reference can match {settings.stains} unnamed stains. "
            t"Give an image with the same stains as {Parameter('reference')}, or name them with {Parameter('stains')}."
        )
    stains = settings.stain_set or settings.expected_stains
    phantom = draw_phantom((320, 320), stains, strength=_BUILTIN_STRENGTHS[name], margin=0.04)
    statistics, masks = compute_image_statistics(phantom.image, settings.sampling_config)
    return fit_profile(statistics, masks, replace(settings, survey="sample"))


def check_reference(profile: Profile) -> None:
    """Raise ProfileError if `profile` was fitted to too little tissue to be a reference."""
    if "blank" in profile.flags or "little-tissue" in profile.flags:
        pixel_count = profile.diagnostics.get("tissue_pixels", 0)
        raise ProfileError(
            f"there is too little tissue for a reference ({pixel_count:,.0f} pixels, "
            f"of at least {MIN_REFERENCE_PIXELS:,}). Choose an image that is mostly well-stained tissue."
        )


def pool_profiles(profiles: Sequence[Profile]) -> Profile:
    """Combine the profiles of several slides by the median of each value, which is robust to outliers.

    Profiles with a weak fit are included only if all profiles have the same weakness.
    """
    if not profiles:
        raise InvalidArgumentError("there are no profiles to pool. Give at least one slide.")
    if len({profile.settings for profile in profiles}) > 1:
        raise ProfileMismatchError(
            "the profiles differ in method or stains, so they cannot be pooled. Fit them all with the same settings."
        )
    profiles = _drop_weak_profiles(profiles)
    if len(profiles) == 1:
        return profiles[0]

    # Sorting makes the result independent of the order of the inputs.
    profiles = sorted(profiles, key=Profile.to_json)
    stains = normalize_rows(np.median([profile.stains for profile in profiles], 0))
    representative = min(profiles, key=lambda profile: float(np.abs(profile.stains - stains).sum()))
    parameters = {
        name: np.median([profile.parameters[name] for profile in profiles], 0) for name in representative.parameters
    }
    with_background = [profile for profile in profiles if profile.diagnostics.get("glass_share")] or profiles

    tissue_count = sum(profile.diagnostics.get("tissue_pixels", 0) for profile in profiles)
    common_flags = [flag for flag in representative.flags if all(flag in profile.flags for profile in profiles)]
    if "little-tissue" in common_flags and tissue_count >= MIN_REFERENCE_PIXELS:
        common_flags.remove("little-tissue")

    return replace(
        representative,
        icc=next((profile.icc for profile in profiles if profile.icc is not None), None),
        stains=stains,
        white=np.median([profile.white for profile in with_background], 0),
        parameters=parameters,
        flags=tuple(common_flags),
        diagnostics={
            "slides": len(profiles),
            "tissue_pixels": tissue_count,
            "glass_share": with_background[0].diagnostics.get("glass_share", 0),
            "stain_angle_degrees": round(compute_min_stain_angle(stains), 2),
        },
    )


def _drop_weak_profiles(profiles: Sequence[Profile]) -> Sequence[Profile]:
    for flag in ("blank", "little-tissue", "one-stain"):
        unflagged = [profile for profile in profiles if flag not in profile.flags]
        if 0 < len(unflagged) < len(profiles):
            logger.debug("excluding %d profiles flagged %s from the pool", len(profiles) - len(unflagged), flag)
            profiles = unflagged
    return profiles


def apply_control(reference: Profile, control: Profile) -> Profile:
    """Return `reference` with the `dab_gain` that gives the control slide's DAB or PAS the reference's strength.

    The result is the reference for all slides that were stained in one batch with `control`.
    """
    is_signal = find_signal_stains(reference)
    if not is_signal.any():
        raise InvalidArgumentError(
            t"{Parameter('control')} calibrates DAB or PAS, but the stains are {' + '.join(reference.stain_names)}. "
            t"Pass {Parameter('stains', 'hdab')} or {Parameter('stains', 'pas')}."
        )
    get_strengths = select_method(control.fitted_with).get_stain_strengths
    if get_strengths is None or reference.fitted_with.compatible:
        raise InvalidArgumentError(
            t"{Parameter('method', reference.method)} cannot take a control with these settings. "
            t"Use the default method."
        )

    signal = "PAS" if reference.fitted_with.stain_set == "pas" else "DAB"
    strengths = {}
    for role, profile in (("control", control), ("reference", reference)):
        strength = 0.0 if "blank" in profile.flags else float(get_strengths(profile)[is_signal.argmax()])
        if strength == 0:
            raise ProfileError(
                f"the {role} shows no {signal}, so it has no strength to match. Choose a positive slide."
            )
        strengths[role] = strength

    gain = strengths["reference"] / strengths["control"]
    if not 1 / MAX_GAIN <= gain <= MAX_GAIN:
        raise ProfileMismatchError(
            f"the control's {signal} is {1 / gain:.2g} times as strong as the reference's, and at most a factor of "
            f"{MAX_GAIN:g} is corrected. Check that both are the same control tissue, and that the staining worked."
        )
    logger.debug("the control sets the %s gain to %.4f", signal, gain)
    gain = round(gain, 4)
    if gain == 1 and isinstance(control.fitted_with.stains, int):
        gain = math.nextafter(1, 2)  # With counted stains, `replace_dab_gains` reads exactly 1 as having no control.
    return reference.updated(dab_gain=gain)
