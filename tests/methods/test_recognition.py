"""Stain recognition: which images are refused, with which advice, and how that depends on the evidence."""

import numpy as np
import pytest
from helpers.colors import load_rgb
from helpers.slides import create_tissue_image
from hypothesis import given, settings
from hypothesis import strategies as st

import wsinorm
from wsinorm.errors import StainMismatchError
from wsinorm.methods.phantom import draw_phantom
from wsinorm.methods.recognition.classifier import StainClass, compute_probabilities, select_classes
from wsinorm.methods.recognition.features import (
    compute_classifier_inputs,
    compute_evidence,
    compute_summary,
    measure_points,
)
from wsinorm.methods.recognition.network import load_ensemble
from wsinorm.methods.settings import FitSettings
from wsinorm.methods.validation import check_stain_class
from wsinorm.sampling.statistics import compute_image_statistics

HE_IMAGE = create_tissue_image(384, 384)
HDAB_IMAGE = draw_phantom(384, "hdab").image
#: Dark nuclei in tissue that is stained light green, as in GMS. The ink mask covers much of it.
GREEN_IMAGE = draw_phantom(512, [(0.62, 0.55, 0.56), (0.85, 0.3, 0.43)], strength=1.3).image
#: Blue nuclei and green fibers on black.
FLUORESCENT_IMAGE = (draw_phantom(384).densities @ [(5, 15, 100), (5, 110, 10)] + 6).clip(0, 255).astype(np.uint8)


def get_refusal(image, **options):
    with pytest.raises(StainMismatchError) as raised:
        wsinorm.fit(image, **options)
    return raised.value


def create_probabilities(**probability_by_name):
    return np.array([probability_by_name.get(stain_class.name.lower(), 0.0) for stain_class in StainClass])


@pytest.mark.parametrize(
    ("image", "stains", "advice"),
    [
        pytest.param(HDAB_IMAGE, "hdab", 'stains="hdab", or stains="auto"', id="hdab"),
        pytest.param(GREEN_IMAGE, "other", 'stains="other"', id="other"),
        pytest.param(HE_IMAGE[..., ::-1], None, "array[..., ::-1]", id="bgr"),
        pytest.param(FLUORESCENT_IMAGE, None, "dark-field", id="dark field"),
    ],
)
def test_refusal_names_the_option_that_applies(image, stains, advice):
    error = get_refusal(image)
    assert error.stains == stains
    assert advice in str(error)
    assert "not-he" in wsinorm.fit(image, stains="he").flags
    if stains:
        assert "blank" not in wsinorm.fit(image, stains=stains).flags


def test_dark_field_is_refused_as_other_but_not_by_method_none():
    assert get_refusal(FLUORESCENT_IMAGE, stains="other").stains is None
    assert wsinorm.fit(FLUORESCENT_IMAGE, "none").flags == ()


@pytest.mark.parametrize("stain_count", [2, 3])
def test_stain_count_is_refused_only_for_pas(stain_count):
    fit_settings = FitSettings(stains=stain_count)
    with pytest.raises(StainMismatchError, match=f'stains={stain_count} would change. Pass stains="pas"') as raised:
        check_stain_class(StainClass.PAS, fit_settings)
    assert raised.value.stains == "pas"
    assert check_stain_class(StainClass.OTHER, fit_settings) == []


@pytest.mark.parametrize("options", [{"method": "macenko"}, {"method": "reinhard", "compatible": True}, {"stains": 2}])
def test_probability_does_not_depend_on_settings(options):
    image = create_tissue_image(256, 256, strength=(0.8, 0.1)).copy()
    image[100:130] = image[100:130] * (0.15, 0.55, 0.35)  # Green ink, which only some settings mask.
    expected = wsinorm.fit(image, stains="he").diagnostics["he_probability"]
    assert 0 < expected < 1
    assert wsinorm.fit(image, **{"stains": "he"} | options).diagnostics["he_probability"] == expected


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(0.25, 2), st.floats(0.25, 2), st.floats(0.5, 1), st.integers(0, 100))
def test_he_is_accepted_at_any_strength_and_exposure(hematoxylin, eosin, exposure, seed):
    image = draw_phantom(224, background=[245 * exposure] * 3, strength=(hematoxylin, eosin), seed=seed).image
    assert "blank" not in wsinorm.fit(image).flags


@pytest.mark.parametrize("width", [3, 12, 60])
@pytest.mark.parametrize("color", [(20, 20, 20), (70, 55, 40)], ids=["black", "brown"])
def test_background_with_a_dark_line_is_blank(width, color):
    image = np.full((400, 400, 3), 240.0)
    image[200 : 200 + width] = color
    image += np.random.default_rng(0).normal(0, 1.5, image.shape)
    assert "blank" in wsinorm.fit(image.astype(np.uint8)).flags


def test_same_probability_refuses_a_slide_but_not_a_patch():
    probabilities = create_probabilities(he=0.05, pas=0.6, other=0.35)
    assert select_classes(probabilities, compute_evidence(224**2)) == StainClass.HE
    assert select_classes(probabilities, compute_evidence(10**8)) == StainClass.PAS


def test_possibly_blank_patch_is_not_refused_and_possible_tissue_is_not_blank():
    probabilities = np.array([create_probabilities(blank=0.4, other=0.6), create_probabilities(blank=0.8, he=0.2)])
    assert select_classes(probabilities, np.full(2, 0.5)).tolist() == [StainClass.HE, StainClass.HE]


def test_batch_gives_the_probabilities_of_its_images():
    arguments = []
    for image in (HE_IMAGE, HDAB_IMAGE, FLUORESCENT_IMAGE):
        statistics, masks = compute_image_statistics(image, FitSettings().sampling_config)
        vectors = statistics.unmasked_descriptors.vectors[::4][:256]
        arguments.append((vectors, np.array(masks.background), compute_summary(statistics, masks)))

    def classify(vectors, white, summary):
        inputs = compute_classifier_inputs(measure_points(vectors, white), summary)
        return compute_probabilities(inputs, load_ensemble())

    batch_probabilities = classify(*map(np.array, zip(*arguments, strict=True)))
    assert batch_probabilities.argmax(1).tolist() == [StainClass.HE, StainClass.HDAB, StainClass.DARK_FIELD]
    assert np.array_equal(batch_probabilities, [classify(*image_arguments) for image_arguments in arguments])


@pytest.mark.parametrize(
    ("name", "stains"),
    [
        ("secretory-meningioma-Ki67", "hdab"),
        ("helicobacterpylori-IHC", "hdab"),
        ("helicobacterpylori-warthinstarry", "other"),
        ("helicobacterpylori-giemsa", "other"),
        ("secretory-meningioma-PAS", "pas"),
    ],
)
def test_real_stain_is_refused_with_its_option(data, name, stains):
    assert get_refusal(load_rgb(data / f"archive/{name}.jpg")).stains == stains


def test_real_weak_eosin_is_he(data):
    assert not {"blank", "one-stain"} & set(wsinorm.fit(data / "archive/weak-eosin.png").flags)
