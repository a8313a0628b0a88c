"""With DAB or PAS, the counterstain is matched and the signal stays as other tools measure it."""

import json
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers.colors import compute_delta_e
from PIL import Image
from skimage.color import hdx_from_rgb, hed_from_rgb, hpx_from_rgb

import wsinorm
from wsinorm.errors import ProfileError, ProfileMismatchError, WsinormWarning
from wsinorm.methods import METHODS, create_color_function, get_builtin_reference, pool_profiles
from wsinorm.methods.phantom import draw_phantom
from wsinorm.methods.settings import FitSettings

STORED_DIRECTORY = Path(__file__).parents[1] / "data/0.2.0"
WHITE = np.full(3, 243.0)
#: As scanners record them, which is several degrees from the published vectors.
SCANNED_STAINS = {
    "hdab": [[0.71, 0.63, 0.31], [0.38, 0.58, 0.72]],
    "pas": [[0.60, 0.70, 0.39], [0.33, 0.89, 0.32]],
    "hed": [[0.62, 0.72, 0.31], [0.17, 0.90, 0.40], [0.30, 0.55, 0.78]],
}
#: scikit-image's unmixing vectors. QuPath's H-DAB vectors equal those of `hdx_from_rgb` to two decimals.
SIGNAL_VECTORS = {"hdab": hdx_from_rgb[:, 1], "pas": hpx_from_rgb[:, 1], "hed": hed_from_rgb[:, 2]}
HEMATOXYLIN_VECTORS = {"hdab": hdx_from_rgb[:, 0], "pas": hpx_from_rgb[:, 0]}
NORMALIZING_METHODS = [method for method in METHODS if method != "none"]


def draw_section(stains, hematoxylin=0.5, signal=1.0, white=WHITE, size=192, **options):
    strength = (hematoxylin, 1.0, signal) if stains == "hed" else (hematoxylin, signal)
    return draw_phantom(size, SCANNED_STAINS[stains], white, strength, **options)


def unmix(image, vector, white=WHITE):
    return -np.log(np.maximum(image, 1) / white) @ vector


def normalize_quietly(image, stains):
    """Normalize to the built-in reference. A section that fades out is flagged, which these tests do not examine."""
    with warnings.catch_warnings(action="ignore", category=WsinormWarning):
        return wsinorm.normalize(image, stains=stains)


@pytest.mark.parametrize("stains", ["hdab", "pas"])
@pytest.mark.parametrize("method", NORMALIZING_METHODS)
def test_every_method_preserves_signal_and_matches_counterstain(method, stains):
    source = draw_section(stains, 0.4, 0.8, white=(232, 226, 215), seed=1)
    target = draw_section(stains, 0.8, 2.0, seed=2)
    result = wsinorm.normalize(source.image, target.image, method=method, stains=stains)
    change = unmix(result, SIGNAL_VECTORS[stains]) - unmix(source.image, SIGNAL_VECTORS[stains], source.background)
    assert np.abs(change).mean() < 0.005
    strength = np.median(unmix(result[source.nuclei], HEMATOXYLIN_VECTORS[stains]))
    expected = np.median(unmix(target.image[target.nuclei], HEMATOXYLIN_VECTORS[stains]))
    assert strength == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("stains", SIGNAL_VECTORS)
@pytest.mark.parametrize(("source_strength", "target_strength"), [(0.3, 1.1), (1.1, 0.3)])
def test_no_color_changes_its_signal(stains, source_strength, target_strength):
    """The colors include those that a gain would push to 0 or beyond white."""
    source, target = (
        wsinorm.fit(draw_section(stains, strength).image, stains=stains).updated(white=WHITE)
        for strength in (source_strength, target_strength)
    )
    colors = np.random.default_rng(0).integers(0, 244, (50_000, 3), np.uint8)
    result = create_color_function(source, target)(colors)
    vector = SIGNAL_VECTORS[stains]
    rounding_error = 0.6 / np.maximum(result, 1) @ np.abs(vector)
    # The published vectors of hematoxylin differ in the third decimal, which leaks under 1% of its change.
    vector_error = 0.01 * np.abs(unmix(result, np.eye(3)) - unmix(colors, np.eye(3))).max(1)
    assert (np.abs(unmix(result, vector) - unmix(colors, vector)) <= rounding_error + vector_error).all()
    assert (result != colors).any(1).mean() > 0.1


