"""Simulation of another lab's staining and scanning, applied to a real image."""

import numpy as np

from wsinorm.color.density import compute_density_table, compute_unmixing_matrix, normalize_rows
from wsinorm.color.linear import LinearDensityMap
from wsinorm.methods.phantom import SCANNED_STAIN_VECTORS

HE_STAIN_VECTORS = normalize_rows([SCANNED_STAIN_VECTORS["hematoxylin"], SCANNED_STAIN_VECTORS["eosin"]])


def estimate_lightest_color(image):
    """Return a high quantile (3,) of each channel of a uint8 image, but at least 228."""
    return np.maximum(np.quantile(image[::7, ::7], 0.985, axis=(0, 1)), 228)


def create_restaining_function(image, rng):
    """Return a random function of uint8 colors (..., 3) that changes the stains and the tone curves of `image`."""
    white = estimate_lightest_color(image)
    directions = normalize_rows(np.abs(HE_STAIN_VECTORS + rng.normal(0, 0.06, (2, 3))))
    strengths = np.exp(rng.uniform(-0.65, 0.45, (2, 1)))
    matrix = np.eye(3) + compute_unmixing_matrix(HE_STAIN_VECTORS) @ (directions * strengths - HE_STAIN_VECTORS)
    density = compute_density_table(white)
    restain = LinearDensityMap(density, matrix, white)

    gamma = rng.uniform(0.85, 1.15)
    curved_density = np.where(density > 0, np.abs(density) ** gamma, density)
    new_white = white * rng.uniform(0.955, 1.005, 3)
    tone_curves = np.rint(new_white * np.exp(-curved_density)).clip(0, 255).astype(np.uint8)
    return lambda colors: tone_curves[restain(colors), np.arange(3)]
