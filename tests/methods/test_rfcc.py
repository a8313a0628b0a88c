"""The default method and the paper's methods, on phantoms with known stains and densities."""

import numpy as np
import pytest
from helpers.colors import compute_delta_e, compute_median_lab, load_rgb
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import spearmanr
from threadpoolctl import threadpool_limits

import wsinorm
from wsinorm.color.density import compute_angle_degrees, linear_to_srgb, rgb_to_density
from wsinorm.methods.phantom import draw_phantom

TARGET = draw_phantom(512, seed=1)
#: The same section with other stain vectors, paler hematoxylin and a yellower background.
SOURCE = draw_phantom(512, [[0.55, 0.76, 0.35], [0.10, 0.95, 0.28]], (240, 233, 224), (0.65, 1.2), seed=1)
IS_TISSUE = TARGET.densities.sum(2) > 0


def compute_snr_db(truth, estimate):
    return 10 * np.log10((truth**2).sum((0, 1)) / ((truth - estimate) ** 2).sum((0, 1)))


def draw_section(size=512, seed=1, overlap=1, **options):
    """Return a phantom whose stains overlap by default, as real ones do."""
    return draw_phantom(size, seed=seed, overlap=overlap, **options)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.tuples(st.floats(0.48, 0.78), st.floats(0.58, 0.82), st.floats(0.15, 0.45)),
    st.tuples(st.floats(0.03, 0.32), st.floats(0.8, 1), st.floats(0.08, 0.55)),
    st.tuples(st.floats(0.6, 1.3), st.floats(0.6, 1.4)),
    st.integers(0, 99),
)
def test_known_stains_are_recovered_within_three_degrees(hematoxylin, eosin, strength, seed):
    assume(compute_angle_degrees(hematoxylin, eosin) > 15)
    phantom = draw_phantom(384, [hematoxylin, eosin], strength=strength, seed=seed)
    assert compute_angle_degrees(wsinorm.fit(phantom.image).stains, phantom.stains).max() < 3


@pytest.mark.parametrize("overlap", [0, 1])
def test_differently_stained_section_matches_reference(overlap):
    target = draw_section(overlap=overlap).image
    source = draw_section(
        stains=SOURCE.stains, background=SOURCE.background, strength=(0.65, 1.2), overlap=overlap
    ).image
    initial_delta_e = compute_delta_e(source, target)[IS_TISSUE].mean()
    assert initial_delta_e > 10
    assert compute_delta_e(wsinorm.normalize(source, target), target)[IS_TISSUE].mean() < 2.5


WEAK_HEMATOXYLIN = pytest.mark.xfail(strict=True, reason="with strong eosin, two fifths of the difference can remain")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(30), 170, pytest.param(353, marks=WEAK_HEMATOXYLIN)])
def test_random_staining_leaves_a_third_of_the_difference_and_preserves_hue_order(seed):
    rng = np.random.default_rng(seed)
    stains = np.abs(TARGET.stains + rng.normal(0, 0.05, (2, 3)))
    strength = rng.uniform(0.55, 1.4, 2)
    target = draw_section(384, seed)
    source = draw_section(384, seed, stains=stains, strength=strength)
    is_tissue = target.densities.sum(2) > 0.3
    result = wsinorm.normalize(source.image, target.image)

    initial_delta_e = compute_delta_e(source.image, target.image)[is_tissue].mean()
    assert compute_delta_e(result, target.image)[is_tissue].mean() < max(initial_delta_e / 3, 2.3)
    before = rgb_to_density(source.image[is_tissue], target.background)
    after = rgb_to_density(result[is_tissue], target.background)
    assert spearmanr(before[:, 0] / before[:, 1], after[:, 0] / after[:, 1]).statistic > 0.9


@pytest.mark.parametrize("factor", [2, 4])
def test_lower_magnification_gives_same_colors(factor):
    def downsample(image):
        return np.array(Image.fromarray(image).reduce(factor))

    image = draw_section(1024, stains=SOURCE.stains, strength=(0.65, 1.2)).image
    assert compute_delta_e(wsinorm.normalize(downsample(image)), downsample(wsinorm.normalize(image))).mean() < 2.3


@pytest.mark.parametrize("method", ["rfcc", "rfcc-fixed"])
def test_blas_thread_count_does_not_change_profile_or_pixels(method):
    large_image = np.tile(SOURCE.image, (6, 6, 1))
    results = set()
    for thread_count in (1, 2, 5):
        with threadpool_limits(thread_count, "blas"):
            profile = wsinorm.fit(large_image, method)
            pixels = wsinorm.normalize(SOURCE.image, method=method)
        results.add((profile, pixels.tobytes()))
    assert len(results) == 1


def test_patches_fitted_alone_stay_close_to_whole_image():
    image = draw_section(896, stains=SOURCE.stains, strength=(0.65, 1.2)).image
    expected = wsinorm.normalize(image)
    patches = [np.s_[224 * y : 224 * y + 224, 224 * x : 224 * x + 224] for y, x in np.ndindex(4, 4)]
    distances = [compute_delta_e(wsinorm.normalize(image[patch]), expected[patch]).mean() for patch in patches]
    assert np.mean(distances) < 3.6
    assert max(distances) < 10


def test_anchors_match_non_nuclear_and_nuclear_colors():
    phantom = draw_section()
    is_non_nuclear = (phantom.densities.sum(2) > 0.2) & ~phantom.nuclei
    anchors = wsinorm.fit(phantom.image).parameters["anchors"]
    for anchor, mask in zip(anchors, (is_non_nuclear, phantom.nuclei), strict=True):
        assert np.linalg.norm(compute_median_lab(anchor / 255) - compute_median_lab(phantom.image[mask])) < 5