@pytest.mark.parametrize("hematoxylin", [0.2, 1.1])
def test_dab_under_rgb2hed_is_preserved(hematoxylin):
    image = draw_section("hdab", hematoxylin, overlap=0.5).image
    before, after = (unmix(rgb, hed_from_rgb[:, 2], 255) for rgb in (image, wsinorm.normalize(image, stains="hdab")))
    is_positive = before > 0.2 * np.log(10)
    assert np.abs(after - before)[is_positive].mean() < 0.01
    assert np.mean(after > 0.2 * np.log(10)) == pytest.approx(is_positive.mean(), rel=0.02)


def test_weakened_nuclei_keep_their_hue():
    section = draw_section("hdab", 1.1, 0, size=320, noise=0)
    expected = draw_section("hdab", 0.45, 0, size=320, noise=0).image
    result = wsinorm.normalize(section.image, expected, stains="hdab")
    assert np.median(compute_delta_e(result, expected)[section.nuclei]) < 5


@pytest.mark.parametrize("hematoxylin", [0.15, 1.2])
def test_gray_cytoplasm_and_pure_signal_gain_no_tint(hematoxylin):
    source = wsinorm.fit(draw_section("hdab", hematoxylin).image, stains="hdab").updated(white=WHITE)
    directions = np.array([[1, 1, 1], SCANNED_STAINS["hdab"][1]])
    densities = (np.linspace(0, 2, 21)[:, None, None] * directions).reshape(-1, 3)
    colors = np.rint(WHITE * np.exp(-densities)).astype(np.uint8)
    assert np.abs(wsinorm.normalize(colors, source=source).astype(int) - colors).max() <= 1


def test_digested_section_stays_pas_negative_under_positive_reference():
    section = draw_section("pas", signal=0.15)
    result = wsinorm.normalize(section.image, draw_section("pas", 1.0, 2.5).image, stains="pas")
    assert np.quantile(unmix(result, SIGNAL_VECTORS["pas"]), 0.999) < 0.15


def test_control_scales_pas():
    section = draw_section("pas", signal=0.9, seed=1)
    target, control = (draw_section("pas", signal=signal).image for signal in (2.4, 1.6))
    result = wsinorm.normalize(section.image, target, stains="pas", control=control)
    before, after = (unmix(image, SIGNAL_VECTORS["pas"]) for image in (section.image, result))
    assert np.median(after[before > 0.2] / before[before > 0.2]) == pytest.approx(2.4 / 1.6, rel=0.05)


def test_negative_pas_control_is_rejected():
    with pytest.raises(ProfileError, match="control shows no PAS"):
        wsinorm.normalize(draw_section("pas").image, stains="pas", control=draw_section("pas", signal=0).image)


def test_counted_stains_match_brown_stain_unless_control_is_given():
    section = draw_section("hdab", 0.8, 0.8)
    target = draw_section("hdab", 0.8, 1.6).image
    assert compute_delta_e(wsinorm.normalize(section.image, target, stains=2), target).mean() < 1.5
    controlled = wsinorm.normalize(section.image, target, stains=2, control=target)
    assert compute_delta_e(controlled, section.image).mean() < 1.5


def test_signal_stain_rejects_reference_with_counted_stains():
    image = draw_section("hdab").image
    with pytest.raises(ProfileMismatchError, match="stain 1"):
        create_color_function(wsinorm.fit(image, stains="hdab"), wsinorm.fit(image, stains=2))


@pytest.mark.parametrize("stains", ["hdab", "pas"])
def test_negative_slide_has_no_flag_and_missing_counterstain_is_flagged_and_unchanged(stains):
    assert wsinorm.fit(draw_section(stains, signal=0, size=320).image, stains=stains).flags == ()
    image = draw_section(stains, hematoxylin=0).image
    with pytest.warns(WsinormWarning, match="missing-stain"):
        result = wsinorm.normalize(image, stains=stains)
    assert np.abs(result.astype(int) - image).max() <= 1


@pytest.mark.parametrize("stains", ["hdab", "pas"])
@pytest.mark.parametrize("varied", ["hematoxylin", "signal", "both"])
def test_output_is_continuous_in_stain_strength(stains, varied):
    section = draw_section(stains, 1, 1, size=128, seed=3, overlap=0.3)
    results = []
    # The steps are smallest where a stain disappears.
    for strength in np.linspace(0, 1, 61) ** 2:
        strengths = {"hematoxylin": (strength, 0.6), "signal": (0.25, strength), "both": (strength, strength)}[varied]
        image = np.rint(WHITE * np.exp(-(section.densities * strengths) @ section.stains)).astype(np.uint8)
        results.append(normalize_quietly(image, stains))
    assert max(compute_delta_e(*pair).mean() for pair in pairwise(results)) < 2


