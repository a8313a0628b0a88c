"""Pen and folds are masked and flagged. Unusual tissue and other stains are not."""

import numpy as np
import pytest
from helpers.colors import load_rgb
from PIL import Image

from wsinorm._utils.geometry import Size
from wsinorm.color.pixels import Pixels
from wsinorm.methods.phantom import draw_phantom
from wsinorm.sampling.tissue_mask import detect_tissue

SIZE = 512
STEP = 4
HE_STAINS = [[0.58, 0.73, 0.36], [0.12, 0.93, 0.34]]
ROWS, COLUMNS = np.indices((SIZE, SIZE))
INK_TRANSMITTANCES = {
    "green": (0.15, 0.55, 0.35),
    "blue": (0.15, 0.35, 0.75),
    "red": (0.85, 0.12, 0.15),
    "black": (0.12, 0.12, 0.14),
}
#: Typical colors of structures that differ from the tissue around them.
TISSUE_COLORS = {
    "blood": (165, 40, 65),
    "lymphoid": (85, 60, 140),
    "keratin": (225, 90, 140),
    "colloid": (230, 140, 185),
    "mucin": (185, 185, 215),
    "dab": (75, 45, 30),
}


def draw_section(seed, strength=1.0, stains=HE_STAINS, margin=0.12):
    return draw_phantom(SIZE, stains, strength=strength, seed=seed, margin=margin, overlap=1).image


def detect_masks(image):
    thumbnail = Image.fromarray(image.clip(0, 255).astype(np.uint8)).reduce(STEP)
    return detect_tissue(Pixels(np.array(thumbnail)), STEP, Size(image.shape[1], image.shape[0]))


def create_stroke(seed, half_width=24):
    """Return the mask (SIZE, SIZE) of a straight stroke through the center, at a random angle."""
    angle = np.random.default_rng(seed).uniform(0, np.pi)
    return np.abs((ROWS - SIZE / 2) * np.cos(angle) + (COLUMNS - SIZE / 2) * np.sin(angle)) < half_width


@pytest.mark.parametrize(("seed", "strength"), [(0, 0.5), (1, 1.0), (2, 1.5)])
@pytest.mark.parametrize("name", INK_TRANSMITTANCES)
def test_pen_is_masked_and_other_tissue_is_not(name, seed, strength):
    section = draw_section(seed, strength)
    stroke = create_stroke(seed)
    masks = detect_masks(np.where(stroke[..., None], section * INK_TRANSMITTANCES[name], section))
    assert masks.has_marks
    assert masks.ink[stroke[2::STEP, 2::STEP]].mean() > 0.95
    assert masks.ink[~create_stroke(seed, 48)[2::STEP, 2::STEP]].mean() < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_dark_fold_is_flagged(seed):
    section = draw_section(seed)
    folded = np.where(create_stroke(seed)[..., None], section * (section / 245) ** 2, section)
    assert detect_masks(folded).has_marks


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", TISSUE_COLORS)
def test_unusual_tissue_is_not_a_mark(name, seed):
    thickness = np.random.default_rng(seed).normal(1, 0.15, (SIZE // 8, SIZE // 8, 1)).repeat(8, 0).repeat(8, 1)
    structure = 245 * np.divide(TISSUE_COLORS[name], 245) ** thickness
    is_structure = np.hypot(ROWS - 230, COLUMNS - 270) < 110
    assert not detect_masks(np.where(is_structure[..., None], structure, draw_section(seed))).ink.any()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "stains",
    [HE_STAINS, "hdab", [[0.3, 0.8, 0.5], [0.85, 0.48, 0.2]], [[0.3, 0.8, 0.5], [0.9, 0.25, 0.35]]],
    ids=["he", "hdab", "aniline blue", "light green"],
)
def test_stain_is_not_a_mark(stains, seed):
    assert not detect_masks(draw_section(seed, 0.6 + 0.5 * seed, stains)).has_marks


def test_only_pen_over_tissue_covers_the_section():
    section = draw_section(0, margin=0)
    stroke = np.abs(COLUMNS - 256) < 48
    background = np.full_like(section, 244)
    over_tissue = np.where(stroke[..., None], section * INK_TRANSMITTANCES["green"], section)
    over_background = np.where(stroke[..., None], background * INK_TRANSMITTANCES["green"], background)
    # The mask has a margin of up to 16 pixels on each side.
    assert 96 / SIZE < detect_masks(np.hstack([over_tissue, background])).covered_fraction < 128 / SIZE
    masks = detect_masks(np.hstack([section, over_background]))
    assert masks.has_marks
    assert masks.covered_fraction == 0


@pytest.mark.parametrize("fill_value", [0, 2])
def test_black_fill_is_not_flagged(fill_value):
    masks = detect_masks(np.pad(draw_section(0), ((0, 256), (0, 0), (0, 0)), constant_values=fill_value))
    assert not masks.has_marks
    assert not masks.tissue[SIZE // STEP :].any()


@pytest.mark.parametrize("name", ["green-pen", "blue-pen", "red-pen", "pen-only", "fold", "coverslip"])
def test_real_mark_is_flagged(data, name):
    assert detect_masks(load_rgb(data / f"hard/{name}.jpg")).has_marks


@pytest.mark.parametrize("name", ["trichrome", "dab-1", "dab-2", "dark", "fat"])
def test_real_stain_is_not_flagged(data, name):
    assert not detect_masks(load_rgb(data / f"hard/{name}.jpg")).has_marks
