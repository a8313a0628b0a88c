"""Circular statistics of weighted hue histograms. Histograms have HUE_BIN_COUNT bins, and angles are in radians.

Equation numbers are those of Maji and Mahapatra (2020). These functions run inside the compiled clustering loop, which
cannot call SciPy. `scipy.stats.circmean` and `vonmises.fit` take no weights, and `vonmises.pdf` rounds differently.
"""

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import kernel
from wsinorm.color.density import Float64Array
from wsinorm.color.hsi import HUE_BIN_CENTERS, HUE_BIN_COUNT

#: This is a standard deviation of about one bin. The histogram cannot resolve a narrower cluster.
MAX_KAPPA = 3000.0
_BIN_COSINES = np.cos(HUE_BIN_CENTERS)
_BIN_SINES = np.sin(HUE_BIN_CENTERS)


@kernel
def compute_von_mises_density(mu: float, kappa: float) -> Float64Array:
    """Return the von Mises density (eq. 9) at each bin, as (HUE_BIN_COUNT,).

    It is normalized by the sum over the bins, which up to MAX_KAPPA equals the integral of eq. 2 to 8 digits.
    """
    density = np.empty(HUE_BIN_COUNT)
    total = 0.0
    cos_mu = np.cos(mu)
    sin_mu = np.sin(mu)
    for hue in range(HUE_BIN_COUNT):
        cos_difference = _BIN_COSINES[hue] * cos_mu + _BIN_SINES[hue] * sin_mu
        density[hue] = np.exp(max(kappa * (cos_difference - 1), -600.0))
        total += density[hue]
    for hue in range(HUE_BIN_COUNT):
        density[hue] *= HUE_BIN_COUNT / (2 * np.pi * total)
    return density


@kernel
def compute_mean_direction(cos_sum: float, sin_sum: float) -> float:
    """Return mu (eq. 10), from 0 to 2 pi, given the weighted sums of the hues' cosines and sines."""
    return np.arctan2(sin_sum, cos_sum) % (2 * np.pi)


@kernel
def estimate_concentration(resultant_length: float) -> float:
    """Return the kappa (eq. 11) for which I1 / I0 is the mean resultant length, after Best and Fisher (1981)."""
    r = min(resultant_length, 1 - 1e-9)
    if r < 0.53:
        return 2 * r + r**3 + 5 * r**5 / 6
    if r < 0.85:
        return -0.4 + 1.39 * r + 0.43 / (1 - r)
    return min(1 / (r**3 - 4 * r**2 + 3 * r), MAX_KAPPA)


@kernel
def fit_von_mises(histogram: Float64Array) -> tuple[float, float]:
    """Return the von Mises mu and kappa of a histogram (HUE_BIN_COUNT,)."""
    cos_sum = 0.0
    sin_sum = 0.0
    total = 0.0
    for hue in range(HUE_BIN_COUNT):
        cos_sum += _BIN_COSINES[hue] * histogram[hue]
        sin_sum += _BIN_SINES[hue] * histogram[hue]
        total += histogram[hue]
    resultant_length = np.hypot(cos_sum, sin_sum) / max(total, 1e-300)
    return compute_mean_direction(cos_sum, sin_sum), estimate_concentration(resultant_length)


def partition_circular_otsu(histogram: Float64Array, arc_count: int) -> NDArray[np.intp]:
    """Label each bin with one of the `arc_count` arcs that minimize the within-arc variance (Lai and Rosin 2014).

    The circle is cut opposite its mean and partitioned as a line. It is then cut at each of the resulting thresholds
    in turn, for as long as the variance decreases.
    """
    min_variance = np.inf
    labels = np.zeros(HUE_BIN_COUNT, np.intp)
    mean_hue, _ = fit_von_mises(histogram)
    pending_cuts = [(round(np.degrees(mean_hue)) + HUE_BIN_COUNT // 2) % HUE_BIN_COUNT]
    visited_cuts = set()
    while pending_cuts:
        cut = pending_cuts.pop()
        visited_cuts.add(cut)
        bins = (np.arange(HUE_BIN_COUNT) + cut) % HUE_BIN_COUNT
        variance, starts = _partition_linear_otsu(histogram[bins], arc_count)
        if variance < min_variance * (1 - 1e-9):
            min_variance = variance
            labels[bins] = np.searchsorted(starts, np.arange(HUE_BIN_COUNT), "right") - 1
            pending_cuts = [start for start in bins[starts].tolist() if start not in visited_cuts]
    return labels


def initialize_clusters(histogram: Float64Array, cluster_count: int) -> tuple[Float64Array, Float64Array]:
    """Return the mu (k,) and kappa (k,) of the arcs of `partition_circular_otsu`, as a clustering's initial values."""
    labels = partition_circular_otsu(histogram, cluster_count)
    mu = np.empty(cluster_count)
    kappa = np.empty(cluster_count)
    for arc in range(cluster_count):
        mu[arc], kappa[arc] = fit_von_mises(np.where(labels == arc, histogram, 0.0))
    return mu, kappa


@kernel
def _partition_linear_otsu(histogram: Float64Array, segment_count: int) -> tuple[float, NDArray[np.intp]]:
    """Find Otsu's optimal partition of a linear histogram by dynamic programming.

    Return the within-segment sum of squares, and each segment's first bin (segment_count,).
    """
    size = len(histogram)
    cumulative_mass = np.zeros(size + 1)
    cumulative_moment = np.zeros(size + 1)
    sum_of_squares = 0.0
    for index in range(size):
        cumulative_mass[index + 1] = cumulative_mass[index] + histogram[index]
        cumulative_moment[index + 1] = cumulative_moment[index] + index * histogram[index]
        sum_of_squares += index * index * histogram[index]
    epsilon = 1e-9 * cumulative_mass[size] + 1e-300

    # explained[segment, end] is the largest sum of squares that segments 0 to `segment` explain in bins 0 to `end`.
    explained = np.zeros((segment_count, size + 1))
    best_starts = np.zeros((segment_count, size + 1), np.intp)
    for segment in range(segment_count):
        min_end = size if segment == segment_count - 1 else 1
        for end in range(min_end, size + 1):
            start_count = end if segment > 0 else 1
            for start in range(start_count):
                moment = cumulative_moment[end] - cumulative_moment[start]
                score = moment**2 / (cumulative_mass[end] - cumulative_mass[start] + epsilon)
                if segment > 0:
                    score += explained[segment - 1, start]
                if score > explained[segment, end]:
                    explained[segment, end] = score
                    best_starts[segment, end] = start

    starts = np.zeros(segment_count, np.intp)
    end = size
    for segment in range(segment_count - 1, -1, -1):
        starts[segment] = best_starts[segment, end]
        end = starts[segment]
    return sum_of_squares - explained[segment_count - 1, size], starts
