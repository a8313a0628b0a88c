"""DAB's strength is the measurement of an immunostain, so only a control slide may change it."""

import numpy as np
import pytest
from helpers.colors import load_edge_case
from helpers.slides import run_cli, write_slide
from PIL import Image
from skimage.color import rgb2lab

import wsinorm
from wsinorm import WsinormError
from wsinorm.errors import StainMismatchError
from wsinorm.methods.phantom import draw_phantom

REFERENCE = draw_phantom(384, "hdab", strength=(0.6, 1.8), seed=5)
SOURCE_STAINS = [[0.66, 0.68, 0.33], [0.26, 0.56, 0.79]]
HEMATOXYLIN = 0
DAB = 1


def draw_section(dab_strength, seed=1):
    return draw_phantom(384, SOURCE_STAINS, (238, 236, 230), (0.9, dab_strength), seed)


def measure_gain(result, section, stain):
    """Return the stain's density in `result` relative to its true density in `section`, where that is high."""
    densities = -np.log(np.maximum(result, 1) / REFERENCE.background) @ np.linalg.pinv(REFERENCE.stains)
    is_dense = section.densities[..., stain] > section.densities[..., stain].max() / 2
    return np.median(densities[is_dense, stain] / section.densities[is_dense, stain])


def compute_pink_fraction(image):
    _, a, b = rgb2lab(image).transpose(2, 0, 1)
    return np.mean((a > 15) & (a > -1.2 * b))


@pytest.mark.parametrize("method", ["rfcc", "macenko"])
@pytest.mark.parametrize("dab_strength", [0.5, 1, 2.2])
def test_dab_keeps_strength_and_counterstain_matches_reference(dab_strength, method):
    section = draw_section(dab_strength)
    result = wsinorm.normalize(section.image, REFERENCE.image, method=method, stains="hdab")
    assert measure_gain(result, section, DAB) == pytest.approx(1, abs=0.1)
    assert measure_gain(result, section, HEMATOXYLIN) == pytest.approx(0.6 / 0.9, abs=0.1)


def test_dab_given_as_vector_keeps_strength():
    section = draw_section(0.6)
    result = wsinorm.normalize(section.image, REFERENCE.image, stains=REFERENCE.stains)
    assert measure_gain(result, section, DAB) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dab_strength", [0.4, 1.0])
def test_control_applies_same_gain_to_whole_batch(dab_strength):
    section = draw_section(dab_strength)
    control = draw_section(1.2, seed=5)
    result = wsinorm.normalize(section.image, REFERENCE.image, stains="hdab", control=control.image)
    assert measure_gain(result, section, DAB) == pytest.approx(1.8 / 1.2, rel=0.1)


@pytest.mark.slow
def test_every_interface_accepts_control_and_never_overwrites_it(tmp_path):
    section = draw_section(0.7).image
    control = draw_section(1.2, seed=5).image
    slide_path = write_slide(tmp_path / "a.tiff", section)
    reference_path = write_slide(tmp_path / "ref.tiff", REFERENCE.image)
    control_path = tmp_path / "control.png"
    Image.fromarray(control).save(control_path)
    wsinorm.fit(control, stains="hdab").save(tmp_path / "control.json")
    expected = wsinorm.normalize(section, reference_path, stains="hdab", control=control)
    assert not np.array_equal(expected, wsinorm.normalize(section, reference_path, stains="hdab"))

    command = ["normalize", slide_path, "--reference", reference_path, "--stains", "hdab"]
    assert run_cli(*command, "-o", tmp_path / "a.png", "--control", control_path).returncode == 0
    assert np.array_equal(Image.open(tmp_path / "a.png"), expected)
    wsinorm.normalize_slide(slide_path, tmp_path / "b.png", reference_path, control=tmp_path / "control.json")
    assert np.array_equal(Image.open(tmp_path / "b.png"), expected)
    with wsinorm.open(slide_path, reference_path, stains="hdab", control=control_path) as slide:
        assert np.array_equal(slide.read_array((0, 0), 0, (384, 384)), expected)

    assert "exists already" in run_cli(*command, "-o", tmp_path / "a.png").stderr
    assert run_cli(*command, "-o", control_path, "--control", control_path, "--overwrite").returncode == 1
    assert np.array_equal(Image.open(control_path), control)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"control": draw_section(0).image}, "control shows no DAB"),
        ({"control": np.full((99, 99, 3), 240, np.uint8)}, "control shows no DAB"),
        ({"control": draw_section(0.35).image}, "at most a factor of 4"),
        ({"control": draw_section(1).image, "method": "macenko", "compatible": True}, "cannot take a control"),
        ({"control": draw_section(1).image, "stains": "he"}, 'stains="hdab"'),
    ],
)
def test_unusable_control_is_rejected(options, message):
    options = {"stains": "hdab"} | options
    with pytest.raises(WsinormError, match=message):
        wsinorm.normalize(draw_section(1).image, REFERENCE.image, **options)


@pytest.mark.parametrize("control", [None, draw_section(1.2).image], ids=["without control", "with control"])
def test_negative_slide_gains_no_dab(control):
    result = wsinorm.normalize(draw_section(0).image, REFERENCE.image, stains="hdab", control=control).astype(int)
    assert (result[..., 0] - result[..., 2]).max() < 12


def test_negative_slide_fitted_as_he_gains_no_eosin():
    image = draw_section(0).image
    assert "one-stain" in wsinorm.fit(image).flags
    assert compute_pink_fraction(wsinorm.normalize(image)) < 0.01


def test_real_weak_immunostain_patches_are_accepted_or_rejected_as_hdab(data):
    """Without DAB, this counterstain has the colors of H&E with very weak eosin, which must be accepted."""
    image = load_edge_case(data, "dab-2")
    accepted_count = 0
    for row, column in np.ndindex(9, 8):
        patch = image[80 * row : 80 * row + 200, 80 * column : 80 * column + 200]
        try:
            wsinorm.fit(patch)
        except StainMismatchError as error:
            assert 'stains="hdab"' in str(error)
        else:
            accepted_count += 1
    assert 0 < accepted_count < 72
