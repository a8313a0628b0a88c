"""One experiment of the study: training a classifier on one set of images, and evaluating it on others."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scores
from cohorts import Case
from PIL import Image

import wsinorm
from wsinorm._utils.geometry import ceil_div
from wsinorm.classify.classifier import TrainingOptions
from wsinorm.classify.model import FEATURES_VERSION
from wsinorm.classify.patches import extract_patches
from wsinorm.classify.registry import get_classifier_class
from wsinorm.classify.superpixel import SuperpixelTrainer, compute_feature_table
from wsinorm.classify.tile import create_training_example

#: The three classifiers of the paper.
CLASSIFIER_NAMES = ("superpixel", "patch", "cnn")
FEATURE_COUNTS = (2, 5, 10, 20, 40, 80)
#: The feature count at which the paper compares the methods.
PAPER_FEATURE_COUNT = 20
#: The fields of `TrainingOptions` for each patch classifier. They are part of the cache key.
PATCH_CLASSIFIER_OPTIONS = {"patch": {}, "cnn": {"steps": 1000}}
TEST_PIXELS_PER_IMAGE = 150
EXAMPLE_MAP_COUNT = 3
STROMA_COLOR = np.array([170, 40, 150])
EPITHELIUM_COLOR = np.array([30, 170, 60])


class Design(NamedTuple):
    """A train/test split with a normalization reference."""

    training_cases: list[Case]
    test_cases: list[Case]
    #: For each color variant, one image per test case.
    test_images: dict[str, list[np.ndarray]]
    reference: Case


class Experiment:
    """The training and test images of a design, normalized with one method."""

    def __init__(self, design, method):
        profile = None if method == "none" else wsinorm.fit(design.reference.rgb, method, stains="he")

        def create_example(case, rgb):
            if profile is not None:
                rgb = wsinorm.normalize(rgb, profile, stains="he")
            return create_training_example(rgb, case.tissue, case.positive, ~case.positive)

        self.test_cases = design.test_cases
        self.training_examples = [create_example(case, case.rgb) for case in design.training_cases]
        self.test_examples = {
            variant: list(map(create_example, design.test_cases, images, strict=True))
            for variant, images in design.test_images.items()
        }
        #: The cache key of the results.
        self.digest = self._compute_digest()

    def evaluate(self, classifier_name, feature_counts, map_prefix):
        """Return named arrays: metadata, and score histograms (groups, 2, bins) for each variant and scoring unit.

        If `map_prefix` is given, the superpixel classifier writes example maps to paths that start with it.
        """
        groups = sorted({case.group for case in self.test_cases})
        metadata = {"groups": groups, "digest": self.digest}
        if classifier_name == "superpixel":
            tables = [compute_feature_table(example) for example in self.training_examples]
            trainer = SuperpixelTrainer(lambda _: tables, len(tables))
            classifiers = {count: trainer.fit_classifier(count) for count in feature_counts}
            paper_classifier = classifiers[PAPER_FEATURE_COUNT]
            classifiers["unrevised"] = replace(paper_classifier, stages=paper_classifier.stages[:1])
            metadata |= {"features": paper_classifier.feature_names, "weights": paper_classifier.stages[0].weights}
            if map_prefix:
                self._write_example_maps(paper_classifier, map_prefix)
            case_histograms = self._score_superpixel_classifiers(classifiers, trainer.ranking[: max(feature_counts)])
        else:
            options = TrainingOptions(**PATCH_CLASSIFIER_OPTIONS[classifier_name])
            classifier = get_classifier_class(classifier_name).train(self.training_examples, options)
            case_histograms = self._score_patch_classifier(classifier)

        histograms = defaultdict(lambda: np.zeros((len(groups), 2, scores.BIN_COUNT)))
        for key, case, histogram in case_histograms:
            histograms[key][groups.index(case.group)] += histogram
        return metadata | histograms

    def _compute_digest(self):
        digest = hashlib.sha256(repr((FEATURES_VERSION, PATCH_CLASSIFIER_OPTIONS, TEST_PIXELS_PER_IMAGE)).encode())
        for examples in (self.training_examples, *self.test_examples.values()):
            for example in examples:
                digest.update(example.tile.rgb)
                digest.update(example.epithelium)
        return digest.hexdigest()

    def _score_superpixel_classifiers(self, classifiers, feature_names):
        """Yield (key, case, histogram), once weighted by pixels and once by labeled superpixels."""
        for variant, examples in self.test_examples.items():
            for case, example in zip(self.test_cases, examples, strict=True):
                table = compute_feature_table(example, feature_names)
                weights_by_unit = {
                    "pixel": (table.stroma_area, table.epithelium_area),
                    "superpixel": (table.is_labeled & ~table.is_epithelium, table.is_labeled & table.is_epithelium),
                }
                for name, classifier in classifiers.items():
                    logits = classifier.compute_logits(table.features, table.context)
                    for unit, weights in weights_by_unit.items():
                        yield f"{variant} {unit} {name}", case, scores.compute_histogram(logits, *weights)

    def _score_patch_classifier(self, classifier):
        """Yield (key, case, histogram) for a sample of each image's pixels, weighted by its tissue area."""
        for variant, examples in self.test_examples.items():
            rng = np.random.default_rng(0)
            for case, example in zip(self.test_cases, examples, strict=True):
                tissue_indices = np.flatnonzero(example.tile.tissue)
                indices = rng.choice(tissue_indices, TEST_PIXELS_PER_IMAGE)
                probabilities = classifier.predict_patches(extract_patches(example.tile, indices))
                probabilities = probabilities.astype(float).clip(1e-7, 1 - 1e-7)
                logits = np.log(probabilities / (1 - probabilities))
                is_positive = example.epithelium.ravel()[indices]
                weight = len(tissue_indices) / TEST_PIXELS_PER_IMAGE
                histogram = scores.compute_histogram(
                    logits, np.where(is_positive, 0, weight), np.where(is_positive, weight, 0)
                )
                yield f"{variant} pixel", case, histogram

    def _write_example_maps(self, classifier, map_prefix):
        step = ceil_div(len(self.test_cases), EXAMPLE_MAP_COUNT)
        for variant, examples in self.test_examples.items():
            for case, example in zip(self.test_cases[::step], examples[::step], strict=True):
                _write_example_map(example, classifier, f"{map_prefix} {variant} {case.name}.png")


