"""The default method's fit of stain vectors other than H&E's, and the substitution of counted or given stains."""

import numpy as np

from wsinorm.color.density import Float64Array, compute_density_table, compute_unmixing_matrix
from wsinorm.color.linear import LinearDensityMap
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.methods.clustering import Clustering, cluster_hues
from wsinorm.methods.passthrough import create_passthrough, replace_dab_gains
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import LEVELS, MAX_GAIN, RFCC_ALPHA
from wsinorm.methods.rfcc.hues import RFCC_OMEGA
from wsinorm.methods.rfcc.stains import MIN_LEVEL, fit_stains_to_clusters
from wsinorm.sampling.statistics import PixelStatistics

#: Stain vectors are fitted to at most this many weighted colors.
MAX_COLOR_COUNT = 2048
#: A stain with at least this typical optical density is matched in full.
FULLY_PRESENT_LEVEL = 0.12


def fit_other_stains(statistics: PixelStatistics, base: Profile) -> Profile:
    """Fit the stain vectors and levels from the clusters of the hue histogram."""
    clustering = cluster_hues(statistics.get_hue_histogram(RFCC_ALPHA), len(base.stains), RFCC_OMEGA)
    colors, weights = statistics.tissue.get_weighted_colors(MAX_COLOR_COUNT)
    placeholder_anchors = np.tile(base.white, (2, 1))
    return add_stains(base, clustering, colors, weights, placeholder_anchors)


def add_stains(
    base: Profile, clustering: Clustering, colors: Float64Array, weights: Float64Array, anchors: Float64Array
) -> Profile:
    """Add the stains of RGB `colors` (n, 3) with `weights` (n,), the clusters, and RGB `anchors` (2, 3) to `base`."""
    has_one_stain = "one-stain" in base.flags
    fit = fit_stains_to_clusters(clustering, colors, weights, anchors, base.white, base.fitted_with, has_one_stain)
    flags = []
    if fit.is_parallel:
        flags.append("parallel-stains")
    if not fit.levels.all() and not has_one_stain:
        flags.append("missing-stain")
    cluster_names = dict(zip(fit.cluster_indices, base.stain_names, strict=True))
    return base.updated(
        flags=flags,
        diagnostics={"alpha": RFCC_ALPHA, "omega": RFCC_OMEGA},
        stains=fit.vectors,
        parameters={"levels": fit.levels.clip(LEVELS.minimum, LEVELS.maximum), "anchors": anchors},
        hue_histogram=clustering.histogram / clustering.histogram.sum(),
        clusters=clustering.to_profile_clusters(cluster_names),
    )


def get_levels(profile: Profile) -> Float64Array:
    """Return each stain's typical optical density (k,), which is 0 if the stain is absent."""
    return profile.parameters["levels"]


def compute_substitution_gains(source: Profile, reference: Profile) -> Float64Array:
    """Return clipped gains (k,), which fade to 1 as a stain disappears from either profile.

    A control's gain on DAB applies even to a trace that counts as absent.
    """
    ratios = get_levels(reference) / np.maximum(get_levels(source), 1e-9)
    gains = ratios.clip(1 / MAX_GAIN, MAX_GAIN) ** _compute_presence(source, reference)
    return replace_dab_gains(gains, source, reference)


def _compute_presence(source: Profile, reference: Profile) -> Float64Array:
    """Return a weight (k,) that rises from 0, for a stain that either profile lacks, to 1."""
    lower_levels = np.minimum(get_levels(source), get_levels(reference))
    return np.interp(lower_levels, (MIN_LEVEL, FULLY_PRESENT_LEVEL), (0, 1))


def create_substitution_map(source: Profile, reference: Profile) -> ColorFunction:
    """Return the function that replaces each stain with the reference's. A stain that either lacks keeps its color."""
    presence = _compute_presence(source, reference)[:, None]
    target_stains = presence * reference.stains + (1 - presence) * source.stains
    stain_change = compute_substitution_gains(source, reference)[:, None] * target_stains - source.stains
    # Adding the change to the identity preserves what the stains do not explain: red cells, pigment and ink.
    matrix = np.eye(3) + compute_unmixing_matrix(source.stains) @ stain_change
    restain = LinearDensityMap(compute_density_table(source.white), matrix, reference.white)
    apply_passthrough = create_passthrough(source, reference)
    return lambda colors: apply_passthrough(colors, restain(colors))
