"""Simulated artifacts and scanners, and images that show no tissue.

Densities are float32 (3, height, width), and scanned images are uint8 (height, width, 3).
"""

import io

import numpy as np
from PIL import Image, ImageFilter
from recognizer_stains import apply_matrix, draw_blobs, draw_log_uniform, draw_noise

#: The optical densities of green, blue, red, black and gray marks, and of orange ones.
INK_DENSITIES = [(1.8, 0.6, 1), (1.9, 1.1, 0.3), (0.2, 2, 1.7), (2, 2, 1.9), (0.4, 0.4, 0.4), (0.1, 0.6, 1.8)]
#: Green, teal, blue and black.
MARGIN_INK_DENSITIES = [(1.8, 0.7, 1.3), (1.9, 0.6, 0.7), (1.9, 1.1, 0.3), (2, 2, 1.9)]
#: The optical densities of carbon, melanin, and hemosiderin or bile.
PIGMENT_DENSITIES = [(2.5, 2.5, 2.5), (0.9, 1.3, 1.6), (0.4, 0.8, 1.5)]


def tint_map(rng, values, density):
    """Return the density image of the map `values` in a random variant of the color `density` (3,)."""
    color = np.array(density) * np.exp(rng.normal(0, 0.12, 3))
    return color.astype(np.float32)[:, None, None] * values


def draw_stripe(rng, shape, max_width):
    """Return a soft mask of a stripe whose width is at most the fraction `max_width` of the image."""
    angle = rng.uniform(0, np.pi) if rng.random() < 0.7 else rng.integers(2) * np.pi / 2
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    distances = (rows - shape[0] / 2) * np.cos(angle) + (columns - shape[1] / 2) * np.sin(angle)
    distances = distances.astype(np.float32) + rng.uniform(-0.4, 0.4) * min(shape)
    if rng.random() < 0.5:
        distances += rng.uniform(0, 15) * draw_noise(rng, shape, 96)
    half_width = draw_log_uniform(rng, 1, max_width * min(shape) / 2 + 1)
    return np.clip((half_width - np.abs(distances)) / draw_log_uniform(rng, 0.5, half_width) + 0.5, 0, 1)


def draw_ink(rng, shape, max_width):
    """Return the density of a pen stroke or a coverslip's edge."""
    variation = 1 + rng.choice([0, 0.1, 0.25]).item() * draw_noise(rng, shape, rng.choice([6, 24, 96]))
    concentration = draw_stripe(rng, shape, max_width) * variation * draw_log_uniform(rng, 0.3, 1.8)
    if rng.random() < 0.2:
        concentration *= draw_blobs(rng, shape, rng.choice([12, 48]), -0.7)
    return tint_map(rng, concentration, rng.choice(INK_DENSITIES, p=(0.2, 0.2, 0.15, 0.3, 0.12, 0.03)))


def add_artifact(rng, density, is_he):
    """Return `density` with a pen stroke, a fold or holes, or if `is_he` possibly pigment, margin ink or blood."""
    shape = density.shape[1:]
    match rng.integers(9 if is_he else 5):
        case 0 | 1:
            return density + draw_ink(rng, shape, 0.6)
        case 2:
            return density + np.roll(density, (37, 59), (1, 2)) * draw_stripe(rng, shape, 0.4) * rng.uniform(1, 2)
        case 3:  # The ice crystals of a frozen section.
            return density * (1 - draw_blobs(rng, shape, rng.choice([6, 12, 24]), rng.uniform(0, 1)))
        case 4:
            mask = draw_blobs(rng, shape, 96, rng.uniform(-0.5, 1))
            return density * mask if mask.mean() > 0.03 else density
        case 5:
            granules = draw_blobs(rng, shape, rng.choice([3, 6, 12]), rng.uniform(0.3, 1.5))
            granules = granules * draw_blobs(rng, shape, 48, rng.uniform(-0.5, 1)) * np.minimum(2 * density[1], 1)
            return density + tint_map(rng, granules * rng.uniform(0.5, 1.3), rng.choice(PIGMENT_DENSITIES))
        case 6 | 7:  # Margin ink soaks into the tissue, so it has the tissue's texture.
            mask = draw_blobs(rng, shape, 96, rng.uniform(0, 1)) if rng.random() < 0.5 else draw_stripe(rng, shape, 1)
            texture = np.minimum(density[1] / (density[1].mean() + 0.1), 2) * draw_log_uniform(rng, 0.2, 1.2)
            ink = tint_map(rng, mask * texture, rng.choice(MARGIN_INK_DENSITIES))
            return density * (1 - rng.uniform(0, 0.4) * mask) + ink
        case _:
            mask = draw_blobs(rng, shape, rng.choice([12, 48, 96]), rng.uniform(-1, 1))
            red_cells = np.clip(0.9 + 0.35 * draw_noise(rng, shape, rng.choice([4, 6, 12])), 0, 1.2)
            color = np.array([rng.uniform(0.08, 0.35), 1, rng.uniform(0.55, 1)]) * draw_log_uniform(rng, 0.6, 2.2)
            return density * (1 - mask) + tint_map(rng, mask * red_cells, color)


