"""The normalization of H&E that a classifier of the default method sees, which is the same in every release.

A classifier that was trained on a few images is sensitive to the exact shape of the color map and to each image's
anchors. Its AUC changes by several hundredths when the default method is retrained, and neither a linear correction
nor color augmentation prevents that. So it uses this map, which has no trained weights, and must not change.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wsinorm.classify.tone_anchors import (
    ANCHOR_COUNT,
    BACKGROUND,
    CHROMATIN,
    NON_NUCLEAR,
    NUCLEI,
    PALE,
    TONE_WEIGHTS,
)
from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.methods.profile import Profile

#: The maximum factor on the difference in tone between two anchors, and the same for a slide with little tissue.
MAX_CONTRAST_GAIN = 5.0
MAX_UNCERTAIN_CONTRAST_GAIN = 1.5
#: Tones within this many levels of the background are its noise and shading, and are only white-balanced.
_BACKGROUND_TOLERANCE = 4.0
#: The PALE anchor varies most between fields, so it has only this weight against linear interpolation.
_PALE_WEIGHT = 0.16
#: The tone of each value of 5 * red + 3 * green.
_TONES = np.arange(8 * 255 + 1) / 8
#: Each tone anchor's optical density, as a combination of those of a profile's non-nuclear and nuclear anchor.
#: They are rounded least-squares coefficients, from fields of the Pathology Atlas's training slides.
_PROFILE_ANCHOR_COEFFICIENTS = np.array([[0, 0], [0.3, -0.04], [0.85, 0.03], [0.87, 0.09], [-0.2, 1.1], [-0.5, 1.45]])


@dataclass(frozen=True, eq=False)
class ToneMap:
    """White-balances a color, and adds an offset that depends on its tone, so that the anchors match."""

    #: Tone anchors, each with shape (ANCHOR_COUNT, 3).
    source: Float64Array
    reference: Float64Array
    max_contrast_gain: float = MAX_CONTRAST_GAIN

    def __call__(self, pixels: Pixels) -> UInt8Array:
        """Return normalized RGB of shape (height, width, 3). Unscanned pixels become white."""
        rgb = pixels.composite_over(self.source[BACKGROUND])
        gains = self.reference[BACKGROUND] / self.source[BACKGROUND]
        tone_indices = np.uint16(5) * rgb[..., 0] + np.uint16(3) * rgb[..., 1]
        mapped = self._compute_offsets(gains).astype(np.float32).take(tone_indices, axis=0)
        mapped += rgb * gains.astype(np.float32)
        result = np.rint(mapped, out=mapped).clip(0, 255, out=mapped).astype(np.uint8)
        if pixels.alpha is not None:
            result[pixels.alpha == 0] = 255
        return result

    def _compute_offsets(self, gains: Float64Array) -> Float64Array:
        """Return the RGB offset (len(_TONES), 3) of each source tone, after the white balance `gains` (3,)."""
        background_tone = self.source[BACKGROUND] @ TONE_WEIGHTS
        depths = background_tone - self.source @ TONE_WEIGHTS
        depths = np.maximum.accumulate(depths) + 1e-3 * np.arange(ANCHOR_COUNT)  # Strictly increasing.

        targets = self.reference.copy()
        for lighter, darker in ((BACKGROUND, NON_NUCLEAR), (NON_NUCLEAR, NUCLEI), (NUCLEI, CHROMATIN)):
            differences = self.reference[lighter : darker + 1] - self.reference[lighter]
            contrast = max(-differences[-1] @ TONE_WEIGHTS, 1e-3)
            max_contrast = self.max_contrast_gain * (depths[darker] - depths[lighter]) + 1
            targets[lighter : darker + 1] = targets[lighter] + differences * min(max_contrast / contrast, 1)

        offsets = targets - self.source * gains
        interpolated_offset = offsets[NON_NUCLEAR] * depths[PALE] / depths[NON_NUCLEAR]
        offsets[PALE] = _PALE_WEIGHT * offsets[PALE] + (1 - _PALE_WEIGHT) * interpolated_offset
        depths[BACKGROUND] = min(_BACKGROUND_TOLERANCE, depths[PALE] / 2)
        # Black has no offset.
        depths = np.append(depths, max(background_tone, depths[CHROMATIN] + 1))
        offsets = np.vstack([offsets, np.zeros(3)])
        return np.column_stack([np.interp(background_tone - _TONES, depths, channel) for channel in offsets.T])


def has_anchors(profile: Profile) -> bool:
    """Return whether `profile` is the default method's fit of H&E that has both stains."""
    is_he = profile.fitted_with.stain_set == "he" and not profile.fitted_with.compatible
    return is_he and "anchors" in profile.parameters and bool(profile.parameters["levels"].all())


def estimate_tone_anchors(profile: Profile) -> Float64Array:
    """Approximate the tone anchors of a slide whose pixels are unavailable. `has_anchors(profile)` must be true."""
    densities = np.log(profile.white / profile.parameters["anchors"].clip(1))
    return (profile.white * np.exp(-_PROFILE_ANCHOR_COEFFICIENTS @ densities)).clip(1, 255).round(2)


def create_tone_map(source: Profile, measured_anchors: Float64Array | None, reference: Float64Array) -> ToneMap | None:
    """Return the map from a slide to the tone anchors `reference`, or None if the slide is blank or lacks a stain.

    `measured_anchors` are the slide's tone anchors. If they are None, they are estimated from its profile, `source`.
    """
    if not has_anchors(source):
        return None
    anchors = estimate_tone_anchors(source) if measured_anchors is None else measured_anchors
    max_gain = MAX_UNCERTAIN_CONTRAST_GAIN if "little-tissue" in source.flags else MAX_CONTRAST_GAIN
    return ToneMap(anchors, reference, max_gain)


def parse_tone_anchors(values: Any) -> Float64Array:
    """Convert nested lists to tone anchors. Raise `ValueError` if their shape or range is invalid."""
    anchors = np.array(values, np.float64)
    if anchors.shape != (ANCHOR_COUNT, 3) or not ((anchors >= 1) & (anchors <= 255)).all():
        raise ValueError(f"tone_anchors must be {ANCHOR_COUNT} RGB colors from 1 to 255, got {values}")
    return anchors
