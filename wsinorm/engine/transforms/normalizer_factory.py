"""Creating the normalizer of a run or of a manifest row, from options that may include stains="auto"."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wsinorm.engine.auto_stains import AUTO_STAIN_SETS, AutoFitSettings, AutoReferences, get_stain_set_name
from wsinorm.engine.profile_resolver import (
    is_builtin_reference_name,
    load_output_reference,
    load_stored_profile,
    resolve_fit_settings,
    resolve_profile,
    resolve_reference,
)
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.errors import Parameter, ProfileMismatchError
from wsinorm.methods import check_profile_pair
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import AUTO_STAINS, NO_FIT_OPTIONS, FitOptions, FitSettings, Stains, is_auto_stains


def resolve_normalizer(
    reference: object = None,
    source: object = None,
    icc: bool = False,
    control: object = None,
    fit_options: FitOptions = NO_FIT_OPTIONS,
) -> Normalizer:
    """Create a normalizer as `Normalizer.from_options` does, and also for stains="auto".

    The caller must fit each slide with the result's `fit_request`, and pass that profile to `with_source`.
    """
    if not is_auto_stains(fit_options.stains):
        return Normalizer.from_options(reference, source, icc, control, fit_options)
    fit_options = replace(fit_options, stains=None)
    if fit_options.method == IDENTITY_METHOD:
        return Normalizer.from_options(reference, source, icc, control, fit_options)

    reference = load_output_reference(reference)
    stored_source = load_stored_profile(source, fit_options)
    settings = resolve_fit_settings(
        load_stored_profile(reference), stored_source or load_stored_profile(control), fit_options
    )
    if settings.method == IDENTITY_METHOD:
        return Normalizer.create_identity()
    request = AutoFitSettings.from_settings(settings)
    references = _add_reference(AutoReferences(), reference, request, icc)
    if references.profiles:
        references = replace(references, primary_stain_set=get_stain_set_name(references.profiles[0].fitted_with))
    return _create_auto_normalizer(request, references, stored_source or source, control, icc)


def resolve_row_normalizer(
    run_normalizer: Normalizer, overrides: Mapping[str, str], icc: bool, control: object, fit_options: FitOptions
) -> Normalizer:
    """Return the normalizer for a manifest row. `icc`, `control` and `fit_options` are those of the run.

    The run's reference, source and control apply only to rows of their own stain set.
    """
    if run_normalizer.is_identity:
        return run_normalizer
    method = run_normalizer.fit_settings.method
    row_stains = _infer_row_stains(overrides)
    auto_references = run_normalizer.auto_references
    if auto_references:
        follows_run = "stains" not in overrides and row_stains in (None, "he")
        if follows_run or is_auto_stains(row_stains):
            return _resolve_auto_row(run_normalizer, overrides, icc, control)
        stain_set = get_stain_set_name(FitSettings(method, row_stains))
        if stain_set in AUTO_STAIN_SETS:
            run_normalizer = run_normalizer.with_stain_set(stain_set)
        control = auto_references.control if stain_set == "hdab" else None
    elif is_auto_stains(row_stains):
        return _resolve_auto_row(run_normalizer, overrides, icc, control)

    run_settings = run_normalizer.fit_settings
    has_other_stains = row_stains and FitSettings(method, row_stains).stain_names != run_settings.stain_names
    reference: object = overrides.get("reference")
    source: object = overrides.get("source")
    stains: Stains | None = overrides.get("stains")
    if has_other_stains:
        control = overrides.get("control")
    else:
        reference = reference or replace(run_normalizer.reference, dab_gain=1.0)
        source = overrides.get("source", run_normalizer.source)
        control = overrides.get("control", control)
        stains = stains or run_settings.stains
    return Normalizer.from_options(reference, source, icc, control, replace(fit_options, method=method, stains=stains))


def _resolve_auto_row(
    run_normalizer: Normalizer, overrides: Mapping[str, str], icc: bool, run_control: object
) -> Normalizer:
    """Return the normalizer for a row whose stain set is recognized, whether or not the run's are."""
    run_settings = run_normalizer.fit_settings
    request = AutoFitSettings.from_settings(run_settings)
    references = run_normalizer.auto_references
    source: object = overrides.get("source")
    if references:
        source = source or run_normalizer.source
    elif run_settings.stain_set in AUTO_STAIN_SETS:
        control = None if run_control is None else resolve_profile(run_control, run_settings, icc)
        run_reference = replace(run_normalizer.reference, dab_gain=1.0)
        references = AutoReferences(get_stain_set_name(run_settings), (run_reference,), control=control)
    else:
        references = AutoReferences(get_stain_set_name(run_settings))
    references = _add_reference(references, load_output_reference(overrides.get("reference")), request, icc)
    return _create_auto_normalizer(request, references, source, overrides.get("control"), icc)


def _add_reference(
    references: AutoReferences, reference: object, request: AutoFitSettings, icc: bool
) -> AutoReferences:
    """Add `reference` for its own stain set. The name of a built-in reference applies to all stain sets."""
    if reference is None:
        return references
    if is_builtin_reference_name(reference):
        return replace(references, profiles=(), builtin_name=str(reference))
    profile = resolve_reference(reference, request, icc)
    _check_stain_set("reference", profile, AUTO_STAIN_SETS)
    check_profile_pair(profile, profile, request.default.method)
    return references.with_profile(profile)


def _create_auto_normalizer(
    request: AutoFitSettings, references: AutoReferences, source: object, control: object, icc: bool
) -> Normalizer:
    if control is not None:
        control_profile = resolve_profile(control, request, icc)
        _check_stain_set("control", control_profile, ("hdab",))
        references = replace(references, control=control_profile)
    if references.control:  # An unsuitable control stops the run here, and not at its first immunostain.
        controlled_reference = references.get_reference(request.get_settings("hdab"))
        check_profile_pair(references.control, controlled_reference, request.default.method)

    stain_set = references.primary_stain_set if references.primary_stain_set in AUTO_STAIN_SETS else "he"
    settings = request.get_settings(stain_set)
    normalizer = Normalizer(
        fit_settings=settings, reference=references.get_reference(settings), auto_references=references
    )
    return normalizer if source is None else normalizer.with_source(resolve_profile(source, request, icc))


def _check_stain_set(parameter_name: str, profile: Profile, expected: tuple[str, ...]) -> None:
    stain_set = get_stain_set_name(profile.fitted_with)
    if stain_set not in expected:
        raise ProfileMismatchError(
            t"{Parameter(parameter_name)} has the stain set {stain_set}, but {Parameter('stains', AUTO_STAINS)} uses "
            t"one only for {' or '.join(expected)}. Give a profile from `wsinorm fit` with such stains, or name this "
            t"one in a manifest's wsinorm_{parameter_name}."
        )


def _infer_row_stains(overrides: Mapping[str, str]) -> Any:
    """Return the `stains` that a row specifies, or else those of the first profile that it names."""
    if overrides.get("stains"):
        return overrides["stains"]
    for option in ("reference", "source", "control"):
        profile = load_stored_profile(overrides.get(option))
        if profile:
            return profile.settings.stains or "he"
    return None
