"""Resolving what users pass as an image, a reference, a source or a control to a Profile.

Such a value is a Profile, the path of a profile, a slide, an image or a directory, an array, or a list of these.
"""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from wsinorm.engine.auto_stains import AutoFitSettings, FitRequest, create_fit_request, get_stain_set_name
from wsinorm.engine.earlier_outputs import find_source_slides
from wsinorm.engine.fit import (
    convert_array_to_slide,
    fit_slide_locally,
)
from wsinorm.engine.output_metadata import parse_reference_profile
from wsinorm.errors import (
    InputNotFoundError,
    InvalidArgumentError,
    Parameter,
    ProfileError,
    ProfileMismatchError,
    prefix_errors,
)
from wsinorm.io import storage
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.sink import SIDECAR_SUFFIX, ZARR_METADATA_SUFFIX
from wsinorm.methods import BUILTIN_REFERENCE_NAMES, check_reference, get_builtin_reference, pool_profiles
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import AUTO_STAINS, NO_FIT_OPTIONS, FitOptions, FitSettings, is_auto_stains


def resolve_requested_profile(
    image: object, icc: bool = False, scene: int | None = None, fit_options: FitOptions = NO_FIT_OPTIONS
) -> Profile:
    """Return the profile that `wsinorm.fit` gives for `image`. Raise if an argument cannot apply to it."""
    members = image if isinstance(image, list | tuple) else [image]
    stored_profiles = [load_stored_profile(member, fit_options) for member in members]
    is_array = not storage.is_path_or_url(image) and not isinstance(image, list | tuple)
    if (icc or scene) and (is_array or all(stored_profiles)):
        raise InvalidArgumentError(
            t"{Parameter('icc', True)} and {Parameter('scene')} apply only to a slide's or an image's file. Omit them."
        )
    first_stored = next(filter(None, stored_profiles), None)
    request = create_fit_request(fit_options, first_stored.settings if first_stored else None)
    return resolve_profile(image, request, icc, scene)


def resolve_profile(image: object, settings: FitRequest, icc: bool = False, scene: int | None = None) -> Profile:
    """Load or fit the profile of `image`. A list or a directory gives the pooled profile of its members."""
    stored = load_stored_profile(image)
    if stored is not None:
        if icc:
            check_icc_setting(stored, icc)
        return stored

    if isinstance(image, list | tuple):
        members: list[object] = []
        for item in image:
            members += find_source_slides(item) if storage.is_path_or_url(item) else [item]
        return _pool_members(members, settings, icc, scene)

    if not storage.is_path_or_url(image):
        return fit_slide_locally(convert_array_to_slide(image), settings)

    paths = find_source_slides(image)
    if paths != [storage.normalize_path(image)]:
        return resolve_profile(paths, settings, icc, scene)
    with prefix_errors(paths[0]):
        return _fit_file(SlideRef.from_path(paths[0], icc=icc, scene=scene), settings)


def is_builtin_reference_name(reference: object) -> bool:
    """Return whether `reference` is one of BUILTIN_REFERENCE_NAMES."""
    return isinstance(reference, str) and reference in BUILTIN_REFERENCE_NAMES


def resolve_reference(reference: object, settings: FitRequest, icc: bool = False) -> Profile:
    """Return the profile of `reference`, which may also be the name of a built-in one, or None for the default.

    A reference is always fitted on a sample, so that its profile does not depend on `settings.survey`. With
    AutoFitSettings, `reference` must not be a built-in one, since that has no single stain set.
    """
    if isinstance(settings, AutoFitSettings):
        settings = AutoFitSettings(replace(settings.default, survey="sample"))
    else:
        if settings.survey != "sample":
            settings = replace(settings, survey="sample")
        if reference is None or is_builtin_reference_name(reference):
            return get_builtin_reference(reference, settings)
    if isinstance(reference, str) and reference.isalpha() and not os.path.exists(reference):
        raise InputNotFoundError(
            f"{reference}: this is no file, and none of the references {', '.join(BUILTIN_REFERENCE_NAMES)}."
        )
    subject = storage.normalize_path(reference) if storage.is_path_or_url(reference) else "the reference"
    with prefix_errors(subject):
        profile = resolve_profile(reference, settings, icc)
        check_reference(profile)
    return profile


