"""The cone that pure stain vectors span in optical density.

A hue cluster's center is a mixture, which lies inside the cone. The cone is widened until each edge passes through the
pixels that are purest in one stain.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import kernel
from wsinorm.color.density import (
    Float64Array,
    compute_angle_degrees,
    compute_min_stain_angle,
    compute_unmixing_matrix,
    normalize_rows,
)

#: The purest pixels that hold these fractions of a stain define its edge, and the extreme of the edge's tail.
EDGE_FRACTION = 0.1
EXTREME_FRACTION = 0.005
#: Camera noise alone gives a tail of this length.
NOISE_DEGREES = 3.0
#: Limits on moving a diffuse edge toward the published vector: a multiple of its tail, and a fraction of the angle.
MAX_TAIL_MULTIPLE = 10.0
MAX_SHRINKAGE = 0.75
MAX_ITERATIONS = 3


class Cone(NamedTuple):
    """Estimated stain vectors, with measures of how well they are determined."""

    #: Unit vectors (k, 3).
    stains: Float64Array
    #: (k,): the angle from each edge to its extreme. It is small if pure pixels of that stain are common.
    tail_degrees: Float64Array
    #: The mean squared density that no mixture of the stains explains.
    error: float


def fit_cone(density: Float64Array, weights: Float64Array, initial_stains: Float64Array) -> Cone:
    """Fit the cone around optical densities (n, 3) with `weights` (n,), starting from directions (k, 3) inside it."""
    norms = np.sqrt((density * density) @ np.ones(3))
    stains = initial_stains
    for _ in range(MAX_ITERATIONS):
        concentrations = compute_unmixing_matrix(stains).T @ density.T
        by_purity = np.argsort(concentrations / -np.maximum(concentrations.sum(0), 0.5 * norms))
        stain_masses = weights * np.maximum(concentrations, 1e-9)
        directions = _sum_purest_directions(density, norms, stain_masses, by_purity)
        previous_stains = stains
        stains, extremes = normalize_rows(np.maximum(directions, 1e-9))
        if compute_min_stain_angle(stains) < 1 or np.abs(stains - previous_stains).max() < 0.01:
            break
    residual = density - np.maximum(density @ compute_unmixing_matrix(stains), 0) @ stains
    error = float((weights @ (residual * residual)).sum() / weights.sum())
    return Cone(stains, compute_angle_degrees(stains, extremes), error)


@kernel
def _sum_purest_directions(
    density: Float64Array, norms: Float64Array, stain_masses: Float64Array, by_purity: NDArray[np.intp]
) -> Float64Array:
    """Sum the directions of the colors that hold the purest EDGE_FRACTION and EXTREME_FRACTION of each stain.

    `density` (n, 3) has the row lengths `norms` (n,). `stain_masses` and the sort order `by_purity` are (k, n). The
    result is (2, k, 3).
    """
    sums = np.zeros((2, len(stain_masses), 3))
    for stain in range(len(stain_masses)):
        total_mass = 0.0
        for mass in stain_masses[stain]:
            total_mass += mass
        for fraction_index, fraction in enumerate((EDGE_FRACTION, EXTREME_FRACTION)):
            remaining_mass = fraction * total_mass
            for color in by_purity[stain]:
                used_mass = min(stain_masses[stain, color], remaining_mass)
                for channel in range(3):
                    sums[fraction_index, stain, channel] += used_mass * density[color, channel] / norms[color]
                remaining_mass -= used_mass
                if remaining_mass <= 0:
                    break
    return sums


def adjust_diffuse_edges(cone: Cone, published_stains: Float64Array) -> Float64Array:
    """Return the cone's stains (k, 3), each shrunk toward its published vector in proportion to its tail.

    Without pure pixels an edge is diffuse, and its position depends on the tissue in view. The result stays in the
    measured plane.
    """
    target = normalize_rows(published_stains @ compute_unmixing_matrix(cone.stains) @ cone.stains)
    max_degrees = MAX_TAIL_MULTIPLE * np.maximum(cone.tail_degrees - NOISE_DEGREES, 0)
    target_degrees = np.maximum(compute_angle_degrees(cone.stains, target), 1e-6)
    shrinkage = np.minimum(max_degrees / target_degrees, MAX_SHRINKAGE)
    return normalize_rows(np.maximum(cone.stains + shrinkage[:, None] * (target - cone.stains), 0))


def has_diffuse_edge(cone: Cone) -> bool:
    """Return whether a tail is long relative to the cone's angle, as on most real slides."""
    relative_tail = cone.tail_degrees.max() / max(compute_min_stain_angle(cone.stains), 1e-6)
    return bool(relative_tail >= 0.14)
