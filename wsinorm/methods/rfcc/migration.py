"""Migration of the anchors in older profiles.

Each training defines the classes slightly differently, so a linear regression on a profile's anchors and palette
predicts today's anchors. Version 1 had six anchors, from light to dark: background, pale, non-nuclear, dense, nuclei
and dark chromatin.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from wsinorm.color.density import Float64Array
from wsinorm.methods.profile_format import StoredProfile
from wsinorm.methods.registry import ANCHORS, ParameterSpec
from wsinorm.methods.rfcc.missing_stains import add_missing_stains
from wsinorm.methods.rfcc.polar import opponent_to_polar, polar_to_rgb, rgb_to_polar, transmittance_to_opponent
from wsinorm.methods.rfcc.weights import load_model_weights
from wsinorm.methods.rfcc.white_point import TYPICAL_LEVEL

#: The regressions are fitted again whenever the default method has been trained.
REGRESSION_WEIGHTS_PATH = Path(__file__).with_suffix(".json")
_V1_ANCHORS = ParameterSpec((6, 3), 1, 255)
_V1_BACKGROUND_ROW = 0
#: A background that covered less than about this fraction of the image was often pale tissue.
_V1_SUFFICIENT_BACKGROUND = 0.002
#: The rows of non-nuclear tissue and of nuclei.
_V1_CLASS_ROWS = [2, 4]


def migrate_profile(document: dict[str, Any]) -> dict[str, Any]:
    """Convert a profile document whose "version" is 1 or 2 to version 3."""
    version = int(document["version"])
    if version == 1:
        document = document | {"dab_gain": 1.0}
    stored = msgspec.convert(document, StoredProfile)
    if stored.method not in ("rfcc", "rfcc-fixed") or "blank" in stored.flags:
        return document
    white, anchors = read_old_colors(stored, version)
    # The output metadata of a patch has no palette, and other stains have no anchors.
    if len(stored.palette) >= 8 and stored.settings.stains in (None, "he"):
        palette = np.array(stored.palette)
        constants = load_model_weights().constants
        inputs = compute_regression_inputs(white, anchors, palette)
        correction = (inputs @ load_regression_weights()[version]).clip(-1, 1)
        polar = (inputs[:6] + correction).reshape(3, 2)
        # Earlier releases ignored the anchors of an image with one stain, so they can describe noise.
        polar = add_missing_stains(polar, (palette / white).T, np.full((1, len(palette)), 1 / len(palette)), constants)
        anchors = polar_to_rgb(polar, white, constants).clip(1, 255).round(2)
    return document | {"white": white.tolist(), "parameters": stored.parameters | {"anchors": anchors.tolist()}}


def read_old_colors(stored: StoredProfile, version: int) -> tuple[Float64Array, Float64Array]:
    """Return the RGB white point (3,) of a profile of `version`, and its non-nuclear and nuclear anchors (2, 3)."""
    white = np.array(stored.white)
    if version == 2:
        return white, stored.parse_parameters({"anchors": ANCHORS})["anchors"]
    anchors = stored.parse_parameters({"anchors": _V1_ANCHORS})["anchors"].round(2)
    background_fraction = max(stored.diagnostics.get("glass_share", 1), 0)
    confidence = background_fraction**2 / (background_fraction**2 + _V1_SUFFICIENT_BACKGROUND**2)
    gray_level = max(anchors[_V1_BACKGROUND_ROW].max(), TYPICAL_LEVEL)
    return np.round(confidence * white + (1 - confidence) * gray_level, 2), anchors[_V1_CLASS_ROWS]


def compute_regression_inputs(white: Float64Array, anchors: Float64Array, palette: Float64Array) -> Float64Array:
    """Return the regression's inputs (16,), from RGB `white` (3,), old `anchors` (2, 3) and `palette` (n, 3).

    They are the polar coordinates of the two anchors (6 values); those of the palette's lightest half, next
    three eighths and darkest eighth (9 values); and a constant 1.
    """
    constants = load_model_weights().constants
    class_colors = rgb_to_polar(anchors, white, constants)
    opponent = transmittance_to_opponent((palette / white).T, constants)
    by_depth = opponent[:, np.argsort(opponent[0])]
    groups = np.split(by_depth, [len(palette) // 2, len(palette) * 7 // 8], 1)
    group_colors = opponent_to_polar(np.stack([group.mean(1) for group in groups], 1))
    return np.concatenate([class_colors.ravel(), group_colors.ravel(), [1]])


@cache
def load_regression_weights() -> dict[int, Float64Array]:
    """Read each version's weights (16, 6) from REGRESSION_WEIGHTS_PATH, once per process."""
    return {int(version): np.array(rows) for version, rows in json.loads(REGRESSION_WEIGHTS_PATH.read_bytes()).items()}
