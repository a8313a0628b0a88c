"""With `compatible`, or with an external reference, the output matches that of TIAToolbox and torchstain."""

from pathlib import Path

import numpy as np
import pytest
from helpers.colors import compute_delta_e, load_rgb
from PIL import Image

import wsinorm
from wsinorm import reference_from_stains
from wsinorm.cli import main
from wsinorm.errors import InvalidArgumentError
from wsinorm.methods.phantom import draw_phantom

MAX_DELTA_E = 2
REAL_IMAGE_NAMES = [
    "labs/images/TCGA-E2-A1B5-01Z-00-DX1.jpg",
    "labs/images/TCGA-A7-A13E-01Z-00-DX1.jpg",
    "ucsb/images/ytma10_010704_benign1.webp",
    "protocols/blockA/protocol8.png",
    "hard/tinted.jpg",
]
STAIN_MATRIX = [[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]]


@pytest.fixture(scope="module", params=["phantoms", "real"])
def images(request):
    """A reference image, followed by the source images."""
    if request.param == "real":
        data = request.getfixturevalue("data")
        return [load_rgb(data / name)[:400, :400].copy() for name in REAL_IMAGE_NAMES]
    stains = [[0.55, 0.76, 0.35], [0.15, 0.92, 0.33]]
    return [draw_phantom(320).image, draw_phantom(320, stains, (238, 233, 228), (0.7, 1.2), seed=2, margin=0.3).image]


@pytest.fixture(scope="module")
def tiatoolbox():
    """TIAToolbox's results, as recorded by scripts/record_tiatoolbox.py."""
    return dict(np.load(Path(__file__).with_name("tiatoolbox.npz")))


def assert_outputs_match(compute_expected, reference, images):
    input_distances = []
    for image in images:
        expected = compute_expected(image.copy())
        assert compute_delta_e(wsinorm.normalize(image, reference), expected).mean() < MAX_DELTA_E
        input_distances.append(compute_delta_e(image, expected).mean())
    assert max(input_distances) > 2 * MAX_DELTA_E, "the identity function would pass this test"


def create_torchstain_normalizer(class_name):
    return getattr(pytest.importorskip("torchstain").normalizers, class_name)(backend="numpy")


@pytest.mark.parametrize("method", ["macenko", "reinhard", "ruifrok"])
def test_compatible_fit_matches_tiatoolbox(method, tiatoolbox):
    reference = wsinorm.fit(tiatoolbox["target"], method, compatible=True)
    assert_outputs_match(lambda image: tiatoolbox[method], reference, [tiatoolbox["image"]])


@pytest.mark.parametrize("method", ["macenko", "ruifrok"])
def test_external_reference_matches_tiatoolbox(method, tiatoolbox):
    reference = reference_from_stains(tiatoolbox[f"{method}_stains"], tiatoolbox[f"{method}_densities"], method)
    assert_outputs_match(lambda image: tiatoolbox[method], reference, [tiatoolbox["image"]])


def test_compatible_macenko_matches_torchstain(images):
    normalizer = create_torchstain_normalizer("MacenkoNormalizer")
    normalizer.fit(images[0])
    reference = wsinorm.fit(images[0], "macenko", compatible="torchstain")
    assert_outputs_match(lambda image: normalizer.normalize(image, stains=False)[0], reference, images[1:])


def test_compatible_reinhard_matches_torchstain(images):
    normalizer = create_torchstain_normalizer("ReinhardNormalizer")
    normalizer.fit(images[0])
    assert_outputs_match(normalizer.normalize, wsinorm.fit(images[0], "reinhard", compatible=True), images[1:])


def test_saved_external_reference_matches_torchstain(images, tmp_path):
    normalizer = create_torchstain_normalizer("MacenkoNormalizer")
    reference_path = tmp_path / "reference.json"
    reference_from_stains(normalizer.HERef, normalizer.maxCRef).save(reference_path)
    assert_outputs_match(lambda image: normalizer.normalize(image, stains=False)[0], reference_path, images[1:])


def test_compatible_ruifrok_matches_formula(images):
    stains = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])

    def unmix(image):
        return -np.log(np.maximum(image.reshape(-1, 3), 1) / 255) @ np.linalg.pinv(stains)

    def compute_expected(image):
        gains = np.percentile(unmix(images[0]), 99, axis=0) / np.percentile(unmix(image), 99, axis=0)
        return np.minimum(np.exp(-unmix(image) * gains @ stains), 1).reshape(image.shape)

    assert_outputs_match(compute_expected, wsinorm.fit(images[0], "ruifrok", compatible=True), images[1:])


def test_text_and_arrays_give_equal_references():
    from_text = reference_from_stains("0.5626,0.7201,0.4062; 0.2159 0.8012 0.5581", "1.97, 1.03")
    assert from_text == reference_from_stains(STAIN_MATRIX, [[1.97, 1.03]])


def test_stain_vector_length_scales_max_density():
    reference = reference_from_stains([[1.2, 1.6, 0], [0, 1, 0]], [1.5, 1])
    np.testing.assert_allclose(reference.parameters["max_densities"], [3, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(3), [1, 1]), "not two stains"),
        (("he", [1, 1]), "not two stains"),
        ((STAIN_MATRIX[::-1], [1, 1]), "hematoxylin first"),
        (([STAIN_MATRIX[0], STAIN_MATRIX[0]], [1, 1]), "cannot be told apart"),
        (([STAIN_MATRIX[0], [np.nan] * 3], [1, 1]), "not finite"),
        ((STAIN_MATRIX, [1, 1, 1]), "one per stain"),
        ((STAIN_MATRIX, [1, -1]), "positive"),
        ((STAIN_MATRIX, None), "one per stain"),
        ((STAIN_MATRIX, [1, 1], "reinhard"), "Choose from macenko"),
    ],
)
def test_invalid_external_reference_error_names_cause(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        reference_from_stains(*arguments)


def test_external_reference_from_cli_matches_torchstain(tmp_path):
    image = draw_phantom(320, strength=0.7).image
    expected = create_torchstain_normalizer("MacenkoNormalizer").normalize(image, stains=False)[0]
    input_path = str(tmp_path / "in.png")
    reference_path = str(tmp_path / "reference.json")
    output_path = str(tmp_path / "out.png")
    Image.fromarray(image).save(input_path)
    matrix = "0.5626,0.2159;0.7201,0.8012;0.4062,0.5581"
    assert main(["fit", "--stains", matrix, "--max-densities", "1.9705", "1.0308", "-o", reference_path]) == 0
    assert main(["normalize", input_path, "--reference", reference_path, "-o", output_path]) == 0
    assert compute_delta_e(Image.open(output_path), expected).mean() < MAX_DELTA_E
