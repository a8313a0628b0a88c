"""Linear probes on encoder features. No slide is ever in both the training set and the test set of a split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array
from wsinorm.errors import Message, Parameter
from wsinorm.evaluate.features import AUGMENTATION_METHOD, PatchFeatures
from wsinorm.io.dataset import Sample
from wsinorm.sampling.regions import sample_with_fixed_seed

BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]

#: The names of the measures, which are CSV columns.
SITE_ACCURACY = "site accuracy"
TRANSFER_ACCURACY = "transfer"
CONFOUNDED_ACCURACY = "confounded"
#: 1 if higher is better, and -1 if lower is better.
PROBE_DIRECTIONS = {TRANSFER_ACCURACY: 1, CONFOUNDED_ACCURACY: 1, SITE_ACCURACY: -1}

FOLD_COUNT = 5
BOOTSTRAP_COUNT = 1000
MAX_SPLIT_COUNT = 200
MIN_TRAINING_PATCHES_PER_CLASS = 3
MIN_TEST_SLIDES = 4

_DATA_REQUIREMENTS = {
    SITE_ACCURACY: "it requires two sites with at least two slides each",
    TRANSFER_ACCURACY: (
        "it requires a site that has two classes, and at least four slides with those classes from other sites"
    ),
    CONFOUNDED_ACCURACY: "it requires two sites that each have the two most frequent classes, on at least two slides",
}
_LABEL_REQUIREMENT = Message(t"it requires masks, or a column label in {Parameter('groups')}")


class BootstrapEstimate(NamedTuple):
    """A balanced accuracy, or a difference of two, with its bootstrap distribution over slides."""

    value: float
    #: Shape (BOOTSTRAP_COUNT,). All methods use the same resamples, so their replicates are paired.
    replicates: Float64Array

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% percentile interval."""
        low, high = np.nanquantile(self.replicates, [0.025, 0.975])
        return float(low), float(high)

    @property
    def sign(self) -> int:
        """1 if the whole interval is positive, -1 if it is negative, and otherwise 0."""
        low, high = self.interval
        if low > 0:
            return 1
        return -1 if high < 0 else 0

    def subtract(self, other: BootstrapEstimate) -> BootstrapEstimate:
        """Return the paired difference."""
        return BootstrapEstimate(self.value - other.value, self.replicates - other.replicates)


@dataclass(frozen=True)
class ProbeResults:
    """The accuracies of the linear probes. Each measure is either in `figures` or in `missing_reasons`."""

    encoder_name: str
    encoder_digest: str
    patch_count: int
    slide_count: int
    #: The accuracy by measure and then by method.
    figures: dict[str, dict[str, BootstrapEstimate]] = field(default_factory=dict)
    #: For each measure in `figures`, the accuracy of random guessing and a description of the test data.
    chance_levels: dict[str, float] = field(default_factory=dict)
    test_descriptions: dict[str, str] = field(default_factory=dict)
    #: For each other measure, the reason why it could not be computed.
    missing_reasons: dict[str, str] = field(default_factory=dict)


class PatchMetadata(NamedTuple):
    """The integer-coded attributes of all patches, each with shape (patches,)."""

    slides: IndexArray
    sites: IndexArray
    labels: IndexArray
    is_labeled: BoolArray


class Split(NamedTuple):
    """The masks (patches,) of a training set and its test set."""

    train: BoolArray
    test: BoolArray


