"""The statistics of a cohort's colors: clusters, the most typical slides, and association with a label.

A slide is described by three CIELAB colors: its nuclei, the rest of its tissue, and its background. Arguments named
`colors` have the shape (n, 3, 3), indexed by slide, by those components, and by L*, a* and b*. Distances are CIE76.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array
from wsinorm.color.lab import rgb_to_lab
from wsinorm.methods.profile import Profile
from wsinorm.sampling.regions import sample_with_fixed_seed

#: The components' indices along axis 1 of `colors`.
NUCLEI = 0
OTHER_TISSUE = 1

#: Pairwise distances are computed within a sample of at most this many slides.
MAX_SAMPLED_SLIDES = 2000
MAX_CLUSTERS = 12
#: A clustering is distinct if it has at least this silhouette, and this distance between any two centroids.
MIN_SILHOUETTE = 0.5
MIN_CENTROID_DISTANCE = 3.0
#: A clustering is compact if this quantile of the slides' distances from their centroids is at most the radius.
RADIUS_QUANTILE = 0.9
MAX_CLUSTER_RADIUS = 9.0
#: The background identifies the scanner, but people and models mostly see the tissue.
BACKGROUND_WEIGHT = 0.5

NEIGHBOR_COUNT = 5
PERMUTATION_COUNT = 999
MIN_CLASS_SIZE = 3
SIGNIFICANCE_LEVEL = 0.05


class Association(NamedTuple):
    """How well color predicts a manifest column. The metrics are None if too few slides have a value."""

    column: str
    slide_count: int
    class_count: int
    #: The balanced accuracy, from 0 to 1.
    accuracy: float | None = None
    p_value: float | None = None

    @property
    def chance_accuracy(self) -> float:
        """The balanced accuracy of a random guess."""
        return 1 / self.class_count

    @property
    def is_significant(self) -> bool:
        """Whether color predicts the column better than chance."""
        return self.p_value is not None and self.p_value < SIGNIFICANCE_LEVEL


def compute_slide_colors(profile: Profile) -> Float64Array:
    """Return the CIELAB colors of the nuclei, the other tissue and the background, of shape (3, 3).

    The default method's anchors do not depend on the proportions of the tissue types. Other fits have only a palette,
    whose darkest quarter represents the nuclei.
    """
    parameters = profile.parameters
    if profile.fitted_with.stain_set == "he" and "anchors" in parameters and parameters["levels"].all():
        return rgb_to_lab(np.vstack([parameters["anchors"][::-1], profile.white]))
    palette = rgb_to_lab(profile.palette)
    palette = palette[np.argsort(palette[:, 0])]
    nuclei_count = len(palette) // 4
    nuclei = np.median(palette[:nuclei_count], axis=0)
    other_tissue = np.median(palette[nuclei_count:], axis=0)
    return np.vstack([nuclei, other_tissue, rgb_to_lab(profile.white[None])])


def compute_color_distances(colors: Float64Array, other_colors: Float64Array) -> Float64Array:
    """Return the mean of the distances of the nuclei and of the other tissue, for each pair of slides, as (n, m)."""
    from scipy.spatial.distance import cdist

    nuclei_distances = cdist(colors[:, NUCLEI], other_colors[:, NUCLEI])
    tissue_distances = cdist(colors[:, OTHER_TISSUE], other_colors[:, OTHER_TISSUE])
    return np.asarray(nuclei_distances + tissue_distances) / 2


def cluster_slides(colors: Float64Array) -> NDArray[np.intp]:
    """Return each slide's cluster by Ward's method, of shape (n,). Cluster 0 is the largest."""
    from scipy.spatial.distance import cdist

    if len(colors) < 2:
        return np.zeros(len(colors), np.intp)
    features = _compute_features(colors)
    centroids = _select_centroids(features[sample_with_fixed_seed(range(len(features)), MAX_SAMPLED_SLIDES)])
    labels = cdist(features, centroids).argmin(axis=1)
    sizes = np.bincount(labels, minlength=len(centroids))
    size_ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    return np.asarray(size_ranks[labels])


def rank_reference_candidates(colors: Float64Array, penalties: Sequence[float]) -> list[int]:
    """Return the slides' indices, with typical, high-contrast slides first. `penalties` are in CIE76 units."""
    sample = colors[sample_with_fixed_seed(range(len(colors)), MAX_SAMPLED_SLIDES)]
    mean_distances = compute_color_distances(colors, sample).mean(axis=1)
    contrasts = np.linalg.norm(colors[:, NUCLEI] - colors[:, OTHER_TISSUE], axis=1)
    contrast_penalties = np.maximum(np.median(contrasts) - contrasts, 0) / 2
    return list(np.argsort(mean_distances + contrast_penalties + penalties, kind="stable").tolist())