def resolve_fit_settings(reference: object, source: object, fit_options: FitOptions = NO_FIT_OPTIONS) -> FitSettings:
    """Complete `fit_options` from `reference` if that is a Profile, or else from `source`, or else the defaults."""
    for value in (reference, source):
        if isinstance(value, Profile):
            return fit_options.apply_to(value.settings)
    return fit_options.apply_to(None)


def load_stored_profile(value: object, fit_options: FitOptions = NO_FIT_OPTIONS) -> Profile | None:
    """Return `value` if it is a Profile, load it if it is a JSON file, and otherwise return None.

    Raise ProfileMismatchError if the profile was fitted with other settings than `fit_options` specifies.
    """
    if storage.is_path_or_url(value) and storage.normalize_path(value).lower().endswith(".json"):
        if not storage.exists(storage.normalize_path(value)):
            raise InputNotFoundError(f"{value}: there is no such file. Check the path.")
        value = Profile.load(value)
    if not isinstance(value, Profile):
        return None
    for name, raw_value in fit_options.get_stated_fields().items():
        if name == "stains" and is_auto_stains(raw_value):  # Any stain set may be the recognized one.
            continue
        requested = getattr(FitSettings(**{name: raw_value}), name)
        actual = getattr(value.fitted_with, name)
        if name == "stains" and not actual:
            actual = "he"
        if actual != requested:
            raise ProfileMismatchError(
                t"the profile was fitted for {actual}, not {requested}, so {Parameter(name)} cannot apply. "
                t"Omit that, or give the image itself."
            )
    return value


def load_output_reference(value: object) -> object:
    """Return the reference of an output if `value` is the path of its metadata, and otherwise `value` itself."""
    if not storage.is_path_or_url(value):
        return value
    path = storage.normalize_path(value)
    if not path.endswith((SIDECAR_SUFFIX, ZARR_METADATA_SUFFIX)):
        return value
    metadata = OutputMetadata.load(path)
    reference = parse_reference_profile(metadata) if metadata else None
    if reference is None:
        raise ProfileError(f"{path}: there is no output metadata with a reference at this path. Check the path.")
    return reference.updated(dab_gain=1.0)


def check_icc_setting(profile: Profile | None, icc: bool) -> None:
    """Raise ProfileMismatchError if `profile` was fitted in another color space than `icc` reads files in."""
    if profile is None or profile.icc in (None, icc):
        return
    option = Parameter("icc", True)
    if icc:
        raise ProfileMismatchError(
            t"a profile was fitted without {option} from a file that has an ICC profile, and this run has {option}. "
            t"Fit it again with {option}, or omit that."
        )
    raise ProfileMismatchError(
        t"the source profile was fitted with {option}. Pass {option}, or fit it again without that."
    )


def _pool_members(members: Sequence[object], settings: FitRequest, icc: bool, scene: int | None) -> Profile:
    profiles = [resolve_profile(member, settings, icc, scene) for member in members]
    if not isinstance(settings, AutoFitSettings):
        return pool_profiles(profiles)
    # A blank slide counts as H&E, whatever the others are.
    profiles = [profile for profile in profiles if "blank" not in profile.flags] or profiles
    counts = Counter(get_stain_set_name(profile.fitted_with) for profile in profiles)
    if len(counts) > 1:
        listed_counts = ", ".join(f"{count:,} {stain_set}" for stain_set, count in counts.most_common())
        raise ProfileMismatchError(
            t"{Parameter('stains', AUTO_STAINS)} has recognized several stain sets ({listed_counts}), but a pooled "
            t"profile has one. Give the inputs of one stain set."
        )
    return pool_profiles(profiles)


@lru_cache(maxsize=64)
def _fit_file(slide: SlideRef, settings: FitRequest) -> Profile:
    """Fit a file once, since a loop over patches may pass the same reference every time."""
    return fit_slide_locally(slide.open(), settings)
