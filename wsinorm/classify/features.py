"""The six families of superpixel features.

A feature is named "group: statistic (scope)". The scope is "own" for the superpixel alone, or "near" for the
superpixel pooled with its neighbors. Model files store these names, so they must not change.

Each feature is an array (rows, columns) over the cell grid. Sizes and sigmas in arguments are in plane pixels.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from wsinorm.classify.feature_kernels import (
    GRAY_LEVEL_COUNT,
    accumulate_border_contrast,
    accumulate_co_occurrences,
    accumulate_dark_objects,
    accumulate_local_structure,
)
from wsinorm.classify.filters import blur, compute_gradient, dilate, erode
from wsinorm.classify.slic import Superpixels
from wsinorm.classify.tile import Float32Array

NamedFeatures = Iterator[tuple[str, Float32Array]]

ALL_SCOPES = ("own", "near")
#: A single superpixel is too small a sample for most texture statistics.
POOLED_SCOPE = ("near",)
STAIN_PLANES = ("density", "hematoxylin", "eosin")
COLOR_PLANES = ("red", "green", "blue", "hematoxylin", "eosin")
HUE_PLANES = ("red-green hue", "blue-red hue")
#: The Gaussian window of a plane's local mean and local standard deviation, in plane pixels.
LOCAL_SIGMA = 16
LOCAL_RADIUS = 28


class FeatureGroup(NamedTuple):
    """Features that are computed in the same passes over the pixels."""

    family: str
    compute: Callable[[Superpixels], NamedFeatures]


def compute_features(superpixels: Superpixels, names: Sequence[str] | None = None) -> dict[str, Float32Array]:
    """Compute the features in `names`, by default all. Only the groups that contain them are evaluated."""
    group_names = FEATURE_GROUPS if names is None else dict.fromkeys(map(get_group_name, names))
    features = {}
    for group_name in group_names:
        for statistic, values in FEATURE_GROUPS[group_name].compute(superpixels):
            features[f"{group_name}: {statistic}"] = values
    if names is None:
        return features
    return {name: features[name] for name in names}


def get_group_name(feature_name: str) -> str:
    """Return the key in `FEATURE_GROUPS` of a feature."""
    return feature_name.partition(": ")[0]


def normalize_local_contrast(superpixels: Superpixels, plane_name: str, values: Float32Array) -> Float32Array:
    """Standardize a plane of `values` by the local statistics of `plane_name`, and compress it to the range -1 to 1.

    The result does not depend on staining strength.
    """
    local_mean = _get_local_mean(superpixels, plane_name)

    def compute_local_std() -> Float32Array:
        mean_square = blur(superpixels.planes[plane_name] ** 2, LOCAL_SIGMA, LOCAL_RADIUS)
        return _compute_std(local_mean, mean_square) + 0.01

    local_std = superpixels.get_or_compute((plane_name, "local std"), compute_local_std)
    return np.tanh((values - local_mean) / (1.5 * local_std))


def compute_haralick_statistics(matrices: Float32Array) -> NamedFeatures:
    """Yield the paper's statistics (...) of co-occurrence matrices (GRAY_LEVEL_COUNT ** 2, ...) that each sum to 1."""
    level_pairs = np.indices((GRAY_LEVEL_COUNT, GRAY_LEVEL_COUNT), np.float32)
    broadcast_axes = [1] * (matrices.ndim - 1)
    first_level, second_level = level_pairs.reshape(2, -1, *broadcast_axes)
    difference = first_level - second_level
    mean = (matrices * first_level).sum(axis=0)
    yield "homogeneity", (matrices / (1 + difference**2)).sum(axis=0)
    yield "contrast", (matrices * difference**2).sum(axis=0)
    yield "dissimilarity", (matrices * np.abs(difference)).sum(axis=0)
    yield "entropy", -(matrices * np.log(matrices + 1e-9)).sum(axis=0)
    yield "second moment", (matrices * matrices).sum(axis=0)
    yield "mean", mean
    yield "deviation", _compute_std(mean, (matrices * first_level**2).sum(axis=0))


