"""The weighted hue histogram of H&E tissue, its two rough-fuzzy clusters, and the features that they give each hue.

Equation numbers are those of Maji and Mahapatra (2020). `methods.clustering` has their algorithm as published. This
variant is a continuous function of the histogram: it starts from the histogram's moments, runs a fixed number of
iterations, and blends each cluster's core into the boundary. Angles are in radians.
"""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from wsinorm.color.hsi import HUE_BIN_CENTERS, HUE_BIN_COUNT, rgb_to_hsi
from wsinorm.methods.circular import MAX_KAPPA
from wsinorm.methods.clustering import Clustering
from wsinorm.methods.registry import RFCC_ALPHA
from wsinorm.methods.rfcc.features import PointFeatures, compute_point_mean, normalize_weights
from wsinorm.methods.rfcc.weights import Array

#: The paper searches for omega and alpha. Fixing both saves 109 of 110 clusterings.
RFCC_OMEGA = 0.8
ITERATION_COUNT = 5
#: Hues are computed at this many of the smallest descriptor radii.
SCALE_COUNT = 4
#: A hue passes from the boundary to a core over this range of its membership margin.
CORE_TRANSITION = 0.2
#: On most slides hematoxylin is bluer than this hue, and eosin redder.
MAGENTA_HUE = math.radians(305)
_BIN_WIDTH = 2 * math.pi / HUE_BIN_COUNT
_HEMATOXYLIN = np.s_[..., :1, :]
_EOSIN = np.s_[..., 1:, :]


class HueClusters(NamedTuple):
    """The von Mises distributions of hematoxylin's hues and of eosin's, in that order."""

    mu: Array  # (..., 2, 1)
    kappa: Array  # (..., 2, 1)
    #: (..., 1, 1): a hue with a larger membership margin is in a core (eq. 12).
    core_threshold: Array


def compute_point_hues(features: PointFeatures, tissue_weights: Array, xp: ModuleType = np) -> tuple[Array, Array]:
    """Return the points' hues (..., SCALE_COUNT, n), and their histogram (..., 1, HUE_BIN_COUNT) by eq. 6.

    Each point is weighted by `tissue_weights` (..., 1, n), and the histogram sums to 1.
    """
    hues, saturations, _ = rgb_to_hsi(features.transmittance[..., :SCALE_COUNT, :, :].mT, xp)
    own_hues = hues[..., :1, :]
    smoothed_hues = own_hues + RFCC_ALPHA / (1 + RFCC_ALPHA) * _wrap_angle(hues[..., 1:2, :] - own_hues)
    saturation_counts = _count_hues(own_hues, tissue_weights * saturations[..., :1, :], xp)
    return hues, normalize_weights(saturation_counts + _count_hues(smoothed_hues, tissue_weights, xp))


def _count_hues(hues: Array, weights: Array, xp: ModuleType) -> Array:
    """Sum the `weights` (..., n) of `hues` (..., n) by bin, to give (..., HUE_BIN_COUNT)."""
    image_count = math.prod(hues.shape[:-1])
    bins = xp.asarray((hues / _BIN_WIDTH).round(), dtype=xp.int64).reshape(image_count, -1) % HUE_BIN_COUNT
    keys = bins + HUE_BIN_COUNT * xp.arange(image_count, device=hues.device)[:, None]
    counts = xp.bincount(keys.ravel(), weights.ravel(), HUE_BIN_COUNT * image_count)
    return xp.asarray(counts, dtype=hues.dtype).reshape(*hues.shape[:-1], HUE_BIN_COUNT)


def compute_rough_fuzzy_clusters(histogram: Array, xp: ModuleType = np) -> HueClusters:
    """Cluster `histogram` (..., 1, HUE_BIN_COUNT), which sums to 1."""
    bin_hues = xp.arange(HUE_BIN_COUNT, dtype=histogram.dtype, device=histogram.device) * _BIN_WIDTH
    # Otsu's partition of a normal distribution has means at 0.8 of its deviation, and 0.36 of its variance.
    mean_hue, total_kappa = _fit_von_mises(bin_hues, histogram, xp)
    offset = 0.8 / xp.sqrt(total_kappa + 1)
    mu = xp.concatenate([mean_hue - offset, mean_hue + offset], -2)
    kappa = xp.concatenate([total_kappa, total_kappa], -2) / 0.36
    core_threshold = compute_point_mean(abs(_compute_margins(bin_hues, mu, kappa, xp)), histogram) + 1e-3

    for _ in range(ITERATION_COUNT):
        margins = _compute_margins(bin_hues, mu, kappa, xp)
        signed_margins = xp.concatenate([margins, -margins], -2)
        core_weights = ((signed_margins - core_threshold) / CORE_TRANSITION + 0.5).clip(0, 1)
        boundary_weights = (1 - core_weights.sum(-2)[..., None, :]).clip(1e-3, None) * ((1 + signed_margins) / 2) ** 2
        # The weight of each bin in eq. 10 and 11.
        weights = histogram * (RFCC_OMEGA * core_weights + (1 - RFCC_OMEGA) * boundary_weights + 1e-9)
        mu, kappa = _fit_von_mises(bin_hues, normalize_weights(weights), xp)
    return HueClusters(mu, kappa, core_threshold)


