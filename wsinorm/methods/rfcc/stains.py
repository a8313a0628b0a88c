"""Stain vectors and typical densities, from hue clusters."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import (
    Float64Array,
    compute_angle_degrees,
    compute_min_stain_angle,
    compute_unmixing_matrix,
    normalize_rows,
    rgb_to_density,
)
from wsinorm.color.hsi import compute_hue_bins, rgb_to_hsi
from wsinorm.color.stains import classify_stain, find_nearest_stain, find_stain_order
from wsinorm.color.weighted_stats import compute_otsu_threshold, compute_weighted_mean, compute_weighted_quantile
from wsinorm.methods.clustering import Clustering
from wsinorm.methods.rfcc.anchors import NON_NUCLEAR, NUCLEI
from wsinorm.methods.rfcc.cone import Cone, adjust_diffuse_edges, fit_cone, has_diffuse_edge
from wsinorm.methods.settings import FitSettings

#: A color's direction is mostly noise below this signal-to-noise ratio. That density is clipped to this range.
MIN_SIGNAL_TO_NOISE = 20
FAINT_DENSITY_RANGE = (0.25, 0.55)
#: Cluster centers at a smaller angle, in degrees, are nearly parallel.
MIN_CENTER_DEGREES = 4.5
#: Cone edges at a smaller angle, in degrees, are nearly parallel.
MIN_EDGE_DEGREES = 8.0
#: A stain with a lower typical optical density counts as absent.
MIN_LEVEL = 0.04


class StainFit(NamedTuple):
    """The result of `fit_stains_to_clusters`."""

    vectors: Float64Array  # (k, 3), unit rows
    levels: Float64Array  # (k,): each stain's typical optical density, or 0 if it is absent.
    cluster_indices: list[int]  # Each stain's hue cluster.
    is_parallel: bool


class _StainVectors(NamedTuple):
    vectors: Float64Array  # (k, 3). An absent stain keeps its expected vector.
    is_present: NDArray[np.bool_]  # (k,)
    is_parallel: bool = False


def fit_stains_to_clusters(
    clustering: Clustering,
    colors: Float64Array,
    weights: Float64Array,
    anchors: Float64Array,
    white: Float64Array,
    settings: FitSettings,
    has_one_stain: bool,
) -> StainFit:
    """Estimate the stains of RGB `colors` (n, 3) with `weights` (n,), relative to `white` (3,).

    The levels of H&E come from the RGB `anchors` (2, 3), which are ignored for other stains.
    """
    expected = settings.expected_stains
    are_given = settings.given_stains is not None
    density = rgb_to_density(colors, white)
    centers = _compute_cluster_centers(clustering, colors / white, density, weights)
    order = find_stain_order(centers, expected if settings.stain_set or are_given else None)

    is_reliable = _find_reliable_colors(colors, density, weights)
    if has_one_stain:
        stains = _estimate_single_stain(density[is_reliable], weights[is_reliable], expected, are_given)
    elif are_given:
        stains = _StainVectors(expected, np.ones(len(expected), np.bool_))
    else:
        stains = _estimate_vectors(density[is_reliable], weights[is_reliable], centers[order], expected, settings)

    unmixing_matrix = compute_unmixing_matrix(stains.vectors)
    if settings.stain_set == "he" and stains.is_present.all():
        anchor_density = rgb_to_density(anchors[[NUCLEI, NON_NUCLEAR]], white)
        levels = np.diag(anchor_density @ unmixing_matrix).clip(MIN_LEVEL)
    else:
        levels = np.array([_compute_level(concentrations, weights) for concentrations in (density @ unmixing_matrix).T])
    # A mask product, not np.where: the sign of a zero is stored in the profile, and so is part of its digest.
    levels *= stains.is_present & (levels >= MIN_LEVEL)
    return StainFit(stains.vectors, levels, list(order), stains.is_parallel)


def _compute_cluster_centers(
    clustering: Clustering, transmittance: Float64Array, density: Float64Array, weights: Float64Array
) -> Float64Array:
    """Return each cluster's unit density vector (k, 3): the mean of its core, or of all its colors if it has none."""
    hue, _, _ = rgb_to_hsi(transmittance)
    hue_bins = compute_hue_bins(hue)
    is_member = clustering.labels[hue_bins] == np.arange(len(clustering.mu))[:, None]
    core_weights = np.where(clustering.is_core[hue_bins], 1 + 1e-4, 1e-4)
    cluster_weights = weights * (np.where(is_member, core_weights, 0.0) + 1e-9)
    return normalize_rows(np.maximum(cluster_weights @ density, 1e-12))


