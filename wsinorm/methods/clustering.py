"""Rough-fuzzy circular clustering of a hue histogram (Maji and Mahapatra, IEEE TMI 39(5), 2020).

Equation numbers are the paper's. Angles are in radians, k is the number of clusters, and `bins` is HUE_BIN_COUNT.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import kernel
from wsinorm.color.density import Float64Array
from wsinorm.color.hsi import HUE_BIN_CENTERS, HUE_BIN_COUNT
from wsinorm.methods.circular import compute_von_mises_density, fit_von_mises, initialize_clusters
from wsinorm.methods.profile_format import Cluster

#: The published method and its ablations: cosine distance, every hue in a core, and every hue in the boundary.
type Variant = Literal["rough-fuzzy", "cosine", "hard", "fuzzy"]

OMEGAS = (0.51, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.99)
TOLERANCE = 1e-4
MAX_ITERATIONS = 100


class Clustering(NamedTuple):
    """A hue histogram and its von Mises clusters."""

    histogram: Float64Array  # (bins,)
    mu: Float64Array  # (k,)
    kappa: Float64Array  # (k,)
    labels: NDArray[np.intp]  # (bins,): the cluster with the highest membership.
    is_core: NDArray[np.bool_]  # (bins,): whether the bin is in that cluster's lower approximation.
    omega: float

    def to_profile_clusters(self, names: Mapping[int, str]) -> tuple[Cluster, ...]:
        """Return the value of `Profile.clusters`, in the order of `names`, which maps cluster indices to names."""
        total = max(self.histogram.sum(), 1e-300)
        clusters = []
        for index, name in names.items():
            is_member = self.labels == index
            cluster = Cluster(
                name=name,
                hue_degrees=round(float(np.degrees(self.mu[index])), 2),
                kappa=round(float(self.kappa[index]), 2),
                share=round(float(self.histogram[is_member].sum() / total), 4),
                core=tuple(np.flatnonzero(self.is_core & is_member).tolist()),
            )
            clusters.append(cluster)
        return tuple(clusters)


def cluster_hues(
    histogram: Float64Array,
    cluster_count: int,
    omega: float,
    variant: Variant = "rough-fuzzy",
    initial: tuple[Float64Array, Float64Array] | None = None,
) -> Clustering:
    """Cluster `histogram` (bins,) by minimizing the objective of eq. 7.

    `omega` is the weight of the cores, and 1 - `omega` that of the boundary. `initial` is (mu, kappa), each (k,), and
    defaults to the arcs of the circular Otsu partition.
    """
    initial_mu, initial_kappa = initial or initialize_clusters(histogram, cluster_count)
    mu = initial_mu.copy()
    kappa = initial_kappa.copy()
    use_cosine = variant == "cosine"
    if variant == "hard":
        threshold = -1.0
    elif variant == "fuzzy":
        threshold = np.inf
    else:
        threshold = _compute_core_threshold(histogram, compute_memberships(mu, kappa, use_cosine))
    labels, is_core = _optimize_clusters(histogram, mu, kappa, omega, threshold, use_cosine)
    return Clustering(histogram, mu, kappa, labels, is_core, omega)


def search_clusterings(
    histograms: Mapping[float, Float64Array],
    cluster_count: int,
    variant: Variant = "rough-fuzzy",
    omegas: Sequence[float] = OMEGAS,
) -> tuple[float, Clustering]:
    """Return the alpha and the clustering with the highest silhouette index. `histograms` is keyed by alpha."""
    candidates = []
    for alpha, histogram in histograms.items():
        initial = initialize_clusters(histogram, cluster_count)
        for omega in omegas:
            candidates.append((alpha, cluster_hues(histogram, cluster_count, omega, variant, initial)))
    scores = [compute_silhouette(clustering.histogram, clustering.labels) for _, clustering in candidates]
    return candidates[scores.index(max(scores))]


def compute_silhouette(histogram: Float64Array, labels: NDArray[np.intp]) -> float:
    """Return Rousseeuw's silhouette index of `labels` (bins,), by arc length, with `histogram` (bins,) as weights."""
    is_member = labels == np.arange(labels.max() + 1)[:, None]
    cluster_histograms = np.where(is_member, histogram, 0.0)
    cluster_histograms = cluster_histograms[cluster_histograms.sum(1) > 0]
    if len(cluster_histograms) < 2:
        return -1.0
    mean_distances = cluster_histograms @ _get_arc_lengths() / cluster_histograms.sum(1, keepdims=True)
    intra_distance = np.where(cluster_histograms > 0, mean_distances, 0.0).sum(0)
    inter_distance = np.where(cluster_histograms > 0, np.inf, mean_distances).min(0)
    scores = (inter_distance - intra_distance) / np.maximum(np.maximum(intra_distance, inter_distance), 1e-12)
    return float(histogram @ scores / histogram.sum())


