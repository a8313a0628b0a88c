"""Context features: statistics of the previous stage's predictions around each superpixel.

Locally, debris inside a gland resembles stroma and dense stroma resembles a gland. Only the context separates them.
"""

import numpy as np

from wsinorm.classify.features import normalize_local_contrast
from wsinorm.classify.filters import blur, compute_gradient, get_shifted_views, sum_neighborhoods
from wsinorm.classify.slic import Superpixels
from wsinorm.classify.tile import Float32Array

#: The maximum distance at which one superpixel affects the context features of another, in cells.
CONTEXT_RADIUS = 8

#: As (dy, dx).
_RAY_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))
#: The planes that guide the bilateral filter.
_GUIDE_PLANES = ("hematoxylin", "density", "red-green hue")
#: In cells.
_BILATERAL_RADIUS = 3
_BILATERAL_SPATIAL_SIGMA = 1.25
#: In units of `normalize_local_contrast`.
_BILATERAL_RANGE_SIGMA = 0.2


class SuperpixelContext:
    """Computes context features for one tile, and holds the terms that do not depend on the predictions."""

    def __init__(self, superpixels: Superpixels) -> None:
        self._area = superpixels.area
        planes = [normalize_local_contrast(superpixels, name, superpixels.planes[name]) for name in _GUIDE_PLANES]
        #: The mean of each guide plane, with shape (rows, columns, 3).
        self._guides = superpixels.sum_planes(*planes) / np.maximum(superpixels.pixel_count, 1)[..., None]

        guide_differences = get_shifted_views(self._guides, _BILATERAL_RADIUS) - self._guides
        range_term = (guide_differences**2).sum(axis=-1) / _BILATERAL_RANGE_SIGMA**2
        spatial_term = superpixels.compute_squared_distances(_BILATERAL_RADIUS) / _BILATERAL_SPATIAL_SIGMA**2
        weights = np.exp(-(spatial_term + range_term) / 2)
        weights *= get_shifted_views(self._area, _BILATERAL_RADIUS)
        self._bilateral_weights = weights / (weights.sum(axis=(0, 1)) + 1e-6)

    def compute_features(self, logits: Float32Array) -> Float32Array:
        """Convert the previous stage's `logits` (rows, columns) to features (rows, columns, feature_count)."""
        scores = np.tanh(logits / 2)
        fine_scores = self._smooth(scores, sigma=1.5, radius=3)
        medium_scores = self._smooth(scores, sigma=3, radius=6)
        coarse_scores = self._smooth(scores, sigma=4, radius=CONTEXT_RADIUS)
        filtered_once = sum_neighborhoods(scores[..., None], self._bilateral_weights)
        filtered_twice = sum_neighborhoods(filtered_once, self._bilateral_weights)
        features = [logits, scores, fine_scores, coarse_scores, filtered_once, filtered_twice]
        features += self._compute_ray_features(scores)

        for guide in np.moveaxis(self._guides, -1, 0):
            features += [guide, guide * fine_scores]
            # A gland's nuclei line its outer boundary, so the dot product of the two gradients is informative.
            for smoothed_scores, sigma in ((fine_scores, 1), (medium_scores, 2)):
                score_dx, score_dy = compute_gradient(smoothed_scores)
                guide_dx, guide_dy = compute_gradient(self._smooth(guide, sigma, radius=2 * sigma))
                features.append(score_dx * guide_dx + score_dy * guide_dy)
        return np.dstack(features)

    def _compute_ray_features(self, scores: Float32Array) -> list[Float32Array]:
        """Measure how far each cell is enclosed by either class, from the extreme scores along eight rays."""
        shifted = get_shifted_views(self._smooth(scores, sigma=0.6, radius=1), CONTEXT_RADIUS)
        distances = range(1, CONTEXT_RADIUS)
        # Shape (directions, distances, rows, columns).
        rays = np.array(
            [
                [shifted[CONTEXT_RADIUS + dy * distance, CONTEXT_RADIUS + dx * distance] for distance in distances]
                for dy, dx in _RAY_DIRECTIONS
            ]
        )
        maxima = np.sort(rays.max(axis=1), axis=0)
        minima = np.sort(rays.min(axis=1), axis=0)
        return [maxima[:2].mean(axis=0), maxima.mean(axis=0), minima[-2:].mean(axis=0), minima.mean(axis=0)]

    def _smooth(self, values: Float32Array, sigma: float, radius: int) -> Float32Array:
        """Return the Gaussian mean weighted by tissue area, which tends to 0 where there is almost no tissue."""
        return blur(values * self._area, sigma, radius) / (blur(self._area, sigma, radius) + 16)