def _iter_means(
    superpixels: Superpixels, sums: Float32Array, scopes: Sequence[str] = ALL_SCOPES
) -> Iterator[tuple[str, Float32Array]]:
    """Convert `sums`, (rows, columns, k) or (cells, k), to per-pixel means (k, rows, columns) for each scope."""
    counts_and_sums = np.dstack([superpixels.pixel_count, sums.reshape(*superpixels.shape, -1)])
    for scope in scopes:
        totals = counts_and_sums if scope == "own" else superpixels.pool_neighbors(counts_and_sums)
        totals = np.ascontiguousarray(np.moveaxis(totals, -1, 0))
        yield scope, totals[1:] / np.maximum(totals[0], 1e-6)


def _compute_std(mean: Float32Array, mean_square: Float32Array) -> Float32Array:
    return np.sqrt(np.maximum(mean_square - mean * mean, 0) + 1e-4)


def _get_blurred_plane(superpixels: Superpixels, plane_name: str, sigma: float) -> Float32Array:
    plane = superpixels.planes[plane_name]
    if not sigma:
        return plane
    return superpixels.get_or_compute((plane_name, sigma), lambda: blur(plane, sigma))


def _get_local_mean(superpixels: Superpixels, plane_name: str) -> Float32Array:
    plane = superpixels.planes[plane_name]
    return superpixels.get_or_compute((plane_name, "local mean"), lambda: blur(plane, LOCAL_SIGMA, LOCAL_RADIUS))


def _get_orientation(superpixels: Superpixels, plane_name: str, sigma: float, window_sigma: float) -> Float32Array:
    """Return the dominant edge orientation as double-angle vectors (2, height, width), whose norm is the coherence."""

    def compute_orientation() -> Float32Array:
        dx, dy = compute_gradient(_get_blurred_plane(superpixels, plane_name, sigma))
        magnitude = np.sqrt(dx * dx + dy * dy) + 1e-6
        cosine = blur((dx * dx - dy * dy) / magnitude, window_sigma)
        sine = blur(2 * dx * dy / magnitude, window_sigma)
        return np.stack([cosine, sine]) / (blur(magnitude, window_sigma) + 1e-4)

    return superpixels.get_or_compute((plane_name, sigma, window_sigma), compute_orientation)


def _compute_axis_variances(superpixels: Superpixels) -> tuple[Float32Array, Float32Array]:
    """Return the variances of each superpixel's coordinates along its major and minor axes, in plane pixels."""
    means = np.moveaxis(superpixels.coordinate_sums, -1, 0) / np.maximum(superpixels.pixel_count, 1)
    mean_x, mean_y, mean_xx, mean_xy, mean_yy = means
    pixel_variance = 1 / 12  # The variance of a uniform distribution over one pixel.
    variance_x = mean_xx - mean_x * mean_x + pixel_variance
    variance_y = mean_yy - mean_y * mean_y + pixel_variance
    covariance = mean_xy - mean_x * mean_y
    eigenvalue_gap = np.hypot(variance_x - variance_y, 2 * covariance)
    major = (variance_x + variance_y + eigenvalue_gap) / 2
    minor = np.maximum((variance_x + variance_y - eigenvalue_gap) / 2, pixel_variance)
    return major, minor


def _compute_color(superpixels: Superpixels, plane_name: str) -> NamedFeatures:
    sums = superpixels.sum_planes(superpixels.planes[plane_name])
    for scope, (mean,) in _iter_means(superpixels, sums):
        yield f"mean ({scope})", mean


def _compute_spread(superpixels: Superpixels, plane_name: str) -> NamedFeatures:
    values = superpixels.planes[plane_name]
    squares = values * values
    sums = superpixels.sum_planes(values, squares, squares * values)
    for scope, (mean, mean_square, mean_cube) in _iter_means(superpixels, sums):
        std = _compute_std(mean, mean_square)
        third_moment = mean_cube - mean * (3 * mean_square - 2 * mean * mean)
        yield f"deviation ({scope})", np.log(std)
        yield f"skewness ({scope})", np.arcsinh(third_moment / std**3)


