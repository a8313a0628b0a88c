"""The settings of a fit: method, stains, sampling and compatibility mode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from wsinorm.color.density import Float64Array, compute_min_stain_angle, normalize_rows
from wsinorm.color.stains import SIGNAL_STAINS, STAIN_SETS, get_published_stains
from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.methods.registry import DEFAULT_METHOD, IDENTITY_METHOD, get_method_spec
from wsinorm.sampling.regions import SAMPLED_AREA
from wsinorm.sampling.statistics import SamplingConfig

type StainVectors = tuple[tuple[float, ...], ...]
type Stains = str | int | Sequence[Sequence[float]] | np.ndarray
type Compatible = bool | Literal["torchstain"]

SURVEY_MODES = ("sample", "all")
#: Stain vectors at a smaller angle cannot be unmixed from 8-bit values.
MIN_STAIN_ANGLE_DEGREES = 2.0
#: The value of `stains` that the engine replaces with each slide's recognized stain set. FitSettings refuses it.
AUTO_STAINS = "auto"
#: The stain set for which only the background is balanced.
OTHER_STAINS = "other"
_STAINS_HELP = f"Give {AUTO_STAINS}, {', '.join(STAIN_SETS)}, 2, 3, or vectors such as '0.65,0.70,0.29;0.07,0.99,0.11'."


@dataclass(frozen=True)
class FitSettings:
    """The complete, validated settings of a fit.

    Attributes
    ----------
    method
        A key of `registry.METHODS`.
    stains
        None (expect H&E, and reject other stains), a key of STAIN_SETS, a number of stains to estimate, or
        optical-density vectors (k, 3) to use unchanged. The command line's text for any of these is parsed, and
        vectors are stored as tuples. The method "none" models no stain, so it replaces any valid value with "other".
    survey
        "sample" to fit a sample of the tiles, or "all".
    compatible
        True to fit as TIAToolbox does, or "torchstain": on all pixels, with no background balancing.
    """

    method: str = DEFAULT_METHOD
    stains: Stains | None = None
    survey: str = "sample"
    compatible: Compatible = False

    def __post_init__(self) -> None:
        spec = get_method_spec(self.method)
        if self.method == IDENTITY_METHOD and is_auto_stains(self.stains):
            object.__setattr__(self, "stains", None)
        object.__setattr__(self, "stains", _parse_stains(self.stains))
        if self.survey not in SURVEY_MODES:
            raise InvalidArgumentError(t"{Parameter('survey')} must be sample or all, got {self.survey!r}.")
        if not isinstance(self.compatible, bool) and self.compatible != "torchstain":
            raise InvalidArgumentError(
                t"{Parameter('compatible')} must be true, false or 'torchstain', got {self.compatible!r}."
            )
        if self.method == IDENTITY_METHOD:
            object.__setattr__(self, "stains", OTHER_STAINS)
            object.__setattr__(self, "compatible", False)
        if self.stains == OTHER_STAINS and self.compatible:
            raise InvalidArgumentError(
                t"{Parameter('stains', OTHER_STAINS)} only balances the background, which {Parameter('compatible')} "
                t"turns off. Omit {Parameter('compatible')}, or use {Parameter('method', IDENTITY_METHOD)}."
            )
        if self.stains != OTHER_STAINS and self.stain_count not in spec.stain_counts:
            raise InvalidArgumentError(
                t"{self.method} cannot fit {self.stain_count} stains. Use {Parameter('method', DEFAULT_METHOD)}."
            )

    @property
    def stain_set(self) -> str | None:
        """The key of STAIN_SETS, or None if `stains` is a count or vectors."""
        if self.stains is None:
            return "he"
        return self.stains if isinstance(self.stains, str) else None

    @property
    def preserves_signal(self) -> bool:
        """Whether the last stain is one of SIGNAL_STAINS, so that only the counterstains are matched."""
        return self.stain_names[-1] in SIGNAL_STAINS and not self.compatible

    @property
    def given_stains(self) -> Float64Array | None:
        """The unit vectors (k, 3) that the user gave, if any."""
        return normalize_rows(self.stains) if isinstance(self.stains, tuple) else None

    @property
    def stain_count(self) -> int:
        """The number of stains."""
        return len(self.stain_names)

    @property
    def stain_names(self) -> tuple[str, ...]:
        """The names of the stain set, or "stain 1", "stain 2" and so on."""
        if isinstance(self.stains, int):
            count = self.stains
        elif isinstance(self.stains, tuple):
            count = len(self.stains)
        else:
            return STAIN_SETS[self.stain_set or "he"]
        return tuple(f"stain {index + 1}" for index in range(count))

    @property
    def expected_stains(self) -> Float64Array:
        """The given or published vectors (k, 3). For a count, the first k of hematoxylin, eosin and DAB."""
        given_stains = self.given_stains
        if given_stains is not None:
            return given_stains
        return get_published_stains(self.stain_set or "hed")[: self.stain_count]

    @property
    def sampling_config(self) -> SamplingConfig:
        """The pixel statistics that these settings need."""
        spec = get_method_spec(self.method)
        area = math.inf if self.survey == "all" else SAMPLED_AREA
        if self.stains == OTHER_STAINS:
            return SamplingConfig(alphas=(), mask_ink=False, mask_artifacts=False, recognition_area=area)
        is_he = self.stain_set == "he"
        if is_he and spec.uses_descriptors:
            return SamplingConfig(alphas=(), mask_artifacts=False, descriptor_area=area, recognition_area=area)
        return SamplingConfig(
            alphas=spec.alphas,
            linear=spec.linear,
            all_pixels=bool(self.compatible),
            mask_ink=self.stain_set is not None,
            mask_artifacts=is_he,
            recognition_area=area,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        stains = [list(row) for row in self.stains] if isinstance(self.stains, tuple) else self.stains
        return {"method": self.method, "stains": stains, "survey": self.survey, "compatible": self.compatible}


@dataclass(frozen=True, kw_only=True, eq=False)
class FitOptions:
    """The fit settings that a user has stated. A field that is None follows a given profile, or else the default."""

    method: str | None = None
    stains: Stains | None = None
    survey: str | None = None
    compatible: Compatible | None = None

    def get_stated_fields(self) -> dict[str, Any]:
        """Return the fields that are not None, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def apply_to(self, base: FitSettings | None = None) -> FitSettings:
        """Return `base`, or the default settings, with the stated fields replaced."""
        stated = self.get_stated_fields()
        if base is None:
            return FitSettings(**stated)
        return replace(base, **stated) if stated else base


