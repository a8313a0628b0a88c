"""Training settings and their valid ranges."""

import math
from dataclasses import dataclass

from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.learned.methods import METHODS

DEFAULT_STEPS = 2000
#: The inclusive minimum and maximum of each integer field of `Training`.
VALID_RANGES = {"steps": (1, 10**9), "seed": (0, 2**32 - 1), "width": (4, 256), "batch": (1, 1024)}


def check_range(name: str, value: float | None, minimum: float, maximum: float) -> None:
    """Raise InvalidArgumentError unless the parameter `name` is None or lies in the inclusive range."""
    if value is not None and not minimum <= value <= maximum:
        raise InvalidArgumentError(t"{Parameter(name)} must be between {minimum} and {maximum}, got {value}.")


@dataclass(frozen=True)
class Training:
    """Settings for training a network.

    Training ends after `steps` or `minutes`, whichever comes first. With neither, it ends after DEFAULT_STEPS.

    Attributes
    ----------
    method : str
        "staingan", "sn-gan" or "ast".
    steps : int, optional
        The maximum number of optimizer steps.
    minutes : float, optional
        The maximum training time.
    seed : int
        The seed for the patches and the initial weights.
    width : int
        The number of channels in each layer of a generator.
    batch : int
        The number of patches from each domain per step.
    """

    method: str
    steps: int | None = None
    minutes: float | None = None
    seed: int = 0
    width: int = 16
    batch: int = 8

    def __post_init__(self) -> None:
        if not isinstance(self.method, str) or self.method not in METHODS:
            raise InvalidArgumentError(
                t"{Parameter('method')} must be one of {', '.join(METHODS)}, got {self.method!r}."
            )
        for name, (minimum, maximum) in VALID_RANGES.items():
            check_range(name, getattr(self, name), minimum, maximum)
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise InvalidArgumentError(t"{Parameter('minutes')} must be positive and finite, got {self.minutes:g}.")

    def compute_progress(self, step: int, seconds: float) -> float:
        """Return the completed fraction of the training, from 0 to 1, after `step` steps and `seconds` seconds."""
        if self.minutes is None:
            progress = step / (self.steps or DEFAULT_STEPS)
        else:
            step_fraction = step / self.steps if self.steps else 0.0
            time_fraction = seconds / (60 * self.minutes)
            progress = max(step_fraction, time_fraction)
        return min(progress, 1.0)
