"""The main classifier of Sethi et al.: logistic regression on selected superpixel features."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, override

import numpy as np

from wsinorm._utils.geometry import Region, ceil_div
from wsinorm.classify.classifier import Classifier, NamedArrays, TrainingOptions, check_class_counts
from wsinorm.classify.context_features import CONTEXT_RADIUS, SuperpixelContext
from wsinorm.classify.features import compute_features
from wsinorm.classify.regression import LinearModel, fit_logistic_regression, rank_by_backward_elimination
from wsinorm.classify.slic import CELL_SIZE, FEATURE_RADIUS, Superpixels
from wsinorm.classify.tile import BoolArray, Float32Array, Tile, TrainingExample

DEFAULT_FEATURE_COUNT = 40
#: A superpixel has a label if more than this fraction of its pixels belong to one class.
MIN_PURITY = 0.95
#: In image pixels. Smaller fragments are classified, but excluded from training.
MIN_TRAINING_AREA = CELL_SIZE * CELL_SIZE // 4
MAX_TRAINING_SAMPLES = 30_000
#: The number of stages that refine the probabilities with context features. Each stage widens the halo.
CONTEXT_STAGE_COUNT = 2


class FeatureTable(NamedTuple):
    """The features and labels of one example's superpixels. Each array has shape (rows, columns)."""

    features: dict[str, Float32Array]
    context: SuperpixelContext
    #: In image pixels.
    area: Float32Array
    epithelium_area: Float32Array
    stroma_area: Float32Array

    @property
    def is_labeled(self) -> BoolArray:
        """Whether one class covers more than `MIN_PURITY` of each superpixel."""
        return np.maximum(self.epithelium_area, self.stroma_area) > MIN_PURITY * self.area

    @property
    def is_epithelium(self) -> BoolArray:
        """Whether epithelium is the majority class of each superpixel."""
        return self.epithelium_area > self.stroma_area


#: Yields each example's table, with at least the named features, or with all features for None.
FeatureTableLoader = Callable[[Sequence[str] | None], Iterable[FeatureTable]]


def compute_feature_table(example: TrainingExample, feature_names: Sequence[str] | None = None) -> FeatureTable:
    """Segment `example` and compute the features in `feature_names`, by default all."""
    superpixels = Superpixels(example.tile)
    return FeatureTable(
        features=compute_features(superpixels, feature_names),
        context=SuperpixelContext(superpixels),
        area=superpixels.area,
        epithelium_area=superpixels.count_pixels(example.epithelium),
        stroma_area=superpixels.count_pixels(example.stroma),
    )


@dataclass(frozen=True, eq=False)
class SuperpixelClassifier(Classifier):
    """A cascade of logistic regressions on superpixels."""

    name = "superpixel"
    supported_options = ("features",)
    receptive_radius = (FEATURE_RADIUS + CONTEXT_STAGE_COUNT * CONTEXT_RADIUS + 1) * CELL_SIZE

    feature_names: tuple[str, ...]
    #: The first stage takes the features. Each later stage also takes the context features of all previous stages.
    stages: tuple[LinearModel, ...]

    @classmethod
    @override
    def train(cls, examples: Sequence[TrainingExample], options: TrainingOptions) -> SuperpixelClassifier:
        def load_tables(feature_names: Sequence[str] | None) -> Iterator[FeatureTable]:
            for example in examples:
                if example.tile.tissue.any():
                    yield compute_feature_table(example, feature_names)

        feature_count = DEFAULT_FEATURE_COUNT if options.features is None else options.features
        return SuperpixelTrainer(load_tables, len(examples), options.seed).fit_classifier(feature_count)

    @override
    def predict(self, tile: Tile, region: Region) -> Float32Array:
        superpixels = Superpixels(tile)
        features = compute_features(superpixels, self.feature_names)
        logits = self.compute_logits(features, SuperpixelContext(superpixels))
        probabilities = 0.5 + 0.5 * np.tanh(logits / 2)  # The logistic function, without overflow.
        return superpixels.render_values(probabilities)[region.get_slices_within(tile.region)]

    def compute_logits(self, features: Mapping[str, Float32Array], context: SuperpixelContext) -> Float32Array:
        """Return the last stage's logits, with shape (rows, columns)."""
        logits, _ = self._run_stages(features, context)
        return logits

    def compute_next_stage_inputs(
        self, features: Mapping[str, Float32Array], context: SuperpixelContext
    ) -> Float32Array:
        """Return the inputs (rows, columns, input_count) that an additional stage would receive."""
        logits, inputs = self._run_stages(features, context)
        return np.dstack([*inputs, context.compute_features(logits)])

    def _run_stages(
        self, features: Mapping[str, Float32Array], context: SuperpixelContext
    ) -> tuple[Float32Array, list[Float32Array]]:
        """Return the last stage's logits and its inputs."""
        inputs = [_stack_features(features, self.feature_names)]
        logits = self.stages[0].compute_logits(inputs[0])
        for stage in self.stages[1:]:
            inputs.append(context.compute_features(logits))
            logits = stage.compute_logits(np.dstack(inputs))
        return logits, inputs

    @override
    def serialize(self) -> tuple[dict[str, Any], NamedArrays]:
        arrays = {}
        for index, stage in enumerate(self.stages):
            for key, array in stage._asdict().items():
                arrays[f"{index}.{key}"] = array
        return {"features": list(self.feature_names)}, arrays

    @classmethod
    @override
    def deserialize(cls, header: Mapping[str, Any], arrays: NamedArrays) -> Self:
        stages = [
            LinearModel._make(arrays[f"{index}.{key}"] for key in LinearModel._fields)
            for index in range(1 + CONTEXT_STAGE_COUNT)
        ]
        return cls(tuple(header["features"]), tuple(stages))


