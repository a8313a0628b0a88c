"""The maps that change no stain: the method `none`, and the background balance of the stain set `other`."""

from dataclasses import replace

import numpy as np

from wsinorm.color.density import Float64Array
from wsinorm.color.linear import DirectColorFunction
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.pixels import UInt8Array
from wsinorm.methods.interface import Method
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import FitSettings
from wsinorm.sampling.statistics import PixelStatistics

#: The background of the built-in references, and of an image that shows none.
TYPICAL_WHITE = np.full(3, 243.0)
#: The detected background is used in full if it covers a fraction of the image that depends on its saturation, because
#: a small tinted area is more likely a diffuse stain. The fraction is interpolated between these pairs.
BACKGROUND_SATURATIONS = (0.03, 0.12)
SUFFICIENT_BACKGROUND_FRACTIONS = (0.02, 0.15)
#: These flags say that stains are hard to estimate, which does not affect the background.
_STAIN_FLAGS = ("little-tissue", "one-stain")


class _ChannelScaling(DirectColorFunction):
    """Multiplies each channel by its element of `scale` (3,)."""

    def __init__(self, scale: Float64Array) -> None:
        self._table = np.rint(np.minimum(scale[:, None] * np.arange(256), 255)).astype(np.uint8)

    def __call__(self, colors: UInt8Array) -> UInt8Array:
        return self._table[np.arange(3), colors]


def create_identity_profile() -> Profile:
    """Return the profile of the method `none`, which is the same for every slide, as a source or as a reference."""
    settings = FitSettings(IDENTITY_METHOD)
    return Profile(settings, settings.expected_stains, white=np.full(3, 255.0))


def create_background_reference(settings: FitSettings) -> Profile:
    """Return the built-in reference for `settings`, whose stain set is `other`."""
    return Profile(settings, settings.expected_stains, white=TYPICAL_WHITE)


def create_background_balance(source: Profile, reference: Profile) -> ColorFunction:
    """Return the function that maps the source's background to the reference's, and preserves optical density."""
    return _ChannelScaling(reference.white / source.white)


def blend_white_point(base: Profile) -> Profile:
    """Return `base` with its white point moved toward TYPICAL_WHITE to the extent that no background is visible."""
    saturation = 1 - base.white.min() / base.white.max()
    sufficient_fraction = np.interp(saturation, BACKGROUND_SATURATIONS, SUFFICIENT_BACKGROUND_FRACTIONS)
    confidence = min(base.diagnostics["glass_share"] / sufficient_fraction, 1)
    return base.updated(white=np.round(confidence * base.white + (1 - confidence) * TYPICAL_WHITE, 2))


def _fit_background(statistics: PixelStatistics, base: Profile) -> Profile:
    flags = tuple(flag for flag in base.flags if flag not in _STAIN_FLAGS)
    return replace(blend_white_point(base), flags=flags)


METHOD = Method(
    fit=lambda statistics, base: create_identity_profile(),
    create_color_function=lambda source, reference: _ChannelScaling(np.ones(3)),
)
BACKGROUND_METHOD = Method(_fit_background, create_background_balance)
