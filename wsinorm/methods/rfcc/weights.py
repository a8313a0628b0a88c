"""The default method's constants and learned weights. `scripts/train` trains them all, and writes tuned.json.

Training differentiates the same functions that wsinorm runs. Those take the array namespace as `xp` and allow leading
batch axes, so an `Array` is a NumPy array in wsinorm and a PyTorch tensor in training. The field names of the classes
here are the keys of tuned.json.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import as_read_only, kernel

#: A NumPy array or a PyTorch tensor. They have no common type, and PyTorch is optional.
Array = Any

WEIGHTS_PATH = Path(__file__).with_name("tuned.json")
#: This many columns of every row fit in the L1 cache.
_BLOCK_COLUMNS = 192


@dataclass(frozen=True)
class ModelConstants:
    """The trained scalars. Hues are in radians, and depths in optical density."""

    #: A scanner's stray light, as a fraction of the background. It keeps a saturated channel from dominating.
    flare: float
    #: The weights of red and blue density in a color's depth. Green has the weight 1.
    red_weight: float
    blue_weight: float
    #: The evidence for an anchor grows as this power of its class's area.
    evidence_power: float

    #: The map fades out below this depth, which preserves the background.
    fade_depth: float
    #: It fades out below this fraction of the less saturated anchor's saturation, which preserves grays.
    fade_saturation: float
    #: It fades out for hues this much redder than the non-nuclear anchor, and this much bluer than the nuclear one.
    red_hue_margin: float
    blue_hue_margin: float

    #: The weight of tone, relative to chroma, in a color's position between the anchors: for its gain, and its chroma.
    tone_for_gain: float
    tone_for_chroma: float
    #: Regularizes that position. Anchors at a smaller squared distance have their changes averaged.
    ridge: float
    #: The gain is extrapolated this far beyond the non-nuclear and the nuclear anchor, in units of their distance.
    gain_lower_margin: float
    gain_upper_margin: float
    #: The same for the change of chroma.
    chroma_lower_margin: float
    chroma_upper_margin: float
    #: Residual chroma, which no mixture of the anchors explains, follows these fractions of the anchors' changes in
    #: tone, saturation and hue.
    common_gain: float
    common_saturation: float
    common_rotation: float
    #: Residual chroma in dark colors is mostly noise, so it decays at this rate with the depth that a color loses.
    dark_noise: float


class MLP(NamedTuple):
    """A perceptron on points, with two hidden layers. The second also receives the first's mean over the image."""

    first: Array
    first_bias: Array
    second: Array
    context: Array
    second_bias: Array
    last: Array
    last_bias: Array

    def __call__(self, inputs: Array, weights: Array, image_inputs: Array | None, xp: ModuleType = np) -> Array:
        """Map `inputs` (..., features, n) to (..., outputs, n). The points' `weights` (..., 1, n) sum to 1.

        `image_inputs` (..., m, 1) are further inputs of the second layer.
        """
        first_hidden = _apply_layer(self.first, inputs, self.first_bias, xp)
        context = multiply_matrices(first_hidden, weights.mT)
        if image_inputs is not None:
            context = xp.concatenate([context, image_inputs], -2)
        context_bias = multiply_matrices(self.context, context) + self.second_bias
        second_hidden = _apply_layer(self.second, first_hidden, context_bias, xp)
        return multiply_matrices(self.last, second_hidden) + self.last_bias


def _apply_layer(matrix: Array, inputs: Array, bias: Array, xp: ModuleType) -> Array:
    """Return ReLU(`matrix` @ `inputs` + `bias`). The time goes into memory traffic, so the steps are in place."""
    values = multiply_matrices(matrix, inputs)
    values += bias
    return np.maximum(values, 0, out=values) if xp is np else xp.relu_(values)


class SmoothMLP(NamedTuple):
    """A perceptron with one hidden layer, whose outputs are smooth and bounded."""

    first: Array
    first_bias: Array
    last: Array
    last_bias: Array

    def __call__(self, inputs: Array, xp: ModuleType = np) -> Array:
        """Map `inputs` (..., features, n) to (..., outputs, n)."""
        hidden = xp.tanh(multiply_matrices(self.first, inputs) + self.first_bias)
        return multiply_matrices(self.last, hidden) + self.last_bias


class AnchorPrior(NamedTuple):
    """A normal distribution of the polar anchors (3, 2) over all slides, flattened to 6 values."""

    mean: Array  # (6, 1)
    factor: Array  # (6, 6). The covariance is factor @ factor.T.
    noise: Array  # (6, 1). The log variance of a measurement whose evidence is 1.


class ModelWeights(NamedTuple):
    """The contents of tuned.json."""

    constants: ModelConstants
    white: SmoothMLP  # Weighs the candidates for the white point.
    foreign: MLP  # Classifies points as tissue or artifact.
    classes: MLP  # Classifies tissue as nuclear or non-nuclear.
    corrections: SmoothMLP  # Corrects the classes' mean colors, and estimates their reliability.
    prior: AnchorPrior
    transfer: SmoothMLP  # Adjusts each color's position between the anchors.


@cache
def load_model_weights() -> ModelWeights:
    """Read WEIGHTS_PATH, once per process."""
    document = json.loads(WEIGHTS_PATH.read_bytes())

    def read_arrays(key: str, dtype: type) -> dict[str, Array]:
        return {name: np.array(values, dtype) for name, values in document[key].items()}

    return ModelWeights(
        constants=ModelConstants(**document["constants"]),
        white=SmoothMLP(**read_arrays("white", np.float32)),
        foreign=MLP(**read_arrays("foreign", np.float32)),
        classes=MLP(**read_arrays("classes", np.float32)),
        corrections=SmoothMLP(**read_arrays("corrections", np.float32)),
        prior=AnchorPrior(**read_arrays("prior", np.float64)),
        transfer=SmoothMLP(**read_arrays("transfer", np.float32)),
    )


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right`. NumPy arrays bypass BLAS, whose rounding depends on its number of threads."""
    if not isinstance(left, np.ndarray):
        return left @ right
    if right.shape[-1] < _BLOCK_COLUMNS:
        return np.einsum("...ik,...jk->...ij", left, right.mT)
    if right.ndim > 2:
        lefts = np.broadcast_to(left, right.shape[:-2] + left.shape[-2:])
        return np.stack([multiply_matrices(*pair) for pair in zip(lefts, right, strict=True)])
    return _multiply_blocked(as_read_only(np.asarray(left, np.float32)), as_read_only(np.asarray(right, np.float32)))


@kernel
def _multiply_blocked(left: NDArray[np.float32], right: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `left` (m, k) @ `right` (k, n), in blocks of columns, with the loop over k unrolled by 4."""
    result = np.zeros((len(left), right.shape[1]), np.float32)
    inner_size = len(right)
    for start in range(0, right.shape[1], _BLOCK_COLUMNS):
        for i in range(len(left)):
            row = result[i, start : start + _BLOCK_COLUMNS]
            for k in range(0, inner_size - 3, 4):
                a0, a1, a2, a3 = left[i, k], left[i, k + 1], left[i, k + 2], left[i, k + 3]
                b0, b1, b2, b3 = right[k, start:], right[k + 1, start:], right[k + 2, start:], right[k + 3, start:]
                for j in range(len(row)):
                    row[j] += (a0 * b0[j] + a1 * b1[j]) + (a2 * b2[j] + a3 * b3[j])
            for k in range(inner_size // 4 * 4, inner_size):
                a0 = left[i, k]
                b0 = right[k, start:]
                for j in range(len(row)):
                    row[j] += a0 * b0[j]
    return result
