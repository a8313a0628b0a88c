"""Color deconvolution with fixed stain vectors (Ruifrok and Johnston 2001): the published ones, or the user's."""

import numpy as np

from wsinorm.color.density import (
    Float64Array,
    compute_unmixing_matrix,
    create_density_projection,
    density_to_rgb,
    matmul_deterministic,
)
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.pixels import UInt8Array
from wsinorm.methods.baselines.deconvolution import (
    compute_density_change,
    compute_gains,
    create_deconvolution_map,
    create_deconvolution_method,
)
from wsinorm.methods.passthrough import create_passthrough
from wsinorm.methods.profile import Profile


def get_fixed_stains(density: Float64Array, weights: Float64Array, expected: Float64Array) -> Float64Array:
    """Return `expected` (k, 3), whatever the image contains."""
    return expected


def create_fixed_stain_map(source: Profile, reference: Profile) -> ColorFunction:
    """Return the deconvolution map, with the lowest gain applied to negative concentrations.

    Nuclei that are bluer than the fixed hematoxylin unmix to negative eosin, and eosin's gain would make them cyan.
    """
    if source.fitted_with.compatible:
        return create_deconvolution_map(source, reference)
    gains = compute_gains(source, reference)
    change = compute_density_change(source, reference, gains)
    negative_correction = compute_density_change(source, reference, np.full_like(gains, gains.min())) - change
    unmixing_matrix = compute_unmixing_matrix(source.stains)
    map_density = create_density_projection(source.white, np.eye(3) + unmixing_matrix @ change)
    unmix = create_density_projection(source.white, unmixing_matrix)
    apply_passthrough = create_passthrough(source, reference)

    def map_colors(colors: UInt8Array) -> UInt8Array:
        negative_concentrations = np.minimum(unmix(colors), 0)
        density = map_density(colors) + matmul_deterministic(negative_concentrations, negative_correction)
        return apply_passthrough(colors, density_to_rgb(density, reference.white))

    return map_colors


METHOD = create_deconvolution_method(get_fixed_stains)._replace(create_color_function=create_fixed_stain_map)