def evaluate_commands(training_cases, test_cases):
    """Return the histograms (patients, 2, 256) from `wsinorm classify train` and `apply` with default options."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "images").mkdir()
        (directory / "masks").mkdir()
        for case in training_cases:
            shutil.copy(case.image_path, directory / "images")
            shutil.copy(case.mask_path, directory / "masks")
        test_paths = [case.image_path for case in test_cases]
        _run_classify_command(["train", "images", "masks", "-o", "model"], directory)
        _run_classify_command(["apply", *test_paths, "--model", "model", "-o", "maps"], directory)

        histograms = defaultdict(lambda: np.zeros((2, 256), int))
        for case in test_cases:
            values = np.asarray(Image.open(directory / f"maps/{case.name}.png"))[case.tissue]
            is_positive = case.positive[case.tissue]
            histograms[case.group][0] += np.bincount(values[~is_positive], minlength=256)
            histograms[case.group][1] += np.bincount(values[is_positive], minlength=256)
    return np.stack([histograms[group] for group in sorted(histograms)])


def _run_classify_command(arguments, working_directory):
    command = [sys.executable, "-m", "wsinorm", "classify", *arguments]
    subprocess.run(command, cwd=working_directory, check=True, stdout=subprocess.DEVNULL)


def _write_example_map(example, classifier, path):
    """Write the input, the ground truth and the prediction in a row, with epithelium green and stroma magenta."""
    tile = example.tile

    def render_probabilities(probabilities):
        colors = STROMA_COLOR + probabilities[..., None] * (EPITHELIUM_COLOR - STROMA_COLOR)
        return np.where(tile.tissue[..., None], colors, 255).astype(np.uint8)

    truth = render_probabilities(example.epithelium.astype(float))
    prediction = render_probabilities(classifier.predict(tile, tile.region))
    Image.fromarray(np.hstack([tile.rgb, truth, prediction])).save(path, compress_level=1)
