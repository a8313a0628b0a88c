"""The steps of a fit that all methods have in common."""

import logging

import numpy as np

from wsinorm.color.density import Float64Array, compute_min_stain_angle
from wsinorm.methods.loaders import load_method
from wsinorm.methods.profile import Profile
from wsinorm.methods.recognition.classifier import StainClass, recognize_stain
from wsinorm.methods.settings import MIN_STAIN_ANGLE_DEGREES, FitSettings
from wsinorm.methods.validation import validate_statistics
from wsinorm.sampling.color_histogram import ColorHistogram
from wsinorm.sampling.statistics import PixelStatistics
from wsinorm.sampling.tissue_mask import TissueMasks

logger = logging.getLogger(__name__)

PALETTE_SIZE = 128


def fit_profile(statistics: PixelStatistics, masks: TissueMasks, settings: FitSettings) -> Profile:
    """Fit a slide's profile. Raise StainMismatchError if the slide clearly does not have the expected stain."""
    stain_class, probabilities = recognize_stain(statistics, masks)
    flags = validate_statistics(statistics, masks, stain_class, settings)
    he_probability = round(float(probabilities[StainClass.HE]), 4)
    is_blank = "blank" in flags
    base = Profile(
        fitted_with=settings,
        stains=settings.expected_stains,
        white=np.full(3, 255.0) if settings.compatible else np.array(masks.background),
        flags=tuple(flags),
        diagnostics=_compute_coverage(statistics, masks) | {"he_probability": he_probability},
        palette=np.empty((0, 3)) if is_blank else _compute_palette(statistics.tissue),
    )
    profile = base if is_blank else load_method(settings.method).fit(statistics, base)

    # This comparison is also false for NaN.
    is_separable = compute_min_stain_angle(profile.stains) >= MIN_STAIN_ANGLE_DEGREES
    if not is_separable:
        profile = profile.updated(stains=base.stains, flags=["parallel-stains"])
    profile = profile.updated(diagnostics={"stain_angle_degrees": round(compute_min_stain_angle(profile.stains), 2)})
    logger.debug("fitted %r with diagnostics %s", profile, profile.diagnostics)
    return profile


def _compute_coverage(statistics: PixelStatistics, masks: TissueMasks) -> dict[str, float]:
    """Return the diagnostics that say how much of the slide is tissue, masked, ink and background."""
    tissue_count = statistics.tissue.pixel_count
    masked_count = statistics.masked.pixel_count
    total_count = tissue_count + masked_count + statistics.background.pixel_count
    return {
        "tissue_pixels": tissue_count,
        "tissue_share": round(float(masks.tissue.mean()), 4),
        "masked_share": round(masked_count / max(total_count, 1), 4),
        "marked_share": round(masks.covered_fraction, 4),
        "glass_share": round(masks.background_fraction, 5),
    }


def _compute_palette(tissue: ColorHistogram) -> Float64Array:
    """Return RGB colors (PALETTE_SIZE, 3) that each represent an equal fraction of the tissue's pixels."""
    cumulative_counts = np.cumsum(tissue.sums[:, 0])
    ranks = (np.arange(PALETTE_SIZE) + 0.5) / PALETTE_SIZE * cumulative_counts[-1]
    sums = tissue.sums[np.searchsorted(cumulative_counts, ranks)]
    return np.rint(sums[:, 1:] / sums[:, :1])
