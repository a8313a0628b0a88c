"""Simulation of other laboratories' staining and scanners, as functions of a pixel's color."""

from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image, ImageFilter

from wsinorm.color.density import compute_unmixing_matrix, normalize_rows
from wsinorm.color.lut3d import LUT3D, LUT_NODES
from wsinorm.methods.phantom import SCANNED_STAIN_VECTORS

TYPICAL_STAINS = normalize_rows([SCANNED_STAIN_VECTORS["hematoxylin"], SCANNED_STAIN_VECTORS["eosin"]])
#: The median, over all laboratories, of the red density of nuclei and of the green density of other tissue.
TYPICAL_LEVELS = np.array([0.8, 0.6])
LUMINANCE_WEIGHTS = np.array([0.25, 0.65, 0.1])
SCANNER_GAMMA = 2.2


class Staining(NamedTuple):
    """What a simulation must know of its input."""

    #: (3,): the background color, from 0 to 255.
    white: np.ndarray
    #: (2, 3): the unit vectors of hematoxylin and eosin.
    stains: np.ndarray = TYPICAL_STAINS
    #: (2,): like TYPICAL_LEVELS.
    levels: np.ndarray = TYPICAL_LEVELS


class ColorChange(NamedTuple):
    """A function of uint8 colors (..., 3), and the background color (3,) of its results."""

    apply: object
    white: np.ndarray


def change_stains(density, stains, new_stains, exponents=1):
    """Replace `stains` (2, 3) in `density` (n, 3), with `exponents` (2,) on their positive concentrations."""
    concentrations = density @ compute_unmixing_matrix(stains)
    curved = concentrations * ((concentrations.clip(0) + 0.1) / 0.8) ** (np.asarray(exponents) - 1)
    return density + curved @ new_stains - concentrations @ stains


def apply_tone_curve(density, exponent):
    """Raise the positive optical densities in `density` to `exponent`."""
    return np.where(density > 0, np.abs(density) ** exponent, density)


def simulate_scanner(transmittance, rng):
    """Change the color filters, the saturation and the black level of `transmittance` (n, 3)."""
    saturation_change = rng.uniform(-0.25, 0.45) * (np.eye(3) - LUMINANCE_WEIGHTS[:, None])
    crosstalk = rng.normal(0, 0.06, (3, 3))
    # Scanners differ most in how much of the green band reaches the blue channel, which turns magenta to red.
    crosstalk[1:, 2] += rng.normal(0.03, 0.12) * np.array([1, -1])
    matrix = np.eye(3) + saturation_change + crosstalk - crosstalk.mean(0)
    gamma = rng.choice([1, SCANNER_GAMMA])
    mixed = transmittance**gamma @ matrix
    # The linear segment of sRGB keeps the slope near black finite.
    encoded = np.minimum(mixed.clip(0) ** (1 / gamma), 8 * mixed.clip(0))
    black_level = np.clip(rng.normal(0.01, 0.05), -0.1, 0.15)
    return ((encoded - black_level) / (1 - black_level)).clip(0)


def create_color_change(transmittance, input_white, output_white):
    """Return the ColorChange that has `transmittance` (n, 3) at the nodes of a LUT."""
    nodes = transmittance.T.clip(0, 1.2).astype(np.float32)
    return ColorChange(LUT3D(nodes, input_white, output_white), output_white.clip(0, 255))


def get_node_densities():
    """Return the optical densities (n, 3) of the nodes of a LUT."""
    return -np.log(LUT_NODES.T.clip(0.008))


def draw_batch_change(white, rng):
    """Return a moderate ColorChange, as between two staining runs, for an image with the background `white`."""
    strengths = np.exp(rng.uniform(-0.65, 0.45, (2, 1)))
    new_stains = normalize_rows(np.abs(TYPICAL_STAINS + rng.normal(0, 0.06, (2, 3)))) * strengths
    density = apply_tone_curve(change_stains(get_node_densities(), TYPICAL_STAINS, new_stains), rng.uniform(0.85, 1.15))
    return create_color_change(np.exp(-density), white, white * rng.uniform(0.955, 1.005, 3))


def draw_laboratory_change(staining, rng):
    """Return the ColorChange to a random laboratory and scanner."""
    stains = staining.stains if rng.random() < 0.6 else TYPICAL_STAINS
    levels = TYPICAL_LEVELS * np.exp(rng.normal(0, 0.25) + rng.normal(0, 0.27, 2))
    gains = ((levels / staining.levels) ** 0.8).clip(0.3, 2.6)
    weakness = rng.random()
    if weakness < 0.1:
        gains[1] *= rng.uniform(0.1, 0.5)
    elif weakness < 0.15:
        gains[0] *= rng.uniform(0.45, 0.8)
    is_faded = weakness > 0.9
    if is_faded:
        gains *= rng.uniform(0.25, 0.6) * np.array([1, rng.uniform(0.5, 1)])

    amounts = np.diag(gains)
    # Each dye also binds where the other does, depending on how the section was differentiated.
    amounts[0, 1] = gains[1] * np.clip(rng.normal(0.05, 0.2), -0.15, 0.6)
    amounts[1, 0] = gains[0] * np.clip(rng.normal(0.03, 0.13) + 0.3 * (gains[1] < 0.4), -0.1, 0.5)
    directions = np.abs(stains + rng.normal(0, 0.05, (2, 3)))
    if rng.random() < 0.2:  # Eosin with phloxine, orange G or saffron is as red as blood.
        directions[1] += rng.uniform(0.3, 1) * np.array([-0.12, 0.2, 0.6])
    new_stains = (amounts @ normalize_rows(directions)).clip(0)
    if is_faded:  # The tissue's own gray remains.
        new_stains += rng.uniform(0, 0.6) * (new_stains.mean(1, keepdims=True) - new_stains)
    density = change_stains(get_node_densities(), stains, new_stains, np.exp(rng.normal(0, 0.08, 2)))
    transmittance = np.exp(-apply_tone_curve(density, np.exp(rng.normal(0, 0.07))))
    if rng.random() < 0.65:
        transmittance = simulate_scanner(transmittance, rng)

    white = np.clip(rng.normal(242, 6), 222, 254) * rng.normal(1, 0.01, 3)
    if rng.random() < 0.1:  # A dim lamp, or an old mounting medium.
        white = white * (1 - 0.5 * rng.random() ** 3) * (1 - 0.35 * rng.random() ** 2 * np.array([0, 0.25, 1]))
    return create_color_change(transmittance, staining.white, white)


def simulate_optics(image, rng):
    """Return a uint8 `image` (height, width, 3) as another lens and another JPEG encoder would give it."""
    blurred = Image.fromarray(image).filter(ImageFilter.BoxBlur(rng.uniform(0.6, 1.8)))
    # A factor of 0 gives the blurred image, and one above 1 sharpens.
    image = np.array(Image.blend(blurred, Image.fromarray(image), max(rng.uniform(-0.5, 2.3), 0)))
    jpeg = simplejpeg.encode_jpeg(np.ascontiguousarray(image), int(rng.integers(55, 92)), colorsubsampling="420")
    return simplejpeg.decode_jpeg(jpeg)
