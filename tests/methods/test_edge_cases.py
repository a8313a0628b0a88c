"""Inputs that break other normalizers, under the default settings: first synthetic, then real."""

import numpy as np
import pytest
from helpers.colors import compute_delta_e, compute_median_lab, load_edge_case, load_rgb
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.color import rgb2lab

import wsinorm
from wsinorm.errors import StainMismatchError
from wsinorm.methods import compute_diagnostics
from wsinorm.methods.phantom import DEFAULT_BACKGROUND, draw_phantom

REFERENCE = wsinorm.fit(draw_phantom(384, seed=5).image)
SECTION = draw_phantom(640, [[0.58, 0.73, 0.36], [0.12, 0.93, 0.34]], (238, 234, 228), 0.8, seed=1)
IS_BACKGROUND = SECTION.densities.sum(2) == 0
DENSE_IMAGE_NAME = "TCGA-18-5592-01Z-00-DX1.jpg"
#: The fraction of red, green and blue light that each ink transmits.
INK_TRANSMITTANCES = {
    "green": (0.15, 0.55, 0.35),
    "blue": (0.15, 0.35, 0.75),
    "red": (0.85, 0.12, 0.15),
    "black": (0.12, 0.12, 0.14),
}
#: A fragment of the error message for each real input that is not H&E.
NON_HE_MESSAGES = {
    "hard/dab-1.jpg": "immunostain",
    "hard/dab-2.jpg": "immunostain",
    "hard/trichrome.jpg": "trichrome",
    "slides/ihc-jpeg2000-ycbcr.svs": "immunostain",
    "slides/fluorescence.ndpi": "dark-field",
}


def normalize(image):
    return wsinorm.normalize(image, REFERENCE)


def create_background(color, size=256, noise=1.5):
    return np.random.default_rng(0).normal(color, noise, (size, size, 3)).round().clip(0, 255).astype(np.uint8)


def add_stroke(image, name):
    """Return `image` with a stroke of ink, or a fold, over a tenth of its area, and the stroke's mask."""
    y, x = np.indices(image.shape[:2]) / np.reshape(image.shape[:2], (2, 1, 1))
    mask = np.abs(x - 0.3 - 0.3 * y) < 0.05
    transmittance = (image / 245) ** 2 if name == "fold" else INK_TRANSMITTANCES[name]
    return np.where(mask[..., None], (image * transmittance).clip(0, 255), image).astype(np.uint8), mask


def measure_stroke_effect(image, name):
    """Return the mean CIE76 between the clean tissue's results with the stroke, and with its area transparent."""
    inked, mask = add_stroke(image, name)
    alpha = np.where(mask, 0, 255).astype(np.uint8)
    expected = normalize(np.dstack([image, alpha]))
    is_clean_tissue = ~mask & (image.min(2) < 200)
    return compute_delta_e(normalize(inked), expected)[is_clean_tissue].mean()


@pytest.mark.parametrize("noise", [1.5, 0], ids=["noisy", "uniform"])
def test_background_only_image_is_balanced_and_flagged(noise):
    image = create_background((232, 226, 215), noise=noise)
    assert wsinorm.fit(image).flags == ("blank",)
    result = normalize(image)
    assert result.mean((0, 1)) == pytest.approx(DEFAULT_BACKGROUND, abs=1)
    assert result.std((0, 1)).max() <= 1.2 * image.std((0, 1)).max()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(0, 255)] * 3), st.sampled_from([1, 2, 7, 70]))
def test_uniform_image_stays_uniform_and_is_flagged(color, size):
    image = np.full((size, size, 3), color, np.uint8)
    assert "blank" in wsinorm.fit(image).flags
    assert np.ptp(normalize(image), axis=(0, 1)).max() == 0


@pytest.mark.parametrize("strength", [0.15, 0.3, 0.8])
def test_background_matches_reference_at_any_stain_strength(strength):
    image = draw_phantom(640, SECTION.stains, (238, 228, 215), strength, seed=1, noise=1.5).image
    background = normalize(image)[IS_BACKGROUND]
    assert background.mean(0) == pytest.approx(DEFAULT_BACKGROUND, abs=1.5)
    assert background.std(0).max() < 1.5 * image[IS_BACKGROUND].std(0).max()


