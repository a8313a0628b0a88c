"""The eight baseline methods, on phantoms with known stains and on real edge cases."""

import functools

import numpy as np
import pytest
import tifffile
import zarr
from helpers.colors import compute_delta_e, compute_median_lab, load_edge_case
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.color import lab2rgb, rgb2lab

import wsinorm
from wsinorm.color.density import compute_angle_degrees
from wsinorm.color.lab import lab_to_rgb, rgb_to_lab
from wsinorm.errors import ProfileMismatchError
from wsinorm.methods import compute_diagnostics, create_color_function
from wsinorm.methods.baselines import vahadane
from wsinorm.methods.baselines.khan import fit_spline
from wsinorm.methods.baselines.li_em import fit_von_mises_mixture
from wsinorm.methods.baselines.li_htn import fit_circular_k_means
from wsinorm.methods.phantom import draw_phantom

BASELINES = ["reinhard", "macenko", "vahadane", "khan", "ruifrok", "mccann", "li-htn", "li-em"]
each_method = pytest.mark.parametrize("method", BASELINES)

TARGET = draw_phantom(320, seed=1)
#: The same section with other stain vectors, paler hematoxylin and a yellower background.
SOURCE = draw_phantom(320, [[0.55, 0.76, 0.35], [0.10, 0.95, 0.28]], (240, 233, 224), (0.65, 1.2), seed=1)
IS_BACKGROUND = TARGET.densities.sum(axis=2) == 0
IS_TISSUE = ~IS_BACKGROUND
NON_HE_EDGE_CASES = ("dab-1", "dab-2", "trichrome")


@functools.cache
def get_reference(method):
    return wsinorm.fit(TARGET.image, method)


@pytest.mark.slow
@each_method
def test_differently_stained_section_matches_reference(method):
    result = wsinorm.normalize(SOURCE.image, get_reference(method))
    assert compute_delta_e(SOURCE.image, TARGET.image)[IS_TISSUE].mean() > 12
    # A change in one stain is not linear in CIELAB.
    max_delta_e = 6.5 if method == "reinhard" else 4
    assert compute_delta_e(result, TARGET.image)[IS_TISSUE].mean() < max_delta_e


@each_method
def test_reference_maps_to_itself(method):
    np.testing.assert_array_equal(wsinorm.normalize(TARGET.image, get_reference(method)), TARGET.image)


@each_method
def test_tinted_background_matches_reference_background(method):
    result = wsinorm.normalize(SOURCE.image, get_reference(method))
    np.testing.assert_allclose(result[IS_BACKGROUND].mean(axis=0), TARGET.background, atol=1.5)


@each_method
def test_additional_background_does_not_change_tissue(method):
    padded = np.hstack([SOURCE.image, draw_phantom((640, 320), background=SOURCE.background, strength=0).image])
    expected = wsinorm.normalize(SOURCE.image, get_reference(method))
    result = wsinorm.normalize(padded, get_reference(method))[:, :320]
    assert compute_delta_e(expected, result).mean() < 0.5


@each_method
def test_saved_profiles_give_same_pixels_as_new_fit(method, tmp_path):
    wsinorm.fit(SOURCE.image, method).save(tmp_path / "source.json")
    get_reference(method).save(tmp_path / "reference.json")
    result = wsinorm.normalize(SOURCE.image, tmp_path / "reference.json", tmp_path / "source.json")
    np.testing.assert_array_equal(result, wsinorm.normalize(SOURCE.image, TARGET.image, method=method))


@each_method
def test_slide_gives_same_pixels_as_array(method, tmp_path):
    tifffile.imwrite(tmp_path / "in.tiff", SOURCE.image, tile=(128, 128))
    wsinorm.normalize_slide(tmp_path / "in.tiff", tmp_path / "out.zarr", reference=get_reference(method))
    written = np.moveaxis(zarr.open_group(tmp_path / "out.zarr", mode="r")["0"][:], 0, -1)
    np.testing.assert_array_equal(written, wsinorm.normalize(SOURCE.image, get_reference(method)))


@each_method
@pytest.mark.parametrize("compatible", [False, True])
def test_color_result_is_independent_of_batch(method, compatible):
    source = wsinorm.fit(SOURCE.image, method, compatible=compatible)
    reference = wsinorm.fit(TARGET.image, method, compatible=compatible)
    map_colors = create_color_function(source, reference)
    colors = np.random.default_rng(0).integers(0, 256, (3000, 3), np.uint8)
    results = [map_colors(batch) for batch in np.split(colors, [1, 2, 9, 26, 1001])]
    np.testing.assert_array_equal(np.vstack(results), map_colors(colors))


