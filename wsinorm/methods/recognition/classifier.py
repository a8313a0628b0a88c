"""Classification of an image's stain, and the decision that follows from the probabilities."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array
from wsinorm.methods.recognition.features import (
    EVIDENCE_INDEX,
    ClassifierInputs,
    compute_classifier_inputs,
    compute_summary,
    measure_points,
)
from wsinorm.methods.recognition.network import NetworkWeights, compute_logits, load_ensemble
from wsinorm.sampling.regions import sample_evenly
from wsinorm.sampling.statistics import PixelStatistics
from wsinorm.sampling.tissue_mask import TissueMasks

#: The network reads one in this many points, within POINT_COUNT_RANGE.
POINT_STRIDE = 8
POINT_COUNT_RANGE = (256, 2048)
#: An image is refused if the probabilities of H&E and of blank are both below thresholds. These are the thresholds for
#: no evidence and for a whole slide, and they are interpolated geometrically. Patches come in millions, so a false
#: refusal of one must be far less probable.
THRESHOLD_EVIDENCES = (0, 0.9)
HE_THRESHOLDS = (2e-5, 0.2)
BLANK_THRESHOLDS = (0.005, 0.5)
#: No stain resembles a dark field, so this probability is sufficient for a refusal whatever the evidence.
MIN_DARK_FIELD_PROBABILITY = 0.75
#: An image is blank if that is more probable than not, and this many times as probable as H&E.
MIN_BLANK_ODDS = 10


class StainClass(IntEnum):
    """What an image shows. The values index the network's outputs."""

    HE = 0
    HDAB = 1
    PAS = 2
    OTHER = 3
    BGR = 4
    DARK_FIELD = 5
    BLANK = 6


class Recognition(NamedTuple):
    """The result for one image."""

    stain_class: StainClass
    #: (len(StainClass),), summing to 1.
    probabilities: Float64Array


def recognize_stain(statistics: PixelStatistics, masks: TissueMasks) -> Recognition:
    """Classify an image. One that has no sample point is blank."""
    vectors = statistics.unmasked_descriptors.vectors
    if len(vectors) == 0:
        return Recognition(StainClass.BLANK, np.eye(len(StainClass))[StainClass.BLANK])
    point_count = min(int(np.clip(len(vectors) // POINT_STRIDE, *POINT_COUNT_RANGE)), len(vectors))
    measurements = measure_points(sample_evenly(vectors, point_count), np.array(masks.background))
    inputs = compute_classifier_inputs(measurements, compute_summary(statistics, masks))
    probabilities = compute_probabilities(inputs, load_ensemble())
    class_index = select_classes(probabilities, inputs.summary[EVIDENCE_INDEX])
    return Recognition(StainClass(int(class_index)), probabilities)


def compute_probabilities(inputs: ClassifierInputs, ensemble: Sequence[NetworkWeights]) -> Float64Array:
    """Return the probability of each StainClass, as (..., classes).

    The logits are averaged, because single networks disagree about images that are unlike their training samples.
    """
    logits = np.mean([compute_logits(inputs, network) for network in ensemble], 0, np.float64)
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))


def select_classes(probabilities: Float64Array, evidence: NDArray[np.floating]) -> NDArray[np.intp]:
    """Return the StainClass values (...) for `probabilities` (..., classes) and `evidence` (...).

    The result is H&E unless that is improbable, so it can differ from the most probable class.
    """
    he_probability = probabilities[..., StainClass.HE]
    blank_probability = probabilities[..., StainClass.BLANK]
    he_threshold = np.exp(np.interp(evidence, THRESHOLD_EVIDENCES, np.log(HE_THRESHOLDS)))
    blank_threshold = np.exp(np.interp(evidence, THRESHOLD_EVIDENCES, np.log(BLANK_THRESHOLDS)))
    is_refused = (he_probability < he_threshold) & (blank_probability < blank_threshold)
    is_refused |= probabilities[..., StainClass.DARK_FIELD] > MIN_DARK_FIELD_PROBABILITY
    is_blank = blank_probability > np.maximum(0.5, MIN_BLANK_ODDS * he_probability)
    refused_class = probabilities[..., StainClass.HDAB : StainClass.BLANK].argmax(-1) + StainClass.HDAB
    return np.where(is_refused, refused_class, np.where(is_blank, StainClass.BLANK, StainClass.HE))
