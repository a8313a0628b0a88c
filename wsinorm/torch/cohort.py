"""The profiles that `Augment(cohort=...)` draws its references from."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from wsinorm.engine.auto_stains import create_fit_request
from wsinorm.engine.earlier_outputs import find_source_slides
from wsinorm.engine.profile_cache import CACHE_DIRECTORY, PROFILES_DIRECTORY, find_cached_profile, get_profile_path
from wsinorm.engine.profile_resolver import load_stored_profile, resolve_fit_settings, resolve_profile
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.errors import InvalidArgumentError, Parameter, ProfileMismatchError, TableError, WsinormError
from wsinorm.io import storage
from wsinorm.io.discovery import SlideInput
from wsinorm.io.file_types import INPUT_SUFFIXES
from wsinorm.io.manifest import read_manifest_rows
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.writers.sink import SIDECAR_SUFFIX
from wsinorm.methods import check_profile_pair, check_reference
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import FitOptions, FitSettings

MANIFEST_NAME = "slides.csv"
HE_STAIN_NAMES = FitSettings().stain_names
_HIDDEN_OR_ZARR_PATH = re.compile(r"(^|/)\.|\.zarr/", re.IGNORECASE)


class ReferenceCohort:
    """Normalizers for a cohort's profiles, grouped by stain set. Profiles with too little tissue are skipped."""

    def __init__(self, cohort: Any) -> None:
        self._by_stains: dict[tuple[str, ...], list[Normalizer]] = {}
        self._by_source_settings: dict[FitSettings, list[Normalizer]] = {}
        last_error: WsinormError = InvalidArgumentError(
            t"{Parameter('cohort')} is empty. Pass at least one slide or profile."
        )
        for profile in load_cohort_profiles(cohort):
            try:
                check_reference(profile)
            except WsinormError as error:
                last_error = error
                continue
            normalizer = Normalizer(fit_settings=resolve_fit_settings(profile, None), reference=profile)
            self._by_stains.setdefault(profile.stain_names, []).append(normalizer)
        if not self._by_stains:
            raise last_error

        #: For images of unknown stains: the only stain set, or else H&E, whose fit rejects an immunostain.
        self._default = self._by_stains.get(HE_STAIN_NAMES, [])
        if len(self._by_stains) == 1:
            [self._default] = self._by_stains.values()

    def __str__(self) -> str:
        total_count = sum(map(len, self._by_stains.values()))
        if len(self._default) in (0, total_count):
            return f"cohort of {total_count}"
        return f"cohort of {len(self._default)} (and {total_count - len(self._default)} with other stains)"

    def load_source(self, source: Any) -> Profile:
        """Return the profile of `source`. A slide or an image is fitted with the default stain set."""
        return load_stored_profile(source) or resolve_profile(source, self.get_normalizers(None)[0].fit_settings)

    def get_normalizers(self, source: Profile | None) -> list[Normalizer]:
        """Return the members that an image with this `source` can be normalized to. Raise if there are none."""
        if source is None:
            if not self._default:
                raise InvalidArgumentError(
                    t"the cohort has several stain sets ({self._format_stain_sets()}), and the images' is unknown. "
                    t"Pass {Parameter('source')}=profile, or a cohort with one stain set."
                )
            return self._default
        if source.fitted_with not in self._by_source_settings:
            self._by_source_settings[source.fitted_with] = self._select_compatible(source)
        return self._by_source_settings[source.fitted_with]

    def _select_compatible(self, source: Profile) -> list[Normalizer]:
        compatible = []
        source_stains = " + ".join(source.stain_names)
        message = f"the source has {source_stains}, but the cohort has {self._format_stain_sets()}."
        for normalizer in self._by_stains.get(source.stain_names, self._default):
            try:
                check_profile_pair(source, normalizer.reference, normalizer.fit_settings.method)
            except WsinormError as error:
                message = error.message
                continue
            compatible.append(normalizer)
        if not compatible:
            raise ProfileMismatchError(t"no profile in the cohort matches the source: {message}")
        return compatible

    def _format_stain_sets(self) -> str:
        return "; ".join(" + ".join(names) for names in self._by_stains)


