"""Published stain vectors in optical density (Ruifrok and Johnston 2001), and matching of estimated vectors to them."""

from itertools import permutations

import numpy as np

from wsinorm.color.density import Float64Array, normalize_rows

PUBLISHED_STAIN_VECTORS = {
    "hematoxylin": (0.65, 0.70, 0.29),
    "eosin": (0.07, 0.99, 0.11),
    "dab": (0.27, 0.57, 0.78),
    # From Landini's color deconvolution plugin for ImageJ, as in scikit-image's `rgb_from_hpx`.
    "pas": (0.175411, 0.972178, 0.154589),
    # Unknown stains are not separated. Their one vector is neutral, so it measures the total optical density.
    "other": (1.0, 1.0, 1.0),
}
#: The hematoxylin that is published together with PAS, which is 1.6 degrees from the other.
_PAS_HEMATOXYLIN_VECTOR = (0.644211, 0.716556, 0.266844)
STAIN_SETS = {
    "he": ("hematoxylin", "eosin"),
    "hdab": ("hematoxylin", "dab"),
    "hed": ("hematoxylin", "eosin", "dab"),
    "pas": ("hematoxylin", "pas"),
    "other": ("other",),
}
#: The stains whose intensity is the measurement. Each is the last of its stain set.
SIGNAL_STAINS = ("dab", "pas")


def get_published_stains(stain_set: str) -> Float64Array:
    """Return the unit vectors (k, 3) of `stain_set`, a key of STAIN_SETS."""
    vectors = [PUBLISHED_STAIN_VECTORS[stain] for stain in STAIN_SETS[stain_set]]
    if stain_set == "pas":
        vectors[0] = _PAS_HEMATOXYLIN_VECTOR
    return normalize_rows(vectors)


def find_stain_order(stains: Float64Array, expected: Float64Array | None) -> list[int]:
    """Return the permutation of `stains` (k, 3) that best matches the unit vectors `expected` (k, 3).

    If `expected` is None, order them by decreasing red density.
    """
    vectors = normalize_rows(stains)
    if expected is None:
        return np.argsort(-vectors[:, 0]).tolist()

    def compute_similarity(order: tuple[int, ...]) -> float:
        return (vectors[list(order)] * expected).sum()

    return list(max(permutations(range(len(stains))), key=compute_similarity))


def classify_stain(vector: Float64Array) -> str:
    """Return the name of the published stain that the density `vector` (3,) represents.

    The smallest angle is not a usable criterion, because scanners record eosin with a high blue density.
    """
    red, green, blue = vector
    if blue > max(red, green):
        return "dab"
    if red > 0.28 * (red + green + blue):
        return "hematoxylin"
    return "eosin"


def find_nearest_stain(vector: Float64Array, expected: Float64Array) -> int:
    """Return the index of the row of `expected` (k, 3) that matches the density `vector` (3,).

    A row that `classify_stain` gives the same name takes precedence over one with a smaller angle.
    """
    name = classify_stain(vector)
    name_bonuses = [1.0 if classify_stain(row) == name else 0.0 for row in expected]
    return int(np.argmax(expected @ normalize_rows(vector) + name_bonuses))