def test_gray_dirt_stays_gray_and_is_excluded_from_fit():
    clean = np.pad(SECTION.image, ((0, 0), (0, 640), (0, 0)), "edge")
    dirty = clean.copy()
    dirty[:, 700:] = dirty[:, 700:] * (0.88 + 0.05 * np.sin(np.arange(640) / 9))[:, None, None]
    result = normalize(dirty)
    assert np.abs(rgb2lab(result[:, 700:])[..., 1:]).mean() < 2
    assert compute_delta_e(result, normalize(clean))[:, :640][~IS_BACKGROUND].mean() < 2


def test_small_tissue_fragment_is_flagged_and_background_is_preserved():
    image = create_background((238, 234, 228), 512, 1)
    image[:50, :50] = SECTION.image[300:350, 300:350]
    assert "little-tissue" in wsinorm.fit(image).flags
    assert compute_delta_e(normalize(image), np.uint8(DEFAULT_BACKGROUND))[60:].mean() < 1.5


def test_eosin_only_image_gains_no_hematoxylin():
    image = draw_phantom(512, SECTION.stains, strength=(0, 1.1)).image
    assert "one-stain" in wsinorm.fit(image).flags
    assert wsinorm.separate(normalize(image), REFERENCE)[..., 0].max() < 0.2


@pytest.mark.xfail(strict=True, reason="specks of dark purple pass for nuclei, and move pale tissue by 2.4")
def test_ink_too_small_to_mask_is_not_fitted_as_nuclei():
    pale = draw_phantom(640, SECTION.stains, strength=(0.4, 0.8), seed=1, noise=3).image
    inked = pale.copy()
    for y in range(120, 520, 60):
        inked[y : y + 18, 300:318] = (60, 30, 70)
    assert compute_delta_e(normalize(inked), normalize(pale))[:, :290][~IS_BACKGROUND[:, :290]].mean() < 2


def test_nearly_parallel_stains_are_flagged_and_give_plausible_colors():
    image = draw_phantom(512, [[0.50, 0.77, 0.40], [0.46, 0.80, 0.39]]).image
    assert "parallel-stains" in wsinorm.fit(image).flags
    _, a, b = rgb2lab(normalize(image)).transpose(2, 0, 1)
    assert a.min() > -5
    assert b.max() < 5
    assert np.hypot(a, b).max() < 70


@pytest.mark.parametrize("name", [*INK_TRANSMITTANCES, "fold"])
def test_stroke_is_flagged_and_does_not_change_clean_tissue(name):
    assert measure_stroke_effect(SECTION.image, name) < 2
    inked, _ = add_stroke(SECTION.image, name)
    assert "ink" in wsinorm.fit(inked).flags


@pytest.mark.parametrize("name", INK_TRANSMITTANCES)
def test_ink_keeps_chroma_and_stays_dark(name):
    inked, mask = add_stroke(SECTION.image, name)
    before = compute_median_lab(inked[mask])
    after = compute_median_lab(normalize(inked)[mask])
    assert np.linalg.norm(after[1:] - before[1:]) < 6 + 0.4 * np.linalg.norm(before[1:])
    assert after[0] < 40


@pytest.mark.parametrize("color", [(205, 50, 60), (110, 75, 40)], ids=["red cells", "pigment"])
def test_red_cells_and_pigment_stay_distinct(color):
    rows, columns = np.indices(IS_BACKGROUND.shape)
    is_disk = (np.hypot(rows % 50 - 25, columns % 50 - 25) < 5) & ~IS_BACKGROUND
    result = normalize(np.where(is_disk[..., None], color, SECTION.image).astype(np.uint8))
    distances = np.linalg.norm(rgb2lab(result[~is_disk]) - compute_median_lab(result[is_disk]), axis=1)
    assert np.quantile(distances, 0.001) > 20


def test_black_and_saturated_colors_do_not_overflow():
    values = np.arange(0, 256, 5, dtype=np.uint8)
    cube = np.stack(np.meshgrid(values, values, values), -1)
    for strength in (0.3, 2.5):
        result = wsinorm.normalize(cube, REFERENCE, draw_phantom(384, strength=strength).image).astype(int)
        assert max(np.abs(np.diff(result, axis=axis)).max() for axis in range(3)) < 160
        assert result[0, 0, 0].max() < 70
        assert result[-1, -1, -1].min() > 240


