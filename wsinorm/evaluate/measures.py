"""The evaluation measures, as pure functions of arrays. A measure is NaN if there are too few images for it.

Equation and table numbers refer to Maji and Mahapatra (2020).
"""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import UInt8Array

SSIM_WINDOW = 7
KL_BINS = 32


def deviation(values: ArrayLike) -> Float64Array:
    """Return the sample standard deviation (ddof=1) along the first axis."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)
    return values.std(axis=0, ddof=1)


def stain_deviation(stains: ArrayLike) -> Float64Array:
    """Return sigma of Tables I and II, with shape (k, 3), for one group's stain vectors (images, k, 3).

    The vectors are normalized to unit length first.
    """
    stains = np.asarray(stains, float)
    return deviation(stains / np.linalg.norm(stains, axis=-1, keepdims=True))


def signal_to_noise(truth: ArrayLike, estimate: ArrayLike) -> float:
    """Return the signal-to-noise ratio in decibels of a stain density map. Both arrays have the same shape."""
    truth = np.asarray(truth, float)
    signal_power = np.square(truth).sum()
    noise_power = np.square(truth - np.asarray(estimate)).sum()
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(signal_power / noise_power))


def symmetric_kl(truth: ArrayLike, estimate: ArrayLike, bins: int = KL_BINS) -> float:
    """Return KL(p, q) + KL(q, p) in nats, for the histograms p and q of two density maps.

    The histograms span 0 to the maximum of `truth`, and each bin has a pseudocount of 1.
    """
    max_density = float(np.asarray(truth).max())

    def compute_distribution(densities: ArrayLike) -> Float64Array:
        counts, _ = np.histogram(np.asarray(densities).clip(0, max_density), bins, (0, max_density))
        smoothed_counts = counts + 1
        return smoothed_counts / smoothed_counts.sum()

    p = compute_distribution(truth)
    q = compute_distribution(estimate)
    return float((p - q) @ np.log(p / q))


def median_and_maximum(rgb: UInt8Array) -> tuple[float, float]:
    """Return the median and the maximum of W = (R + G + B) / 3 over pixels (n, 3), the inputs of eq. 19 to 21."""
    if not len(rgb):
        return np.nan, np.nan
    sums = rgb[:, 0].astype(np.int16) + rgb[:, 1] + rgb[:, 2]
    return float(np.median(sums)) / 3, float(sums.max()) / 3


def nmi(medians: ArrayLike, maxima: ArrayLike) -> Float64Array:
    """Return each image's normalized median intensity (eq. 21). All arrays have shape (images,)."""
    with np.errstate(invalid="ignore"):
        return np.divide(medians, maxima)


def bicc(medians: ArrayLike, maxima: ArrayLike) -> Float64Array:
    """Return each image's between-image color constancy in one group (eq. 19). All arrays have shape (images,)."""
    medians = np.asarray(medians, float)
    maxima = np.asarray(maxima, float)
    image_count = len(medians)
    if image_count < 2:
        return np.full(image_count, np.nan)
    # Each pair is divided by its larger maximum. After sorting, that is the maximum of the later image,
    # so cumulative sums replace the loop over pairs.
    order = np.argsort(maxima, kind="stable")
    sorted_medians = medians[order]
    reciprocals = 1 / np.maximum(maxima[order], 1e-12)
    preceding_pairs = (np.arange(image_count) * sorted_medians + _sum_preceding(sorted_medians)) * reciprocals
    following_pairs = sorted_medians * _sum_following(reciprocals) + _sum_following(sorted_medians * reciprocals)
    result = np.empty(image_count)
    result[order] = (preceding_pairs + following_pairs) / (2 * (image_count - 1))
    return result


def wscc(medians: ArrayLike, maxima: ArrayLike) -> float:
    """Return the within-set color constancy of one group (eq. 20). Both arrays have shape (images,)."""
    products = nmi(medians, maxima) * bicc(medians, maxima)
    return float(products.mean()) if len(products) else np.nan


def circular_mean_and_deviation(degrees: ArrayLike) -> tuple[float, float]:
    """Return the circular mean and standard deviation, in degrees, of angles (n,). H&E hues wrap around 0.

    The deviation is sqrt(-2 ln R), which approaches the linear standard deviation on a narrow arc.
    """
    from scipy import stats

    degrees = np.asarray(degrees, float)
    if not degrees.size:
        return np.nan, np.nan
    return float(stats.circmean(degrees, high=360)), float(stats.circstd(degrees, high=360))


def distances_from_mean(colors: ArrayLike) -> Float64Array:
    """Return the CIE76 distances (images,) of CIELAB colors (images, 3) from their mean.

    The mean of these distances is the color spread.
    """
    colors = np.asarray(colors, float)
    if len(colors) < 2:
        return np.full(len(colors), np.nan)
    return np.linalg.norm(colors - colors.mean(axis=0), axis=1)


def structural_similarity(a: UInt8Array, b: UInt8Array) -> float:
    """Return the mean SSIM (Wang et al. 2004) of the intensities of two images (height, width, 3).

    The mean is over all complete 7 x 7 windows, and is NaN if there is none.
    """
    from skimage import metrics

    if min(a.shape[:2]) < SSIM_WINDOW:
        return np.nan
    similarity = metrics.structural_similarity(
        _compute_intensity(a), _compute_intensity(b), win_size=SSIM_WINDOW, data_range=255
    )
    return float(similarity)


def one_sided_tests(values: ArrayLike, baseline: ArrayLike) -> tuple[int, float, float]:
    """Test whether `values` (n,) exceed the paired `baseline` (n,). Pairs with a missing value are excluded.

    Return the number of pairs, and the p-values of Wilcoxon's signed-rank test and of the paired t test. Both
    p-values are NaN if there are fewer than two pairs, or if all differences are 0.
    """
    from scipy import stats

    differences = np.subtract(values, baseline, dtype=float)
    differences = differences[np.isfinite(differences)]
    pair_count = len(differences)
    if pair_count < 2 or not differences.any():
        return pair_count, np.nan, np.nan
    wilcoxon = stats.wilcoxon(differences, alternative="greater")
    # SciPy warns if all differences are equal. The p-value is then 0 or 1, which is the correct limit.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        paired_t = stats.ttest_1samp(differences, popmean=0, alternative="greater")
    return pair_count, float(wilcoxon.pvalue), float(paired_t.pvalue)


def _compute_intensity(rgb: UInt8Array) -> np.ndarray:
    """Return the mean of the channels, in float32 to halve the memory that SSIM requires."""
    return (rgb[..., 0].astype(np.float32) + rgb[..., 1] + rgb[..., 2]) / 3


def _sum_preceding(values: Float64Array) -> Float64Array:
    """Return the exclusive cumulative sum."""
    return np.concatenate([[0], np.cumsum(values[:-1])])


def _sum_following(values: Float64Array) -> Float64Array:
    return _sum_preceding(values[::-1])[::-1]