def load_cohort_profiles(cohort: Any) -> list[Profile]:
    """Return one profile per member of a list, an inspection, or a directory of profiles or slides."""
    if storage.is_path_or_url(cohort):
        members = _list_members(storage.normalize_path(cohort))
    elif isinstance(cohort, list | tuple):
        members = list(cohort)
    else:
        members = [cohort]
    profiles = [load_stored_profile(member) for member in members]
    stored = [profile for profile in profiles if profile is not None]
    stored_he_profiles = [profile for profile in stored if profile.stain_names == HE_STAIN_NAMES]
    candidates = stored_he_profiles or stored
    settings = resolve_fit_settings(candidates[0] if candidates else None, None)
    return [profile or resolve_profile(member, settings) for profile, member in zip(profiles, members, strict=True)]


def _list_members(path: str) -> Sequence[Profile | str]:
    if _is_inspection(path):
        return _load_inspection_members(path)
    parent, name = os.path.split(path)
    if name in (MANIFEST_NAME, PROFILES_DIRECTORY) and _is_inspection(parent):
        return _load_inspection_members(parent)
    if name.lower().endswith(".json"):
        return [path]

    if storage.list_directory(path):
        file_names = sorted(storage.get_file_sizes(path))
        profile_names = _filter_profile_names(file_names)
        has_slides = any(name.lower().endswith((*INPUT_SUFFIXES, ".dcm")) or ".zarr/" in name for name in file_names)
        # JSON files in the subdirectories of a slide directory are not the cohort.
        if any("/" not in name or not has_slides for name in profile_names) and not path.endswith(".zarr"):
            return [f"{path}/{name}" for name in profile_names]
    return find_source_slides(path)


def _is_inspection(directory: str) -> bool:
    names = set(storage.list_directory(directory))
    return CACHE_DIRECTORY in names or {MANIFEST_NAME, PROFILES_DIRECTORY} <= names


def _filter_profile_names(file_names: Sequence[str]) -> list[str]:
    return [
        name
        for name in file_names
        if name.endswith(".json") and not name.endswith(SIDECAR_SUFFIX) and not _HIDDEN_OR_ZARR_PATH.search(name)
    ]


def _load_inspection_members(directory: str) -> list[Profile | str]:
    """Return a member for each usable row of slides.csv. profiles/ also holds the fits of slides since removed."""
    rows = read_manifest_rows(f"{directory}/{MANIFEST_NAME}", allow_redacted=True)
    names_by_row_name = defaultdict(list)
    if storage.list_directory(f"{directory}/{PROFILES_DIRECTORY}"):
        for file_name in _filter_profile_names(sorted(storage.get_file_sizes(f"{directory}/{PROFILES_DIRECTORY}"))):
            name = file_name.removesuffix(".json")
            names_by_row_name[name.replace("/", "-")].append(name)

    members: list[Profile | str] = []
    for slide_input, row in rows:
        overrides = dict(slide_input.row_overrides)
        if row["status"] == "refused":
            continue
        request = create_fit_request(FitOptions(stains=overrides.get("stains")))
        if "source" in overrides:  # An inspection stores no fit for such a row.
            members.append(resolve_profile(overrides["source"], request))
            continue
        profile = _load_row_profile(directory, slide_input, names_by_row_name[slide_input.name])
        # If wsinorm_stains was edited after the inspection, the stored fit is of the wrong stains.
        is_stated = "stains" in overrides and isinstance(request, FitSettings)
        if not is_stated or FitSettings(stains=overrides["stains"]).stain_names == profile.stain_names:
            members.append(profile)
    return members


def _load_row_profile(directory: str, slide_input: SlideInput, profile_names: Sequence[str]) -> Profile:
    """Load the profile of one row. `profile_names` are those that equal the row's name with "/" replaced by "-".

    The slide itself is accessed only if the name was edited or is ambiguous, so a copied inspection works without it.
    """
    if len(profile_names) == 1:
        return Profile.load(get_profile_path(directory, profile_names[0]))
    for icc in (False, True):
        with suppress(WsinormError):
            profile = find_cached_profile(
                directory, SlideRef.from_path(slide_input.path, icc=icc, scene=slide_input.scene)
            )
            if profile is not None:
                return profile

    slide_directory = f"{os.path.dirname(slide_input.path)}/"
    matches = [
        name for name in profile_names if "/" not in name or slide_directory.endswith(f"/{os.path.dirname(name)}/")
    ]
    if not matches:
        raise TableError(
            f"{directory}/{MANIFEST_NAME}: the row {slide_input.name!r} has no profile. "
            "Run `wsinorm inspect` again, or delete the row."
        )
    deepest_name = max(matches, key=lambda name: name.count("/"))
    return Profile.load(get_profile_path(directory, deepest_name))
