"""Dim and tinted backgrounds are found, tissue and dark fields are not background, and the estimate is continuous."""

import numpy as np
import pytest
from helpers.colors import load_rgb
from helpers.slides import create_tissue_image
from PIL import Image
from skimage.color import rgb2lab

import wsinorm
from wsinorm import WsinormError
from wsinorm.methods.identity import TYPICAL_WHITE
from wsinorm.methods.phantom import draw_phantom
from wsinorm.sampling.background import estimate_background

BACKGROUND = np.array([238, 234, 228])
MARGIN = 64
seeded = pytest.mark.parametrize("seed", range(3))


def apply_exposure(rgb, exposure):
    noise = np.random.default_rng(0).normal(0, 1, rgb.shape)
    return np.rint(rgb * exposure + noise).clip(0, 255).astype(np.uint8)


def create_section():
    rgb = np.full((384, 512, 3), BACKGROUND, np.uint8)
    rgb[MARGIN:, MARGIN:] = create_tissue_image(512 - MARGIN, 384 - MARGIN)
    return rgb


def find_background(rgb):
    thumbnail = np.asarray(Image.fromarray(rgb).reduce(4))
    return estimate_background(thumbnail, np.ones(thumbnail.shape[:2], bool))


@pytest.mark.parametrize("level", [155, 150, 149, 148, 147, 146, 145, 130, 100, 70])
def test_underexposed_image_normalizes_like_the_original(level):
    exposure = level / BACKGROUND.min()
    dim = apply_exposure(create_section(), exposure)
    assert wsinorm.fit(dim).white == pytest.approx(BACKGROUND * exposure, abs=1)
    output = wsinorm.normalize(dim)
    assert np.median(output[:MARGIN], (0, 1)) == pytest.approx(TYPICAL_WHITE, abs=2)
    color_differences = np.linalg.norm(rgb2lab(output) - rgb2lab(wsinorm.normalize(create_section())), axis=-1)
    assert color_differences.mean() < 4


def test_blank_dim_field_is_balanced_and_flagged():
    dim = apply_exposure(np.full((256, 256, 3), (128, 132, 124)), 1)
    assert "blank" in wsinorm.fit(dim).flags
    assert np.median(wsinorm.normalize(dim), (0, 1)) == pytest.approx(TYPICAL_WHITE, abs=2)


def test_black_padding_does_not_hide_a_dim_background():
    padded = np.pad(apply_exposure(create_section(), 0.55), ((0, 384), (0, 0), (0, 0)))
    assert find_background(padded)[0] == pytest.approx(BACKGROUND * 0.55, abs=1)


@pytest.mark.parametrize("color", [(130, 108, 132), (120, 70, 140), (70, 80, 130), (110, 75, 45)])
def test_flat_dark_stain_is_not_background(color):
    rgb = np.full((256, 256, 3), color, float)
    rgb[100:140] *= 0.5
    assert find_background(apply_exposure(rgb, 1)) == ((255, 255, 255), 0)


@pytest.mark.parametrize("exposure", [1, 0.6, 0.35])
def test_dense_tissue_has_no_background(exposure):
    dense = np.minimum(create_tissue_image(384, 384), (215, 160, 205))
    assert find_background(apply_exposure(dense, exposure)) == ((255, 255, 255), 0)


def test_gray_fill_around_dense_tissue_is_not_background():
    rgb = np.full((384, 384, 3), 110, np.uint8)
    rgb[128:256, 128:256] = np.minimum(create_tissue_image(128, 128), (215, 160, 205))
    assert find_background(rgb) == ((255, 255, 255), 0)


def create_dark_field(offset, color):
    rgb = np.full((384, 384, 3), offset, float)
    rows, columns = np.mgrid[:384, :384]
    rgb[(rows % 96 < 32) & (columns % 96 < 32)] = color
    return apply_exposure(rgb, 1)


@pytest.mark.parametrize(("offset", "color"), [(2, (20, 40, 200)), (30, (60, 220, 60))])
def test_dark_field_is_rejected(offset, color):
    with pytest.raises(WsinormError, match="dark-field"):
        wsinorm.fit(create_dark_field(offset, color))


@pytest.mark.parametrize(("offset", "color"), [(55, (55, 55, 200)), (8, (70, 70, 70))])
def test_gray_in_a_dark_field_is_not_background(offset, color):
    assert find_background(create_dark_field(offset, color)) == ((255, 255, 255), 0)


@pytest.mark.parametrize("level", [0, 15])
def test_black_field_without_signal_is_blank(level):
    assert "blank" in wsinorm.fit(apply_exposure(np.full((256, 256, 3), level), 1)).flags


@pytest.mark.parametrize("color", [(240, 228, 185), (238, 222, 150), (170, 160, 115)])
def test_yellow_background_is_balanced(color):
    image = apply_exposure(create_section(), np.divide(color, BACKGROUND))
    assert find_background(image)[0] == pytest.approx(color, abs=1)
    assert np.ptp(np.median(wsinorm.normalize(image)[:MARGIN], (0, 1))) < 5


