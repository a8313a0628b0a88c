"""The classifiers by name. Each is imported on first use, because two of them require PyTorch."""

from collections.abc import Callable

from wsinorm.classify.classifier import Classifier
from wsinorm.errors import InvalidArgumentError


def _import_superpixel_classifier() -> type[Classifier]:
    from wsinorm.classify.superpixel import SuperpixelClassifier

    return SuperpixelClassifier


def _import_wndchrm_classifier() -> type[Classifier]:
    from wsinorm.classify.wndchrm import WndchrmClassifier

    return WndchrmClassifier


def _import_cnn_classifier() -> type[Classifier]:
    from wsinorm.classify.cnn import CNNClassifier

    return CNNClassifier


def _import_encoder_classifier() -> type[Classifier]:
    from wsinorm.classify.encoder import EncoderClassifier

    return EncoderClassifier


CLASSIFIERS: dict[str, Callable[[], type[Classifier]]] = {
    "superpixel": _import_superpixel_classifier,
    "patch": _import_wndchrm_classifier,
    "cnn": _import_cnn_classifier,
    "encoder": _import_encoder_classifier,
}


def get_classifier_class(name: object) -> type[Classifier]:
    """Return the class registered as `name`, or raise `InvalidArgumentError`."""
    if not isinstance(name, str) or name not in CLASSIFIERS:
        raise InvalidArgumentError(f"there is no classifier {name!r}. Expected one of {', '.join(CLASSIFIERS)}.")
    return CLASSIFIERS[name]()