class SuperpixelTrainer:
    """Ranks all features once, and then fits classifiers with any number of them."""

    def __init__(self, load_tables: FeatureTableLoader, image_count: int, seed: int = 0) -> None:
        self._load_tables = load_tables
        self._image_count = image_count
        self._seed = seed
        feature_names: list[str] = []

        def stack_all_features(table: FeatureTable) -> Float32Array:
            feature_names[:] = table.features  # All tables have the same names.
            return _stack_features(table.features, feature_names)

        samples, self._labels = self._sample_superpixels(load_tables(None), stack_all_features)
        order = rank_by_backward_elimination(samples, self._labels)
        #: The names of all features, from the last eliminated to the first.
        self.ranking = [feature_names[index] for index in order]
        self._ranked_samples = samples[:, order]

    def fit_classifier(self, feature_count: int) -> SuperpixelClassifier:
        """Fit all stages on the `feature_count` highest-ranked features."""
        samples = self._ranked_samples[:, :feature_count]
        first_stage = fit_logistic_regression(samples, self._labels, penalty=0.4 / max(feature_count, 20))
        classifier = SuperpixelClassifier(tuple(self.ranking[:feature_count]), (first_stage,))
        for _ in range(CONTEXT_STAGE_COUNT):
            classifier = self._add_context_stage(classifier)
        return classifier

    def _add_context_stage(self, classifier: SuperpixelClassifier) -> SuperpixelClassifier:
        samples, labels = self._sample_superpixels(
            self._load_tables(classifier.feature_names),
            lambda table: classifier.compute_next_stage_inputs(table.features, table.context),
        )
        stage = fit_logistic_regression(samples, labels, penalty=1e-3)
        return SuperpixelClassifier(classifier.feature_names, (*classifier.stages, stage))

    def _sample_superpixels(
        self, tables: Iterable[FeatureTable], compute_inputs: Callable[[FeatureTable], Float32Array]
    ) -> tuple[Float32Array, BoolArray]:
        """Return the inputs (samples, input_count) and labels (samples,) of a random sample of labeled superpixels.

        Each image has the same quota per class. `compute_inputs` returns shape (rows, columns, input_count).
        """
        rng = np.random.default_rng(self._seed)
        samples = []
        labels: list[bool] = []
        quota = ceil_div(MAX_TRAINING_SAMPLES, 2 * self._image_count)
        for table in tables:
            inputs = compute_inputs(table).reshape(table.area.size, -1)
            is_usable = table.is_labeled & (table.area >= MIN_TRAINING_AREA)
            for label in (False, True):
                candidates = np.flatnonzero(is_usable & (table.is_epithelium == label))
                cells = rng.permutation(candidates)[:quota]
                samples.append(inputs[cells])
                labels += [label] * len(cells)
        description = f"superpixels (about {CELL_SIZE} px wide, over {MIN_PURITY:.0%} pure)"
        check_class_counts(labels.count(False), labels.count(True), description)
        return np.concatenate(samples), np.array(labels)


def _stack_features(features: Mapping[str, Float32Array], names: Iterable[str]) -> Float32Array:
    return np.stack([features[name] for name in names], axis=-1)