@pytest.mark.parametrize("stains", ["hdab", "pas", "other"])
def test_output_is_independent_of_exposure(stains):
    image = draw_section("hdab" if stains == "other" else stains, 0.3, size=128).image
    expected = normalize_quietly(image, stains)
    for exposure in np.linspace(0.45, 1.03, 30):
        exposed = np.rint(image * exposure).clip(0, 255).astype(np.uint8)
        assert compute_delta_e(normalize_quietly(exposed, stains), expected).mean() < 1.5


@pytest.mark.parametrize("stains", ["hdab", "pas", "other"])
def test_output_is_continuous_in_amount_of_background(stains):
    white = np.array([234, 231, 226])
    section = draw_section("hdab" if stains == "other" else stains, 0.3, white=white, size=256, margin=0)
    # A uniform layer of the second stain leaves no background in the lumens.
    tissue = np.rint(section.image * np.exp(-0.3 * section.stains[1])).astype(np.uint8)
    results = []
    for gap_size in range(0, 64, 2):
        image = tissue.copy()
        image[:gap_size, :gap_size] = white
        results.append(normalize_quietly(image, stains)[64:])
    assert max(compute_delta_e(*pair).mean() for pair in pairwise(results)) < 1.5


@pytest.mark.parametrize("stains", ["hdab", "pas"])
def test_builtin_references_are_ordered_by_counterstain_strength(stains):
    section = draw_section(stains)
    strengths = []
    for name in ("light", "default", "dark"):
        result = wsinorm.normalize(section.image, name, stains=stains)
        strengths.append(np.median(unmix(result[section.nuclei], HEMATOXYLIN_VECTORS[stains])))
        reference = get_builtin_reference(name, FitSettings(stains=stains))
        assert wsinorm.Profile.from_dict(json.loads(reference.to_json())) == reference
    assert 1.15 * strengths[0] < strengths[1] < strengths[2] / 1.15


@pytest.mark.parametrize("method", NORMALIZING_METHODS)
def test_profile_without_signal_parameters_gives_nearly_same_result(method):
    """Versions 0.1.0 and 0.2.0 stored only the method's own parameters."""
    current = wsinorm.fit(draw_section("hdab", 0.9).image, method, stains="hdab")
    document = current.to_dict()
    document["parameters"] = {name: document["parameters"][name] for name in METHODS[method].parameters}
    stored = wsinorm.Profile.from_dict(document)
    image = draw_section("hdab", 0.5, seed=1).image
    assert compute_delta_e(wsinorm.normalize(image, stored), wsinorm.normalize(image, current)).mean() < 1.5
    assert pool_profiles([stored, current]).parameters.keys() == current.parameters.keys()


def test_profile_of_version_0_2_gives_its_counterstain_strength():
    result = wsinorm.normalize(
        tifffile.imread(STORED_DIRECTORY / "inputs/hdab.tiff", key=0),
        STORED_DIRECTORY / "profiles/rfcc-hdab.json",
    )
    expected = np.asarray(Image.open(STORED_DIRECTORY / "outputs/hdab.png"))
    strengths = [np.quantile(unmix(image, HEMATOXYLIN_VECTORS["hdab"]), 0.95) for image in (result, expected)]
    assert strengths[0] == pytest.approx(strengths[1], rel=0.1)


@pytest.mark.parametrize("name", ["secretory-meningioma-EMA", "secretory-meningioma-PAS"])
def test_real_positive_area_is_unchanged(data, name):
    stains = "pas" if name.endswith("PAS") else "hdab"
    image = np.asarray(Image.open(next((data / "archive").glob(f"{name}.*"))).convert("RGB"))
    source = wsinorm.fit(image, stains=stains)
    result = wsinorm.normalize(image, "dark", source=source)
    before = np.mean(unmix(image, SIGNAL_VECTORS[stains], source.white) > 0.2 * np.log(10))
    assert np.mean(unmix(result, SIGNAL_VECTORS[stains]) > 0.2 * np.log(10)) == pytest.approx(before, rel=0.05)