def create_fixed_clusters(histogram: Array, xp: ModuleType = np) -> HueClusters:
    """Return the clusters of a typical slide, whatever `histogram` contains. This is an ablation."""
    ones = xp.ones_like(histogram[..., :1])
    offset = math.radians(15)
    mu = xp.concatenate([(MAGENTA_HUE - offset) * ones, (MAGENTA_HUE + offset) * ones], -2)
    return HueClusters(mu, 30 * xp.ones_like(mu), 0.6 * ones)


def _fit_von_mises(hues: Array, weights: Array, xp: ModuleType) -> tuple[Array, Array]:
    """Return mu and kappa (..., k, 1) of `hues` (bins,), for `weights` (..., k, bins) that sum to 1.

    Kappa is the approximation of Banerjee et al. (2005).
    """
    cos = compute_point_mean(xp.cos(hues), weights)
    sin = compute_point_mean(xp.sin(hues), weights)
    squared_length = (cos * cos + sin * sin).clip(1e-4, 1)
    return xp.arctan2(sin, cos), xp.sqrt(squared_length) * (2 - squared_length) / (1 - squared_length + 1 / MAX_KAPPA)


def _compute_margins(hues: Array, mu: Array, kappa: Array, xp: ModuleType) -> Array:
    """Return hematoxylin's membership minus eosin's (eq. 8), relative to their sum, for `hues` (..., m, n).

    A hue beyond a cluster's center counts as that center, so that a wider cluster does not claim the other's far side.
    """
    midpoint, half_distance = _compute_midpoint(mu)
    offsets = xp.minimum(xp.maximum(_wrap_angle(hues - midpoint), -abs(half_distance)), abs(half_distance))
    hematoxylin = kappa[_HEMATOXYLIN] * (xp.cos(offsets + half_distance) - 1)
    eosin = kappa[_EOSIN] * (xp.cos(offsets - half_distance) - 1)
    log_density_ratio = hematoxylin - eosin + xp.log(kappa[_HEMATOXYLIN] / kappa[_EOSIN]) / 2
    return xp.tanh(log_density_ratio / 4)


def _compute_midpoint(mu: Array) -> tuple[Array, Array]:
    """Return the hue between the centers `mu` (..., 2, 1), and half the arc from hematoxylin to eosin."""
    half_distance = _wrap_angle(mu[_EOSIN] - mu[_HEMATOXYLIN]) / 2
    return mu[_HEMATOXYLIN] + half_distance, half_distance


def compute_hue_features(hues: Array, clusters: HueClusters, xp: ModuleType = np) -> tuple[Array, Array]:
    """Return the features (..., 2 * m, n) of `hues` (..., m, n), and the log distance (..., 1, 1) of the clusters.

    The features are each hue's rough-fuzzy membership, and its position relative to the centers. Both run from about
    -1 for eosin to 1 for hematoxylin.
    """
    midpoint, half_distance = _compute_midpoint(clusters.mu)
    scale = abs(half_distance) + _BIN_WIDTH
    positions = _wrap_angle(midpoint - hues) / scale
    memberships = (_compute_margins(hues, clusters.mu, clusters.kappa, xp) / clusters.core_threshold).clip(-1, 1)
    return xp.concatenate([memberships, 2 * xp.tanh(positions / 3)], -2), xp.log(scale)


def convert_to_clustering(histogram: Array, clusters: HueClusters) -> Clustering:
    """Assign each bin of one image's NumPy `histogram` (1, HUE_BIN_COUNT) to one of its `clusters`."""
    margins = _compute_margins(HUE_BIN_CENTERS, clusters.mu, clusters.kappa, np)[0]
    # A narrow cluster can have the higher membership at both centers, but a hue beyond a center is in its core.
    midpoint, half_distance = _compute_midpoint(clusters.mu)
    offsets = _wrap_angle(HUE_BIN_CENTERS - midpoint)[0]
    margins = np.where(abs(offsets) >= abs(half_distance[0]), -np.sign(offsets * half_distance[0]), margins)
    return Clustering(
        histogram=histogram[0].astype(np.float64),
        mu=clusters.mu[:, 0].astype(np.float64) % (2 * math.pi),
        kappa=clusters.kappa[:, 0].astype(np.float64),
        labels=(margins < 0).astype(np.intp),
        is_core=abs(margins) > clusters.core_threshold[0],
        omega=RFCC_OMEGA,
    )


def _wrap_angle(angle: Array) -> Array:
    """Wrap radians to the range from -pi to pi."""
    return angle - 2 * math.pi * (angle / (2 * math.pi)).round()