@pytest.mark.parametrize(
    ("method", "max_degrees"), [("macenko", 3), ("mccann", 4), ("vahadane", 6), ("li-htn", 6), ("li-em", 6)]
)
def test_known_stains_are_recovered(method, max_degrees):
    for phantom in (TARGET, SOURCE):
        assert compute_angle_degrees(wsinorm.fit(phantom.image, method).stains, phantom.stains).max() < max_degrees


@pytest.mark.parametrize("method", ["reinhard", "vahadane", "ruifrok", "li-htn", "li-em"])
def test_three_stains_are_normalized(method):
    target = draw_phantom(320, "hed").image
    pale = draw_phantom(320, "hed", strength=(0.6, 0.7, 0.6)).image
    result = wsinorm.normalize(pale, target, method=method, stains="hed")
    assert compute_delta_e(result, target).mean() < 0.4 * compute_delta_e(pale, target).mean()


@pytest.mark.parametrize("method", [method for method in BASELINES if method != "reinhard"])
def test_given_stains_are_used_unchanged(method):
    np.testing.assert_allclose(wsinorm.fit(TARGET.image, method, stains=SOURCE.stains).stains, SOURCE.stains)


@each_method
def test_profile_of_other_method_is_rejected_with_remedy(method):
    with pytest.raises(ProfileMismatchError, match=f'again with method="{method}"'):
        wsinorm.normalize(SOURCE.image, get_reference("rfcc"), method=method)


@each_method
def test_eosin_only_image_gains_no_hematoxylin(method):
    image = draw_phantom(320, strength=(0, 1)).image
    assert "one-stain" in wsinorm.fit(image, method).flags
    tissue = wsinorm.normalize(image, get_reference(method))[image[..., 1] < 180]
    red, green, _ = -np.log(tissue / TARGET.background).T
    # The ratio of red to green density is 0.86 for hematoxylin, and 0.19 for eosin.
    assert np.quantile(red / green, 0.99) < 0.45


@each_method
def test_red_cells_stay_distinct_from_stroma(method):
    source = wsinorm.fit(SOURCE.image, method)
    red_cell = [205, 50, 55]
    stroma = SOURCE.background * np.exp(-1.4 * SOURCE.stains[1])
    colors = np.array([[red_cell, stroma]]).astype(np.uint8)
    result = wsinorm.normalize(colors, get_reference(method), source)
    assert compute_delta_e(result[:, 0], result[:, 1]) > 0.5 * compute_delta_e(colors[:, 0], colors[:, 1])


@pytest.mark.slow
@each_method
@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(derandomize=True, max_examples=20, deadline=None)
@given(
    colors=st.lists(st.tuples(*[st.integers(0, 255)] * 3), min_size=1, max_size=3),
    size=st.sampled_from([1, 9, 48]),
    compatible=st.booleans(),
)
def test_uniform_color_blocks_give_valid_profile_and_image(method, colors, size, compatible):
    image = np.repeat(np.array([colors], np.uint8), size, axis=0).repeat(size, axis=1)
    source = wsinorm.fit(image, method, stains="he", compatible=compatible)
    assert wsinorm.Profile.from_dict(source.to_dict()) == source
    assert wsinorm.normalize(image, source=source).shape == image.shape


def test_ruifrok_does_not_turn_blue_nuclei_cyan():
    image = draw_phantom(320, [[0.72, 0.63, 0.28], TARGET.stains[1]], strength=(1.3, 0.3), seed=1).image
    result = wsinorm.normalize(image, get_reference("ruifrok"))
    assert compute_median_lab(result[TARGET.nuclei])[1] > 0.7 * compute_median_lab(image[TARGET.nuclei])[1] > 0


def test_reinhard_matches_reference_mean_and_deviation():
    result = rgb2lab(wsinorm.normalize(SOURCE.image, get_reference("reinhard"))[IS_TISSUE])
    expected = rgb2lab(TARGET.image[IS_TISSUE])
    np.testing.assert_allclose(result.mean(axis=0), expected.mean(axis=0), atol=0.5)
    np.testing.assert_allclose(result.std(axis=0), expected.std(axis=0), atol=0.5)


@pytest.mark.parametrize("strength", [0.3, 2.5])
def test_reinhard_lightness_is_monotonic_up_to_background(strength):
    source = wsinorm.fit(draw_phantom(320, strength=strength).image, "reinhard")
    densities = np.linspace(1, 0, 60)[None, :, None] * TARGET.stains.sum(0)
    ramp = np.rint(TARGET.background * np.exp(-densities)).astype(np.uint8)
    lightness = rgb2lab(wsinorm.normalize(ramp, get_reference("reinhard"), source))[0, :, 0]
    assert np.diff(lightness).min() > -1
    assert np.diff(lightness).max() < 10