def run_probes(
    samples: Sequence[Sample],
    features: Sequence[PatchFeatures | None],
    encoder_name: str,
    encoder_digest: str,
    identity_method: str,
) -> ProbeResults:
    """Evaluate all probes for each method.

    `features` has an item for each sample, which is None if the sample has no patches. `identity_method` is the name
    of the method that does not normalize.
    """
    images = [(sample, item) for sample, item in zip(samples, features, strict=True) if item is not None]
    if not images:
        reasons = dict.fromkeys(PROBE_DIRECTIONS, "no patch contains tissue")
        return ProbeResults(encoder_name, encoder_digest, patch_count=0, slide_count=0, missing_reasons=reasons)
    metadata = _collect_metadata(images)
    views_by_method = _collect_views([item for _, item in images], identity_method)
    patch_count = len(metadata.slides)
    slide_count = int(metadata.slides.max()) + 1
    slide_weights = _draw_slide_weights(slide_count)
    splits_by_measure = {
        SITE_ACCURACY: list(iter_site_splits(metadata)),
        TRANSFER_ACCURACY: sample_with_fixed_seed(list(iter_transfer_splits(metadata)), MAX_SPLIT_COUNT),
        CONFOUNDED_ACCURACY: sample_with_fixed_seed(list(iter_confounded_splits(metadata)), MAX_SPLIT_COUNT),
    }

    results = ProbeResults(encoder_name, encoder_digest, patch_count, slide_count)
    for measure, splits in splits_by_measure.items():
        is_tested = np.zeros(patch_count, np.bool_)
        for split in splits:
            is_tested |= split.test
        test_slide_count = len(set(metadata.slides[is_tested]))
        test_site_count = len(set(metadata.sites[is_tested]))
        if test_slide_count < MIN_TEST_SLIDES:
            lacks_labels = measure != SITE_ACCURACY and not metadata.is_labeled.any()
            results.missing_reasons[measure] = _LABEL_REQUIREMENT if lacks_labels else _DATA_REQUIREMENTS[measure]
            continue

        if measure == SITE_ACCURACY:
            targets = metadata.sites
            estimate_accuracy = _estimate_pooled_accuracy
            class_counts = [test_site_count]
        else:
            targets = metadata.labels
            estimate_accuracy = _estimate_mean_accuracy
            class_counts = [len(set(targets[split.train])) for split in splits]
        results.figures[measure] = {}
        for method, views in views_by_method.items():
            predictions = [_fit_and_predict(views, targets, split) for split in splits]
            results.figures[measure][method] = estimate_accuracy(
                predictions, splits, targets, metadata.slides, slide_weights
            )
        results.chance_levels[measure] = float(np.mean(1 / np.array(class_counts)))
        results.test_descriptions[measure] = f"{test_slide_count} slides of {test_site_count} sites"
    return results


def iter_site_splits(metadata: PatchMetadata) -> Iterator[Split]:
    """Yield cross-validation folds over slides, stratified by site, so that each test site also occurs in training."""
    slides = metadata.slides
    sites = metadata.sites
    slides_by_site = {site: np.unique(slides[sites == site]) for site in np.unique(sites)}
    usable_sites = [site for site, site_slides in slides_by_site.items() if len(site_slides) >= 2]
    if len(usable_sites) < 2:
        return
    slide_folds = np.full(slides.max() + 1, -1)
    for offset, site in enumerate(usable_sites):
        site_slides = slides_by_site[site]
        slide_folds[site_slides] = (offset + np.random.default_rng(0).permutation(len(site_slides))) % FOLD_COUNT
    is_usable = np.isin(sites, usable_sites)
    for fold in range(FOLD_COUNT):
        test = is_usable & (slide_folds[slides] == fold)
        train = is_usable & ~test
        if test.any() and len(set(sites[train])) > 1:
            yield Split(train, test)


def iter_transfer_splits(metadata: PatchMetadata) -> Iterator[Split]:
    """Yield splits that train on one site, and test on the same classes at all other sites."""
    slides, sites, labels, is_labeled = metadata
    for site in np.unique(sites):
        in_site = is_labeled & (sites == site)
        class_sizes = np.bincount(labels[in_site], minlength=1)
        trainable_classes = np.flatnonzero(class_sizes >= MIN_TRAINING_PATCHES_PER_CLASS)
        in_trainable_class = is_labeled & np.isin(labels, trainable_classes)
        train = in_trainable_class & in_site
        test = in_trainable_class & ~np.isin(slides, slides[in_site])
        if len(set(labels[train])) >= 2 and len(set(labels[test])) >= 2:
            yield Split(train, test)