def test_clusters_follow_scanner_hue_rotation():
    def fit_cluster_hues(phantom):
        return np.array([cluster.hue_degrees for cluster in wsinorm.fit(phantom.image).clusters])

    original_hues = fit_cluster_hues(draw_section())
    rotated_hues = fit_cluster_hues(draw_section(stains=[[0.42, 0.78, 0.46], [0.12, 0.8, 0.58]]))
    assert ((rotated_hues - original_hues) % 360 > 10).all()


@pytest.mark.slow
def test_fitted_clusters_reduce_protocol_spread_more_than_fixed_clusters(data):
    images = [load_rgb(path) for path in data.glob("protocols/blockA/*")]

    def measure_spread(method):
        tissues = [wsinorm.normalize(image, method=method)[image.min(2) < 200] for image in images]
        colors = np.array([compute_median_lab(tissue) for tissue in tissues])
        return np.linalg.norm(colors - colors.mean(0), axis=1).mean()

    assert measure_spread("rfcc") < measure_spread("rfcc-fixed")


@pytest.mark.parametrize(("method", "max_delta_e"), [("rfcc", 0), ("rfcc-paper", 1.5)])
def test_reference_maps_to_itself(method, max_delta_e):
    result = wsinorm.normalize(SOURCE.image, SOURCE.image, method=method)
    assert compute_delta_e(result, SOURCE.image).mean() <= max_delta_e


def test_nuclear_fraction_barely_changes_colors():
    phantom = draw_phantom(1024, SOURCE.stains, seed=2, margin=0)

    def split_tiles(array):
        return array.reshape(8, 128, 8, 128, -1).swapaxes(1, 2).reshape(64, 128, 128, -1)

    by_nuclear_fraction = np.argsort(split_tiles(phantom.nuclei).mean((1, 2, 3)))
    whole_profile = wsinorm.fit(phantom.image)
    for indices in (by_nuclear_fraction[:16], by_nuclear_fraction[-16:]):
        mosaic = np.hstack(split_tiles(phantom.image)[indices])
        assert compute_delta_e(wsinorm.normalize(mosaic), wsinorm.normalize(mosaic, source=whole_profile)).mean() < 2.5


@pytest.mark.parametrize("strength", [(1.5, 0.3), (0.6, 1.4), (0.35, 1.9)])
def test_nuclei_stay_darker_and_bluer_than_stroma(strength):
    result = wsinorm.normalize(draw_phantom(512, strength=strength, seed=1).image, TARGET.image)
    nuclei = compute_median_lab(result[TARGET.nuclei])
    stroma = compute_median_lab(result[IS_TISSUE & ~TARGET.nuclei & ~TARGET.epithelium])
    assert nuclei[0] < stroma[0] - 15
    assert nuclei[2] < stroma[2] - 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stains", "stain_set"), [("he", "he"), ("hdab", "hdab"), ("hed", "hed"), (2, "hdab"), (3, "hed")]
)
def test_two_and_three_stains_are_estimated_separated_and_normalized(stains, stain_set):
    target = draw_phantom(640, stain_set, seed=3)
    stain_count = len(target.stains)
    offsets = np.array([[-0.05, 0.03, 0.03], [0.04, 0, -0.05], [0.03, -0.04, 0.02]])[:stain_count]
    source = draw_phantom(640, target.stains + offsets, (238, 236, 230), (0.7, 1.25, 0.8)[:stain_count], seed=3)

    profile = wsinorm.fit(source.image, stains=stains)
    order = compute_angle_degrees(profile.stains[:, None], source.stains).argmin(0)
    if isinstance(stains, str):
        assert order.tolist() == sorted(order)
    assert compute_angle_degrees(profile.stains[order], source.stains).max() < 3
    assert compute_snr_db(source.densities, wsinorm.separate(source.image, profile)[..., order]).min() > 14

    # The section is its own control, so that DAB is matched too.
    control = None if stains == "he" else profile
    result = wsinorm.normalize(source.image, target.image, stains=stains, control=control)
    max_delta_e = compute_delta_e(source.image, target.image).mean() / 3
    if stains == "hed":
        # Changing a hue would change the measured DAB, so the ideal is the source's stains at the target's strengths.
        ideal = draw_phantom(640, source.stains, seed=3)
        max_delta_e = 1.05 * compute_delta_e(ideal.image, target.image).mean()
    assert compute_delta_e(result, target.image).mean() < max_delta_e


@pytest.mark.parametrize("stain_set", ["he", "hed"])
def test_given_stains_are_used_unchanged(stain_set):
    phantom = draw_phantom(384, stain_set, noise=0)
    assert wsinorm.fit(phantom.image, stains=phantom.stains).stains == pytest.approx(phantom.stains)
    assert compute_snr_db(phantom.densities, wsinorm.separate(phantom.image, stains=phantom.stains)).min() > 25


@pytest.mark.parametrize("method", ["rfcc-paper", "rfcc-cosine", "rfcc-hard", "rfcc-fuzzy"])
def test_paper_methods_recover_stains_in_linear_rgb(method):
    profile = wsinorm.fit(np.rint(linear_to_srgb(SOURCE.image)).astype(np.uint8), method)
    assert compute_angle_degrees(profile.stains, SOURCE.stains).max() < 8
    assert [cluster.name for cluster in profile.clusters] == ["hematoxylin", "eosin", "achromatic"]


def test_normalize_is_deterministic_and_does_not_modify_input():
    image = SOURCE.image.copy()
    assert np.array_equal(wsinorm.normalize(image), wsinorm.normalize(image))
    assert np.array_equal(image, SOURCE.image)
