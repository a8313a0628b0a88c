"""Rough-fuzzy circular clustering, against SciPy, worked examples and known mixtures."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from wsinorm.methods.circular import estimate_concentration, fit_von_mises, partition_circular_otsu
from wsinorm.methods.clustering import (
    OMEGAS,
    cluster_hues,
    compute_memberships,
    compute_silhouette,
    search_clusterings,
)

HUES = np.radians(np.arange(360))


def sample_mixture_histogram(degrees, kappas, fractions):
    """Return the histogram (360,) of 200,000 draws from a von Mises mixture."""
    rng = np.random.default_rng(0)
    components = zip(np.radians(degrees), kappas, fractions, strict=True)
    draws = np.concatenate([rng.vonmises(mu, kappa, int(2e5 * fraction)) for mu, kappa, fraction in components])
    return np.bincount(np.rint(np.degrees(draws)).astype(int) % 360, minlength=360).astype(float)


def compute_arc_degrees(mu, true_degrees):
    """Return the arcs (estimated, true), in degrees, between `mu` in radians and `true_degrees`."""
    return np.abs((np.degrees(mu)[:, None] - true_degrees + 180) % 360 - 180)


@pytest.mark.parametrize("kappa", [0.5, 8, 300, 2500])
def test_membership_is_square_root_of_von_mises_density(kappa):
    expected = stats.vonmises.pdf(HUES, kappa, loc=6.2) ** 0.5
    [memberships] = compute_memberships(np.array([6.2]), np.array([float(kappa)]), False)
    assert memberships == pytest.approx(expected, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("kappa", [0.2, 1, 2, 5, 40, 900])
def test_concentration_inverts_bessel_ratio(kappa):
    assert estimate_concentration(special.i1e(kappa) / special.i0e(kappa)) == pytest.approx(kappa, rel=0.02)


def test_mean_direction_matches_scipy_circmean():
    histogram = sample_mixture_histogram([340, 30], [20, 40], [0.6, 0.4])
    mu, _ = fit_von_mises(histogram)
    assert mu == pytest.approx(stats.circmean(np.repeat(HUES, histogram.astype(int))))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 359), st.integers(45, 120), st.floats(40, 300), st.floats(40, 300), st.floats(0.2, 0.8))
def test_two_components_are_recovered_at_any_hue(first_degrees, gap_degrees, first_kappa, second_kappa, fraction):
    degrees = np.array([first_degrees, first_degrees + gap_degrees])
    kappas = np.array([first_kappa, second_kappa])
    clustering = cluster_hues(sample_mixture_histogram(degrees, kappas, [fraction, 1 - fraction]), 2, 0.6)
    errors = compute_arc_degrees(clustering.mu, degrees)
    assert errors.min(0).max() < 1
    # The boundary has less weight than the core, so a cluster is narrower than its component.
    estimated_kappas = clustering.kappa[errors.argmin(0)]
    assert (estimated_kappas > 0.9 * kappas).all()
    assert (estimated_kappas < 3 * kappas).all()


@pytest.mark.parametrize("variant", ["rough-fuzzy", "cosine", "hard", "fuzzy"])
def test_three_components_spanning_zero_are_recovered(variant):
    degrees = np.array([358, 110, 240])
    histogram = sample_mixture_histogram(degrees, [150, 40, 60], [0.4, 0.2, 0.4])
    _, clustering = search_clusterings({0.5: histogram}, 3, variant)
    assert compute_arc_degrees(clustering.mu, degrees).min(0).max() < 2


def test_hues_between_clusters_are_in_boundary():
    histogram = sample_mixture_histogram([340, 20], [40, 40], [0.5, 0.5])
    is_core = cluster_hues(histogram, 2, 0.8).is_core
    assert is_core[[340, 20]].all()
    assert not is_core[0]
    assert cluster_hues(histogram, 2, 0.8, "hard").is_core.all()
    assert not cluster_hues(histogram, 2, 0.8, "fuzzy").is_core.any()


def test_otsu_arc_can_span_zero():
    labels = partition_circular_otsu(sample_mixture_histogram([0, 90, 200], [30, 30, 30], [0.4, 0.3, 0.3]), 3)
    assert labels[345] == labels[15]
    assert len({labels[0], labels[90], labels[200]}) == 3


def test_silhouette_matches_worked_example():
    histogram = np.zeros(360)
    histogram[[350, 10, 90]] = 1
    labels = np.zeros(360, int)
    labels[90] = 1
    # 350 and 10 have a mean distance of 10 within their cluster, and distances of 100 and 80 to the other.
    assert compute_silhouette(histogram, labels) == pytest.approx((90 / 100 + 70 / 80 + 1) / 3)


def test_search_selects_alpha_with_best_separated_clusters():
    kappa_by_alpha = {0.1: 15, 0.4: 90, 1: 30}
    histograms = {
        alpha: sample_mixture_histogram([300, 350], [kappa, kappa], [0.5, 0.5])
        for alpha, kappa in kappa_by_alpha.items()
    }
    alpha, clustering = search_clusterings(histograms, 2)
    assert alpha == 0.4
    assert clustering.omega in OMEGAS