def _compute_co_occurrence(superpixels: Superpixels) -> NamedFeatures:
    # The gray levels are uniform in brightness, not in optical density.
    brightness = np.exp(-superpixels.planes["density"])
    levels = np.clip(brightness * GRAY_LEVEL_COUNT, 0, GRAY_LEVEL_COUNT - 1).astype(np.int32)
    counts = accumulate_co_occurrences(levels, superpixels.labels, superpixels.cell_count)
    for scope, matrices in _iter_means(superpixels, counts):
        for name, values in compute_haralick_statistics(matrices):
            yield f"{name} ({scope})", values


def _compute_local_structure(superpixels: Superpixels, plane_name: str, sigma: float, step: int) -> NamedFeatures:
    plane = _get_blurred_plane(superpixels, plane_name, sigma)
    sums = accumulate_local_structure(plane, superpixels.labels, superpixels.cell_count, step)
    for scope, means in _iter_means(superpixels, sums, POOLED_SCOPE):
        magnitude = means[0] + 1e-3
        root_magnitude = means[1]
        responses = means[2:6]
        squared_responses = means[6:10]
        cosine, sine, weighted_value, value = means[10:]
        yield f"edge strength ({scope})", np.log(magnitude)
        yield f"evenness of edges ({scope})", np.log(root_magnitude**2 / magnitude + 0.1)
        for index, name in enumerate(("peaks", "pits", "ridges", "valleys")):
            yield f"{name} ({scope})", np.sqrt(responses[index] / magnitude)
            yield f"strong {name} ({scope})", np.sqrt(np.sqrt(squared_responses[index]) / magnitude)
        yield f"coherence ({scope})", np.hypot(cosine, sine) / magnitude
        yield f"level of edges ({scope})", weighted_value / magnitude - value


def _compute_covariation(
    superpixels: Superpixels, plane_names: tuple[str, str], fine_sigma: float, coarse_sigma: float
) -> NamedFeatures:
    """Yield the joint statistics of two planes after a difference-of-Gaussians band-pass filter."""
    first, second = (
        _get_blurred_plane(superpixels, name, fine_sigma) - _get_blurred_plane(superpixels, name, coarse_sigma)
        for name in plane_names
    )
    sums = superpixels.sum_planes(
        first * first, second * second, first * second, first * first * first, second * second * second
    )
    for scope, means in _iter_means(superpixels, sums, POOLED_SCOPE):
        first_variance, second_variance = means[:2] + 1e-5
        covariance, first_cube, second_cube = means[2:]
        yield f"correlation ({scope})", np.arctanh(0.98 * covariance / np.sqrt(first_variance * second_variance))
        yield f"ratio of variances ({scope})", np.log(first_variance / second_variance)
        yield f"first skewness ({scope})", np.arcsinh(first_cube / (first_variance * np.sqrt(first_variance)))
        yield f"second skewness ({scope})", np.arcsinh(second_cube / (second_variance * np.sqrt(second_variance)))


def _compute_granulometry(superpixels: Superpixels, plane_name: str, size: int) -> NamedFeatures:
    """Yield the white and black top-hat responses: the peaks and gaps narrower than a square of `size`."""
    plane = superpixels.planes[plane_name]
    local_mean = np.maximum(_get_local_mean(superpixels, plane_name), 0) + 0.1
    white_top_hat = (plane - dilate(erode(plane, size), size)) / local_mean
    black_top_hat = (erode(dilate(plane, size), size) - plane) / local_mean
    sums = superpixels.sum_planes(
        white_top_hat, black_top_hat, white_top_hat * white_top_hat, black_top_hat * black_top_hat
    )
    for scope, means in _iter_means(superpixels, sums, POOLED_SCOPE):
        for name, mean, mean_square in zip(("spots", "gaps"), means[:2], means[2:], strict=True):
            yield f"{name} ({scope})", np.sqrt(mean)
            yield f"strong {name} ({scope})", np.sqrt(np.sqrt(mean_square))