def test_immunostain_is_rejected_unless_stains_are_named():
    image = draw_phantom(384, "hdab").image
    with pytest.raises(StainMismatchError, match='stains="hdab"') as raised:
        normalize(image)
    assert raised.value.reason == "this looks like an immunostain, not H&E"
    assert wsinorm.normalize(image, REFERENCE, stains="he").shape == image.shape
    assert "not-he" in wsinorm.fit(image, stains="he").flags
    assert compute_delta_e(wsinorm.normalize(image, image, stains="hdab"), image).max() == 0


def test_diagnostics_report_gains_and_flag_clipped_gains():
    half_strength = compute_diagnostics(wsinorm.fit(draw_phantom(384, seed=5, strength=0.5).image), REFERENCE)
    assert half_strength["gains"] == pytest.approx([2, 2], rel=0.1)
    assert not half_strength["flags"]
    faded = compute_diagnostics(wsinorm.fit(draw_phantom(384, strength=0.15).image), REFERENCE)
    assert "gain-limited" in faded["flags"]


@pytest.mark.parametrize(("name", "message"), NON_HE_MESSAGES.items())
def test_real_non_he_stain_is_rejected(data, name, message):
    with pytest.raises(StainMismatchError, match=message):
        wsinorm.fit(data / name)


def test_real_dab_stays_brown_with_builtin_reference(data):
    image = load_edge_case(data, "dab-1")
    is_brown = rgb2lab(image)[..., 2] > 15
    assert (rgb2lab(wsinorm.normalize(image, stains="hdab"))[is_brown, 2] > 5).mean() > 0.9


@pytest.mark.slow
def test_real_he_is_not_rejected_or_flagged_blank_or_one_stain(data):
    patterns = ("*/images/*", "scanners/*/*", "protocols/*/*", "hard/*")
    paths = {path for pattern in patterns for path in data.glob(pattern)} - {data / name for name in NON_HE_MESSAGES}
    assert len(paths) > 280
    flagged = {path.stem for path in paths if {"blank", "one-stain"} & set(wsinorm.fit(load_rgb(path)).flags)}
    assert flagged == {"pen-only", "eosin-only"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("hard/mostly-glass.jpg", "little-tissue"),
        ("hard/eosin-only.jpg", "one-stain"),
        ("slides/frozen-jpeg2000.svs", "parallel-stains"),
        ("hard/green-pen.jpg", "ink"),
        ("hard/red-pen.jpg", "ink"),
        ("hard/blue-pen.jpg", "ink"),
        ("hard/pen-only.jpg", "ink"),
        ("hard/fold.jpg", "ink"),
        ("hard/coverslip.jpg", "ink"),
    ],
)
def test_real_edge_case_is_flagged(data, name, flag):
    assert flag in wsinorm.fit(data / name).flags


@pytest.mark.parametrize("name", ["mostly-glass", "fat", "pen-only", "coverslip", "red-pen", "blue-pen"])
def test_real_background_stays_neutral(data, name):
    image = load_edge_case(data, name)
    before = rgb2lab(image)
    is_background = (before[..., 0] > 88) & (np.hypot(before[..., 1], before[..., 2]) < 4)
    after = rgb2lab(normalize(image)[is_background])
    assert np.quantile(np.hypot(after[:, 1], after[:, 2]), 0.9) < 7


def test_real_eosin_does_not_turn_purple(data):
    result = normalize(load_edge_case(data, "eosin-only"))
    assert (result[..., 2] > result[..., 0]).mean() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", INK_TRANSMITTANCES)
def test_ink_on_real_tissue_does_not_change_clean_tissue(data, name):
    paths = [*data.glob("labs/images/*"), *data.glob("scanners/*/*")]
    assert max(measure_stroke_effect(load_rgb(path)[:700, :700], name) for path in paths) < 2


def test_blue_ink_on_dense_tissue_does_not_change_clean_tissue(data):
    assert measure_stroke_effect(load_rgb(data / "labs/images" / DENSE_IMAGE_NAME)[:700, :700], "blue") < 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pancreas-105mpx.tiff", "frozen-jpeg2000.svs", "breast-placeholder-mpp.tiff"])