def test_lab_conversion_matches_scikit_image_and_round_trips():
    colors = np.random.default_rng(0).integers(0, 256, (5000, 3), np.uint8)
    np.testing.assert_allclose(rgb_to_lab(colors), rgb2lab(colors), atol=0.01)
    np.testing.assert_array_equal(lab_to_rgb(rgb_to_lab(colors)), colors)
    np.testing.assert_allclose(lab_to_rgb(np.array([[60.0, 30, -20]])), 255 * lab2rgb([[60.0, 30, -20]]), atol=0.51)


def test_vahadane_objective_is_no_worse_than_scikit_learn():
    from sklearn.decomposition import DictionaryLearning, sparse_encode

    density = (TARGET.densities[IS_TISSUE][::200] @ TARGET.stains).astype(float)
    options = {"positive_code": True, "positive_dict": True, "fit_algorithm": "cd", "transform_algorithm": "lasso_cd"}
    expected = DictionaryLearning(2, alpha=0.1, max_iter=300, random_state=0, **options).fit(density).components_
    actual = vahadane.estimate_stains(density, np.ones(len(density)), np.array([[1.0, 0, 0], [0, 1, 0]]))

    def compute_objective(stains):
        concentrations = sparse_encode(density, stains, algorithm="lasso_cd", alpha=0.1, positive=True)
        return ((density - concentrations @ stains) ** 2).sum() / 2 + 0.1 * concentrations.sum()

    assert compute_objective(actual) <= compute_objective(expected) * 1.0001


@pytest.mark.parametrize("cluster", [fit_circular_k_means, fit_von_mises_mixture])
def test_hue_cluster_that_spans_zero_is_recovered(cluster):
    rng = np.random.default_rng(0)
    hues = np.concatenate([rng.vonmises(np.radians(290), 60, 6000), rng.vonmises(np.radians(358), 90, 9000)])
    histogram = np.bincount(np.rint(np.degrees(hues)).astype(int) % 360, minlength=360).astype(float)
    mu, labels = cluster(histogram, 2)
    np.testing.assert_allclose(np.degrees(mu[labels[[290, 3]]]), [290, 358], atol=1)


def test_khan_spline_follows_curve_through_origin():
    landmarks = np.array([0.1, 0.3, 0.5, 0.8, 1.2, 1.6])
    x, y = fit_spline(landmarks, 2 * landmarks - 0.4 * landmarks**2)
    np.testing.assert_allclose(np.interp([0.4, 1.0, 1.5], x, y), [0.736, 1.6, 2.1], atol=0.1)
    assert np.interp(0, x, y) == pytest.approx(0, abs=1e-9)


def test_khan_spline_increases_for_decreasing_landmarks():
    _, y = fit_spline(np.array([0.2, 0.5, 0.9]), np.array([1.5, 0.8, 0.1]))
    assert (np.diff(y) > 0).all()


@pytest.mark.slow
@each_method
def test_real_edge_cases_keep_background_and_structure(method, data):
    names = {path.stem for path in (data / "hard").iterdir()} - set(NON_HE_EDGE_CASES)
    for name in sorted(names):
        image = load_edge_case(data, name)
        source = wsinorm.fit(image, method)
        step = max(image.shape) // 300 + 1
        image = image[::step, ::step]
        result = wsinorm.normalize(image, get_reference(method), source)
        is_background = (np.abs(image - source.white) < 4).all(axis=2)
        if is_background.mean() > 0.01:
            assert np.abs(result[is_background].mean(axis=0) - TARGET.background).max() < 4, name
        assert np.corrcoef(image.sum(axis=2).ravel(), result.sum(axis=2).ravel())[0, 1] > 0.8, name
        assert compute_diagnostics(source, get_reference(method))["clipped_share"] < 0.25, name


@each_method
def test_real_eosin_does_not_turn_purple(method, data):
    result = wsinorm.normalize(load_edge_case(data, "eosin-only"), get_reference(method))
    red, _, blue = np.median(result, axis=(0, 1))
    assert red > blue


@each_method
def test_green_ink_stays_green(method, data):
    image = load_edge_case(data, "green-pen")
    is_ink = rgb2lab(image)[..., 1] < -15
    assert compute_median_lab(wsinorm.normalize(image, get_reference(method))[is_ink])[1] < -8


@each_method
def test_gain_on_pale_slide_does_not_amplify_background_noise(method):
    pale = draw_phantom(320, strength=0.25, seed=1, noise=3).image
    result = wsinorm.normalize(pale, get_reference(method))
    assert result[TARGET.nuclei].mean() < 0.7 * pale[TARGET.nuclei].mean()
    assert result[IS_BACKGROUND].std() < 1.1 * pale[IS_BACKGROUND].std()
