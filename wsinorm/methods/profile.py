"""The Profile, which is the immutable result of a fit, and its QC flags."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypedDict, Unpack

import msgspec
import numpy as np
import xxhash
from numpy.typing import ArrayLike

from wsinorm.color.density import Float64Array, normalize_rows
from wsinorm.errors import InvalidArgumentError, Message, Parameter, ProfileError, prefix_errors, warn
from wsinorm.io import schema, storage
from wsinorm.methods.profile_format import Cluster, StoredProfile
from wsinorm.methods.published_unmixing import estimate_missing_parameters
from wsinorm.methods.registry import SIGNAL_PARAMETERS, get_method_spec
from wsinorm.methods.settings import OTHER_STAINS, FitSettings, check_stain_vectors

FLAG_DESCRIPTIONS = {
    "blank": "no tissue was found, so only the background is balanced",
    "little-tissue": "there is little tissue, so the fit is uncertain",
    "ink": "ink, folds or other artifacts were excluded from the fit",
    "foreign-matter": "a large amount of blood, pigment or mucin was excluded from the fit",
    "not-he": Message(t"it does not look like H&E, and was fitted as H&E only because of {Parameter('stains', 'he')}"),
    "one-stain": "only one stain is present, so the other is unchanged",
    "missing-stain": "one of the stains is absent, so it is unchanged",
    "parallel-stains": "the stains are too similar in color to be separated, so the fit relies on published vectors",
    "gain-limited": "the staining differs so much from the reference's that it is only partly corrected",
    "clipped": "over 5% of the tissue reaches the limit of a channel's range",
}
#: Flags for a condition that the fit has handled. All other flags mean that the result may be unreliable.
INFORMATIONAL_FLAGS = ("ink", "foreign-matter")
#: Merged into a profile's document, this removes the large fields that do not affect output pixels.
EMPTY_HISTOGRAM_FIELDS: dict[str, Any] = {"hue_histogram": [], "palette": [], "clusters": []}


def warn_about_flags(flags: Iterable[str], suffix: str = "") -> None:
    """Issue a WsinormWarning, ending in `suffix`, for each flag that is not informational."""
    for flag in flags:
        if flag not in INFORMATIONAL_FLAGS:
            warn(t"{flag}: {FLAG_DESCRIPTIONS[flag]}{suffix}")


def warn_about_cohort_flags(flags_by_input: Mapping[str, Sequence[str]]) -> None:
    """Issue one warning per flag, with the number of inputs that have it."""
    for flag in FLAG_DESCRIPTIONS:
        flagged = [name for name, flags in flags_by_input.items() if flag in flags]
        if flagged:
            warn_about_flags([flag], f" ({len(flagged):,} of {len(flags_by_input):,} inputs, such as {flagged[0]})")


class _ProfileChanges(TypedDict, total=False):
    """The fields that `Profile.updated` replaces."""

    fitted_with: FitSettings
    stains: Float64Array
    white: Float64Array
    parameters: Mapping[str, Float64Array]
    hue_histogram: Float64Array
    clusters: tuple[Cluster, ...]
    palette: Float64Array
    dab_gain: float
    icc: bool | None


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """The colors of a slide, as fitted by one method. Immutable, and compared and hashed by content."""

    fitted_with: FitSettings
    #: Unit optical-density vectors (k, 3), hematoxylin first.
    stains: Float64Array
    #: The background color (3,), as RGB from 0 to 255.
    white: Float64Array
    #: The method's own arrays, by name. A blank profile has none.
    parameters: Mapping[str, Float64Array] = field(default_factory=dict)
    #: QC flags, such as "blank" and "little-tissue".
    flags: tuple[str, ...] = ()
    #: Scalar statistics of the fit, such as "tissue_pixels".
    diagnostics: Mapping[str, float] = field(default_factory=dict)
    #: The weighted hue histogram in 360 bins that sum to 1, or empty if the method computes none.
    hue_histogram: Float64Array = field(default_factory=lambda: np.empty(0))
    #: The clusters of `hue_histogram`.
    clusters: tuple[Cluster, ...] = ()
    #: RGB colors (n, 3) that each represent an equal fraction of the tissue. Clipping is estimated from them.
    palette: Float64Array = field(default_factory=lambda: np.empty((0, 3)))
    #: For a reference, the factor on the DAB or PAS of the slides that are normalized to it. Only a control changes it.
    dab_gain: float = 1.0
    #: Whether the pixels were converted through their file's ICC profile. None if there was none, or it is unknown.
    icc: bool | None = None

    def __post_init__(self) -> None:
        for name in ("stains", "white", "hue_histogram", "palette"):
            object.__setattr__(self, name, _copy_read_only(getattr(self, name)))
        parameters = {name: _copy_read_only(value) for name, value in self.parameters.items()}
        unique_flags = tuple(dict.fromkeys(self.flags))
        diagnostics = {name: np.asarray(value).item() for name, value in self.diagnostics.items()}
        object.__setattr__(self, "parameters", parameters)
        object.__setattr__(self, "flags", unique_flags)
        object.__setattr__(self, "diagnostics", diagnostics)

    @property
    def method(self) -> str:
        """The name of the method that fitted this profile."""
        return self.fitted_with.method

    @property
    def stain_names(self) -> tuple[str, ...]:
        """The name of each row of `stains`."""
        return self.fitted_with.stain_names

    @property
    def shows_stains(self) -> bool:
        """Whether `stains` describes the slide. It does not for a blank slide, or a method that separates none."""
        return "blank" not in self.flags and self.method != "reinhard" and self.fitted_with.stains != OTHER_STAINS

    @property
    def settings(self) -> FitSettings:
        """The settings with which to fit a source for this reference.

        `stains="he"` is not inherited: it turns off the stain check for the reference only.
        """
        stains = self.fitted_with.stains
        return replace(self.fitted_with, stains=None if stains == "he" else stains, survey="sample")

    def updated(
        self,
        flags: Iterable[str] = (),
        diagnostics: Mapping[str, float] | None = None,
        **changes: Unpack[_ProfileChanges],
    ) -> Profile:
        """Return a copy with `flags` and `diagnostics` added, and the fields in `changes` replaced."""
        all_flags = (*self.flags, *flags)
        all_diagnostics = {**self.diagnostics, **(diagnostics or {})}
        return replace(self, flags=all_flags, diagnostics=all_diagnostics, **changes)

    def to_dict(self) -> dict[str, Any]:
        """Return the profile's JSON document."""
        settings = self.fitted_with.to_dict()
        del settings["method"]
        document = {
            **schema.create_header("profile"),
            "method": self.method,
            "settings": settings,
            "stain_names": list(self.stain_names),
            "stains": self.stains.tolist(),
            "white": self.white.tolist(),
            "flags": list(self.flags),
            "diagnostics": dict(self.diagnostics),
            "parameters": {name: value.tolist() for name, value in self.parameters.items()},
            "dab_gain": self.dab_gain,
        }
        if self.icc is not None:
            document["icc"] = self.icc
        document["clusters"] = [_cluster_to_dict(cluster) for cluster in self.clusters]
        document["hue_histogram"] = self.hue_histogram.tolist()
        document["palette"] = self.palette.astype(int).tolist()
        return document

    @staticmethod
    def from_dict(document: Any) -> Profile:
        """Parse the result of `to_dict`. Raise ProfileError for a document that no fit could have produced."""
        if not isinstance(document, dict) or document.get("format") != "wsinorm-profile":
            raise ProfileError('this is not a profile, as it lacks "format": "wsinorm-profile". Run `wsinorm fit`.')
        with _convert_validation_errors():
            stored = schema.read_document("profile", document, StoredProfile, {2: _migrate_to_version_3})
            return _create_profile(stored)

    def to_json(self) -> str:
        """Return the document as JSON text, with one line per field."""
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in self.to_dict().items()]
        return "{\n" + ",\n".join(lines) + "\n}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile to a path or an fsspec URL, replacing any existing file."""
        storage.write_bytes(os.fspath(path), self.to_json().encode())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Profile:
        """Read a profile from a path or an fsspec URL."""
        content = storage.read_bytes(os.fspath(path))
        with prefix_errors(os.fspath(path)), _convert_validation_errors():
            return Profile.from_dict(schema.parse_json(content))

    @cached_property
    def digest(self) -> str:
        """A hash of the fields that determine output pixels. Output metadata and reports identify a reference by it."""
        document = self.to_dict() | EMPTY_HISTOGRAM_FIELDS
        document.pop("icc", None)
        return xxhash.xxh3_64_hexdigest(json.dumps(document, sort_keys=True).encode())

    @cached_property
    def _canonical_json(self) -> bytes:
        # Other programs rewrite 0.0 as 0, or the reverse.
        diagnostics = {name: float(value) for name, value in self.diagnostics.items()}
        return msgspec.json.encode(self.to_dict() | {"diagnostics": diagnostics}, enc_hook=float, order="sorted")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Profile) and self._canonical_json == other._canonical_json

    def __hash__(self) -> int:
        return hash(self._canonical_json)

    def __reduce__(self) -> tuple[type[Profile], tuple[object, ...]]:
        # Unpickle through the constructor, or the arrays would be writable.
        return Profile, tuple(getattr(self, name) for name in self.__dataclass_fields__)

    def _repr_html_(self) -> str:
        from wsinorm.methods.profile_html import render_profile_html

        stains = dict(zip(self.stain_names, self.stains, strict=True)) if self.shows_stains else {}
        flag_descriptions = {flag: FLAG_DESCRIPTIONS[flag] for flag in self.flags}
        return render_profile_html(self.method, stains, self.white, self.hue_histogram, flag_descriptions)

    def __repr__(self) -> str:
        stains = dict(zip(self.stain_names, self.stains.round(3).tolist(), strict=True))
        return f"Profile(method={self.method!r}, stains={stains}, white={self.white.tolist()}, flags={self.flags})"