def measure_association(
    column: str, colors: Float64Array, values: Sequence[str], patients: Sequence[str]
) -> Association:
    """Test whether a nearest-neighbor classifier predicts `values` from `colors`, by permuting the values.

    A patient's slides do not vote for each other, and are permuted together. An empty string is a missing value.
    """
    from scipy.spatial.distance import cdist

    # A slide without a patient is a patient of its own.
    patient_ids = [patient or f"\0{index}" for index, patient in enumerate(patients)]
    class_sizes = Counter(value for _, value in set(zip(patient_ids, values, strict=True)) if value)
    eligible = [index for index, value in enumerate(values) if class_sizes[value] >= MIN_CLASS_SIZE]
    indices = sample_with_fixed_seed(eligible, MAX_SAMPLED_SLIDES)
    class_names, labels = np.unique([values[index] for index in indices], return_inverse=True)
    class_count = len(class_names)
    if class_count < 2:
        return Association(column, len(indices), class_count)

    _, patient_indices = np.unique([patient_ids[index] for index in indices], return_inverse=True)
    features = _compute_features(colors[indices])
    is_same_patient = patient_indices[:, None] == patient_indices
    distances = np.where(is_same_patient, np.inf, cdist(features, features))
    neighbor_count = min(NEIGHBOR_COUNT, int(np.bincount(labels).min()) - 1)
    neighbors = np.argsort(distances, axis=1)[:, :neighbor_count]
    accuracy = _compute_balanced_accuracy(labels, neighbors, class_count)

    # The unit of permutation is all slides of one patient with one label.
    unit_keys = patient_indices * class_count + labels
    _, first_slides, unit_indices = np.unique(unit_keys, return_index=True, return_inverse=True)
    rng = np.random.default_rng(0)
    exceedance_count = 0
    for _ in range(PERMUTATION_COUNT):
        permuted_labels = rng.permutation(labels[first_slides])[unit_indices]
        if _compute_balanced_accuracy(permuted_labels, neighbors, class_count) >= accuracy:
            exceedance_count += 1
    p_value = (exceedance_count + 1) / (PERMUTATION_COUNT + 1)
    return Association(column, len(indices), class_count, accuracy, p_value)


def _compute_features(colors: Float64Array) -> Float64Array:
    """Return (n, 9) vectors whose Euclidean distance is on the scale of CIE76."""
    weights = np.array([[1], [1], [BACKGROUND_WEIGHT]])
    return (colors * weights / 2**0.5).reshape(len(colors), 9)


def _select_centroids(features: Float64Array) -> Float64Array:
    """Return the (k, 9) centroids of the smallest compact clustering, or of the most distinct one if that has more."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import cdist, pdist

    tree = linkage(features, "ward")
    distances = cdist(features, features)
    compact_centroids = None
    distinct_centroids = None
    best_silhouette = -np.inf
    for cluster_count in range(1, min(MAX_CLUSTERS, len(features)) + 1):
        _, labels = np.unique(fcluster(tree, cluster_count, "maxclust"), return_inverse=True)
        memberships = np.eye(labels.max() + 1)[labels]
        centroids: Float64Array = memberships.T @ features / memberships.sum(axis=0)[:, None]
        radius = np.quantile(np.linalg.norm(features - centroids[labels], axis=1), RADIUS_QUANTILE)
        if compact_centroids is None and radius <= MAX_CLUSTER_RADIUS:
            compact_centroids = centroids
        if len(centroids) > 1 and pdist(centroids).min() >= MIN_CENTROID_DISTANCE:
            silhouette = _compute_silhouette(distances, memberships)
            if silhouette > best_silhouette:
                best_silhouette = silhouette
                distinct_centroids = centroids

    selected = centroids if compact_centroids is None else compact_centroids
    if distinct_centroids is not None and best_silhouette >= MIN_SILHOUETTE and len(distinct_centroids) > len(selected):
        return distinct_centroids
    return selected


def _compute_silhouette(distances: Float64Array, memberships: Float64Array) -> float:
    """Return the mean silhouette, given (n, n) `distances` and one-hot (n, k) `memberships`. A singleton scores 0."""
    cluster_sizes = memberships.sum(axis=0)
    distance_sums = distances @ memberships
    peer_counts = memberships @ cluster_sizes - 1
    intra_distances = (distance_sums * memberships).sum(axis=1) / np.maximum(peer_counts, 1)
    inter_distances = np.where(memberships, np.inf, distance_sums / cluster_sizes).min(axis=1)
    scales = np.maximum(np.maximum(inter_distances, intra_distances), 1e-9)
    return float(np.mean(np.where(peer_counts > 0, (inter_distances - intra_distances) / scales, 0.0)))


def _compute_balanced_accuracy(labels: NDArray[np.intp], neighbors: NDArray[np.intp], class_count: int) -> float:
    """Predict each of the (n,) `labels` from its (n, k) `neighbors`, which are sorted from the nearest."""
    slide_count, neighbor_count = neighbors.shape
    class_sizes = np.bincount(labels, minlength=class_count)
    neighbor_labels = labels[neighbors]
    # A nearer neighbor has more weight, which also breaks ties.
    rank_weights = 1 / np.arange(2, neighbor_count + 2) ** 0.5
    vote_weights = rank_weights / class_sizes[neighbor_labels]
    vote_bins = np.arange(slide_count)[:, None] * class_count + neighbor_labels
    votes = np.bincount(vote_bins.ravel(), vote_weights.ravel(), slide_count * class_count)
    is_correct = votes.reshape(slide_count, class_count).argmax(axis=1) == labels
    return float(np.mean(np.bincount(labels, is_correct, class_count) / class_sizes))