def _compute_alignment(superpixels: Superpixels, plane_name: str, sigma: float) -> NamedFeatures:
    """Yield the alignment of fine structures with coarse edges.

    Stromal fibers and nuclei are parallel to a gland's boundary, and epithelial cells are perpendicular to it.
    """
    coarse = _get_orientation(superpixels, plane_name, sigma, window_sigma=0.5 * sigma)
    fibers = _get_orientation(superpixels, "density", sigma=0.6, window_sigma=2)
    nuclei = _get_orientation(superpixels, "hematoxylin", sigma=1.4, window_sigma=3)
    sums = superpixels.sum_planes((fibers * coarse).sum(axis=0), (nuclei * coarse).sum(axis=0))
    for scope, (fiber_alignment, nucleus_alignment) in _iter_means(superpixels, sums):
        yield f"fibres ({scope})", fiber_alignment
        yield f"nuclei ({scope})", nucleus_alignment


def _compute_shape(superpixels: Superpixels) -> NamedFeatures:
    major, minor = _compute_axis_variances(superpixels)
    area = np.maximum(superpixels.pixel_count, 1)
    perimeter = np.maximum(superpixels.border_length, 4)
    yield "length over width (own)", np.log(major / minor) / 2
    yield "asymmetry (own)", (major - minor) / (major + minor)
    yield "density (own)", np.sqrt(area) / (1 + np.sqrt(major + minor))
    yield "compactness (own)", np.log(12 * np.sqrt(major * minor) / area)
    yield "shape index (own)", perimeter / (4 * np.sqrt(area))
    yield "border index (own)", perimeter / (2 * np.sqrt(12 * major) + 2 * np.sqrt(12 * minor))


def _compute_size(superpixels: Superpixels) -> NamedFeatures:
    """Yield the dimensions in image pixels."""
    major, minor = _compute_axis_variances(superpixels)
    yield "area (own)", superpixels.area
    yield "border length (own)", 2 * superpixels.border_length
    yield "length (own)", 2 * np.sqrt(12 * major)
    yield "width (own)", 2 * np.sqrt(12 * minor)


def _compute_neighbor_contrast(superpixels: Superpixels, plane_name: str) -> NamedFeatures:
    plane = superpixels.planes[plane_name]
    means = {scope: mean for scope, (mean,) in _iter_means(superpixels, superpixels.sum_planes(plane))}
    border_sums = accumulate_border_contrast(plane, superpixels.labels, superpixels.cell_count)
    border_sums = np.moveaxis(border_sums.reshape(*superpixels.shape, -1), -1, 0)
    border_means = border_sums / np.maximum(superpixels.border_length, 1)
    difference, absolute_difference, outer_mean, outer_mean_square = border_means
    yield "border contrast (own)", difference
    yield "edge contrast (own)", absolute_difference
    yield "contrast to pixels outside (own)", means["own"] - outer_mean
    yield "deviation of pixels outside (own)", _compute_std(outer_mean, outer_mean_square)
    yield "mean difference (near)", means["own"] - means["near"]


def _compute_background_border(superpixels: Superpixels) -> NamedFeatures:
    lengths = np.dstack([superpixels.border_length, superpixels.background_border_length])
    for scope, (border, background_border) in _iter_means(superpixels, lengths):
        yield f"share of border ({scope})", np.sqrt(background_border / (border + 1e-6))


def _compute_morphology(superpixels: Superpixels, plane_name: str, size: int) -> NamedFeatures:
    """Yield the mean erosion, dilation, opening and closing with a square of `size`."""
    plane = _get_blurred_plane(superpixels, plane_name, sigma=1.4)
    eroded = erode(plane, size)
    dilated = dilate(plane, size)
    filtered = {"least": eroded, "most": dilated, "opening": dilate(eroded, size), "closing": erode(dilated, size)}
    normalized = [normalize_local_contrast(superpixels, plane_name, values) for values in filtered.values()]
    for scope, means in _iter_means(superpixels, superpixels.sum_planes(*normalized)):
        for name, mean in zip(filtered, means, strict=True):
            yield f"{name} ({scope})", mean


