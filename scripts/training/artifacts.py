"""Synthetic artifacts with known masks, drawn on real images.

Images are uint8 (height, width, 3), `white` is a background color (3,), and `shape` is (height, width).
"""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from wsinorm.color.density import rgb_to_density
from wsinorm.methods.rfcc.artifact_classifier import FOREIGN_MATTER_CLASS, SURFACE_ARTIFACT_CLASS, TISSUE_CLASS

#: The optical densities of green, blue, red, crimson and black ink.
INK_DENSITIES = np.array([(1.8, 0.6, 1.0), (1.9, 1.1, 0.3), (0.2, 2.0, 1.7), (0.15, 1.6, 1.0), (2.0, 2.0, 1.9)])
#: The optical densities of carbon, melanin and hemosiderin.
PIGMENT_DENSITIES = np.array([(2.5, 2.5, 2.5), (0.75, 1.1, 1.6), (0.35, 0.7, 1.5)])
RED_CELL_TILE_SIZE = 192


class Artifact(NamedTuple):
    """Pixels that replace those of an image within `mask`."""

    rgb: np.ndarray
    mask: np.ndarray
    label: int


def generate_noise(shape, feature_size, rng, x_stretch=1):
    """Return smooth noise with a standard deviation of about 1, and features of `feature_size` pixels."""
    coarse_shape = (int(shape[0] / feature_size) + 2, int(shape[1] / feature_size / x_stretch) + 2)
    coarse_noise = rng.standard_normal(coarse_shape, np.float32)
    return np.asarray(Image.fromarray(coarse_noise).resize(shape[::-1], Image.Resampling.BICUBIC))


def generate_stripe_mask(shape, rng):
    """Return the mask of one stripe with irregular edges."""
    angle = rng.uniform(0, np.pi)
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    distances = (rows - shape[0] / 2) * np.cos(angle) + (columns - shape[1] / 2) * np.sin(angle)
    distances = distances + rng.uniform(0, 15) * generate_noise(shape, 150, rng)
    offset = rng.uniform(-0.3, 0.3) * min(shape)
    half_width = rng.uniform(0.02, 0.1) * min(shape)
    return np.abs(distances - offset) < half_width


def generate_blob_mask(shape, blob_size, area_fraction, rng):
    """Return a mask of blobs of about `blob_size` pixels, which covers `area_fraction` of the image."""
    noise = generate_noise(shape, blob_size, rng)
    return noise > np.quantile(noise[::5, ::5], 1 - area_fraction)


def generate_large_blob_mask(shape, rng):
    """Return a mask of a few blobs whose size is comparable to the image's."""
    blob_size = rng.uniform(0.15, 0.8) * min(shape)
    return generate_blob_mask(shape, blob_size, rng.uniform(0.1, 0.7), rng)


def simulate_fold(image, white, rng):
    """Overlay a second layer of the tissue within a stripe."""
    shifted_image = np.roll(image, rng.integers(40, 200, 2), (0, 1))
    shifted_layer = shifted_image / (white if rng.random() < 0.5 else 255)
    layer = shifted_layer if rng.random() < 0.85 else image / white
    transmittance = layer ** rng.choice([1, 1, 1.5, 2])
    return Artifact(image * transmittance, generate_stripe_mask(image.shape[:2], rng), SURFACE_ARTIFACT_CLASS)


def simulate_ink(image, white, rng):
    """Overlay a pen stroke or a blob of ink."""
    shape = image.shape[:2]
    density = rng.choice(INK_DENSITIES) * np.exp(rng.normal(0, 0.15, 3))
    mean_concentration = rng.uniform(0.5, 1.4)
    variation = rng.uniform(0, 0.25) * generate_noise(shape, rng.uniform(5, 80), rng)
    concentration = mean_concentration * (1 + variation)
    generate_mask = rng.choice([generate_stripe_mask, generate_large_blob_mask])
    rgb = image * np.exp(-concentration[..., None] * density.astype(np.float32))
    return Artifact(rgb, generate_mask(shape, rng), SURFACE_ARTIFACT_CLASS)


def simulate_dirt(image, white, rng):
    """Replace tissue with a faint gray film."""
    shape = image.shape[:2]
    density = rng.uniform(0.05, 0.35) * (1 + 0.3 * generate_noise(shape, rng.uniform(5, 60), rng))
    rgb = white * np.exp(-density[..., None] * rng.normal(1, 0.06, 3))
    return Artifact(rgb, generate_large_blob_mask(shape, rng), SURFACE_ARTIFACT_CLASS)


