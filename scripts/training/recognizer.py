"""Train the stain classifier from the cache of atlas fields: recognizer.py CACHE_DIRECTORY [OUTPUT_PATH]

One case in CALIBRATION_INTERVAL is left out of the gradient steps, and sets the temperature of the probabilities.
"""

import json
import logging
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from atlas import load_catalog
from recognizer_samples import (
    CLASS_BY_ATLAS_STAIN,
    STORED_POINT_COUNT,
    UNKNOWN_LABEL,
    Samples,
    create_slide_samples,
    create_synthetic_samples,
)

from wsinorm.methods.recognition.classifier import StainClass
from wsinorm.methods.recognition.features import (
    EVIDENCE_INDEX,
    POINT_FEATURE_COUNT,
    SUMMARY_LENGTH,
    ClassifierInputs,
    PointMeasurements,
    compute_classifier_inputs,
    measure_points,
)
from wsinorm.methods.recognition.network import WEIGHTS_PATH, NetworkWeights, compute_logits

logger = logging.getLogger(__name__)

#: The number of samples from each slide. The atlas has few slides of other stains.
SAMPLE_COUNTS = {StainClass.HE: 200, StainClass.HDAB: 240, StainClass.PAS: 400, StainClass.OTHER: 180}
SYNTHETIC_SAMPLE_COUNT = 5000
CALIBRATION_INTERVAL = 8
POINT_WIDTH = 32
HEAD_WIDTH = 64
ENSEMBLE_SIZE = 3
STEP_COUNT = 12000
BATCH_SIZE = 64
BATCH_POINT_COUNT = 128
LEARNING_RATE = 6e-3
#: A sample's probability of being drawn is proportional to this plus its error, which is at most 1.
MIN_PRIORITY = 0.06
#: The target distribution of each label. An image that is no evidence for any stain keeps a prior that favors H&E.
TARGETS = torch.vstack([torch.eye(len(StainClass)), torch.tensor([0.7, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05])])


def concatenate_samples(parts):
    """Join a list of Samples."""
    return Samples(*map(np.concatenate, zip(*parts, strict=True)))


def create_atlas_samples(cache_directory, slide, seed):
    """Return the Samples of one AtlasSlide."""
    stain_class = CLASS_BY_ATLAS_STAIN.get(slide.stain, StainClass.OTHER)
    paths = sorted((cache_directory / slide.name).glob("?-*.jpg"))
    return create_slide_samples(paths, stain_class, SAMPLE_COUNTS[stain_class], seed)


def select_calibration_cases(slides):
    """Return a fixed subset of the repositories that have only H&E slides, since the other stains are too scarce."""
    cases = {slide.repository for slide in slides} - {slide.repository for slide in slides if slide.stain != "he"}
    return {case for case in cases if zlib.crc32(case.encode()) % CALIBRATION_INTERVAL == 0}


def create_network(generator):
    """Return NetworkWeights with random matrices and zero biases."""

    def create_matrix(output_count, input_count):
        return torch.randn(output_count, input_count, generator=generator) / input_count**0.5

    return NetworkWeights(
        first=create_matrix(POINT_WIDTH, POINT_FEATURE_COUNT),
        first_bias=torch.zeros(POINT_WIDTH),
        second=create_matrix(POINT_WIDTH, POINT_WIDTH),
        context=create_matrix(POINT_WIDTH, POINT_WIDTH) / 2,
        second_bias=torch.zeros(POINT_WIDTH),
        head=create_matrix(HEAD_WIDTH, 3 * POINT_WIDTH + SUMMARY_LENGTH),
        head_bias=torch.zeros(HEAD_WIDTH),
        last=create_matrix(len(StainClass), HEAD_WIDTH),
        last_bias=torch.zeros(len(StainClass)),
    )


def draw_batch(samples, indices, rng):
    """Return the inputs of the samples at `indices`, with a random subset of points and a small change of color."""
    point_indices = rng.choice(STORED_POINT_COUNT, BATCH_POINT_COUNT, replace=False)
    white = samples.white[indices] * np.exp(rng.normal(0, 0.004, (BATCH_SIZE, 3)))
    density, shape = measure_points(samples.vectors[indices[:, None], point_indices], white)
    gains = np.exp(rng.normal(0, 0.12, (BATCH_SIZE, 1, 1, 1)) + rng.normal(0, 0.02, (BATCH_SIZE, 1, 3, 1)))
    measurements = PointMeasurements(density * gains.astype(np.float32), shape)
    summary = samples.summary[indices]
    summary[:, EVIDENCE_INDEX + 1 :] += rng.normal(0, 0.02, (BATCH_SIZE, SUMMARY_LENGTH - 1))
    inputs = compute_classifier_inputs(measurements, summary)
    points, weights, summary = map(torch.from_numpy, inputs)
    # With the features outermost in memory, each layer is one matrix product without a copy.
    return ClassifierInputs(points.transpose(0, 1).contiguous().transpose(0, 1), weights, summary)


