"""The classifiers' components, compared with SciPy, scikit-image, scikit-learn and values computed by hand."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.feature import graycomatrix, graycoprops

from wsinorm._utils.geometry import Region
from wsinorm.classify import feature_kernels, filters
from wsinorm.classify.classifier import TrainingOptions
from wsinorm.classify.feature_bank import compute_feature_bank
from wsinorm.classify.features import FEATURE_GROUPS, compute_features, compute_haralick_statistics, get_group_name
from wsinorm.classify.patches import PatchClassifier, sample_patches
from wsinorm.classify.regression import RIDGE_PENALTY, fit_logistic_regression, rank_by_backward_elimination
from wsinorm.classify.slic import CELL_SIZE, FEATURE_RADIUS, Superpixels
from wsinorm.classify.superpixel import FeatureTable
from wsinorm.classify.tile import MIRROR_WIDTH, create_tile, create_training_example, is_tissue
from wsinorm.classify.wndchrm import WndchrmClassifier
from wsinorm.methods.phantom import draw_phantom

PHANTOM = draw_phantom((300, 260), seed=2)
EXAMPLE = create_training_example(PHANTOM.image, is_tissue(PHANTOM.image), PHANTOM.epithelium, ~PHANTOM.epithelium)
hypothesis_settings = settings(max_examples=20, deadline=None, derandomize=True)


def create_tile_at(rgb, x=0, y=0):
    return create_tile(rgb, is_tissue(rgb), Region(x, y, rgb.shape[1], rgb.shape[0]))


def test_background_requires_all_channels_at_least_200():
    pixels = np.array([[200, 200, 200], [255, 199, 255], [0, 0, 0]], np.uint8)
    assert is_tissue(pixels).tolist() == [False, True, True]


def test_tile_is_padded_by_reflection():
    rgb = np.random.default_rng(0).integers(0, 200, (40, 33, 3), np.uint8)
    tile = create_tile_at(rgb)
    padding = (MIRROR_WIDTH, MIRROR_WIDTH)
    np.testing.assert_array_equal(tile.rgb, np.pad(rgb, (padding, padding, (0, 0)), "symmetric"))
    assert tile.tissue.sum() == 40 * 33


@hypothesis_settings
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 12))
def test_filters_match_scipy(height, width, radius):
    plane = np.random.default_rng(radius).normal(size=(height, width)).astype(np.float32)
    size = 2 * radius + 1
    expected = ndimage.gaussian_filter(plane, 2.0, radius=radius, mode="constant")
    np.testing.assert_allclose(filters.blur(plane, 2.0, radius), expected, atol=1e-5)
    np.testing.assert_allclose(filters.blur(np.dstack([-plane, plane]), 2.0, radius)[..., 1], expected, atol=1e-5)
    np.testing.assert_array_equal(filters.dilate(plane, size), ndimage.maximum_filter(plane, size, mode="constant"))
    np.testing.assert_array_equal(filters.erode(plane, size), ndimage.minimum_filter(plane, size, mode="constant"))


def test_superpixels_cover_tissue_and_follow_off_grid_edge():
    rgb = np.full((96, 96, 3), (220, 120, 180), np.uint8)
    rgb[:, 38:] = (90, 50, 140)
    rgb[60:70, 10:25] = 240
    tile = create_tile_at(rgb)
    superpixels = Superpixels(tile)
    np.testing.assert_array_equal(superpixels.render_values(np.ones(superpixels.shape, np.float32)), tile.tissue)
    dark_area = superpixels.count_pixels(tile.rgb[..., 0] == 90)
    assert dark_area.sum() == 96 * 58
    # A fixed grid would misassign 6 pixels per row. The tolerance is one plane pixel, which is 2 image pixels.
    assert np.minimum(dark_area, superpixels.area - dark_area).sum() <= 2 * 96


def test_features_span_six_families_and_are_finite():
    features = compute_features(Superpixels(EXAMPLE.tile))
    families = {FEATURE_GROUPS[get_group_name(name)].family for name in features}
    assert families == {"color", "texture", "shape", "size", "neighbors", "sub-objects"}
    for name, values in features.items():
        assert np.isfinite(values).all(), name
        assert np.ptp(values) > 0, name


def test_pixels_beyond_feature_radius_affect_no_feature():
    rgb = draw_phantom((560, 64), seed=1, margin=0).image
    modified_rgb = rgb.copy()
    modified_rgb[:, 320:] = np.random.default_rng(0).integers(0, 190, (64, 240, 3))
    original = compute_features(Superpixels(create_tile_at(rgb)))
    modified = compute_features(Superpixels(create_tile_at(modified_rgb)))
    first_tissue_column = np.flatnonzero(original["size: area (own)"].any(axis=0))[0]
    end = first_tissue_column + 320 // CELL_SIZE - FEATURE_RADIUS
    assert all(np.array_equal(original[name][:, :end], modified[name][:, :end]) for name in original)
    assert any(not np.array_equal(original[name][:, : end + 3], modified[name][:, : end + 3]) for name in original)


def test_uniform_square_has_analytic_feature_values():
    superpixels = Superpixels(create_tile_at(np.full((CELL_SIZE, CELL_SIZE, 3), (100, 50, 150), np.uint8)))
    features = compute_features(superpixels)
    expected = {
        "green: mean (own)": np.log(263 / 58),
        "size: area (own)": 256,
        "size: border length (own)": 64,
        "size: length (own)": 16,
        "shape: asymmetry (own)": 0,
        "shape: shape index (own)": 1,
        "white space: share of border (own)": 1,
        "co-occurrence: homogeneity (own)": 1,
    }
    actual = {name: features[name][superpixels.area > 0].item() for name in expected}
    assert actual == pytest.approx(expected, abs=1e-4)


def test_co_occurrence_statistics_match_scikit_image():
    # With a two-pixel frame of level 0, the pairs that leave the labeled area affect only the entry (0, 0).
    levels = np.pad(np.random.default_rng(0).integers(0, 8, (20, 20), np.int32), 2)
    labels = np.pad(np.zeros((22, 22), np.int32), 1, constant_values=-1)
    counts = feature_kernels.accumulate_co_occurrences(levels, labels, 1)[0]
    angles = np.arange(4) * np.pi / 4
    matrix = graycomatrix(levels.astype(np.uint8), [1], angles, levels=8, symmetric=True).sum(axis=3, keepdims=True)
    np.testing.assert_array_equal(8 * counts[1:], matrix.ravel()[1:])

    statistics = dict(compute_haralick_statistics(matrix.ravel() / matrix.sum()))
    skimage_names = {"homogeneity": "homogeneity", "contrast": "contrast", "entropy": "entropy", "second moment": "ASM"}
    for name, skimage_name in skimage_names.items():
        assert statistics[name] == pytest.approx(graycoprops(matrix, skimage_name).item(), rel=1e-4)


def test_dark_objects_match_scipy_components_of_minimum_area():
    dark = np.random.default_rng(3).random((30, 30)) < 0.4
    labels = np.pad(np.zeros((28, 28), np.int32), 1, constant_values=-1)
    components, _ = ndimage.label(dark & (labels == 0))
    areas = np.bincount(components.ravel())[1:]
    areas = areas[areas >= 4]
    sums = feature_kernels.accumulate_dark_objects(dark, labels, 1)
    assert sums[0, :3].tolist() == [len(areas), areas.sum(), (areas**2).sum()]


def test_superpixel_is_labeled_above_95_percent_purity():
    table = FeatureTable(
        features={},
        context=None,
        area=np.full(5, 100),
        epithelium_area=np.array([96, 95, 4, 50, 90]),
        stroma_area=np.array([4, 5, 96, 50, 0]),
    )
    assert table.is_labeled.tolist() == [True, False, True, False, False]
    assert table.is_epithelium[[0, 2]].tolist() == [True, False]


def create_regression_problem():
    """Return features and labels that depend on columns 4 and 2. Column 1 is correlated with column 4."""
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (2000, 7)).astype(np.float32)
    features[:, 1] += features[:, 4]
    labels = 3 * features[:, 4] - 1.5 * features[:, 2] + rng.logistic(size=2000) / 2 > 0
    return features, labels


def test_backward_elimination_matches_brute_force_refitting():
    features, labels = create_regression_problem()
    standardized = (features - features.mean(axis=0)) / features.std(axis=0)
    targets = labels - labels.mean()
    remaining = list(range(7))

    def compute_loss_without(excluded_column):
        columns = [column for column in remaining if column != excluded_column]
        penalty_rows = np.sqrt(RIDGE_PENALTY * len(features)) * np.eye(len(columns))
        design_matrix = np.vstack([standardized[:, columns], penalty_rows])
        _, residuals, _, _ = np.linalg.lstsq(design_matrix, np.pad(targets, (0, len(columns))))
        return residuals[0]

    eliminated = []
    while len(remaining) > 1:
        column = min(remaining, key=compute_loss_without)
        eliminated.append(column)
        remaining.remove(column)
    expected = remaining + eliminated[::-1]
    assert rank_by_backward_elimination(features, labels).tolist() == expected
    assert expected[:2] == [4, 2]


def test_l1_penalty_zeroes_weights_of_irrelevant_features():
    model = fit_logistic_regression(*create_regression_problem(), penalty=0.03)
    assert np.sign(model.weights).tolist() == [0, 0, -1, 0, 1, 0, 0]


def test_weighted_neighbor_distances_match_formula():
    labels = np.arange(60) % 2 == 0
    features = np.random.default_rng(0).random((60, 14)).astype(np.float32)
    features[np.ix_(labels, [3, 8])] += [0.6, 0.4]
    classifier = WndchrmClassifier.fit(features, labels)
    assert classifier.feature_indices.tolist() == [3, 8]

    selected = features[:, [3, 8]].astype(float)
    mean_difference = selected[labels].mean(axis=0) - selected[~labels].mean(axis=0)
    fisher_scores = mean_difference**2 / (selected[labels].var(axis=0) + selected[~labels].var(axis=0))
    similarities = ((fisher_scores * (selected - 0.7) / np.ptp(selected, axis=0)) ** 2).sum(axis=1) ** -5
    expected = similarities[labels].sum() / similarities.sum()
    assert classifier.predict_features(np.full((1, 14), 0.7, np.float32))[0] == pytest.approx(expected, abs=1e-3)


def test_feature_bank_is_finite_on_uniform_patches():
    patches = np.stack([np.full((31, 31, 3), value, np.uint8) for value in (0, 128, 255)])
    assert np.isfinite(compute_feature_bank(patches)).all()


def test_sampled_patches_are_balanced_and_centered_on_their_class():
    rgb = np.where(PHANTOM.epithelium[..., None], 50, 150).astype(np.uint8).repeat(3, axis=2)
    example = create_training_example(rgb, is_tissue(rgb), epithelium=rgb[..., 0] == 50, stroma=rgb[..., 0] > 50)
    patches, labels = sample_patches([example], max_count=400, seed=0)
    assert patches.shape == (400, 31, 31, 3)
    assert labels.sum() == 200
    np.testing.assert_array_equal(patches[:, 15, 15, 0] == 50, labels)


class CenterPixelClassifier(PatchClassifier):
    """Returns a linear function of each patch's center pixel."""

    stride = 8
    train = serialize = deserialize = None

    def predict_batch(self, patches):
        return (patches[:, 15, 15, 0] + patches[:, 15, 15, 1] / 3).astype(np.float32)


