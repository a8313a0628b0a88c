"""Color transfer (Reinhard et al. 2001): each CIELAB channel gets the reference's mean and standard deviation."""

import numpy as np

from wsinorm._utils.jit import kernel
from wsinorm.color.density import Float64Array
from wsinorm.color.lab import lab_to_rgb, rgb_to_lab
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.pixels import UInt8Array
from wsinorm.color.weighted_stats import compute_weighted_mean
from wsinorm.methods.baselines.deconvolution import create_white_balance, get_fit_colors, is_stain_missing
from wsinorm.methods.interface import Method
from wsinorm.methods.passthrough import create_passthrough
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import LAB_DEVIATIONS, MAX_GAIN
from wsinorm.sampling.statistics import PixelStatistics

#: The transfer applies in full only up to this CIELAB lightness, in both its input and its output.
MAX_KNEE_LIGHTNESS = 90.0


def fit_lab_moments(statistics: PixelStatistics, base: Profile) -> Profile:
    """Fit the parameters "means" and "deviations", each (3,) in CIELAB."""
    colors, weights = get_fit_colors(statistics, base)
    lab = rgb_to_lab(colors, base.white)
    means = compute_weighted_mean(lab, weights)
    deviations = np.sqrt(compute_weighted_mean((lab - means) ** 2, weights)).clip(LAB_DEVIATIONS.minimum)
    return base.updated(parameters={"means": means, "deviations": deviations})


def create_lab_transfer(source: Profile, reference: Profile) -> ColorFunction:
    """Return the function that matches the CIELAB moments. Without `compatible`, it preserves the background."""
    source_means = source.parameters["means"]
    reference_means = reference.parameters["means"]
    gains = reference.parameters["deviations"] / source.parameters["deviations"]
    if source.fitted_with.compatible:
        offsets = reference_means - gains * source_means
        return lambda colors: lab_to_rgb(_apply_affine(rgb_to_lab(colors), gains, offsets, np.inf))
    if is_stain_missing(source, reference):
        return create_white_balance(source, reference)

    gains = gains.clip(1 / MAX_GAIN, MAX_GAIN)
    offsets = reference_means - gains * source_means
    knee = source_means[0] + min(
        2 * source.parameters["deviations"][0],
        MAX_KNEE_LIGHTNESS - source_means[0],
        (MAX_KNEE_LIGHTNESS - reference_means[0]) / gains[0],
    )
    apply_passthrough = create_passthrough(source, reference)

    def map_colors(colors: UInt8Array) -> UInt8Array:
        lab = _apply_affine(rgb_to_lab(colors, source.white), gains, offsets, knee)
        return apply_passthrough(colors, lab_to_rgb(lab, reference.white))

    return map_colors


@kernel
def _apply_affine(lab: Float64Array, gains: Float64Array, offsets: Float64Array, knee: float) -> Float64Array:
    """Scale and shift `lab` (n, 3) in place, and return it.

    Tissue statistics do not describe the background, so the change fades out from lightness `knee` to 100.
    """
    for index in range(len(lab)):
        lightness = lab[index, 0]
        weight = max(100 - lightness, 0) / (100 - knee) if lightness > knee else 1.0
        for channel in range(3):
            value = min(lightness, knee) if channel == 0 else lab[index, channel]
            lab[index, channel] += weight * (gains[channel] * value + offsets[channel] - value)
    return lab


METHOD = Method(fit_lab_moments, create_lab_transfer)
