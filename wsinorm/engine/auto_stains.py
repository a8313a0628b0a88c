"""The meaning of stains="auto": which stain set a slide gets, and which reference applies to that stain set.

A slide is first fitted as by default, which checks its stain. Only a slide that this rejects is fitted again, with
the recognized stain set, so an H&E slide costs no more than by default.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import xxhash

from wsinorm.errors import StainMismatchError
from wsinorm.methods import apply_control, get_builtin_reference
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import OTHER_STAINS, FitOptions, FitSettings, is_auto_stains

#: The stain sets that stains="auto" selects from.
AUTO_STAIN_SETS = ("he", "hdab", OTHER_STAINS)


def get_stain_set_name(settings: FitSettings) -> str:
    """Return a key of STAIN_SETS, a number of stains, or "custom-" and a hash of the given vectors."""
    if settings.stain_set:
        return settings.stain_set
    if isinstance(settings.stains, int):
        return str(settings.stains)
    return f"custom-{xxhash.xxh32_hexdigest(json.dumps(settings.stains))}"


def get_fitted_stain_set(profile: Profile | None) -> str | None:
    """Return the name of the stain set that `profile` models. The method "none" models none."""
    if profile is None or profile.method == IDENTITY_METHOD:
        return None
    return get_stain_set_name(profile.fitted_with)


@dataclass(frozen=True)
class AutoFitSettings:
    """A request to fit each slide with the stain set that it is recognized as."""

    #: The settings for H&E. Their `stains` is None, so that any other stain raises StainMismatchError.
    default: FitSettings

    @staticmethod
    def from_settings(settings: FitSettings) -> AutoFitSettings:
        """Return a request with the method, survey and compatibility mode of `settings`."""
        return AutoFitSettings(replace(settings, stains=None))

    def get_settings(self, stain_set: str) -> FitSettings:
        """Return the settings for a slide of `stain_set`."""
        return self.default if stain_set == "he" else replace(self.default, stains=stain_set)

    def fit_recognized(self, fit: Callable[[FitSettings], Profile]) -> Profile:
        """Return the result of `fit` for the recognized stain set. An image that no stain set suits still raises."""
        try:
            return fit(self.default)
        except StainMismatchError as error:
            if error.stains is None:
                raise
            # Only the background of a PAS slide is balanced, unless the user states that it is PAS.
            stain_set = error.stains if error.stains in AUTO_STAIN_SETS else OTHER_STAINS
        return fit(self.get_settings(stain_set))


#: How to fit a slide: with complete settings, or with the stain set that it is recognized as.
type FitRequest = FitSettings | AutoFitSettings


def create_fit_request(fit_options: FitOptions, base: FitSettings | None = None) -> FitRequest:
    """Return `fit_options.apply_to(base)`, or the request to recognize each slide if they have stains="auto"."""
    if not is_auto_stains(fit_options.stains):
        return fit_options.apply_to(base)
    return AutoFitSettings.from_settings(replace(fit_options, stains=None).apply_to(base))


@dataclass(frozen=True)
class AutoReferences:
    """The reference of each stain set. A built-in one is created only when a slide needs it."""

    #: The stain set of the run's `reference`, or "he" if that is no profile or image.
    primary_stain_set: str = "he"
    #: At most one for each stain set.
    profiles: tuple[Profile, ...] = ()
    #: The built-in reference of the remaining stain sets, if the user has named one.
    builtin_name: str | None = None
    #: The control slide for "hdab".
    control: Profile | None = None

    def is_stated(self, stain_set: str) -> bool:
        """Return whether the run determines the reference of `stain_set`. If not, an output directory's applies."""
        return stain_set == self.primary_stain_set or (self.builtin_name is not None and stain_set in AUTO_STAIN_SETS)

    def has_default_reference(self, stain_set: str) -> bool:
        """Return whether `stain_set` has only the default reference, neither a profile nor a named built-in one."""
        given_stain_sets = [get_stain_set_name(profile.fitted_with) for profile in self.profiles]
        return self.builtin_name is None and stain_set not in given_stain_sets

    def with_profile(self, profile: Profile) -> AutoReferences:
        """Return a copy in which `profile` is the reference of its stain set."""
        others = [other for other in self.profiles if other.stain_names != profile.stain_names]
        return replace(self, profiles=(*others, profile))

    def get_reference(self, settings: FitSettings) -> Profile:
        """Return the reference for slides that are fitted with `settings`."""
        reference = next((profile for profile in self.profiles if profile.stain_names == settings.stain_names), None)
        if reference is None:
            reference = get_builtin_reference(self.builtin_name, replace(settings, survey="sample"))
        if self.control and self.control.stain_names == settings.stain_names:
            return _apply_cached_control(reference, self.control)
        return reference


_apply_cached_control = lru_cache(maxsize=64)(apply_control)
