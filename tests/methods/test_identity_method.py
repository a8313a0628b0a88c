"""The method `none`, which changes nothing, and the stain set `other`, which only balances the background."""

import numpy as np
import pytest

import wsinorm
from wsinorm.errors import InvalidArgumentError, ProfileMismatchError
from wsinorm.methods import METHODS, compute_diagnostics, create_color_function, create_identity_profile
from wsinorm.methods.phantom import draw_phantom
from wsinorm.methods.settings import FitSettings

#: Green and red stains, as in a trichrome, on a yellow background.
TRICHROME = draw_phantom(192, [[0.8, 0.3, 0.5], [0.1, 0.8, 0.6]], (236, 230, 212))
REFERENCE = draw_phantom(192, background=(246, 244, 248))


@pytest.mark.parametrize("stains", [None, "auto", "he", "hed", "other", 2])
@pytest.mark.parametrize("reference", [None, "dark", REFERENCE.image], ids=["default", "dark", "image"])
def test_method_none_returns_source_pixels(stains, reference):
    for image in (TRICHROME.image, np.zeros((9, 9, 3), np.uint8), 255 - REFERENCE.image):
        assert np.array_equal(wsinorm.normalize(image, reference, method="none", stains=stains), image)


def test_identity_profile_needs_no_pixels_has_no_flags_and_maps_every_value_to_itself(tmp_path):
    profile = create_identity_profile()
    assert not METHODS["none"].reads_pixels
    assert compute_diagnostics(profile, profile)["flags"] == []
    profile.save(tmp_path / "none.json")
    assert wsinorm.Profile.load(tmp_path / "none.json") == profile
    colors = np.arange(256, dtype=np.uint8)[:, None].repeat(3, 1)
    assert np.array_equal(create_color_function(profile, profile)(colors), colors)


@pytest.mark.parametrize("method", [method for method in METHODS if method != "none"])
def test_other_stains_balance_only_background(method, tmp_path):
    wsinorm.fit(REFERENCE.image, method, stains="other").save(tmp_path / "reference.json")
    result = wsinorm.normalize(TRICHROME.image, tmp_path / "reference.json")
    expected = TRICHROME.image * REFERENCE.background / TRICHROME.background
    assert np.abs(result - expected).max() < 1


@pytest.mark.parametrize("reference", ["default", "light", "dark"])
def test_builtin_references_give_other_stains_neutral_background(reference):
    result = wsinorm.normalize(TRICHROME.image, reference, stains="other")
    assert result[:4, :4].mean((0, 1)) == pytest.approx(243, abs=1)


def test_other_stains_separate_into_total_density():
    densities = wsinorm.separate(TRICHROME.image, stains="other")
    expected = (TRICHROME.densities @ TRICHROME.stains).sum(-1, keepdims=True) / 3**0.5
    assert np.abs(densities - expected).mean() < 0.01


def test_augmenting_other_stains_changes_tissue_but_not_background():
    result = wsinorm.augment(TRICHROME.image, wsinorm.fit(TRICHROME.image, stains="other"), 0.5, rng=0)
    change = np.abs(result.astype(int) - TRICHROME.image)
    assert change[:4, :4].max() <= 1
    assert change[TRICHROME.nuclei].mean() > 3


@pytest.mark.parametrize(
    ("options", "message"),
    [({"control": REFERENCE.image}, "calibrates DAB or PAS"), ({"compatible": True}, "turns off")],
)
def test_other_stains_reject_options_that_need_stains(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        wsinorm.normalize(TRICHROME.image, stains="other", **options)


def test_other_stains_reject_profile_with_counted_stains():
    with pytest.raises(ProfileMismatchError, match="the source has other"):
        create_color_function(wsinorm.fit(TRICHROME.image, stains="other"), wsinorm.fit(TRICHROME.image, stains=2))


def test_fit_settings_reject_auto_and_name_it_in_help():
    with pytest.raises(InvalidArgumentError, match="a single stain set is required"):
        FitSettings(stains="Auto")
    with pytest.raises(InvalidArgumentError, match="Give auto, he, hdab, hed, pas, other"):
        FitSettings(stains="giemsa")
