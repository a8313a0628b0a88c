"""Rough-fuzzy circular clustering as published (Maji and Mahapatra 2020), and the paper's three ablations."""

from functools import partial

import numpy as np

from wsinorm.color.density import (
    compute_min_stain_angle,
    compute_unmixing_matrix,
    create_density_projection,
    density_to_rgb,
    matmul_deterministic,
    rgb_to_density,
)
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.pixels import UInt8Array
from wsinorm.color.stains import find_stain_order
from wsinorm.methods.clustering import Variant, compute_silhouette, search_clusterings
from wsinorm.methods.interface import Method
from wsinorm.methods.nmf import compute_cluster_centroids, factorize_densities
from wsinorm.methods.profile import Profile
from wsinorm.sampling.statistics import ALPHAS, PixelStatistics

MAX_COLOR_COUNT = 4096
#: Between stain vectors at a smaller angle, eq. 13 amplifies noise into color.
PARALLEL_DEGREES = 5.0


def fit_stains(statistics: PixelStatistics, base: Profile, variant: Variant) -> Profile:
    """Cluster the hues into the stains and one achromatic cluster, and refine the stain vectors by factorization.

    With `compatible` all pixels are clustered, and otherwise only tissue.
    """
    settings = base.fitted_with
    stain_count = settings.stain_count
    color_histogram = statistics.all_pixels if settings.compatible else statistics.tissue
    colors, weights = color_histogram.get_weighted_colors(MAX_COLOR_COUNT)
    density = rgb_to_density(colors, base.white, linear=True)
    histograms = {alpha: statistics.get_hue_histogram(alpha) for alpha in ALPHAS}
    alpha, clustering = search_clusterings(histograms, stain_count + 1, variant)

    centroids, saturation = compute_cluster_centroids(np.exp(-density), weights, clustering.mu, clustering.labels)
    by_saturation = np.argsort(-saturation)
    stain_clusters = by_saturation[:stain_count]
    achromatic_cluster = by_saturation[stain_count]
    stains = factorize_densities(density, weights, centroids[stain_clusters])
    order = find_stain_order(stains, base.stains if settings.stain_set else None)
    cluster_names = dict(zip(stain_clusters[order], base.stain_names, strict=True))
    cluster_names[achromatic_cluster] = "achromatic"

    profile = base.updated(
        diagnostics={
            "alpha": alpha,
            "omega": clustering.omega,
            "silhouette": compute_silhouette(clustering.histogram, clustering.labels),
        },
        hue_histogram=clustering.histogram / clustering.histogram.sum(),
        clusters=clustering.to_profile_clusters(cluster_names),
    )
    if settings.given_stains is not None:
        return profile
    if compute_min_stain_angle(stains) < PARALLEL_DEGREES:
        return profile.updated(flags=["parallel-stains"])
    return profile.updated(stains=stains[order])


def create_restaining_map(source: Profile, reference: Profile) -> ColorFunction:
    """Return the function that renders the source's densities (eq. 13), unscaled, with the reference's stains."""
    unmix = create_density_projection(source.white, compute_unmixing_matrix(source.stains), linear=True)

    def map_colors(colors: UInt8Array) -> UInt8Array:
        density = matmul_deterministic(unmix(colors), reference.stains)
        return density_to_rgb(density, reference.white, linear=True)

    return map_colors


METHOD = Method(partial(fit_stains, variant="rough-fuzzy"), create_restaining_map)
COSINE_METHOD = Method(partial(fit_stains, variant="cosine"), create_restaining_map)
HARD_METHOD = Method(partial(fit_stains, variant="hard"), create_restaining_map)
FUZZY_METHOD = Method(partial(fit_stains, variant="fuzzy"), create_restaining_map)
