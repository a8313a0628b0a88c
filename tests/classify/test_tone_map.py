"""The tone anchors and the tone map, which make a stored classifier independent of the default method's weights."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wsinorm
from wsinorm.classify import Model, apply, train
from wsinorm.classify.tone_anchors import measure_tone_anchors
from wsinorm.classify.tone_map import ToneMap, estimate_tone_anchors
from wsinorm.color.pixels import Pixels
from wsinorm.engine.fit import convert_array_to_slide
from wsinorm.io import model_io
from wsinorm.methods import fitting
from wsinorm.methods.phantom import draw_phantom

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
SOURCE_ANCHORS = np.array(
    [[250, 246, 240], [235, 200, 220], [215, 120, 180], [200, 110, 175], [120, 60, 150], [90, 40, 130]], float
)
REFERENCE_ANCHORS = np.array(
    [[244, 243, 245], [231, 195, 223], [205, 142, 194], [197, 139, 192], [105, 89, 158], [89, 73, 146]], float
)


def measure_image(image):
    return measure_tone_anchors(convert_array_to_slide(image))


def map_colors(tone_map, colors):
    return tone_map(Pixels(np.array([colors], np.uint8)))[0].astype(int)


def classify_image(model, image, directory, **options):
    Image.fromarray(image).save(directory / "input.png")
    apply(directory / "input.png", directory / "map.png", model, overwrite=True, workers=1, **options)
    return np.asarray(Image.open(directory / "map.png"))


def draw_test_image():
    """Average two phantoms. The probabilities are then intermediate, so that they respond to a change of color."""
    return sum(draw_phantom(256, strength=(1.3, 0.8), seed=seed).image // 2 for seed in (5, 6))


def shift_fitted_anchors(monkeypatch):
    """Simulate a retraining of the default method, whose fits then give other anchors."""
    load_method = fitting.load_method

    def load_retrained_method(name):
        method = load_method(name)

        def fit_with_shift(statistics, base):
            profile = method.fit(statistics, base)
            anchors = profile.parameters["anchors"] * [0.9, 0.95, 1]
            return profile.updated(parameters=profile.parameters | {"anchors": anchors})

        return method._replace(fit=fit_with_shift)

    monkeypatch.setattr(fitting, "load_method", load_retrained_method)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("training")
    phantom = draw_phantom(256, seed=0, margin=0.05)
    Image.fromarray(phantom.image).save(directory / "image.png")
    (directory / "masks").mkdir()
    Image.fromarray(phantom.epithelium).save(directory / "masks/image.png")
    train(directory / "image.png", directory / "masks", "patch", patches=200).save(directory / "patch.model")
    return directory / "patch.model"


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (
            np.s_[:, :],
            [[238, 234, 228], [225, 196, 213], [209, 137, 186], [207, 134, 184], [125, 100, 150], [105, 81, 135]],
        ),
        (
            np.s_[16:-16, 24:-24],
            [[219, 206, 215], [224, 161, 198], [211, 136, 185], [211, 133, 184], [175, 119, 170], [136, 106, 156]],
        ),
    ],
    ids=["with background", "without background"],
)
def test_anchors_match_version_0_1(window, expected):
    """The expected values are those that version 0.1.0 fitted, rounded."""
    image = np.asarray(Image.open(DATA_DIRECTORY / "0.1.0/image.png"))
    np.testing.assert_allclose(measure_image(image[window]), expected, atol=1)


def test_map_matches_version_0_1():
    colors = [[248, 240, 238], [235, 200, 220], [225, 160, 200], [160, 90, 170], [200, 60, 90], [50, 20, 80]]
    expected = [[242, 237, 243], [228, 205, 228], [217, 173, 211], [151, 119, 183], [193, 89, 103], [49, 38, 89]]
    assert map_colors(ToneMap(SOURCE_ANCHORS, REFERENCE_ANCHORS), colors).tolist() == expected


def test_source_anchors_map_to_reference_anchors():
    rows = [0, 2, 3, 4, 5]  # The pale anchor is only partly followed.
    actual = map_colors(ToneMap(SOURCE_ANCHORS, REFERENCE_ANCHORS), SOURCE_ANCHORS[rows])
    np.testing.assert_array_equal(actual, REFERENCE_ANCHORS[rows])


@pytest.mark.parametrize("seed", range(5))
def test_map_between_equal_anchors_is_the_identity(seed):
    rng = np.random.default_rng(seed)
    anchors = rng.uniform(1, 255, (6, 3))
    anchors = np.sort(anchors, axis=0)[::-1]
    colors = rng.integers(256, size=(500, 3))
    np.testing.assert_array_equal(map_colors(ToneMap(anchors, anchors), colors), colors)


def test_contrast_gain_is_bounded():
    """Nuclei are 4 levels darker than the other tissue, so a gain of 5, plus 1 level, gives 21."""
    gray_anchors = np.repeat([[240.0], [220], [180], [179], [176], [174]], 3, axis=1)
    reference = np.repeat([[240.0], [220], [180], [160], [80], [60]], 3, axis=1)
    actual = map_colors(ToneMap(gray_anchors, reference), gray_anchors[[2, 4]])
    assert actual[:, 0].tolist() == [180, 159]


def test_anchors_ignore_unscanned_pixels_and_black_padding():
    image = draw_phantom(256, seed=1).image
    expected = measure_image(image)
    padded = np.pad(image, ((0, 0), (0, 128), (0, 0)))
    np.testing.assert_allclose(measure_image(padded), expected, atol=1)
    alpha = np.pad(np.full((256, 256), 255, np.uint8), ((0, 0), (0, 128)))
    padded[:, 256:] = (90, 30, 120)
    np.testing.assert_allclose(measure_image(np.dstack([padded, alpha])), expected, atol=1)


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (64, 64)])
@pytest.mark.parametrize("color", [(255, 255, 255), (150, 90, 170), (1, 1, 1)])
def test_uniform_image_has_valid_anchors_or_none(shape, color):
    anchors = measure_image(np.full((*shape, 3), color, np.uint8))
    assert anchors is None or ((anchors >= 1) & (anchors <= 255)).all()


def test_anchors_from_a_profile_approximate_measured_anchors():
    image = draw_phantom(384, seed=2).image
    errors = np.abs(estimate_tone_anchors(wsinorm.fit(image)) - measure_image(image))
    assert errors.mean() < 0.05 * 255


@pytest.mark.parametrize("stored_name", [None, "0.1.0/classifier-1.model"], ids=["new", "0.1.0"])
def test_retraining_the_default_method_does_not_change_the_map(model_path, stored_name, tmp_path, monkeypatch):
    model = Model.load(DATA_DIRECTORY / stored_name if stored_name else model_path)
    control_model = Model(model.classifier, model.reference, model.mpp)
    image = draw_test_image()
    options = {"source_mpp": model.mpp} if model.mpp else {}
    expected = classify_image(model, image, tmp_path, **options)
    control = classify_image(control_model, image, tmp_path, **options)

    shift_fitted_anchors(monkeypatch)
    np.testing.assert_array_equal(classify_image(model, image, tmp_path, **options), expected)
    assert not np.array_equal(classify_image(control_model, image, tmp_path, **options), control)


def test_source_image_gives_the_map_of_its_own_fit(model_path, tmp_path):
    image = draw_test_image()
    expected = classify_image(model_path, image, tmp_path)
    np.testing.assert_array_equal(classify_image(model_path, image, tmp_path, source=image), expected)
    Image.fromarray(image).save(tmp_path / "source.png")
    np.testing.assert_array_equal(classify_image(model_path, image, tmp_path, source=tmp_path / "source.png"), expected)


@pytest.mark.parametrize("shared_fit", ["profile", "pooled"])
def test_shared_fit_without_pixels_detects_glands(model_path, tmp_path, shared_fit):
    phantom = draw_phantom(256, strength=(1.3, 0.8), seed=7)
    options = {"pooled": True} if shared_fit == "pooled" else {"source": wsinorm.fit(phantom.image)}
    is_epithelium = classify_image(model_path, phantom.image, tmp_path, **options) >= 128
    assert np.mean((is_epithelium == phantom.epithelium)[phantom.image.min(axis=2) < 200]) > 0.8


def test_version_0_1_model_keeps_its_stored_anchors_when_saved_again(tmp_path):
    stored_path = DATA_DIRECTORY / "0.1.0/classifier-1.model"
    expected = model_io.load_model(stored_path).header["reference"]["parameters"]["anchors"]
    Model.load(stored_path).save(tmp_path / "copy.model")
    assert Model.load(tmp_path / "copy.model").tone_anchors.tolist() == expected
    assert model_io.load_model(tmp_path / "copy.model").header["features_version"] == 2


@pytest.mark.parametrize("anchors", [None, [[200, 100, 150]], [[0, 0, 0]] * 6, "pink"])
def test_invalid_tone_anchors_fail_to_load(model_path, tmp_path, anchors):
    valid = model_io.load_model(model_path)
    model_io.save_model(valid._replace(header=valid.header | {"tone_anchors": anchors}), tmp_path / "invalid.model")
    with pytest.raises(wsinorm.WsinormError, match="damaged"):
        Model.load(tmp_path / "invalid.model")