def _copy_read_only(values: ArrayLike) -> Float64Array:
    array = np.array(values, np.float64)
    array.flags.writeable = False
    return array


def _cluster_to_dict(cluster: Cluster) -> dict[str, Any]:
    return msgspec.structs.asdict(cluster) | {"core": [int(hue_bin) for hue_bin in cluster.core]}


@contextmanager
def _convert_validation_errors() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise ProfileError(f"the profile is damaged ({error}). Write it again with `wsinorm fit`.") from error


def _create_profile(stored: StoredProfile) -> Profile:
    """Check that the fields of `stored` are consistent with each other, and build the Profile."""
    stains = np.array(stored.stains)
    try:
        settings = FitSettings(
            stored.method, stored.settings.stains, stored.settings.survey, stored.settings.compatible
        )
        if stored.stain_names != settings.stain_names or len(stains) != settings.stain_count:
            raise msgspec.ValidationError("`stain_names` or `stains` does not match `settings`")
        check_stain_vectors(stains)
    except InvalidArgumentError as error:
        # The values are fields of the document, so an f-string keeps them from being shown as options.
        raise ProfileError(f"the profile is invalid: {error}") from error

    length_error = np.abs(np.linalg.norm(stains, axis=1) - 1).max()
    if length_error > 0.02:
        raise msgspec.ValidationError("the rows of `stains` must have length 1")
    if length_error >= 1e-9:
        stains = normalize_rows(stains)
    unknown_flags = [flag for flag in stored.flags if flag not in FLAG_DESCRIPTIONS]
    if unknown_flags:
        raise msgspec.ValidationError(f"`flags` contains the unknown flag {unknown_flags[0]!r}")

    return Profile(
        fitted_with=settings,
        stains=stains,
        white=np.array(stored.white),
        parameters=_parse_parameters(stored, settings),
        flags=stored.flags,
        diagnostics=stored.diagnostics,
        hue_histogram=np.array(stored.hue_histogram),
        clusters=stored.clusters,
        palette=np.reshape(stored.palette, (-1, 3)),
        dab_gain=stored.dab_gain,
        icc=stored.icc,
    )


def _parse_parameters(stored: StoredProfile, settings: FitSettings) -> dict[str, Float64Array]:
    """Return the validated parameters of `stored`. Estimate the SIGNAL_PARAMETERS that 0.1 and 0.2 did not store."""
    if "blank" in stored.flags or settings.stains == OTHER_STAINS:
        return {}
    parameters = stored.parse_parameters(get_method_spec(stored.method).parameters)
    if not settings.preserves_signal:
        return parameters
    if stored.parameters.keys() & SIGNAL_PARAMETERS.keys():
        return parameters | stored.parse_parameters(SIGNAL_PARAMETERS)
    return parameters | estimate_missing_parameters(stored, settings, parameters.get("levels"))


def _migrate_to_version_3(document: dict[str, Any]) -> dict[str, Any]:
    """Migrate version 1 or 2 in one step, since two regressions in a row would add their errors."""
    from wsinorm.methods.rfcc.migration import migrate_profile

    return migrate_profile(document)
