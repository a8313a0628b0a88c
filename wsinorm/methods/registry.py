"""The specification of each method, by name.

A specification is plain data, which is all that FitSettings and Profile need for validation. To add a method, write a
module that defines a `Method` (see `interface`), declare it in `METHODS`, and add its import to `loaders`.
"""

from collections.abc import Mapping
from typing import NamedTuple

from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.sampling.statistics import ALPHAS

DEFAULT_METHOD = "rfcc"
#: The method that returns the source's pixels unchanged.
IDENTITY_METHOD = "none"
#: Stands for the number of stains in a `ParameterSpec.shape`.
STAIN_AXIS = -1
#: Gains are clipped to [1 / MAX_GAIN, MAX_GAIN], so that noise on a pale slide is not amplified into tissue.
MAX_GAIN = 4.0
#: The default method's fixed alpha, the smoothing weight of the hue histogram. The paper searches `ALPHAS`.
RFCC_ALPHA = 0.5


class ParameterSpec(NamedTuple):
    """The shape and range that an entry of `Profile.parameters` must have. Pooling takes each element's median."""

    shape: tuple[int, ...]
    minimum: float
    maximum: float


class MethodSpec(NamedTuple):
    """What a method stores in a profile, and which pixel statistics it needs."""

    parameters: Mapping[str, ParameterSpec] = {}
    #: The numbers of stains that it can fit.
    stain_counts: tuple[int, ...] = (2, 3)
    #: The alphas for which hue histograms are computed. With none, that work is skipped.
    alphas: tuple[float, ...] = ()
    #: Whether hues, stain vectors and densities are those of linear RGB.
    linear: bool = False
    #: Whether H&E is sampled as point descriptors. The method then computes its own hue histogram, without artifacts.
    uses_descriptors: bool = False
    #: If false, nothing needs to be sampled: `identity.create_identity_profile` returns the profile of every slide.
    reads_pixels: bool = True


#: Each stain's typical optical density, or 0 if it is absent.
LEVELS = ParameterSpec((STAIN_AXIS,), 0, 50)
#: The RGB colors of non-nuclear tissue and of nuclei.
ANCHORS = ParameterSpec((2, 3), 0, 255)
#: A high percentile of each stain's optical density.
MAX_DENSITIES = ParameterSpec((STAIN_AXIS,), 1e-3, 500)
#: The residual optical density per unit of each stain.
TINTS = ParameterSpec((STAIN_AXIS, 3), -1, 1)
#: For each stain and each pixel class: the 5th percentile, mean and 95th percentile of the density.
LANDMARKS = ParameterSpec((STAIN_AXIS, 2, 3), -500, 500)
LAB_MEANS = ParameterSpec((3,), -200, 200)
LAB_DEVIATIONS = ParameterSpec((3,), 0.01, 200)
#: What every method stores for a stain set with a signal. `published_unmixing.measure_stains` describes the entries.
SIGNAL_PARAMETERS = {
    "strengths": ParameterSpec((STAIN_AXIS,), 0, 50),
    "baselines": ParameterSpec((STAIN_AXIS,), 0, 50),
    "confidences": ParameterSpec((STAIN_AXIS,), 0, 1),
}

_RFCC = MethodSpec({"levels": LEVELS, "anchors": ANCHORS}, alphas=(RFCC_ALPHA,), uses_descriptors=True)
_RFCC_PAPER = MethodSpec(alphas=ALPHAS, linear=True)
_DECONVOLUTION = MethodSpec({"max_densities": MAX_DENSITIES, "tints": TINTS})
_PLANE_FITTING = _DECONVOLUTION._replace(stain_counts=(2,))

METHODS = {
    "rfcc": _RFCC,
    "rfcc-fixed": _RFCC._replace(stain_counts=(2,)),
    "rfcc-paper": _RFCC_PAPER,
    "rfcc-cosine": _RFCC_PAPER,
    "rfcc-hard": _RFCC_PAPER,
    "rfcc-fuzzy": _RFCC_PAPER,
    "reinhard": MethodSpec({"means": LAB_MEANS, "deviations": LAB_DEVIATIONS}),
    "macenko": _PLANE_FITTING,
    "vahadane": _DECONVOLUTION,
    "khan": MethodSpec({"landmarks": LANDMARKS, "tints": TINTS}, stain_counts=(2,)),
    "ruifrok": _DECONVOLUTION,
    "mccann": _PLANE_FITTING,
    "li-htn": _DECONVOLUTION,
    "li-em": _DECONVOLUTION,
    IDENTITY_METHOD: MethodSpec(reads_pixels=False),
}


def get_method_spec(name: str) -> MethodSpec:
    """Return the specification of the method `name`. Raise InvalidArgumentError if there is none."""
    if not isinstance(name, str) or name not in METHODS:
        raise InvalidArgumentError(t"there is no {Parameter('method')} {name!r}. Choose from {', '.join(METHODS)}.")
    return METHODS[name]
