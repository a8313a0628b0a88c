"""The CNN of Sethi et al.: two convolution and pooling layers, two layers of 400 tanh units, and a softmax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, override

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from wsinorm.classify.classifier import NamedArrays, TrainingOptions
from wsinorm.classify.patches import PATCH_RADIUS, PatchClassifier, sample_patches
from wsinorm.classify.tile import BoolArray, Float32Array, TrainingExample
from wsinorm.color.pixels import UInt8Array

DEFAULT_STEP_COUNT = 4000
BATCH_SIZE = 64
MAX_TRAINING_PATCHES = 100_000
LEARNING_RATE = 1.5e-3
#: Model files store these keys.
_WEIGHT_SHAPES = {
    "conv1": (20, 3, 4, 4),
    "conv2": (40, 20, 5, 5),
    "full1": (400, 40, 5, 5),
    "full2": (400, 400),
    "out": (2, 400),
}


@dataclass(frozen=True, eq=False)
class CNNClassifier(PatchClassifier):
    """A small convolutional network that is trained from scratch."""

    name = "cnn"
    supported_options = ("steps",)
    stride = 8
    receptive_radius = PATCH_RADIUS + stride

    weights: NamedArrays

    @classmethod
    @override
    def train(cls, examples: Sequence[TrainingExample], options: TrainingOptions) -> Self:
        step_count = DEFAULT_STEP_COUNT if options.steps is None else options.steps
        patches, labels = sample_patches(examples, min(step_count * BATCH_SIZE, MAX_TRAINING_PATCHES), options.seed)
        rng = np.random.default_rng(options.seed)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(options.seed)
            weights = _initialize_weights()
            optimizer = torch.optim.AdamW([weight.requires_grad_() for weight in weights.values()], fused=True)
            for step in range(step_count):
                warmup = (step + 1) / (0.1 * step_count)
                decay = 1 - step / step_count
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(warmup, decay)
                indices = (step * BATCH_SIZE + np.arange(BATCH_SIZE)) % len(patches)
                batch = _rotate_and_flip(patches[indices], rng)
                logits = _compute_logits(weights, batch, training=True)[:, 0, 0]
                loss = functional.cross_entropy(logits, torch.from_numpy(labels[indices]).long())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return cls({name: weight.detach().numpy() for name, weight in weights.items()})

    @override
    def predict_batch(self, patches: UInt8Array) -> Float32Array:
        return self._predict_images(patches)[:, 0, 0]

    @override
    def predict_grid(self, rgb: UInt8Array, required: BoolArray) -> Float32Array:
        return self._predict_images(rgb[None])[0]

    def _predict_images(self, images: UInt8Array) -> Float32Array:
        """Convert images (n, height, width, 3) to probabilities (n, rows, columns) on the patch grid."""
        with torch.inference_mode():
            weights = {name: torch.tensor(weight) for name, weight in self.weights.items()}
            return _compute_logits(weights, images).softmax(-1)[..., 1].numpy()

    @override
    def serialize(self) -> tuple[dict[str, Any], NamedArrays]:
        return {}, self.weights

    @classmethod
    @override
    def deserialize(cls, header: Mapping[str, Any], arrays: NamedArrays) -> Self:
        return cls(arrays)


def _initialize_weights() -> dict[str, torch.Tensor]:
    weights = {name: nn.init.kaiming_uniform_(torch.empty(shape), a=2) for name, shape in _WEIGHT_SHAPES.items()}
    biases = {f"{name}.bias": torch.zeros(shape[0]) for name, shape in _WEIGHT_SHAPES.items()}
    return weights | biases


def _rotate_and_flip(batch: UInt8Array, rng: np.random.Generator) -> UInt8Array:
    """Apply one random symmetry of the square to a whole batch (n, size, size, 3)."""
    rotated = np.rot90(batch, int(rng.integers(4)), axes=(1, 2))
    row_step = rng.choice([-1, 1])
    return np.ascontiguousarray(rotated[:, ::row_step])


def _compute_logits(weights: Mapping[str, torch.Tensor], rgb: UInt8Array, training: bool = False) -> torch.Tensor:
    """Return the logits (n, rows, columns, 2) of the patches at every 8th pixel of images (n, height, width, 3).

    The first fully connected layer runs as a convolution, so that overlapping patches reuse the layers below it.
    """
    values = torch.from_numpy((rgb.astype(np.float32) - 160) / 64).permute(0, 3, 1, 2)
    for layer, dropout_rate in (("conv1", 0.1), ("conv2", 0.2)):
        values = functional.conv2d(values, weights[layer], weights[f"{layer}.bias"])
        values = functional.max_pool2d(values, 2)
        values = functional.dropout(values.relu(), dropout_rate, training)
    # Each patch corresponds to a 5 x 5 window of the feature map, at a stride of 2.
    windows = values.unfold(2, 5, 2).unfold(3, 5, 2)
    values = windows.permute(0, 2, 3, 1, 4, 5).flatten(3)
    for layer in ("full1", "full2"):
        values = functional.linear(values, weights[layer].flatten(1), weights[f"{layer}.bias"])
        values = functional.dropout(values.tanh(), 0.5, training)
    return functional.linear(values, weights["out"], weights["out.bias"])