def iter_confounded_splits(metadata: PatchMetadata) -> Iterator[Split]:
    """Yield splits that train on one class from each of two sites, and test with the sites swapped."""
    slides, sites, labels, is_labeled = metadata
    top_classes = [label for label, _ in Counter(labels[is_labeled].tolist()).most_common(2)]
    if len(top_classes) < 2:
        return
    class_a = is_labeled & (labels == top_classes[0])
    class_b = is_labeled & (labels == top_classes[1])

    site_masks = []
    first_half_slides = []
    for site in np.unique(sites):
        in_site = sites == site
        first_half_slides += np.unique(slides[in_site])[::2].tolist()
        if (class_a & in_site).any() and (class_b & in_site).any():
            site_masks.append(in_site)
    first_half = np.isin(slides, first_half_slides)

    for site_a, site_b in permutations(site_masks, 2):
        train = (class_a & site_a) | (class_b & site_b)
        test = (class_b & site_a) | (class_a & site_b)
        if np.isin(slides[train], slides[test]).any():
            # A slide contains both classes, so train on one half of the slides and test on the other.
            splits = [Split(train & first_half, test & ~first_half), Split(train & ~first_half, test & first_half)]
        else:
            splits = [Split(train, test)]
        for split in splits:
            if _has_enough_patches(split, class_a) and _has_enough_patches(split, class_b):
                yield split


def _has_enough_patches(split: Split, in_class: BoolArray) -> bool:
    training_count = np.count_nonzero(split.train & in_class)
    return bool(training_count >= MIN_TRAINING_PATCHES_PER_CLASS and (split.test & in_class).any())


def _collect_metadata(images: Sequence[tuple[Sample, PatchFeatures]]) -> PatchMetadata:
    slide_names = []
    site_names = []
    label_names = []
    for sample, features in images:
        slide_names += [sample.slide or sample.name] * len(features.labels)
        site_names += [sample.group] * len(features.labels)
        label_names += features.labels
    return PatchMetadata(
        slides=np.unique_inverse(slide_names).inverse_indices,
        sites=np.unique_inverse(site_names).inverse_indices,
        labels=np.unique_inverse(label_names).inverse_indices,
        is_labeled=np.array([bool(name) for name in label_names]),
    )


def _collect_views(features: Sequence[PatchFeatures], identity_method: str) -> dict[str, NDArray[np.float32]]:
    """Return each method's features with shape (views, patches, features). Only augmentation has several views."""
    views = {
        method: np.concatenate([item.by_method[method] for item in features])[None] for method in features[0].by_method
    }
    augmented_views = np.concatenate([item.augmented for item in features], axis=1)
    views[AUGMENTATION_METHOD] = np.concatenate([views[identity_method], augmented_views])
    return views


def _draw_slide_weights(slide_count: int) -> Float64Array:
    """Return each slide's multiplicity (1 + BOOTSTRAP_COUNT, slide_count). Row 0 is the original sample."""
    resamples = np.random.default_rng(0).multinomial(slide_count, np.ones(slide_count) / slide_count, BOOTSTRAP_COUNT)
    return np.vstack([np.ones(slide_count), resamples])


