"""Stain augmentation, judged by unmixing a phantom with its true stains."""

import numpy as np
import pytest
from PIL import Image

import wsinorm
from wsinorm import augment
from wsinorm.methods.phantom import draw_phantom

PHANTOM = draw_phantom(256, noise=0)
IMAGE = PHANTOM.image


@pytest.fixture(scope="module")
def source():
    return wsinorm.fit(IMAGE, stains=PHANTOM.stains)


def test_seed_determines_result_and_input_is_unchanged():
    image = IMAGE.copy()
    first = augment(image, rng=7)
    np.testing.assert_array_equal(first, augment(image, rng=np.random.default_rng(7)))
    assert np.abs(first - augment(image, rng=8).astype(int)).mean() > 1
    np.testing.assert_array_equal(image, IMAGE)


def test_zero_strength_is_identity():
    np.testing.assert_array_equal(augment(IMAGE, strength=0), IMAGE)


def test_background_is_unchanged(source):
    is_background = PHANTOM.densities.sum(axis=2) == 0
    assert np.abs(augment(IMAGE, source, 1, rng=0)[is_background] - PHANTOM.background).max() <= 1


@pytest.mark.parametrize("strength", [0.1, 0.4])
def test_stains_vary_independently_over_documented_range(source, strength):
    pure = np.rint(PHANTOM.background * np.exp(-PHANTOM.stains)).astype(np.uint8)
    rng = np.random.default_rng(0)
    densities = -np.log(np.array([augment(pure, source, strength, rng) for _ in range(300)]) / PHANTOM.background)
    factors = np.log(np.linalg.norm(densities, axis=2))
    np.testing.assert_allclose([factors.min(axis=0), -factors.max(axis=0)], -strength, atol=0.025)
    assert abs(np.corrcoef(factors.T)[0, 1]) < 0.2
    cosines = (densities * PHANTOM.stains).sum(axis=2) / np.exp(factors)
    assert 8 * strength < np.degrees(np.arccos(cosines.min())) < 30 * strength


def test_batch_equals_sequential_calls():
    batch = np.stack([IMAGE[:128], IMAGE[128:], IMAGE[:128]])
    rng = np.random.default_rng(3)
    output = augment(batch, rng=3)
    np.testing.assert_array_equal(output, [augment(image, rng=rng) for image in batch])
    assert not np.array_equal(output[0], output[2])


def test_equivalent_image_types_give_equal_results(source):
    for variant in (Image.fromarray(IMAGE).convert("RGBA"), IMAGE / 255, np.asfortranarray(IMAGE)):
        np.testing.assert_array_equal(augment(variant, source, rng=1), augment(IMAGE, source, rng=1))


def test_no_patch_is_rejected():
    blank = np.full((32, 32, 3), 240, np.uint8)
    np.testing.assert_array_equal(augment(blank, rng=0), blank)
    for patch in (draw_phantom(256, "hdab").image, IMAGE[128:129, 128:129], np.zeros_like(blank), IMAGE[:0]):
        assert augment(patch, rng=0).shape == patch.shape


@pytest.mark.parametrize("strength", [-0.1, 30, float("nan"), "high"])
def test_invalid_strength_is_rejected(strength):
    with pytest.raises(wsinorm.WsinormError, match="from 0"):
        augment(IMAGE, strength=strength)


def test_list_gives_each_image_its_source(source):
    other, rng = wsinorm.fit(draw_phantom(256, background=(220, 230, 225)).image), np.random.default_rng(3)
    expected = [augment(IMAGE, profile, rng=rng) for profile in (source, other)]
    np.testing.assert_array_equal(augment(np.stack([IMAGE, IMAGE]), [source, other], rng=3), expected)