def test_sampled_fit_of_real_slide_matches_full_fit(data, name):
    sampled_profile = wsinorm.fit(data / "slides" / name, survey="sample")
    full_profile = wsinorm.fit(data / "slides" / name, survey="all")
    colors = full_profile.palette.astype(np.uint8)
    result = wsinorm.normalize(colors, REFERENCE, sampled_profile)
    expected = wsinorm.normalize(colors, REFERENCE, full_profile)
    # Which 128 tiles are sampled moves the result by about 0.5, so a bound of 0.5 would fail by chance.
    assert compute_delta_e(result, expected).mean() < 1


def compute_hue_degrees(rgb):
    """Return the CIELAB hues (...), from -180 to 180, of `rgb` (..., 3). Red is near 30, and purple near -40."""
    _, a, b = np.moveaxis(rgb2lab(rgb), -1, 0)
    return np.degrees(np.arctan2(b, a))


@pytest.mark.parametrize("strength", [0.6, 1.5])
def test_tissue_that_is_mostly_blood_stays_red(strength):
    image = draw_phantom(512, strength=strength, seed=4, overlap=1, margin=0.04).image
    rows, columns = np.indices(image.shape[:2])
    distances = np.hypot(rows % 14 - 6.5, (columns + rows // 14 * 7) % 14 - 6.5)
    is_blood = (distances < 7) & (rows % 256 < 200) & (image.min(2) < 215)
    red_cells = 243 * np.exp(-(1.1 - distances[..., None] / 25) * np.array([0.3, 1.6, 1.25]))
    congested = np.where(is_blood[..., None], red_cells, image).astype(np.uint8)
    hue_shifts = compute_hue_degrees(wsinorm.normalize(congested)) - compute_hue_degrees(congested)
    assert abs(np.median(hue_shifts[is_blood])) < 15


def test_clipped_nuclei_get_one_color():
    phantom = draw_phantom(512, strength=(2, 1.2), seed=2, overlap=1, noise=2)
    # A scanner with a high black level clips red and green in the nuclei.
    image = np.rint((phantom.image - 30.0).clip(0) * 243 / 213).clip(0, 255).astype(np.uint8)
    is_clipped = phantom.nuclei & (image[..., :2].min(2) == 0)
    assert is_clipped.sum() > 0.5 * phantom.nuclei.sum()
    hues = compute_hue_degrees(wsinorm.normalize(image)[is_clipped])
    low, high = np.quantile(hues, [0.01, 0.99])
    assert -75 < low < high < -15  # Neither teal nor maroon.


@pytest.mark.parametrize("strength", [0.5, 1.4])
def test_red_pen_stays_red(strength):
    inked, mask = add_stroke(draw_phantom(512, strength=strength, overlap=1).image, "red")
    hue_shifts = compute_hue_degrees(wsinorm.normalize(inked)) - compute_hue_degrees(inked)
    assert np.quantile(np.abs(hue_shifts[mask]), 0.9) < 15


def test_strongly_yellow_background_is_balanced():
    yellowed = np.rint(SECTION.image * np.array([0.98, 0.93, 0.66])).astype(np.uint8)
    assert normalize(yellowed)[IS_BACKGROUND].mean(0) == pytest.approx(DEFAULT_BACKGROUND, abs=1.5)
    assert compute_delta_e(normalize(yellowed), normalize(SECTION.image)).mean() < 2.3


def test_section_with_very_weak_eosin_turns_pink_like_its_serial_section():
    weak, typical = (draw_phantom(384, strength=(0.7, eosin), seed=6, overlap=1, margin=0) for eosin in (0.1, 1))
    is_stroma = ~typical.nuclei & ~typical.epithelium
    colors = [compute_median_lab(wsinorm.normalize(section.image)[is_stroma]) for section in (weak, typical)]
    initial_colors = [compute_median_lab(section.image[is_stroma]) for section in (weak, typical)]
    assert np.linalg.norm(np.subtract(*colors)) < np.linalg.norm(np.subtract(*initial_colors)) / 3
