"""Tone anchors: six colors of an H&E slide, from background to dark chromatin, independent of their areas.

They are measured by morphology and quantiles, as in version 0.1.0, without the default method's trained weights.
Stored classifiers are valid only for this definition, so no constant or formula here may change.

Anchors are RGB rows (ANCHOR_COUNT, 3). A color's *tone* is its brightness, and a pixel's *nuclear score* is the
hematoxylin density of the compact object that contains it, relative to its neighborhood.
"""

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm.classify.tile import BoolArray
from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import UInt8Array
from wsinorm.color.weighted_stats import (
    compute_between_class_variance,
    compute_weighted_mean,
    compute_weighted_quantile,
)
from wsinorm.engine.fit import compute_tissue_masks
from wsinorm.io.readers.slide import Slide
from wsinorm.io.slide_ref import SlideRef
from wsinorm.sampling.regions import select_fit_regions
from wsinorm.sampling.tissue_mask import TissueMasks

#: The rows of the anchors, from light to dark.
BACKGROUND, PALE, NON_NUCLEAR, DENSE, NUCLEI, CHROMATIN = range(6)
ANCHOR_COUNT = 6
#: A color's tone is the weighted mean of its channels. Red dominates, so that nuclei are darker than dense eosin.
TONE_WEIGHTS = np.array([5, 3, 0]) / 8

#: The widths in level-0 pixels of the closing that fills nuclei, the opening that removes fibers, and the local mean.
_CLOSING_SIZE = 5
_OPENING_SIZE = 11
_LOCAL_MEAN_SIZE = 49
_HALO = _LOCAL_MEAN_SIZE // 2
#: The joint histogram has this many bins of tone and of nuclear score.
_TONE_BIN_COUNT = 128
_SCORE_BIN_COUNT = 256
#: The optical density of each 8-bit level, in units of 1/80.
_DENSITY_LUT = -80 * np.log(np.maximum(np.arange(256, dtype=np.float32), 1) / 255)

#: At this fraction of the slide, the detected background has full confidence.
_SUFFICIENT_BACKGROUND = 0.1
#: Noise and sharpening raise the lightest pixels this many levels above the background.
_HIGHLIGHT_OFFSET = 11.5
#: Every slide is reweighted so that nuclei are this fraction of its tissue.
_STANDARD_NUCLEAR_FRACTION = 0.235


def measure_tone_anchors(slide: Slide | SlideRef, masks: TissueMasks | None = None) -> Float64Array | None:
    """Return the anchors of a sample of `slide`, or None if all of it is masked or unscanned.

    `masks` are the slide's masks, if they have been computed already.
    """
    opened_slide = slide.open()
    masks = masks or compute_tissue_masks(opened_slide)
    histogram = np.zeros((_TONE_BIN_COUNT * _SCORE_BIN_COUNT, 4))
    for region in select_fit_regions(masks, select_all=False):
        histogram += _compute_joint_histogram(opened_slide, region, masks)
    bins = np.flatnonzero(histogram[:, 0])[::-1]  # From light to dark.
    if not len(bins):
        return None
    counts = histogram[bins, 0]
    colors = histogram[bins, 1:] / counts[:, None]

    confidence = min(masks.background_fraction / _SUFFICIENT_BACKGROUND, 1.0)
    highlight = compute_weighted_mean(colors, np.diff(np.minimum(counts.cumsum(), 0.002 * counts.sum()), prepend=0))
    background = confidence * np.array(masks.background) + (1 - confidence) * _estimate_background(highlight)
    tissue_weights = _compute_tissue_weights(colors, counts, background, highlight, confidence)
    return _compute_anchors(colors, bins % _SCORE_BIN_COUNT, tissue_weights, background)


def _compute_joint_histogram(slide: Slide, region: Region, masks: TissueMasks) -> Float64Array:
    """Return the pixel count and the RGB sums (bins, 4) of each pair of tone and nuclear score in `region`."""
    padded_region = region.pad(_HALO)
    pixels = slide.read(padded_region)
    rgb = pixels.composite_over(masks.background)
    red, green, blue = np.moveaxis(rgb, -1, 0).astype(np.int16)
    # Scanners pad with pure black.
    is_valid = ((red | green | blue) > 0) & ~masks.get_ink_mask(padded_region)
    if pixels.alpha is not None:
        is_valid &= pixels.alpha > 0

    tone_bins = (5 * red + 3 * green) >> 4
    bins = tone_bins * np.intp(_SCORE_BIN_COUNT) + _compute_nuclear_scores(rgb, is_valid)
    is_green_ink = (green > red + 20) & (green + 8 > blue)
    is_counted = np.zeros_like(is_valid)
    interior = region.get_slices_within(padded_region)
    is_counted[interior] = (is_valid & ~is_green_ink)[interior]
    counted_bins = bins[is_counted]
    weights = (None, red[is_counted], green[is_counted], blue[is_counted])
    return np.column_stack([np.bincount(counted_bins, each, _TONE_BIN_COUNT * _SCORE_BIN_COUNT) for each in weights])