def _compute_dark_objects(superpixels: Superpixels, threshold: float) -> NamedFeatures:
    """Yield statistics of the components whose locally normalized hematoxylin exceeds `threshold`."""
    hematoxylin = _get_blurred_plane(superpixels, "hematoxylin", sigma=0.6)
    dark = normalize_local_contrast(superpixels, "hematoxylin", hematoxylin) > threshold
    sums = accumulate_dark_objects(dark, superpixels.labels, superpixels.cell_count)
    for scope, means in _iter_means(superpixels, sums):
        objects_per_pixel = means[0]
        yield f"number ({scope})", objects_per_pixel
        yield f"relative area ({scope})", means[1]
        for name, column in (("area", 1), ("asymmetry", 3), ("density", 5)):
            mean, mean_square = means[column : column + 2] / (objects_per_pixel + 1e-4)
            yield f"mean {name} ({scope})", mean
            yield f"deviation of {name} ({scope})", _compute_std(mean, mean_square)


def _create_feature_groups() -> dict[str, FeatureGroup]:
    """Return all groups by name. The sizes in the names are in image pixels, twice those in the arguments."""
    groups = {}
    for plane in (*COLOR_PLANES, "density", *HUE_PLANES):
        groups[plane] = FeatureGroup("color", partial(_compute_color, plane_name=plane))
        groups[f"spread of {plane}"] = FeatureGroup("texture", partial(_compute_spread, plane_name=plane))

    groups["co-occurrence"] = FeatureGroup("texture", _compute_co_occurrence)
    for plane, (sigma, step) in product(STAIN_PLANES, ((0, 1), (0.8, 1), (1.4, 2), (3, 4))):
        compute = partial(_compute_local_structure, plane_name=plane, sigma=sigma, step=step)
        groups[f"{plane} at {max(2 * sigma, 1):.0f} px"] = FeatureGroup("texture", compute)
    plane_pairs = [("hematoxylin", "eosin")] + [("density", hue) for hue in HUE_PLANES]
    for pair, (fine_sigma, coarse_sigma) in product(plane_pairs, ((0, 1.4), (1.4, 3), (3, 8))):
        compute = partial(_compute_covariation, plane_names=pair, fine_sigma=fine_sigma, coarse_sigma=coarse_sigma)
        groups[f"{pair[0]} with {pair[1]} at {2 * coarse_sigma:.0f} px"] = FeatureGroup("texture", compute)
    for plane, size in product(STAIN_PLANES, (3, 5, 9, 15)):
        compute = partial(_compute_granulometry, plane_name=plane, size=size)
        groups[f"{plane} granules under {2 * size} px"] = FeatureGroup("texture", compute)

    groups["shape"] = FeatureGroup("shape", _compute_shape)
    groups["size"] = FeatureGroup("size", _compute_size)

    groups["white space"] = FeatureGroup("neighbors", _compute_background_border)
    for plane in COLOR_PLANES:
        compute = partial(_compute_neighbor_contrast, plane_name=plane)
        groups[f"{plane} against neighbours"] = FeatureGroup("neighbors", compute)
    for plane, size in product(("density", "hematoxylin"), (3, 7, 13, 25)):
        compute = partial(_compute_morphology, plane_name=plane, size=size)
        groups[f"{plane} within {2 * size} px"] = FeatureGroup("neighbors", compute)
    for plane, sigma in product(("density", "hematoxylin"), (3, 8)):
        compute = partial(_compute_alignment, plane_name=plane, sigma=sigma)
        groups[f"alignment with {plane} at {2 * sigma} px"] = FeatureGroup("neighbors", compute)

    groups["dark sub-objects"] = FeatureGroup("sub-objects", partial(_compute_dark_objects, threshold=0.3))
    groups["darkest sub-objects"] = FeatureGroup("sub-objects", partial(_compute_dark_objects, threshold=0.7))
    return groups


FEATURE_GROUPS = _create_feature_groups()