def _normalize_features(features: NDArray[np.floating]) -> NDArray[np.floating]:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def _fit_and_predict(views: NDArray[np.float32], targets: IndexArray, split: Split) -> IndexArray:
    """Fit a class-balanced ridge classifier on L2-normalized features, and return its predictions for the test set.

    `views` has shape (views, patches, features). Training uses all views, and testing uses the first.
    """
    view_count, _, feature_count = views.shape
    training_patch_count = split.train.sum()
    training_features = _normalize_features(views[:, split.train].reshape(-1, feature_count))
    test_features = _normalize_features(views[0, split.test])
    training_targets = np.tile(targets[split.train], view_count)
    classes, class_indices, class_sizes = np.unique(training_targets, return_inverse=True, return_counts=True)

    sample_weights = 1 / (len(classes) * class_sizes[class_indices])
    mean = sample_weights @ training_features
    row_scales = np.sqrt(sample_weights * training_patch_count)[:, None]
    x = (training_features - mean) * row_scales
    y = (np.eye(len(classes))[class_indices] - 1 / len(classes)) * row_scales
    penalty = np.square(x).sum() / training_patch_count + 1e-12  # The total variance of one patch.
    if len(x) < feature_count:
        coefficients = x.T @ np.linalg.solve(x @ x.T + penalty * np.eye(len(x)), y)
    else:
        coefficients = np.linalg.solve(x.T @ x + penalty * np.eye(feature_count), x.T @ y)
    return classes[((test_features - mean) @ coefficients).argmax(axis=1)]


def _compute_balanced_accuracy(
    predictions: IndexArray, targets: IndexArray, slides: IndexArray, slide_weights: Float64Array
) -> Float64Array:
    """Return the recall, averaged over slides and then over classes, for each row of `slide_weights`.

    The first three arrays have shape (patches,). A row whose slides have fewer than two classes gives NaN.
    """
    shape = (slide_weights.shape[1], targets.max() + 1)
    patch_counts = np.zeros(shape)
    np.add.at(patch_counts, (slides, targets), 1)
    correct_counts = np.zeros(shape)
    is_correct = predictions == targets
    np.add.at(correct_counts, (slides[is_correct], targets[is_correct]), 1)

    slide_recalls = correct_counts / np.maximum(patch_counts, 1)
    slides_per_class = slide_weights @ np.where(patch_counts > 0, 1.0, 0.0)
    class_recalls = slide_weights @ slide_recalls / np.maximum(slides_per_class, 1)
    class_counts = np.count_nonzero(slides_per_class, axis=1)
    return np.where(class_counts >= 2, class_recalls.sum(axis=1) / np.maximum(class_counts, 1), np.nan)


def _estimate_pooled_accuracy(
    predictions: Sequence[IndexArray],
    splits: Sequence[Split],
    targets: IndexArray,
    slides: IndexArray,
    slide_weights: Float64Array,
) -> BootstrapEstimate:
    """Score the concatenated predictions of splits whose test sets are disjoint."""
    indices = np.concatenate([np.flatnonzero(split.test) for split in splits])
    accuracies = _compute_balanced_accuracy(
        np.concatenate(predictions), targets[indices], slides[indices], slide_weights
    )
    return BootstrapEstimate(float(accuracies[0]), accuracies[1:])


def _estimate_mean_accuracy(
    predictions: Sequence[IndexArray],
    splits: Sequence[Split],
    targets: IndexArray,
    slides: IndexArray,
    slide_weights: Float64Array,
) -> BootstrapEstimate:
    """Average the accuracies of the splits.

    Each split is weighted by how often its training slides were drawn, so that the interval includes the variance
    due to the training data.
    """
    accuracies = np.array(
        [
            _compute_balanced_accuracy(predicted, targets[split.test], slides[split.test], slide_weights)
            for predicted, split in zip(predictions, splits, strict=True)
        ]
    )
    split_weights = np.array([slide_weights[:, np.unique(slides[split.train])].mean(axis=1) for split in splits])
    split_weights[~np.isfinite(accuracies)] = 0
    weighted_sums = (split_weights * np.nan_to_num(accuracies)).sum(axis=0)
    total_weights = split_weights.sum(axis=0)
    means = np.where(total_weights > 0, weighted_sums / np.maximum(total_weights, 1e-12), np.nan)
    return BootstrapEstimate(float(means[0]), means[1:])