def fit_network(samples, step_count, seed):
    """Return the NetworkWeights, as tensors, that minimize the cross-entropy on `samples`.

    Most samples are soon classified correctly, so each is drawn in proportion to its last error. Dividing its loss by
    that proportion keeps the gradient unbiased, and so the probabilities calibrated.
    """
    rng = np.random.default_rng(seed)
    network = create_network(torch.Generator().manual_seed(seed))
    optimizer = torch.optim.AdamW([tensor.requires_grad_() for tensor in network], weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=step_count + 20, pct_start=0.1)
    losses = []
    priorities = np.ones(len(samples.label))
    for step in range(1, step_count + 1):
        indices = rng.choice(len(priorities), BATCH_SIZE, p=priorities / priorities.sum())
        logits = compute_logits(draw_batch(samples, indices, rng), network, torch)
        targets = TARGETS[samples.label[indices]]
        importance = torch.from_numpy(priorities.mean() / priorities[indices])
        loss = (importance * torch.nn.functional.cross_entropy(logits, targets, reduction="none")).mean()
        priorities[indices] = MIN_PRIORITY + (logits.detach().softmax(1) - targets).abs().sum(1).numpy() / 2
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(list(network), 2)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 2000 == 0:
            logger.info("recognizer step %d of %d: loss %.3f", step, step_count, np.mean(losses[-2000:]))
    return NetworkWeights(*(tensor.detach() for tensor in network))


def calibrate_ensemble(ensemble, samples):
    """Return `ensemble`, with its logits divided by the temperature that minimizes the cross-entropy on `samples`."""
    is_labeled = samples.label != UNKNOWN_LABEL
    arrays = compute_classifier_inputs(measure_points(samples.vectors, samples.white), samples.summary)
    inputs = ClassifierInputs(*map(torch.from_numpy, arrays))
    logits = torch.stack([compute_logits(inputs, network, torch) for network in ensemble]).mean(0)[is_labeled]
    labels = torch.from_numpy(samples.label[is_labeled])
    temperatures = np.geomspace(0.5, 3, 60)
    losses = [torch.nn.functional.cross_entropy(logits / value, labels).item() for value in temperatures]
    temperature = temperatures[np.argmin(losses)]
    logger.info("recognizer temperature %.2f: loss %.3f on the calibration cases", temperature, min(losses))
    return [
        network._replace(last=network.last / temperature, last_bias=network.last_bias / temperature)
        for network in ensemble
    ]


def write_ensemble(ensemble, path):
    """Write `ensemble` as JSON, with one network on each line."""
    lines = []
    for network in ensemble:
        document = {name: tensor.double().round(decimals=3).tolist() for name, tensor in network._asdict().items()}
        lines.append(json.dumps(document, separators=(",", ":")))
    Path(path).write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")


def train_recognizer(cache_directory, output_path=WEIGHTS_PATH, step_count=STEP_COUNT, seed=0, slides=None):
    """Train on `slides`, by default the whole catalog, whose fields are in `cache_directory`, and write the weights."""
    slides = slides or load_catalog()
    calibration_cases = select_calibration_cases(slides)
    training_parts = [create_synthetic_samples(SYNTHETIC_SAMPLE_COUNT, seed)]
    calibration_parts = [create_synthetic_samples(SYNTHETIC_SAMPLE_COUNT // CALIBRATION_INTERVAL, seed + 1)]
    for slide in slides:
        parts = calibration_parts if slide.repository in calibration_cases else training_parts
        parts.append(create_atlas_samples(Path(cache_directory), slide, seed))
    samples = concatenate_samples(training_parts)
    ensemble = [fit_network(samples, step_count, ENSEMBLE_SIZE * seed + index) for index in range(ENSEMBLE_SIZE)]
    write_ensemble(calibrate_ensemble(ensemble, concatenate_samples(calibration_parts)), output_path)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    train_recognizer(*sys.argv[1:])
