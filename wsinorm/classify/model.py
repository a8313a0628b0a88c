"""A trained classifier with its preprocessing, and its file format."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from wsinorm._utils.geometry import Region
from wsinorm.classify.classifier import Classifier
from wsinorm.classify.registry import get_classifier_class
from wsinorm.classify.tile import BoolArray, create_tile, is_tissue
from wsinorm.classify.tone_anchors import BACKGROUND
from wsinorm.classify.tone_map import ToneMap, has_anchors, parse_tone_anchors
from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.errors import ModelError, prefix_errors
from wsinorm.io import model_io, storage
from wsinorm.methods.profile import Profile

MODEL_KIND = "classifier"
#: Increment this whenever a feature's definition changes, which silently invalidates the weights of older models.
FEATURES_VERSION = 2
#: Version 2 adds only "tone_anchors", which earlier releases would ignore. Models without them keep this version.
FEATURES_VERSION_WITHOUT_TONE_ANCHORS = 1


@dataclass(frozen=True, eq=False)
class Model:
    """A trained classifier, with the normalization and the pixel size that it requires."""

    classifier: Classifier
    #: The profile to which inputs are normalized, with that profile's method. None disables normalization.
    reference: Profile | None
    #: The pixel size in training, in micrometers, if it was known.
    mpp: float | None
    #: The tone anchors (6, 3) to which H&E is mapped, in place of the color function of the reference's method.
    tone_anchors: Float64Array | None = None

    @property
    def method(self) -> str:
        """The name of the normalization method, or "none"."""
        return self.reference.method if self.reference else "none"

    @cached_property
    def checksum(self) -> str:
        """The checksum of the model file's content."""
        return self._to_model_file().checksum

    def __repr__(self) -> str:
        return f"Model(classifier={self.classifier.name!r}, method={self.method!r}, mpp={self.mpp})"

    def save(self, path: storage.PathOrUrl) -> None:
        """Write the model to a path or URL, replacing any existing file."""
        model_io.save_model(self._to_model_file(), path)

    @staticmethod
    def load(path: storage.PathOrUrl) -> Model:
        """Read a model from a path or URL, and validate it."""
        _, header, arrays = model_io.load_model(path, MODEL_KIND)
        with prefix_errors(path), model_io.translate_model_errors():
            if header["features_version"] not in (FEATURES_VERSION_WITHOUT_TONE_ANCHORS, FEATURES_VERSION):
                raise ModelError(
                    "the model was trained with the features of another version of wsinorm: features_version is "
                    f"{header['features_version']!r}, expected 1 or {FEATURES_VERSION}. Train the model again."
                )
            classifier = get_classifier_class(header["classifier"]).deserialize(header["learned"], arrays)
            _validate_classifier(classifier)
            reference = Profile.from_dict(header["reference"]) if header["reference"] else None
            mpp = None if header["mpp"] is None else float(header["mpp"])
            if mpp is not None and not 0 < mpp < np.inf:
                raise ValueError(f"mpp must be positive and finite, got {mpp}")
            return Model(classifier, reference, mpp, _read_tone_anchors(header, reference))

    def _to_model_file(self) -> model_io.ModelFile:
        classifier_header, arrays = self.classifier.serialize()
        header: dict[str, Any] = {
            "classifier": self.classifier.name,
            "features_version": FEATURES_VERSION_WITHOUT_TONE_ANCHORS,
            "method": self.method,
            "reference": self.reference.to_dict() if self.reference else None,
            "mpp": self.mpp,
            "learned": classifier_header,
        }
        if self.tone_anchors is not None:
            header |= {"features_version": FEATURES_VERSION, "tone_anchors": self.tone_anchors.tolist()}
        return model_io.ModelFile(MODEL_KIND, header, arrays)


def _read_tone_anchors(header: Mapping[str, Any], reference: Profile | None) -> Float64Array | None:
    """Return the tone anchors of a model's `header`, if it was trained with a `ToneMap`."""
    if header["features_version"] == FEATURES_VERSION:
        return parse_tone_anchors(header["tone_anchors"])
    # The anchors of a version 1 profile, which 0.1.0 wrote, are tone anchors. Its migration discards them.
    if reference and has_anchors(reference) and header["reference"]["version"] == 1:
        return parse_tone_anchors(header["reference"]["parameters"]["anchors"])
    return None


def preprocess_pixels(
    pixels: Pixels, normalizer: ToneMap | Normalizer | None
) -> tuple[UInt8Array, BoolArray, BoolArray | None]:
    """Return a classifier's RGB input (height, width, 3), the tissue mask and the scanned mask (height, width).

    The scanned mask is None if `pixels` has no alpha channel. A pixel is background only if it is white both before
    and after normalization, so tissue that normalization darkens or lightens remains tissue.
    """
    scanned = None if pixels.alpha is None else pixels.alpha > 0
    if normalizer is None:
        rgb = pixels.composite_over((255, 255, 255))
        return rgb, is_tissue(rgb), scanned
    rgb = normalizer(pixels)
    if isinstance(normalizer, ToneMap):
        source_white = normalizer.source[BACKGROUND]
        reference_white = normalizer.reference[BACKGROUND]
    else:
        source_white = normalizer.profile.white
        reference_white = normalizer.reference.white
    tissue = is_tissue(pixels.composite_over(source_white), source_white) | is_tissue(rgb, reference_white)
    if scanned is not None:
        tissue &= scanned
    return rgb, tissue, scanned


def _validate_classifier(classifier: Classifier) -> None:
    """Predict on a small tile, so that inconsistent arrays fail on loading and not in the middle of a slide."""
    region = Region(0, 0, 32, 32)
    tile = create_tile(np.full((32, 32, 3), 128, np.uint8), np.ones((32, 32), bool), region)
    with np.errstate(all="ignore"):
        probabilities = classifier.predict(tile, region)
    if not np.isfinite(probabilities).all():
        raise ValueError("its weights are not finite")