def _find_reliable_colors(colors: Float64Array, density: Float64Array, weights: Float64Array) -> NDArray[np.bool_]:
    """Return a mask (n,) of the colors whose direction is reliable: well stained, with no channel near 0."""
    norms = np.sqrt((density * density).sum(1))
    noise_deviation = _compute_off_plane_variance(density, weights) ** 0.5
    faint_density = np.clip(MIN_SIGNAL_TO_NOISE * noise_deviation, *FAINT_DENSITY_RANGE)
    is_stained = norms >= min(faint_density, compute_weighted_quantile(norms, weights, 0.5))
    min_channel = np.minimum(np.minimum(colors[:, 0], colors[:, 1]), colors[:, 2])
    is_unclipped = is_stained & (min_channel > 12)
    return is_unclipped if weights @ is_unclipped > 0.3 * weights @ is_stained else is_stained


def _compute_off_plane_variance(density: Float64Array, weights: Float64Array) -> float:
    """Return the mean square of optical densities (n, 3) that no two stains can explain."""
    smallest_eigenvalue = np.linalg.eigvalsh(density.T * weights @ density)[0]
    return abs(float(smallest_eigenvalue / weights.sum()))


def _estimate_single_stain(
    density: Float64Array, weights: Float64Array, expected: Float64Array, are_given: bool
) -> _StainVectors:
    """Identify the only stain that is present, and estimate its vector unless the user gave it."""
    direction = normalize_rows(np.maximum(compute_weighted_mean(density, weights), 1e-9))
    is_present = np.arange(len(expected)) == find_nearest_stain(direction, expected)
    vectors = expected if are_given else np.where(is_present[:, None], direction, expected)
    return _StainVectors(vectors, is_present)


def _estimate_vectors(
    density: Float64Array, weights: Float64Array, centers: Float64Array, expected: Float64Array, settings: FitSettings
) -> _StainVectors:
    """Estimate stain vectors from cluster `centers` (k, 3). Fall back to `expected` (k, 3) if they are parallel."""
    all_present = np.ones(len(expected), np.bool_)
    fallback = _StainVectors(expected, all_present, is_parallel=True)
    cone = _select_cone(density, weights, centers, expected, are_named=settings.stain_set is not None)
    is_narrow = compute_min_stain_angle(cone.stains) < MIN_EDGE_DEGREES

    if settings.stain_set == "he":
        if is_narrow:
            return fallback
        is_parallel = compute_angle_degrees(centers[0], centers[1]) < MIN_CENTER_DEGREES and has_diffuse_edge(cone)
        return _StainVectors(adjust_diffuse_edges(cone, expected), all_present, bool(is_parallel))

    is_present = all_present
    if settings.stain_set is not None:
        detected_names = [classify_stain(vector) for vector in cone.stains]
        is_present = np.array(detected_names) == np.array([classify_stain(vector) for vector in expected])
    if len(expected) == 3 and (is_narrow or not is_present.all()):
        return _estimate_two_of_three(density, weights, cone, expected) or fallback
    if is_narrow:
        return fallback
    return _StainVectors(np.where(is_present[:, None], cone.stains, expected), is_present)


def _estimate_two_of_three(
    density: Float64Array, weights: Float64Array, cone: Cone, expected: Float64Array
) -> _StainVectors | None:
    """Refit a cone whose third edge is noise, which has biased the other two. Return None if both are one stain."""
    widest_pair = min(([0, 1], [0, 2], [1, 2]), key=lambda pair: cone.stains[pair[0]] @ cone.stains[pair[1]])
    pair_cone = _select_cone(density, weights, cone.stains[widest_pair], expected[:2], are_named=False)
    indices = [find_nearest_stain(vector, expected) for vector in pair_cone.stains]
    if indices[0] == indices[1]:
        return None
    vectors = expected.copy()
    vectors[indices] = pair_cone.stains
    return _StainVectors(vectors, np.isin(np.arange(3), indices))


def _select_cone(
    density: Float64Array, weights: Float64Array, centers: Float64Array, expected: Float64Array, are_named: bool
) -> Cone:
    """Fit a cone from `centers`, and from `expected` too if that fits badly. Return the better one, in stain order.

    The first fit fails if all clusters lie within one abundant stain.
    """
    cone = fit_cone(density, weights, centers)
    min_error = _compute_off_plane_variance(density, weights) if len(centers) == 2 else 0
    is_degenerate = compute_min_stain_angle(cone.stains) < 2
    if is_degenerate or cone.error > 1.5 * min_error:
        alternative = fit_cone(density, weights, expected)
        if is_degenerate or 1.2 * alternative.error < cone.error:
            cone = alternative
    order = find_stain_order(cone.stains, expected if are_named else None)
    return Cone(cone.stains[order], cone.tail_degrees[order], cone.error)


def _compute_level(concentrations: Float64Array, weights: Float64Array) -> float:
    """Return the median of a stain's densities (n,) where it is present, which is independent of that area."""
    threshold = min(compute_otsu_threshold(concentrations, weights), concentrations.max())
    is_present = concentrations >= threshold
    return float(compute_weighted_quantile(concentrations[is_present], weights[is_present], 0.5))
