"""Stain separation on phantoms, which replace the paper's three CMU images with known densities."""

import numpy as np

import wsinorm
from wsinorm.color.density import compute_angle_degrees, density_to_rgb, linear_to_srgb
from wsinorm.evaluate.measures import signal_to_noise, symmetric_kl
from wsinorm.methods import METHODS
from wsinorm.methods.phantom import draw_phantom
from wsinorm.methods.registry import get_method_spec

#: Reinhard's method does not separate stains.
SEPARATING_METHODS = [method for method in METHODS if method not in ("reinhard", "none")]
PHANTOM_COUNT = 12
PHANTOM_SIZE = 512


def draw_random_phantom(seed):
    """Return a phantom whose stain vectors differ from the defaults by up to 0.1 in each channel."""
    rng = np.random.default_rng(seed)
    stains = draw_phantom(8).stains + rng.uniform(-0.1, 0.1, (2, 3))
    return draw_phantom(PHANTOM_SIZE, stains, strength=rng.uniform(0.7, 1.3, 2), seed=seed, noise=2)


def separate_phantom(phantom, method):
    """Return the estimated stain vectors (2, 3) and optical densities (height, width, 2)."""
    image = phantom.image
    if get_method_spec(method).linear:
        # The method inverts the sRGB curve, which a phantom does not have.
        image = np.rint(linear_to_srgb(image)).astype(np.uint8)
    profile = wsinorm.fit(image, method)
    return profile.stains, wsinorm.separate(image, profile)


def score_separation():
    """Return an array (phantoms, stains) for each method and measure."""
    scores = {method: {"snr": [], "kl": [], "degrees": []} for method in SEPARATING_METHODS}
    for seed in range(PHANTOM_COUNT):
        phantom = draw_random_phantom(seed)
        for method, method_scores in scores.items():
            stains, densities = separate_phantom(phantom, method)
            pairs = [(phantom.densities[..., stain], densities[..., stain]) for stain in range(2)]
            method_scores["snr"].append([signal_to_noise(truth, estimate) for truth, estimate in pairs])
            method_scores["kl"].append([symmetric_kl(truth, estimate) for truth, estimate in pairs])
            method_scores["degrees"].append(compute_angle_degrees(stains, phantom.stains))
    return {
        method: {measure: np.array(rows) for measure, rows in method_scores.items()}
        for method, method_scores in scores.items()
    }


def render_stain_maps():
    """Return an RGB crop of each stain of the first phantom: for the ground truth, and then for each method."""
    phantom = draw_random_phantom(0)
    separations = {"truth": (phantom.stains, phantom.densities)}
    for method in SEPARATING_METHODS:
        separations[method] = separate_phantom(phantom, method)

    images = {}
    for name, (stains, densities) in separations.items():
        crop = densities[60:220, 60:220]
        images[name] = [
            density_to_rgb(crop[..., stain, None] * stains[stain], phantom.background) for stain in range(2)
        ]
    return images