NO_FIT_OPTIONS = FitOptions()


def is_auto_stains(stains: Stains | None) -> bool:
    """Return whether `stains` is AUTO_STAINS, in any letter case."""
    return isinstance(stains, str) and stains.strip().lower() == AUTO_STAINS


def parse_matrix(values: object) -> Float64Array:
    """Convert an array-like, or text such as "1,2;3,4", to an array. Return an empty array if it is not numeric."""
    if isinstance(values, str):
        values = [row.replace(",", " ").split() for row in values.split(";") if row.strip()]
    try:
        return np.asarray(values, np.float64)
    except TypeError, ValueError, OverflowError:
        return np.empty(0)


def check_stain_vectors(vectors: Float64Array) -> None:
    """Raise InvalidArgumentError unless the optical-density rows (k, 3) are distinct, plausible stains.

    Slightly negative elements are accepted, because other tools estimate such vectors.
    """
    is_finite = (np.abs(vectors) < 1e6).all()
    if not is_finite or not _is_absorbing(normalize_rows(vectors)):
        raise InvalidArgumentError(
            "a stain vector is zero, negative or not finite. Give each stain's optical density in red, green and blue."
        )
    angle_degrees = compute_min_stain_angle(normalize_rows(vectors))
    if angle_degrees < MIN_STAIN_ANGLE_DEGREES:
        raise InvalidArgumentError(
            f"one stain vector is {angle_degrees:.1f} degrees from a mixture of the others, and below "
            f"{MIN_STAIN_ANGLE_DEGREES:g} they cannot be told apart. Give one row for each distinct stain."
        )


def _is_absorbing(unit_vectors: Float64Array) -> bool:
    return bool(unit_vectors.min() >= -0.3 and unit_vectors.sum(1).min() >= 0.5)


def _parse_stains(stains: Stains | None) -> str | int | StainVectors | None:
    """Return the canonical, hashable form of `FitSettings.stains`."""
    if stains is None:
        return None
    if is_auto_stains(stains):
        raise InvalidArgumentError(
            t"{Parameter('stains', AUTO_STAINS)} selects a stain set for each slide, but a single stain set is "
            t"required here. Give one of {', '.join(STAIN_SETS)}."
        )
    if isinstance(stains, str):
        text = stains.strip().lower()
        name = text.translate(str.maketrans("", "", "&-+ "))
        if name in STAIN_SETS:
            return name
        if text.isdecimal() and len(text) < 9:
            stains = int(text)

    if isinstance(stains, int | np.integer):
        if stains not in (2, 3):
            raise InvalidArgumentError(
                t"{Parameter('stains')} is {stains}, but three color channels can separate only 2 or 3 stains. "
                t"{_STAINS_HELP}"
            )
        return int(stains)

    vectors = parse_matrix(stains)
    if vectors.shape not in ((2, 3), (3, 3)):
        excerpt = " ".join(repr(stains).split())[:80]
        raise InvalidArgumentError(
            t"{Parameter('stains')} {excerpt} is neither a known set nor 2 or 3 rows of 3 numbers. {_STAINS_HELP}"
        )
    check_stain_vectors(vectors)
    return tuple(tuple(row) for row in vectors.tolist())
