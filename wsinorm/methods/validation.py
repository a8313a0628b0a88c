"""Method-independent checks of an image: whether it has the expected stain, enough tissue, and both of its stains."""

from typing import NamedTuple

import numpy as np

from wsinorm.color.density import Float64Array, compute_angle_degrees, normalize_rows, rgb_to_density
from wsinorm.color.stains import get_published_stains
from wsinorm.color.weighted_stats import compute_weighted_mean, compute_weighted_quantile
from wsinorm.errors import Message, Parameter, StainMismatchError
from wsinorm.methods.recognition.classifier import StainClass
from wsinorm.methods.settings import AUTO_STAINS, OTHER_STAINS, FitSettings
from wsinorm.sampling.statistics import PixelStatistics
from wsinorm.sampling.tissue_mask import TissueMasks

#: A slide with fewer tissue pixels is blank.
MIN_TISSUE_PIXELS = 64
#: A slide with fewer tissue pixels cannot be a reference.
MIN_REFERENCE_PIXELS = 8000
#: The checks use at most this many weighted colors.
MAX_COLOR_COUNT = 1024
#: Eosin has no higher red density. Nuclei that saturate the green channel look equally pink, but exceed it.
MAX_EOSIN_RED_DENSITY = 0.6
_EOSIN_TO_HEMATOXYLIN = np.subtract(*get_published_stains("he"))


class _StainMismatch(NamedTuple):
    """The parts of a StainMismatchError."""

    #: A clause without figures or advice, for `StainMismatchError.reason`.
    reason: str
    #: The sentences that follow `reason` in the message.
    advice: str
    #: For `StainMismatchError.stains`.
    stains: str | None = None


_AUTO_ADVICE = Message(t"or {Parameter('stains', AUTO_STAINS)} for a mixed archive")
_MISMATCH_BY_CLASS = {
    StainClass.HDAB: _StainMismatch(
        "this looks like an immunostain, not H&E",
        Message(t"Pass {Parameter('stains', 'hdab')}, {_AUTO_ADVICE}."),
        "hdab",
    ),
    StainClass.PAS: _StainMismatch(
        "this looks like PAS, not H&E", Message(t"Pass {Parameter('stains', 'pas')}, {_AUTO_ADVICE}."), "pas"
    ),
    StainClass.OTHER: _StainMismatch(
        "this looks like a special stain (such as a trichrome, silver or Giemsa), not H&E",
        Message(t"Pass {Parameter('stains', OTHER_STAINS)} to balance only its background, {_AUTO_ADVICE}."),
        OTHER_STAINS,
    ),
    StainClass.BGR: _StainMismatch(
        "this looks like H&E in BGR order, which OpenCV uses", "Pass RGB, which is array[..., ::-1]."
    ),
    StainClass.DARK_FIELD: _StainMismatch(
        "this is a dark-field image, such as fluorescence", "Only bright-field stains can be normalized."
    ),
}


def check_stain_class(stain_class: StainClass, settings: FitSettings) -> list[str]:
    """Raise StainMismatchError if `settings` must not be applied to an image of `stain_class`.

    Return the flag "not-he" if the user has stated that such an image is H&E, and otherwise no flag.
    """
    mismatch = _MISMATCH_BY_CLASS.get(stain_class)
    if mismatch is None:
        return []
    if settings.stains == "he":
        return ["not-he"]
    reason, advice, stains = mismatch
    if settings.stains is None:
        raise StainMismatchError(t"{reason}. {advice} If it is H&E, pass {Parameter('stains', 'he')}.", reason, stains)
    if settings.stains == OTHER_STAINS and stain_class == StainClass.DARK_FIELD:
        raise StainMismatchError(t"{reason}. {advice}", reason)
    if isinstance(settings.stains, int) and stain_class == StainClass.PAS:
        raise StainMismatchError(
            t"this looks like PAS, whose intensity is the result that {Parameter('stains', settings.stains)} would "
            t"change. {advice}",
            reason,
            stains,
        )
    return []


def validate_statistics(
    statistics: PixelStatistics, masks: TissueMasks, stain_class: StainClass, settings: FitSettings
) -> list[str]:
    """Return the flags that apply whatever the method. Raise StainMismatchError as `check_stain_class` does."""
    flags = check_stain_class(stain_class, settings)
    tissue_count = statistics.tissue.pixel_count
    if masks.has_marks and settings.sampling_config.mask_ink:
        flags.append("ink")
    if stain_class == StainClass.BLANK or tissue_count < MIN_TISSUE_PIXELS:
        return ["blank", *flags]

    is_sparse = tissue_count < 4 * MIN_REFERENCE_PIXELS and tissue_count < 0.1 * statistics.background.pixel_count
    if tissue_count < MIN_REFERENCE_PIXELS or is_sparse:
        flags.append("little-tissue")
    colors, weights = statistics.tissue.get_weighted_colors(MAX_COLOR_COUNT)
    if _has_one_stain(rgb_to_density(colors, masks.background), weights):
        flags.append("one-stain")
    return flags


def _has_one_stain(density: Float64Array, weights: Float64Array) -> bool:
    """Return whether optical densities (n, 3) are collinear up to noise, or are all eosin."""
    smallest, middle, largest = np.linalg.eigvalsh(density.T * weights @ density / weights.sum())
    is_collinear = middle < min(3 * smallest + 1e-4, 0.03**2 * largest)
    return bool(is_collinear) or _is_eosin_only(density, weights)


def _is_eosin_only(density: Float64Array, weights: Float64Array) -> bool:
    """Return whether optical densities (n, 3) are pink, including the darkest 1%."""
    weights = weights * np.where(density.sum(1) > 0.5, 1 + 1e-6, 1e-6)
    mean_direction = normalize_rows(compute_weighted_mean(density, weights))
    red, green, blue = mean_direction
    if red > 0.24 * mean_direction.sum() or green < blue:
        return False
    red_threshold = compute_weighted_quantile(density[:, 0], weights, 0.99)
    if red_threshold > MAX_EOSIN_RED_DENSITY:
        return False

    is_darkest = density[:, 0] >= red_threshold
    dark_density = density[is_darkest]
    dark_weights = weights[is_darkest]
    hematoxylin_axis = normalize_rows(_EOSIN_TO_HEMATOXYLIN - _EOSIN_TO_HEMATOXYLIN @ mean_direction * mean_direction)
    median_hematoxylin = compute_weighted_quantile(dark_density @ hematoxylin_axis, dark_weights, 0.5)
    # Even faint nuclei are much bluer than the surrounding tissue.
    is_bluer = compute_angle_degrees(compute_weighted_mean(dark_density, dark_weights), mean_direction) > 11
    return bool(median_hematoxylin < 0.12 and not is_bluer)