def _compute_nuclear_scores(rgb: UInt8Array, is_valid: BoolArray) -> UInt8Array:
    """Return the scores (height, width) of the pixels (height, width, 3), where `is_valid` (height, width)."""
    from scipy import ndimage

    # Eosin also absorbs some red, in proportion to the green that it absorbs.
    density = _DENSITY_LUT[rgb[..., 0]] - 0.3 * _DENSITY_LUT[rgb[..., 1]] + 20
    hematoxylin = density.clip(0, 255).astype(np.uint8) * is_valid
    compact = ndimage.grey_opening(ndimage.grey_closing(hematoxylin, _CLOSING_SIZE), _OPENING_SIZE)
    valid_fraction = ndimage.uniform_filter(is_valid.astype(np.float32), _LOCAL_MEAN_SIZE)
    local_mean = ndimage.uniform_filter(hematoxylin, _LOCAL_MEAN_SIZE, np.float32) / np.maximum(valid_fraction, 1e-4)
    scores = 0.75 * compact + 0.25 * hematoxylin - 0.55 * local_mean + 64
    return scores.clip(0, _SCORE_BIN_COUNT - 1).astype(np.uint8)


def _estimate_background(highlight: Float64Array) -> Float64Array:
    """Return the lightest color, `highlight` (3,), to the extent that it is bright and gray, and otherwise white."""
    not_pink = np.interp(highlight[1] / max(highlight[0], 1), [0.86, 0.92], [0, 1])
    not_tinted = np.interp(highlight.min() / max(highlight.max(), 1), [0.78, 0.85], [0, 1])
    not_dim = np.interp(highlight.max(), [170, 190], [0, 1])
    weight = not_pink * not_tinted * not_dim
    sharpening_overshoot = 0.3 * np.maximum(highlight - 234, 0)
    return weight * (highlight - sharpening_overshoot) + (1 - weight) * 255


def _compute_tissue_weights(
    colors: Float64Array, counts: Float64Array, background: Float64Array, highlight: Float64Array, confidence: float
) -> Float64Array:
    """Return `counts` (n,) without background and gray debris. `colors` (n, 3) are sorted from light to dark."""
    tones = colors @ TONE_WEIGHTS
    background_tone = background @ TONE_WEIGHTS
    stained_counts = np.cumsum(counts * np.where(tones < background_tone - 12, 1, 1e-9))
    dark_tone = tones[np.searchsorted(stained_counts, stained_counts[-1] * np.linspace(0.86, 0.94, 5))].mean()
    light_tone = confidence * (background_tone + _HIGHLIGHT_OFFSET) + (1 - confidence) * highlight @ TONE_WEIGHTS
    # The threshold scales with the staining, so that a pale section loses no more tissue than a dark one.
    threshold = light_tone - 0.157 * (light_tone - dark_tone)
    threshold = min(threshold, background_tone + _HIGHLIGHT_OFFSET - confidence * (_HIGHLIGHT_OFFSET + 10))
    weights = counts * np.clip((threshold - tones) / 4 + 0.5, 1e-9, 1)

    # Both stains absorb more green than red and blue, and debris does not.
    pinkness = colors / background @ np.array([0.5, -1, 0.5])
    depth = np.maximum(background_tone - tones, 1)
    typical_saturation = np.maximum(compute_weighted_mean(pinkness / depth, weights * depth**2), 1e-6)
    typical_depth = compute_weighted_mean(depth, weights * pinkness.clip(1e-6))
    pink_weight = np.interp(pinkness / depth / typical_saturation, [0.35, 0.65], [0, 1])
    dark_weight = np.interp(depth / typical_depth, [0.6, 1], [0, 1])
    # Without a measured background, a gray color may be pale tissue.
    min_weight = 1 - confidence**4 + 1e-9
    return weights * np.maximum(pink_weight, dark_weight).clip(min_weight)


