"""Sparse non-negative matrix factorization (Vahadane et al. 2016), which assumes that most pixels have one stain."""

import numpy as np

from wsinorm._utils.jit import kernel
from wsinorm.color.density import Float64Array
from wsinorm.methods.baselines.deconvolution import create_deconvolution_method

#: The paper's lambda, the weight of the concentrations' L1 norm.
SPARSITY = 0.1
TOLERANCE = 1e-5
MAX_ITERATIONS = 500


def estimate_stains(density: Float64Array, weights: Float64Array, expected: Float64Array) -> Float64Array:
    """Return the unit stains W >= 0 (k, 3) that, with concentrations H >= 0, minimize |V - HW|^2 / 2 + lambda |H|_1.

    V is `density` (n, 3), whose rows have `weights` (n,). The optimization starts at `expected` (k, 3).
    """
    stains = np.array(expected)
    _run_coordinate_descent(np.maximum(density, 0), weights / weights.sum(), stains)
    return stains


@kernel
def _run_coordinate_descent(density: Float64Array, weights: Float64Array, stains: Float64Array) -> None:
    """Update `stains` in place: solve for each stain's concentrations and then its vector, with the others fixed."""
    all_concentrations = np.zeros((len(stains), len(density)))
    residual = density.T.copy()
    red, green, blue = residual[0], residual[1], residual[2]
    for _ in range(MAX_ITERATIONS):
        max_change = 0.0
        for stain in range(len(stains)):
            concentrations = all_concentrations[stain]
            old_red, old_green, old_blue = stains[stain, 0], stains[stain, 1], stains[stain, 2]
            new_red = new_green = new_blue = 0.0
            for index in range(len(concentrations)):
                # Add this stain back to the residual, and soft-threshold the projection on its vector.
                red[index] += concentrations[index] * old_red
                green[index] += concentrations[index] * old_green
                blue[index] += concentrations[index] * old_blue
                projection = red[index] * old_red + green[index] * old_green + blue[index] * old_blue
                concentrations[index] = max(projection - SPARSITY, 0.0)
                weight = weights[index] * concentrations[index]
                new_red += weight * red[index]
                new_green += weight * green[index]
                new_blue += weight * blue[index]

            new_red, new_green, new_blue = max(new_red, 0.0), max(new_green, 0.0), max(new_blue, 0.0)
            norm = np.sqrt(new_red * new_red + new_green * new_green + new_blue * new_blue)
            if norm > 1e-12:
                new_red, new_green, new_blue = new_red / norm, new_green / norm, new_blue / norm
            else:
                new_red, new_green, new_blue = old_red, old_green, old_blue
            stains[stain, 0], stains[stain, 1], stains[stain, 2] = new_red, new_green, new_blue
            max_change = max(max_change, abs(new_red - old_red), abs(new_green - old_green), abs(new_blue - old_blue))

            for index in range(len(concentrations)):
                red[index] -= concentrations[index] * new_red
                green[index] -= concentrations[index] * new_green
                blue[index] -= concentrations[index] * new_blue
        if max_change < TOLERANCE:
            break


METHOD = create_deconvolution_method(estimate_stains)