def simulate_pigment(image, white, rng):
    """Overlay granules of one pigment."""
    density = PIGMENT_DENSITIES[rng.integers(3)] * rng.uniform(0.6, 1.3) * np.exp(rng.normal(0, 0.06, 3))
    mask = generate_blob_mask(image.shape[:2], rng.uniform(4, 25), rng.uniform(0.03, 0.2), rng)
    return Artifact(image * np.exp(-density), mask, FOREIGN_MATTER_CLASS)


def simulate_mucin(image, white, rng):
    """Replace tissue with pale, streaked mucin."""
    shape = image.shape[:2]
    streaks = rng.uniform(0.02, 0.3) * generate_noise(shape, rng.uniform(3, 12), rng, x_stretch=rng.uniform(1, 6))
    density = np.array([1, rng.uniform(0.8, 1.15), rng.uniform(0.25, 0.6)]) * rng.uniform(0.1, 0.35)
    rgb = white * np.exp(-(1 + streaks[..., None]) * density)
    return Artifact(rgb, generate_large_blob_mask(shape, rng), FOREIGN_MATTER_CLASS)


def draw_red_cells(shape, rng):
    """Return two maps of `shape`: the concentration of red cells, and the light lost by refraction at their rims."""
    size = RED_CELL_TILE_SIZE
    radius = rng.uniform(2.5, 15)
    concentration = Image.new("F", (size, size), rng.uniform(0, 0.3))
    rims = Image.new("F", (size, size))
    cell_count = int(rng.uniform(0.2, 1) * (size / radius) ** 2)
    for x, y, shade in rng.uniform(0, (size, size, 1), (cell_count, 3)):
        ImageDraw.Draw(concentration).circle((x, y), radius, 0.8 + 0.4 * shade, rng.uniform(0.5, 1.2))
        ImageDraw.Draw(rims).circle((x, y), radius, 0, rng.random(), int(radius / 4) + 1)
    tiling = np.ix_(np.arange(shape[0]) % size, np.arange(shape[1]) % size)
    return np.asarray(concentration)[tiling], np.asarray(rims)[tiling]


def simulate_blood(image, white, rng):
    """Replace tissue with red cells. On any scanner, they absorb more blue than the slide's eosin does."""
    shape = image.shape[:2]
    tissue_density = rgb_to_density(np.median(image[::9, ::9], (0, 1)), white).clip(0.01)
    blue_to_green_ratio = np.clip(tissue_density[2] / tissue_density[1] + rng.uniform(0.12, 0.5), 0.68, 1.2)
    density = np.exp(rng.uniform(-0.9, 0.7)) * np.array([rng.uniform(0.06, 0.3), 1, blue_to_green_ratio])

    concentration, rims = draw_red_cells(shape, rng)
    if rng.random() < 0.15:  # Without cell shapes, so that the classifier also learns to use color alone.
        variation = rng.uniform(0.1, 0.8) * generate_noise(shape, rng.uniform(3, 12), rng)
        concentration = (0.9 + variation).clip(0, 1.3)
    rim_density = rims[..., None] * rng.choice([0, rng.uniform(0, 0.5)]) * np.array([1, 0.9, 0.4])
    rgb = (white * np.exp(-concentration[..., None] * density - rim_density)).astype(np.uint8)

    if rng.random() < 0.8:
        blob_size = rng.uniform(0.15, 0.8) * min(shape)
        max_area_fraction = 0.9
    else:
        blob_size = 50
        max_area_fraction = 0.2
    mask = generate_blob_mask(shape, blob_size, rng.uniform(0.1, max_area_fraction), rng)
    blurred = Image.fromarray(rgb).filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 1.5)))
    return Artifact(np.asarray(blurred), mask, FOREIGN_MATTER_CLASS)


#: Each is repeated in proportion to its probability.
SIMULATORS = (
    [simulate_fold] * 4
    + [simulate_ink] * 2
    + [simulate_dirt]
    + [simulate_pigment] * 4
    + [simulate_mucin] * 2
    + [simulate_blood] * 3
)


def add_random_artifact(image, white, rng):
    """Return a copy of `image` with one type of artifact, and the class labels (height, width) of its pixels."""
    simulate = rng.choice(SIMULATORS)
    rgb, mask, label = simulate(image, white, rng)
    noise = rng.uniform(0, 2.5) * rng.standard_normal((mask.sum(), 1))
    augmented = image.copy()
    augmented[mask] = (rgb[mask] + noise).clip(1, 255)
    return augmented, np.where(mask, label, TISSUE_CLASS).astype(np.int8)