def _compute_anchors(
    colors: Float64Array, scores: NDArray[np.intp], weights: Float64Array, background: Float64Array
) -> Float64Array:
    """Return the anchors of tissue `colors` (n, 3), sorted from light to dark, with `scores` and `weights` (n,)."""
    nuclear_membership, skewness = _classify_scores(scores, weights)
    tissue_anchors = _average_at_ranks(colors, weights * (1 - nuclear_membership), weights * nuclear_membership)
    anchors = np.vstack([background, tissue_anchors])

    # Out-of-focus nuclei darken and tint the other tissue, and a skewed score leaves faint nuclei in it.
    excess_fraction = compute_weighted_mean(nuclear_membership, weights) - _STANDARD_NUCLEAR_FRACTION
    difference = anchors[NUCLEI] - anchors[NON_NUCLEAR]
    tone_difference = difference @ TONE_WEIGHTS
    crosstalk = 0.36 * tone_difference + 0.77 * (difference - tone_difference)
    anchors[PALE:NUCLEI] -= excess_fraction * crosstalk + 0.115 * skewness * difference

    # The contrast of nuclei varies within a slide, so it is shrunk toward the depth of the other tissue.
    difference = anchors[NUCLEI] - anchors[NON_NUCLEAR]
    depth = (background - anchors[NON_NUCLEAR]) @ TONE_WEIGHTS
    contrast = max(-difference @ TONE_WEIGHTS, 1)
    anchors[NUCLEI:] += 0.06 * np.clip(depth / contrast - 1, -1, 1) * difference
    return anchors.clip(1, 255)


def _classify_scores(scores: NDArray[np.intp], weights: Float64Array) -> tuple[Float64Array, float]:
    """Return the membership (n,) of `scores` (n,) in the nuclei, and their skewness in excess of a typical slide's."""
    values = np.arange(_SCORE_BIN_COUNT, dtype=np.float64)
    counts = np.bincount(scores, weights, _SCORE_BIN_COUNT) + np.float64(1e-12)
    p05, p10, median, p90, p95 = compute_weighted_quantile(values, counts, [0.05, 0.1, 0.5, 0.9, 0.95])
    spread = max(p95 - p05, 1)
    values = values.clip(p05 - 1.5 * spread, p95 + 1.5 * spread)
    # Otsu's threshold is discontinuous where two candidates tie, so all are averaged by a power of the criterion.
    criterion = compute_between_class_variance(values, counts)[:-1] + 1e-300
    threshold = compute_weighted_mean(values[:-1] + 0.5, (criterion / criterion.max()) ** 30)
    membership = ((scores - threshold) / spread + 0.042) / 0.08 + 0.5
    skewness = (p90 + p10 - 2 * median) / max(p90 - p10, 1)
    return membership.clip(1e-9, 1 - 1e-9), skewness - 0.15


def _average_at_ranks(colors: Float64Array, non_nuclear: Float64Array, nuclear: Float64Array) -> Float64Array:
    """Return the anchors from PALE to CHROMATIN (5, 3): mean `colors` (n, 3) in windows of the ranks of tone.

    NON_NUCLEAR and NUCLEI are at the medians of their classes, whose weights are `non_nuclear` and `nuclear` (n,).
    """
    non_nuclear = non_nuclear * (1 - _STANDARD_NUCLEAR_FRACTION) / non_nuclear.sum()
    nuclear = nuclear * _STANDARD_NUCLEAR_FRACTION / nuclear.sum()
    total = non_nuclear + nuclear
    ranks = total.cumsum()
    median_indices = [np.searchsorted(weights.cumsum(), weights.sum() / 2) for weights in (non_nuclear, nuclear)]
    # The bounds turn the medians into fixed quantiles if the classes have similar tones.
    low, high = np.clip((ranks - total / 2)[median_indices], [0.2, 0.866], [0.5, 0.9])
    windows = [
        (0.02, non_nuclear),
        (low, non_nuclear),
        (low + 0.17 * (high - low), non_nuclear),
        (high, nuclear),
        ((high + 1) / 2, nuclear),
    ]
    anchors = []
    for center, class_weights in windows:
        radius = min(0.052, 0.6 * min(center, 1 - center))
        overlap = np.minimum(ranks, center + radius) - np.maximum(ranks - total, center - radius)
        anchors.append(compute_weighted_mean(colors, overlap.clip(0) * (class_weights / total + 0.05)))
    return np.array(anchors)
