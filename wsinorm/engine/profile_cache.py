"""The cache of fits that an inspection stores in its directory.

profiles/NAME.json
    A slide's profile.
.wsinorm-fits/name-HASH
    The cache entry for NAME: the identity of the input, its read options, its size and its previews.
.wsinorm-fits/slide-HASH
    An index from an input's attributes or digest to its NAME.

A fit of another minor version is never used, since this version would fit and recognize the slide differently.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import msgspec
import xxhash

from wsinorm.engine.auto_stains import AutoFitSettings, FitRequest, get_stain_set_name
from wsinorm.errors import InvalidArgumentError, Parameter, ProfileMismatchError
from wsinorm.io import storage
from wsinorm.io.identity import InputIdentity, InputSnapshot
from wsinorm.io.slide_ref import SlideRef
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import FitSettings
from wsinorm.version import __version__

PROFILES_DIRECTORY = "profiles"
REFERENCE_FILE = "reference.json"
CACHE_DIRECTORY = ".wsinorm-fits"


class SlidePreview(NamedTuple):
    """What the inspection page shows of a slide. The field names are keys of a cache entry."""

    #: The width and the height in level-0 pixels.
    size: tuple[int, int]
    #: The thumbnail, as a base64 JPEG.
    overview: str
    #: A full-resolution region, as a base64 JPEG.
    crop: str


class CachedFit(NamedTuple):
    """A slide's profile and preview."""

    profile: Profile
    preview: SlidePreview
    #: Whether stains="auto" has selected the profile's stain set.
    is_recognized: bool = False

    def resolve_settings(self, request: FitRequest) -> FitSettings | None:
        """Return the settings that `request` means for this slide, or None if its stain must be checked first."""
        stain_set = get_stain_set_name(self.profile.fitted_with)
        is_he = stain_set == "he" and "not-he" not in self.profile.flags
        if isinstance(request, AutoFitSettings):
            return request.get_settings(stain_set) if is_he or self.is_recognized else None
        # The default fit would refuse this slide.
        if request.stains is None and not is_he and (self.is_recognized or stain_set == "he"):
            return None
        return request


def check_inspection_directory(directory: storage.PathOrUrl) -> None:
    """Raise InvalidArgumentError unless an inspection has stored its fits in `directory`."""
    path = storage.normalize_path(directory)
    if not storage.exists(storage.join_path(path, CACHE_DIRECTORY)):
        raise InvalidArgumentError(
            f"{path}: this is not an output directory of `wsinorm inspect`. Specify the one that it wrote to."
        )


def get_profile_path(directory: storage.PathOrUrl, name: str) -> str:
    """Return the path of the profile of the slide `name`."""
    return storage.join_path(storage.normalize_path(directory), f"{PROFILES_DIRECTORY}/{name}.json")


def get_entry_path(directory: storage.PathOrUrl, name: str) -> str:
    """Return the path of the cache entry of the slide `name`."""
    name_hash = xxhash.xxh3_64_hexdigest(os.fsencode(name))
    return storage.join_path(storage.normalize_path(directory), f"{CACHE_DIRECTORY}/name-{name_hash}")


def save_fit(directory: str, name: str, slide: SlideRef, identity: InputIdentity, fit: CachedFit) -> None:
    """Store `fit` under `name`, and index it by the input's `identity`."""
    # The entry is invalidated first, so that no kill can leave one slide with another's profile.
    entry_path = get_entry_path(directory, name)
    storage.write_bytes(entry_path, b"{}", durable=False)

    profile_path = get_profile_path(directory, name)
    storage.make_directory(os.path.dirname(profile_path))
    fit.profile.save(profile_path)

    entry = fit.preview._asdict() | {"identity": asdict(identity), "read_options": _get_read_options(slide)}
    entry["recognized"] = fit.is_recognized
    storage.write_bytes(entry_path, json.dumps(entry).encode(), durable=False)
    for input_key in (identity.attributes, identity.digest):
        if input_key:
            index_path = _get_index_path(directory, _hash_key(slide, input_key))
            storage.write_bytes(index_path, os.fsencode(name), durable=False)


def load_fit(directory: storage.PathOrUrl, name: str, slide: SlideRef, snapshot: InputSnapshot) -> CachedFit | None:
    """Return the fit that is stored under `name`, if its entry is valid and matches the input's current content."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        entry = json.loads(storage.read_bytes(get_entry_path(directory, name)))
        identity = msgspec.convert(entry["identity"], InputIdentity)
        if entry["read_options"] != _get_read_options(slide) or not snapshot.matches(identity):
            return None
        profile = Profile.load(get_profile_path(directory, name))
        preview = SlidePreview(tuple(entry["size"]), entry["overview"], entry["crop"])
        return CachedFit(profile, preview, entry.get("recognized", False))
    return None


def find_cached_profile(
    directory: storage.PathOrUrl, slide: SlideRef, request: FitRequest | None = None, strict: bool = True
) -> Profile | None:
    """Return the cached profile of `slide`.

    The result is None for a slide that has changed, was refused or was never inspected, and for a copy of a large one.
    A profile that was not fitted as `request` asks raises ProfileMismatchError if `strict`, and is otherwise ignored.
    """
    fit = find_cached_fit(directory, slide)
    if fit is None:
        return None
    profile = fit.profile
    if request is None:
        return profile
    settings = fit.resolve_settings(request)
    if settings is None:
        return None
    actual = _canonicalize_settings(profile.fitted_with)
    requested = _canonicalize_settings(settings)
    for name, value in actual.items():
        if value == requested[name]:
            continue
        if not strict:
            return None
        raise ProfileMismatchError(
            t"it was inspected with another {Parameter(name)} ({value}). Use the same value, or inspect it again."
        )
    return profile


def _canonicalize_settings(settings: FitSettings) -> dict[str, Any]:
    return settings.to_dict() | {"stains": settings.stains or "he"}


def find_cached_fit(directory: storage.PathOrUrl, slide: SlideRef) -> CachedFit | None:
    """Return the cached fit of `slide`, whatever its name and its settings."""
    snapshot = InputSnapshot.from_path(slide.path)
    keys = []
    if snapshot.attributes:
        keys.append(_hash_key(slide, snapshot.attributes))
    if snapshot.is_small:
        keys.append(_hash_key(slide, snapshot.compute_digest()))
    for key in keys:
        with suppress(FileNotFoundError):
            name = os.fsdecode(storage.read_bytes(_get_index_path(directory, key)))
            fit = load_fit(directory, name, slide, snapshot)
            if fit:
                return fit
    return None


def _get_read_options(slide: SlideRef) -> list[object]:
    """Return what determines a fit besides the file and the fit settings."""
    return [slide.icc, slide.scene or 1, __version__.split(".")[:2]]


def _hash_key(slide: SlideRef, input_key: str) -> str:
    return str(xxhash.xxh3_64_hexdigest(json.dumps([input_key, *_get_read_options(slide)]).encode()))


def _get_index_path(directory: storage.PathOrUrl, key: str) -> str:
    return storage.join_path(storage.normalize_path(directory), f"{CACHE_DIRECTORY}/slide-{key}")