@hypothesis_settings
@given(st.integers(-50, 50), st.integers(-50, 50))
def test_patch_grid_interpolation_reproduces_linear_ramp(x, y):
    rgb = np.dstack([*np.indices((90, 80)), np.zeros((90, 80))]).astype(np.uint8)
    actual = CenterPixelClassifier().predict(create_tile_at(rgb, x, y), Region(x + 10, y + 12, 55, 61))
    np.testing.assert_allclose(actual, (rgb[..., 0] + rgb[..., 1] / 3)[12:73, 10:65], atol=1e-3)


def test_cnn_on_whole_image_matches_published_architecture_per_patch():
    torch = pytest.importorskip("torch")
    from torch import nn

    from wsinorm.classify.cnn import CNNClassifier

    classifier = CNNClassifier.train([EXAMPLE], TrainingOptions(steps=5))
    network = nn.Sequential(
        nn.Conv2d(3, 20, 4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(20, 40, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(1000, 400),
        nn.Tanh(),
        nn.Linear(400, 400),
        nn.Tanh(),
        nn.Linear(400, 2),
    )
    for index, name in ((0, "conv1"), (3, "conv2"), (7, "full1"), (9, "full2"), (11, "out")):
        layer = network[index]
        layer.weight.data = torch.tensor(classifier.weights[name]).reshape(layer.weight.shape)
        layer.bias.data = torch.tensor(classifier.weights[f"{name}.bias"])

    probabilities = classifier.predict(EXAMPLE.tile, Region(0, 0, 300, 260))
    tissue_grid_points = 8 * np.argwhere(is_tissue(PHANTOM.image)[::8, ::8])
    for y, x in tissue_grid_points[[200, 400]]:
        patch = torch.tensor(PHANTOM.image[y - 15 : y + 16, x - 15 : x + 16]).permute(2, 0, 1)
        expected = network((patch[None] - 160.0) / 64).softmax(1)[0, 1].item()
        assert probabilities[y, x] == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def import_study_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "pipelines/epithelium_study")
    return importlib.import_module


def test_study_auc_matches_scikit_learn(import_study_module):
    metrics = pytest.importorskip("sklearn.metrics")
    scores = import_study_module("scores")
    rng = np.random.default_rng(0)
    labels = rng.random((4, 500)) < 0.3
    weights = rng.integers(1, 9, (4, 500))
    logits = 2 * rng.normal(size=(4, 500)) + np.where(labels, 2, 0)
    negative_weights = np.where(labels, 0, weights)
    positive_weights = np.where(labels, weights, 0)
    histograms = list(map(scores.compute_histogram, logits, negative_weights, positive_weights, strict=True))

    auc, *replicates = scores.bootstrap_auc(np.array(histograms))
    expected = metrics.roc_auc_score(labels.ravel(), logits.ravel(), sample_weight=weights.ravel())
    assert auc == pytest.approx(expected, abs=5e-4)
    assert min(replicates) < auc < max(replicates)


def test_study_split_keeps_patients_together(import_study_module):
    cohorts = import_study_module("cohorts")
    cases = [cohorts.Case(str(index), group, None, None) for index, group in enumerate("aaabbcdd")]
    training_cases, test_cases = cohorts.split_by_group(cases, step=3)
    assert [case.group for case in training_cases] == list("bbdd")
    assert [case.group for case in test_cases] == list("aaac")


def test_study_color_shift_matches_target_median(import_study_module):
    cohorts = import_study_module("cohorts")
    source = cohorts.Case("source", "a", PHANTOM.image, PHANTOM.epithelium)
    target = cohorts.Case("target", "b", draw_phantom(256, strength=(0.6, 1.5)).image, None)
    (shifted,) = cohorts.shift_colors([source], [target])
    actual = np.median(shifted[source.tissue], axis=0)
    np.testing.assert_allclose(actual, np.median(target.tissue_colors, axis=0), atol=2)
