"""Each measure, compared with a value computed by hand or by another library."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsinorm.evaluate import measures

# The medians and maxima of W for three images.
MEDIANS = [100, 120, 60]
MAXIMA = [200, 150, 240]


def test_stain_deviation_is_the_sample_deviation_of_unit_vectors():
    # (3, 4, 0) and (8, 6, 0) are (0.6, 0.8, 0) and (0.8, 0.6, 0); two values 0.2 apart deviate by 0.2 / sqrt(2).
    stains = [[[3, 4, 0], [0, 1, 0]], [[8, 6, 0], [0, 5, 0]]]
    np.testing.assert_allclose(measures.stain_deviation(stains), [[0.141421, 0.141421, 0], [0, 0, 0]], atol=1e-6)


def test_signal_to_noise_matches_manual_calculation():
    # The signal power is 25, and the noise power is 0.25.
    assert measures.signal_to_noise([3, 4], [3.3, 3.6]) == pytest.approx(20)


def test_symmetric_kl_matches_manual_calculation():
    # With a pseudocount of 1 in each bin, p = (3/4, 1/4) and q = (1/2, 1/2): ln(3/2) / 4 + ln(2) / 4.
    truth = [0, 0, 0, 0, 0, 1]
    estimate = [0, 0.1, 0.2, 0.8, 0.9, 7]
    assert measures.symmetric_kl(truth, estimate, bins=2) == pytest.approx(np.log(3) / 4)


def test_w_is_channel_mean_without_overflow():
    pixels = np.array([[10, 20, 30], [250, 255, 245], [90, 100, 110], [40, 50, 60]], np.uint8)  # 20, 250, 100, 50
    assert measures.median_and_maximum(pixels) == (75, 250)


def test_nmi_is_median_over_maximum():
    assert measures.nmi(MEDIANS, MAXIMA).tolist() == [0.5, 0.8, 0.25]


def test_bicc_matches_manual_calculation():
    # The pairs give 220/200 = 1.1, 160/240 = 2/3 and 180/240 = 0.75; each image adds its two and divides by 4.
    np.testing.assert_allclose(measures.bicc(MEDIANS, MAXIMA), [0.441667, 0.4625, 0.354167], atol=1e-6)


def test_wscc_matches_manual_calculation():
    # (0.5 * 0.441667 + 0.8 * 0.4625 + 0.25 * 0.354167) / 3
    assert measures.wscc(MEDIANS, MAXIMA) == pytest.approx(0.226458, abs=1e-6)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 100), st.integers(100, 105)), min_size=2, max_size=12))
def test_bicc_matches_pairwise_equation_19(images):
    expected = []
    for index, (median, maximum) in enumerate(images):
        others = images[:index] + images[index + 1 :]
        ratios = [(median + other_median) / max(maximum, other_maximum) for other_median, other_maximum in others]
        expected.append(sum(ratios) / (2 * len(others)))
    np.testing.assert_allclose(measures.bicc(*zip(*images, strict=True)), expected)


def test_between_image_measures_are_nan_for_one_image():
    assert np.isnan(measures.bicc([100], [200])).all()
    assert np.isnan(measures.wscc([100], [200]))
    assert np.isnan(measures.stain_deviation([[[1, 0, 0]]])).all()
    assert np.isnan(measures.distances_from_mean([[50, 0, 0]])).all()


def test_hue_statistics_are_circular():
    # 355 plus and minus 10 degrees: R = cos(10 degrees) = 0.984808, and sqrt(-2 ln R) = 0.174979 radians.
    assert measures.circular_mean_and_deviation([345, 5]) == pytest.approx((355, 10.0255), abs=1e-3)
    # Three angles of 0 and one of 90: atan(1 / 3).
    assert measures.circular_mean_and_deviation([0, 0, 0, 90])[0] == pytest.approx(18.4349, abs=1e-3)


def test_color_spread_is_the_distance_from_the_mean_color():
    # The mean is (50, 10, 0).
    colors = [[53, 14, 0], [47, 6, 12], [50, 10, -12]]
    assert measures.distances_from_mean(colors).tolist() == [5, 13, 12]


def test_ssim_of_uniform_images_is_the_luminance_term():
    a = np.full((9, 9, 3), 100, np.uint8)
    b = np.full((9, 9, 3), 200, np.uint8)
    assert measures.structural_similarity(a, b) == pytest.approx((40000 + 6.5025) / (50000 + 6.5025), abs=1e-5)
    assert np.isnan(measures.structural_similarity(a[:6], b[:6]))


def test_ssim_matches_scikit_image_on_float64_intensities():
    from skimage.metrics import structural_similarity

    rng = np.random.default_rng(0)
    a = rng.integers(180, 256, (40, 50, 3), np.uint8)
    b = (0.6 * a + rng.integers(0, 40, a.shape)).astype(np.uint8)
    expected = structural_similarity(a.mean(axis=2), b.mean(axis=2), data_range=255)
    assert measures.structural_similarity(a, b) == pytest.approx(expected, abs=1e-4)


def test_wilcoxon_p_value_matches_exact_enumeration():
    # Differences 2, 3, 4, 5 and -1: of the 32 ways to sign five ranks, 2 have negative ranks that add up to 1 or less.
    values = [12, 13, 14, 15, 9]
    baseline = [10] * 5
    assert measures.one_sided_tests(values, baseline)[:2] == (5, pytest.approx(2 / 32))
    assert measures.one_sided_tests(baseline, values)[1] == pytest.approx(31 / 32)


def test_paired_t_matches_manual_calculation():
    # Differences 1, 2, 3: t = 2 * sqrt(3). With two degrees of freedom, p = (1 - t / sqrt(t^2 + 2)) / 2.
    pair_count, _, p_value = measures.one_sided_tests([11, 22, 33, np.nan], [10, 20, 30, 40])
    assert pair_count == 3
    assert p_value == pytest.approx((1 - np.sqrt(12 / 14)) / 2)


@pytest.mark.filterwarnings("error")
def test_constant_difference_gives_limit_p_value_without_warning():
    assert measures.one_sided_tests([2, 3, 4], [1, 2, 3])[2] == 0
    assert measures.one_sided_tests([1, 2, 3], [2, 3, 4])[2] == 1


def test_identical_samples_give_nan_p_values():
    assert np.isnan(measures.one_sided_tests([1, 2, 3], [1, 2, 3])[1:]).all()
