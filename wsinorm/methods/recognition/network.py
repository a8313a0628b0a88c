"""The stain classifier's network: a perceptron on each point, pooling over the points, and a perceptron on the result.

`scripts/training/recognizer.py` differentiates `compute_logits` itself, with PyTorch as `xp`, and writes the weights.
"""

import json
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from wsinorm.methods.recognition.features import ClassifierInputs

#: A NumPy array or a PyTorch tensor. They have no common type, and PyTorch is optional.
Array = Any

WEIGHTS_PATH = Path(__file__).with_name("weights.json")


class NetworkWeights(NamedTuple):
    """Matrices (outputs, inputs) and biases (outputs,). The field names are the keys in weights.json."""

    first: Array
    first_bias: Array
    second: Array
    #: Applied to the first layer's mean over the image, so that the second can compare a point with the others.
    context: Array
    second_bias: Array
    head: Array
    head_bias: Array
    last: Array
    last_bias: Array


@cache
def load_ensemble() -> tuple[NetworkWeights, ...]:
    """Read the networks in WEIGHTS_PATH, once per process. They differ only in the seed of their training."""
    networks = []
    for document in json.loads(WEIGHTS_PATH.read_bytes()):
        networks.append(NetworkWeights(**{name: np.array(values, np.float32) for name, values in document.items()}))
    return tuple(networks)


def compute_logits(inputs: ClassifierInputs, network: NetworkWeights, xp: ModuleType = np) -> Array:
    """Return the logits (..., classes).

    Every product is an `einsum`, which in NumPy bypasses BLAS, whose rounding depends on its number of threads.
    """
    rectify = _apply_relu if xp is np else xp.relu

    def transform_points(matrix: Array, points: Array) -> Array:
        return xp.einsum("oi,...in->...on", matrix, points)

    def transform_vector(matrix: Array, vector: Array) -> Array:
        return xp.einsum("oi,...i->...o", matrix, vector)

    def average_points(points: Array) -> Array:
        return xp.einsum("...in,...n->...i", points, inputs.weights)

    first_hidden = rectify(transform_points(network.first, inputs.points) + network.first_bias[:, None])
    first_mean = average_points(first_hidden)
    context_bias = transform_vector(network.context, first_mean) + network.second_bias
    second_hidden = rectify(transform_points(network.second, first_hidden) + context_bias[..., None])

    # The power mean of order 4 is a soft maximum: it responds to a few brown nuclei among thousands of blue ones.
    squares = second_hidden * second_hidden
    soft_maximum = (average_points(squares * squares) + 1e-4) ** 0.25
    pooled = xp.concatenate([first_mean, average_points(second_hidden), soft_maximum, inputs.summary], -1)
    head_hidden = rectify(transform_vector(network.head, pooled) + network.head_bias)
    return transform_vector(network.last, head_hidden) + network.last_bias


def _apply_relu(values: Array) -> Array:
    return np.maximum(values, 0, out=values)
