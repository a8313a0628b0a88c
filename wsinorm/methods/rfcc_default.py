"""The default method, `rfcc`, and its ablation `rfcc-fixed`.

For H&E, hue clusters and the shapes of nuclei give two anchor colors, which are mapped to the reference's. The `rfcc`
package has the steps. All other stains are mapped by substituting each stain vector.
"""

from functools import partial

import numpy as np

from wsinorm.color.density import Float64Array
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.methods.interface import Method
from wsinorm.methods.profile import Profile
from wsinorm.methods.rfcc.artifact_classifier import FOREIGN_MATTER_CLASS, TISSUE_CLASS
from wsinorm.methods.rfcc.fit import ClusterFunction, PointBatch, fit_anchors
from wsinorm.methods.rfcc.hues import compute_rough_fuzzy_clusters, convert_to_clustering, create_fixed_clusters
from wsinorm.methods.rfcc.polar import polar_to_rgb, rgb_to_polar
from wsinorm.methods.rfcc.transfer import compute_anchor_gains, create_anchor_lut
from wsinorm.methods.rfcc.weights import load_model_weights
from wsinorm.methods.rfcc.white_point import compute_light_colors, estimate_white_point
from wsinorm.methods.substitution import (
    MAX_COLOR_COUNT,
    add_stains,
    compute_substitution_gains,
    create_substitution_map,
    fit_other_stains,
    get_levels,
)
from wsinorm.sampling.descriptors import PointDescriptors
from wsinorm.sampling.statistics import PixelStatistics

#: A slide is flagged if blood, pigment and mucin have more than this fraction of its stained area. The flag "ink" comes
#: from the thumbnail's mask alone, because single points of dense tissue resemble a fold.
MAX_FOREIGN_MATTER_FRACTION = 0.05


def fit_rfcc(cluster: ClusterFunction, statistics: PixelStatistics, base: Profile) -> Profile:
    """Fit the stain vectors and levels, and for H&E the anchors. `cluster` clusters the hue histogram of H&E."""
    if base.fitted_with.stain_set == "he":
        return _fit_he(cluster, statistics.descriptors, base)
    return fit_other_stains(statistics, base)


def _fit_he(cluster: ClusterFunction, descriptors: PointDescriptors, base: Profile) -> Profile:
    """Estimate the white point, exclude artifacts, cluster the hues, and estimate the anchors."""
    if len(descriptors.positions) == 0:
        return base.updated(flags=["blank"])
    model = load_model_weights()
    vectors = np.ascontiguousarray(descriptors.vectors.T, np.float32)
    is_valid = np.ones_like(vectors[:1])
    white = base.white
    if not base.fitted_with.compatible:
        background_fraction = np.full((1, 1), base.diagnostics["glass_share"])
        light_colors = compute_light_colors(vectors, is_valid)
        white = estimate_white_point(white[:, None], background_fraction, light_colors, model.white)[:, 0].round(2)

    pixels_per_point = np.full((1, 1), descriptors.pixels_per_point, np.float32)
    points = PointBatch(vectors, is_valid, pixels_per_point, white.astype(np.float32)[:, None])
    polar_anchors, analysis = fit_anchors(points, model, cluster)
    anchors = polar_to_rgb(polar_anchors, white, model.constants).clip(0, 255).round(2)

    class_fractions = analysis.class_fractions[:, 0].tolist()
    flags = ["foreign-matter"] if class_fractions[FOREIGN_MATTER_CLASS] > MAX_FOREIGN_MATTER_FRACTION else []
    base = base.updated(flags, {"foreign_share": round(1 - class_fractions[TISSUE_CLASS], 3)}, white=white)

    step = vectors.shape[1] // MAX_COLOR_COUNT + 2
    colors = analysis.anchor_inputs.transmittance.T[::step] * white
    weights = analysis.anchor_inputs.point_weights[0, ::step].astype(np.float64) * vectors.shape[1]
    return add_stains(base, convert_to_clustering(analysis.hue_histogram, analysis.clusters), colors, weights, anchors)


def create_rfcc_map(source: Profile, reference: Profile) -> ColorFunction:
    """Return the anchor map if both profiles have anchors, and otherwise the stain substitution."""
    if _has_anchors(source) and _has_anchors(reference):
        return create_anchor_lut(
            _get_polar_anchors(source), _get_polar_anchors(reference), source.white, reference.white
        )
    return create_substitution_map(source, reference)


def compute_rfcc_gains(source: Profile, reference: Profile) -> Float64Array:
    """Return the gains (k,) of `create_rfcc_map`."""
    if _has_anchors(source) and _has_anchors(reference):
        return compute_anchor_gains(_get_polar_anchors(source), _get_polar_anchors(reference))
    return compute_substitution_gains(source, reference)


def _has_anchors(profile: Profile) -> bool:
    return profile.fitted_with.stain_set == "he"


def _get_polar_anchors(profile: Profile) -> Float64Array:
    return rgb_to_polar(profile.parameters["anchors"], profile.white, load_model_weights().constants)


METHOD = Method(partial(fit_rfcc, compute_rough_fuzzy_clusters), create_rfcc_map, compute_rfcc_gains, get_levels)
FIXED_CLUSTERS_METHOD = METHOD._replace(fit=partial(fit_rfcc, create_fixed_clusters))