@pytest.mark.parametrize("exposure", [0.95, 0.6, 0.4])
@pytest.mark.parametrize("fill_size", [30, 601])
def test_white_fill_does_not_hide_the_background(exposure, fill_size):
    dim = apply_exposure(create_section(), exposure)
    padded = np.pad(dim, ((fill_size, 0), (0, fill_size), (0, 0)), constant_values=255)
    assert find_background(padded)[0] == pytest.approx(BACKGROUND * exposure, abs=1)


def test_overexposed_background_is_white():
    color, fraction = find_background(apply_exposure(create_section(), 1.2))
    assert color == pytest.approx((255, 255, 255), abs=1)
    assert fraction > 0.25


def test_gray_stroke_on_white_is_not_background():
    rgb = np.full((384, 384, 3), 255, np.uint8)
    rgb[:, 100:140] = 70
    assert find_background(rgb)[0] == (255, 255, 255)


@pytest.mark.parametrize("name", ["archive/weak-eosin.png", "hard/pale.jpg", "hard/eosin-only.jpg"])
@pytest.mark.parametrize("exposure", [1, 0.7])
def test_real_pale_tissue_is_not_background(data, name, exposure):
    _, fraction = find_background(apply_exposure(load_rgb(data / name), exposure))
    assert fraction < 0.001


def draw_thumbnail(seed, margin):
    """Return the optical densities (56, 56, 3) of the thumbnail of a 224 px patch."""
    image = draw_phantom(224, background=(255, 255, 255), seed=seed, noise=0, margin=margin, overlap=1).image
    return -np.log(np.maximum(Image.fromarray(image).reduce(4), 1) / 255)


def assert_is_continuous(thumbnails, max_fraction_step):
    """Check the differences between the estimates for consecutive `thumbnails`, which are floats from 0 to 255."""
    noise = np.random.default_rng(0).normal(0, 0.6, thumbnails[0].shape)
    scanned = np.ones(noise.shape[:2], bool)
    images = [np.rint(thumbnail + noise).clip(0, 255).astype(np.uint8) for thumbnail in thumbnails]
    colors, fractions = zip(*(estimate_background(image, scanned) for image in images), strict=True)
    color_steps = np.linalg.norm(np.diff(rgb2lab(np.divide(colors, 255)), axis=0), axis=1)
    assert color_steps.max() < 2.3  # A just-noticeable difference.
    assert np.abs(np.diff(fractions)).max() < max_fraction_step


@seeded
@pytest.mark.parametrize(("margin", "strength"), [(0, 0.5), (0, 1), (0.12, 0.5), (0.12, 1.5)])
def test_estimate_is_continuous_in_exposure(seed, margin, strength):
    transmittance = np.exp(-strength * draw_thumbnail(seed, margin))
    thumbnails = [exposure * BACKGROUND * transmittance for exposure in np.arange(0.4, 1.2, 0.004)]
    assert_is_continuous(thumbnails, 0.05)


@seeded
@pytest.mark.parametrize("tint", [(1, 0.88, 0.35), (1, 0.8, 0.95), (0.65, 0.85, 1)], ids=["yellow", "pink", "blue"])
def test_estimate_is_continuous_in_tint(seed, tint):
    thumbnail = BACKGROUND * np.exp(-draw_thumbnail(seed, 0.12))
    assert_is_continuous([thumbnail * np.power(tint, power) for power in np.linspace(0, 1, 500)], 0.05)


@seeded
@pytest.mark.parametrize("margin", [0, 0.12])
def test_estimate_is_continuous_in_stain_strength(seed, margin):
    density = draw_thumbnail(seed, margin) + 0.1 * (margin == 0) * np.array([0.17, 0.9, 0.4])
    assert_is_continuous([BACKGROUND * np.exp(-strength * density) for strength in np.arange(0, 2, 0.005)], 0.1)


@seeded
@pytest.mark.parametrize("has_fluid", [False, True])
def test_estimate_is_continuous_in_background_area(seed, has_fluid):
    tissue = np.tile(np.minimum(BACKGROUND * np.exp(-draw_thumbnail(seed, 0)), (215, 160, 205)), (3, 3, 1))
    if has_fluid:
        tissue[-20:] = 0.9 * BACKGROUND
    indices = np.arange(tissue[..., 0].size).reshape(*tissue.shape[:2], 1)
    thumbnails = [np.where(indices < count, BACKGROUND, tissue) for count in [*range(0, 400, 5), *range(400, 2000, 20)]]
    assert_is_continuous(thumbnails, 0.01)
    assert find_background(thumbnails[-1].astype(np.uint8))[0] == pytest.approx(BACKGROUND, abs=1)
