"""Blood, pigment, mucin, folds and unusual backgrounds do not bias the default method, and keep their colors."""

import numpy as np
import openslide
import pytest
from helpers.colors import compute_delta_e, compute_median_lab, load_rgb
from scipy import ndimage

import wsinorm
from wsinorm.errors import StainMismatchError
from wsinorm.methods.phantom import draw_phantom

SECTION = draw_phantom(560, [[0.58, 0.73, 0.36], [0.12, 0.93, 0.34]], strength=(0.75, 0.9), seed=2, overlap=1).image
ROWS, COLUMNS = np.indices(SECTION.shape[:2])


def generate_smooth_noise(sigma):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=ROWS.shape), sigma)
    return noise / noise.std()


def draw_blood(image):
    is_in_cell = np.hypot(ROWS % 15 - 7, (COLUMNS + ROWS // 15 * 7) % 15 - 7) < 7
    density = ndimage.gaussian_filter(np.float64(is_in_cell), 1) * (1 + 0.1 * generate_smooth_noise(5))
    return 243 * np.exp(-density[..., None] * [0.2, 1.4, 1.1]), ROWS < 220


def draw_mucin(image):
    density = 1 + 0.15 * generate_smooth_noise((7, 2))
    return 243 * np.exp(-density[..., None] * [0.2, 0.19, 0.08]), ROWS < 300


#: Each function takes an image, and returns the artifact's colors and its mask.
ARTIFACTS = {
    "blood": draw_blood,
    "carbon": lambda image: (image * 0.08, generate_smooth_noise(4) > 1.2),
    "melanin": lambda image: (image * [0.48, 0.33, 0.2], generate_smooth_noise(4) > 1.2),
    "hemosiderin": lambda image: (image * [0.72, 0.52, 0.22], generate_smooth_noise(3) > 1.2),
    "mucin": draw_mucin,
    "fold": lambda image: (image * (np.roll(image, 70, 0) / 245), np.abs(ROWS + COLUMNS - 560) < 40),
}


def add_artifact(image, name):
    """Return `image` with the artifact, and the artifact's mask."""
    colors, mask = ARTIFACTS[name](image)
    return np.where(mask[..., None], colors.round().clip(0, 255), image).astype(np.uint8), mask


def measure_artifact_effect(image, name):
    """Return the mean CIE76 by which the artifact changes the normalized tissue outside it."""
    altered, mask = add_artifact(image, name)
    is_clean_tissue = ~ndimage.binary_dilation(mask, iterations=3) & (image.min(2) < 215)
    return compute_delta_e(wsinorm.normalize(altered), wsinorm.normalize(image))[is_clean_tissue].mean()


@pytest.mark.parametrize("name", ARTIFACTS)
def test_artifact_is_flagged_and_does_not_change_other_tissue(name):
    assert measure_artifact_effect(SECTION, name) < 2.3  # A just-noticeable difference.
    altered, _ = add_artifact(SECTION, name)
    if (
        name != "fold"
    ):  # A fold of two layers is excluded from the fit, but is too pale for the mask that sets the flag.
        assert ("ink" if name == "carbon" else "foreign-matter") in wsinorm.fit(altered).flags
    assert wsinorm.fit(SECTION).flags == ()


@pytest.mark.slow
@pytest.mark.parametrize("name", ARTIFACTS)
def test_artifact_on_real_tissue_does_not_change_other_tissue(data, name):
    paths = sorted(data.glob("labs/images/*"))[1::2]
    effects = [measure_artifact_effect(load_rgb(path)[-560:, -560:], name) for path in paths]
    assert np.median(effects) < 2.3
    assert max(effects) < 5


@pytest.mark.parametrize("reference", ["light", "default", "dark"])
@pytest.mark.parametrize("name", ["blood", "carbon", "melanin", "hemosiderin"])
def test_blood_and_pigment_keep_similar_colors(name, reference):
    altered, mask = add_artifact(SECTION, name)
    before = compute_median_lab(altered[mask])
    after = compute_median_lab(wsinorm.normalize(altered, reference)[mask])
    assert abs(after[0] - before[0]) < 12
    assert np.linalg.norm(after[1:] - before[1:]) < 5 + 0.3 * np.linalg.norm(before[1:])


def compute_corner_color(image):
    """Return the mean RGB of the top left corner, which is background in SECTION."""
    return image[:20, :20].mean((0, 1))


def test_background_stays_neutral_when_reference_has_none():
    reference = draw_phantom(384, seed=5, margin=0, overlap=1).image * [0.97, 0.85, 0.92]
    assert np.ptp(compute_corner_color(wsinorm.normalize(SECTION, reference.astype(np.uint8)))) < 10


@pytest.mark.slow
def test_background_stays_neutral_with_every_real_reference(data):
    backgrounds = [compute_corner_color(wsinorm.normalize(SECTION, path)) for path in data.glob("labs/images/*")]
    assert np.ptp(backgrounds, axis=1).max() < 16


@pytest.mark.parametrize("fill_value", [0, 128, 200, 255])
@pytest.mark.parametrize(
    "illumination", [(1, 1, 1), (0.82, 0.82, 0.82), (0.97, 0.94, 0.82)], ids=["bright", "dim", "yellow"]
)
def test_constant_padding_does_not_change_result(fill_value, illumination):
    scan = (SECTION * np.array(illumination)).astype(np.uint8)
    padded = np.pad(scan, ((0, 500), (0, 600), (0, 0)), constant_values=fill_value)
    assert compute_delta_e(wsinorm.normalize(padded)[:560, :560], wsinorm.normalize(scan)).mean() < 1


def test_gray_padding_stays_gray():
    padded = np.pad(SECTION, ((0, 300), (0, 0), (0, 0)), constant_values=128)
    assert np.ptp(wsinorm.normalize(padded)[-1, -1]) < 4


def test_bgr_image_is_rejected_or_flagged_if_declared_he():
    bgr = SECTION[..., ::-1]
    with pytest.raises(StainMismatchError, match="BGR"):
        wsinorm.normalize(bgr)
    assert "not-he" in wsinorm.fit(bgr, stains="he").flags


@pytest.mark.slow
def test_real_bgr_images_are_rejected(data):
    for path in data.glob("labs/images/*"):
        with pytest.raises(StainMismatchError, match="BGR"):
            wsinorm.fit(load_rgb(path)[..., ::-1])


@pytest.mark.slow
def test_real_he_patches_are_never_rejected(data):
    with openslide.OpenSlide(data / "slides/skin-jpeg.svs") as slide:
        inked = np.array(slide.get_thumbnail(slide.dimensions))
    patch_count = 0
    for image in (inked, load_rgb(data / "mosaics/faded.jpg"), load_rgb(data / "hard/coverslip.jpg")):
        for y in range(0, image.shape[0] - 240, 240):
            for x in range(0, image.shape[1] - 240, 240):
                wsinorm.fit(image[y : y + 240, x : x + 240])
                patch_count += 1
    assert patch_count > 150
