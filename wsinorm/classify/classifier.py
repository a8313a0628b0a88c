"""The interface that all classifiers implement, and their training options."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm.classify.tile import Float32Array, Tile, TrainingExample
from wsinorm.engine.arguments import Fittable
from wsinorm.errors import InvalidArgumentError, ModelError, Parameter, UsageError
from wsinorm.methods.settings import Stains

NamedArrays = Mapping[str, NDArray[Any]]

MIN_SAMPLES_PER_CLASS = 10
#: The fields of `TrainingOptions` that apply to only some classifiers.
CLASSIFIER_SPECIFIC_OPTIONS = ("features", "patches", "steps", "encoder")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The keyword parameters of `wsinorm.classify.train`. None selects the default."""

    #: The normalization method, or "none".
    method: str | None = None
    reference: Fittable | None = field(default=None, repr=False)
    stains: Stains | None = None
    #: The pixel size to train at, and that of the images, in micrometers.
    mpp: float | None = None
    source_mpp: float | None = None
    #: The mask value that belongs to neither class.
    unlabelled: int | None = None
    #: The seed for sampling and for weight initialization.
    seed: int = 0
    #: The number of superpixel features to keep.
    features: int | None = None
    #: The number of training patches to keep.
    patches: int | None = None
    #: The number of optimizer steps.
    steps: int | None = None
    #: The timm name of the pretrained encoder.
    encoder: str | None = None

    def validate(self, classifier: type[Classifier]) -> None:
        """Raise if an option does not apply to `classifier`, or conflicts with another option."""
        for name in CLASSIFIER_SPECIFIC_OPTIONS:
            if getattr(self, name) is not None and name not in classifier.supported_options:
                raise UsageError(t"{Parameter(name)} does not apply to the {classifier.name} classifier. Omit it.")
        if self.method == "none" and (self.reference is not None or self.stains is not None):
            raise InvalidArgumentError(
                t"with {Parameter('method', 'none')}, {Parameter('reference')} and {Parameter('stains')} would have "
                t"no effect. Omit them, or select another method."
            )
        if self.unlabelled == 0:
            raise InvalidArgumentError(
                t"{Parameter('unlabelled')} must be nonzero, because 0 is stroma. Use another value for unlabeled "
                t"pixels."
            )


class Classifier(ABC):
    """A binary classifier of tissue pixels as epithelium or stroma."""

    name: ClassVar[str]
    #: The members of `CLASSIFIER_SPECIFIC_OPTIONS` that apply to this classifier.
    supported_options: ClassVar[tuple[str, ...]]
    #: The maximum distance in pixels at which the input affects a pixel's probability.
    receptive_radius: ClassVar[int]

    @classmethod
    @abstractmethod
    def train(cls, examples: Sequence[TrainingExample], options: TrainingOptions) -> Self:
        """Train deterministically on `examples`, which may load each item lazily."""

    @abstractmethod
    def predict(self, tile: Tile, region: Region) -> Float32Array:
        """Return the probability of epithelium, with shape (region.height, region.width) and 0 in the background.

        `region` must contain tissue.
        """

    @abstractmethod
    def serialize(self) -> tuple[dict[str, Any], NamedArrays]:
        """Return the learned parameters as a JSON-compatible header and arrays."""

    @classmethod
    @abstractmethod
    def deserialize(cls, header: Mapping[str, Any], arrays: NamedArrays) -> Self:
        """Create a classifier from the result of `serialize`."""


def check_class_counts(stroma_count: int, epithelium_count: int, sample_description: str) -> None:
    """Raise `ModelError` if either class has too few training samples."""
    for class_name, count in (("epithelium", epithelium_count), ("stroma", stroma_count)):
        if count < MIN_SAMPLES_PER_CLASS:
            raise ModelError(
                f"the masks yield {count} {sample_description} of {class_name} outside the background, but training "
                f"requires at least {MIN_SAMPLES_PER_CLASS} per class. Label more of both classes: 0 is stroma, and "
                "any other value is epithelium."
            )