@cache
def _get_arc_lengths() -> Float64Array:
    """Return the shortest arc between each pair of bins, as (bins, bins)."""
    differences = np.abs(HUE_BIN_CENTERS - HUE_BIN_CENTERS[:, None])
    return np.minimum(differences, 2 * np.pi - differences)


@kernel
def compute_memberships(mu: Float64Array, kappa: Float64Array, use_cosine: bool) -> Float64Array:
    """Return the fuzzy memberships exp(-d / m) of eq. 8, with the fuzzifier m = 2, as (k, bins).

    The distance d is that of eq. 1, for which exp(-d) is the von Mises density, or else the cosine distance.
    """
    memberships = np.empty((len(mu), HUE_BIN_COUNT))
    for cluster in range(len(mu)):
        density = compute_von_mises_density(mu[cluster], kappa[cluster])
        for hue in range(HUE_BIN_COUNT):
            similarity = np.exp(np.cos(HUE_BIN_CENTERS[hue] - mu[cluster]) - 1) if use_cosine else density[hue]
            memberships[cluster, hue] = np.sqrt(similarity)
    return memberships


def _compute_core_threshold(histogram: Float64Array, memberships: Float64Array) -> float:
    """Return the threshold of eq. 12: the mean margin between the two highest memberships, over non-empty bins."""
    _, _, margins = _rank_memberships(memberships)
    margins = margins[histogram > 0]
    return float(margins.mean()) if margins.size else 0.0


@kernel
def _rank_memberships(memberships: Float64Array) -> tuple[NDArray[np.intp], NDArray[np.intp], Float64Array]:
    """Return the clusters of each bin's highest and second highest membership, and their margin, each (bins,)."""
    first = np.zeros(HUE_BIN_COUNT, np.intp)
    second = np.ones(HUE_BIN_COUNT, np.intp)
    margins = np.empty(HUE_BIN_COUNT)
    for hue in range(HUE_BIN_COUNT):
        for cluster in range(1, len(memberships)):
            if memberships[cluster, hue] > memberships[first[hue], hue]:
                second[hue] = first[hue]
                first[hue] = cluster
            elif memberships[cluster, hue] > memberships[second[hue], hue]:
                second[hue] = cluster
        margins[hue] = memberships[first[hue], hue] - memberships[second[hue], hue]
    return first, second, margins


@kernel
def _optimize_clusters(
    histogram: Float64Array, mu: Float64Array, kappa: Float64Array, omega: float, threshold: float, use_cosine: bool
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Run steps 3 to 8 of the paper's algorithm, updating `mu` and `kappa` in place. Return `labels` and `is_core`."""
    previous_memberships = np.zeros((len(mu), HUE_BIN_COUNT))
    is_core = np.empty(HUE_BIN_COUNT, np.bool_)
    for _ in range(MAX_ITERATIONS):
        memberships = compute_memberships(mu, kappa, use_cosine)
        first, second, margins = _rank_memberships(memberships)
        max_change = 0.0
        for cluster in range(len(mu)):
            # The weight of each bin in eq. 10 and 11.
            weights = np.zeros(HUE_BIN_COUNT)
            total_weight = 0.0
            for hue in range(HUE_BIN_COUNT):
                is_core[hue] = margins[hue] > threshold
                if is_core[hue] and first[hue] == cluster:
                    weights[hue] = omega * histogram[hue]
                elif not is_core[hue] and (first[hue] == cluster or second[hue] == cluster):
                    weights[hue] = (1 - omega) * memberships[cluster, hue] ** 2 * histogram[hue]
                total_weight += weights[hue]
                max_change = max(max_change, abs(memberships[cluster, hue] - previous_memberships[cluster, hue]))
            if total_weight > 0:
                mu[cluster], kappa[cluster] = fit_von_mises(weights)
        if max_change < TOLERANCE:
            break
        previous_memberships = memberships
    return first, is_core