def draw_blank_field(rng, shape):
    """Return the density of a field without tissue, with any of ink, dust and a uniform color."""
    density = np.zeros((3, *shape), np.float32)
    for _ in range(rng.choice(3, p=(0.2, 0.6, 0.2))):
        density += draw_ink(rng, shape, rng.choice([0.1, 1]))
    if rng.random() < 0.2:  # A hair, a crack or dried mounting medium, which is as brown as DAB.
        density += tint_map(rng, draw_stripe(rng, shape, 0.4) * draw_log_uniform(rng, 0.3, 2.5), (0.9, 1.1, 1.35))
    if rng.random() < 0.3:
        dust = draw_blobs(rng, shape, rng.choice([6, 12, 48]), rng.uniform(1, 3))
        density += dust * draw_log_uniform(rng, 0.1, 2.5)
    if not density.any() or rng.random() < 0.1:
        density += (rng.uniform(0, 1, (3, 1, 1)) * draw_log_uniform(rng, 0.1, 3) + rng.choice([0, 0, 0, 3])).astype("f")
    return density


def draw_abstract_image(rng, shape):
    """Return noise, gradients or blocks of random colors: an image that is no evidence for any stain."""
    low = rng.uniform(0, 200, (3, 1, 1)) * rng.integers(2)
    high = 255 - (255 - low) * rng.uniform(0, 0.6, (3, 1, 1)) * rng.integers(2)
    match rng.integers(4):
        case 0 | 1:
            values = rng.random((3, *shape), np.float32)
        case 2:
            rows, columns = np.indices(shape)
            slopes = rng.uniform(-1, 1, (2, 3, 1, 1)) * draw_log_uniform(rng, 0.002, 0.1)
            values = (slopes[0] * rows + slopes[1] * columns + rng.random((3, 1, 1))) % 1
        case _:
            block_size = rng.integers(2, 64)
            blocks = rng.random((3, shape[0] // block_size + 1, shape[1] // block_size + 1))
            values = blocks.repeat(block_size, 1).repeat(block_size, 2)[:, : shape[0], : shape[1]]
    return np.ascontiguousarray((low + (high - low) * values).astype(np.uint8).transpose(1, 2, 0))


def draw_background_color(rng):
    """Return the 8-bit color (3,) of a scanner's background, which may be tinted or underexposed."""
    level = rng.uniform(225, 258) if rng.random() < 0.92 else rng.uniform(90, 225)
    tint = rng.normal(0, rng.choice([0.008, 0.025, 0.07], p=(0.6, 0.33, 0.07)), 3)
    return level * np.exp(tint - tint.max())


def scan_density(rng, density, variation):
    """Return the image of a random scanner. `variation`, from 0 to 1, scales the changes of color."""
    saturation = np.exp(variation * rng.normal(0, 0.2))
    crosstalk = variation * rng.normal(0, 0.04, (3, 3))
    mixing = saturation * np.eye(3) + (1 - saturation) / 3 + crosstalk - crosstalk.mean(1, keepdims=True)
    transmittance = np.exp(apply_matrix(-mixing, density))
    # A negative flare is a raised black level, which clips the darkest colors.
    flare = variation * rng.uniform(-0.08, 0.08)
    contrast = variation * rng.uniform(-0.3, 0.3)
    transmittance *= 1 + contrast * (1 - np.minimum(transmittance, 1))
    white = draw_background_color(rng).astype(np.float32)[:, None, None]
    return digitize_image(rng, white * (1 - flare) * transmittance + white * flare)


def digitize_image(rng, intensity):
    """Return the image of `intensity` (3, height, width), with random noise, blur, compression and black padding."""
    shape = intensity.shape[1:]
    if rng.random() < 0.6:
        noise = np.array([draw_noise(rng, shape, 1) for _ in range(3)])
        intensity = intensity + rng.uniform(0.3, 3) * noise
    planes = (intensity + 0.5).clip(0, 255).astype(np.uint8)
    image = Image.merge("RGB", [Image.fromarray(plane) for plane in planes])
    if rng.random() < 0.15:
        image = image.filter(ImageFilter.BoxBlur(draw_log_uniform(rng, 0.5, 3)))
    elif rng.random() < 0.1:
        image = image.filter(ImageFilter.SHARPEN)
    if rng.random() < 0.4:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=int(rng.integers(30, 95)))
        image = Image.open(buffer)
    rgb = np.array(image)
    if rng.random() < 0.05:
        rgb[: int(rng.uniform(0.1, 0.7) * shape[0])] = rng.choice([0, 0, 255, 128])
    return rgb
