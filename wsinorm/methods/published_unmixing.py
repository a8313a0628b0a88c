"""The strength of a signal (DAB or PAS) and of its counterstains, under the published stain vectors.

Nothing here depends on fitted vectors, so every measurement is a continuous function of the slide's colors.
"""

import numpy as np

from wsinorm.color.density import Float64Array, compute_unmixing_matrix, density_to_rgb, rgb_to_density
from wsinorm.methods.profile_format import StoredProfile
from wsinorm.methods.settings import FitSettings

#: For each counterstain, the density per unit of signal that is attributed to the signal. A scanned signal is less
#: saturated than its published vector, so a part of it unmixes as hematoxylin. With "hdab" the ratio is that of neutral
#: gray, so that gray cytoplasm gains no tint and blue cytoplasm cannot turn brown.
SIGNAL_OVERLAPS = {"hdab": (1.2,), "hed": (0.6, 0.0), "pas": (1.5,)}
#: The signal density per unit of counterstain that is attributed to the counterstain.
COUNTERSTAIN_OVERLAP = 0.3
#: The confidence in a stain rises from 0 to 1 between these optical densities above its baseline.
CONFIDENT_DENSITIES = (0.04, 0.2)
#: The confidence in a stain is halved if it covers this many pixels.
HALF_CONFIDENCE_PIXELS = 100


def compute_baselines(concentrations: Float64Array, settings: FitSettings) -> Float64Array:
    """Return the part (n, k) of `concentrations` (n, k) that the other stains may account for."""
    positive = np.maximum(concentrations, 0)
    counterstain_baselines = positive[:, -1:] * SIGNAL_OVERLAPS[settings.stain_set or ""]
    signal_baselines = COUNTERSTAIN_OVERLAP * positive[:, :-1].sum(1, keepdims=True)
    return np.hstack([counterstain_baselines, signal_baselines])


def measure_stains(density: Float64Array, weights: Float64Array, settings: FitSettings) -> dict[str, Float64Array]:
    """Return `registry.SIGNAL_PARAMETERS` for optical densities (n, 3) with `weights` (n,) in pixels.

    Each entry is (k,), and describes the pixels that are typical of a stain. They are selected by the square of its
    excess over the baseline, so the result hardly depends on how much pale tissue surrounds them.

    Returns
    -------
    dict
        "strengths" is the stain's optical density in those pixels, and "baselines" the part of it that
        `compute_baselines` attributes to other stains. "confidences" falls from 1 to 0 as the stain disappears.
    """
    concentrations = density @ compute_unmixing_matrix(settings.expected_stains)
    baselines = compute_baselines(concentrations, settings)
    excesses = np.maximum(concentrations - baselines, 0)
    rows = []
    for excess, baseline in zip(excesses.T, baselines.T, strict=True):
        masses = weights * excess**2
        if not masses.any():
            rows.append((0.0, 0.0, 0.0))
            continue
        central_weights = _compute_central_weights(excess, masses)
        typical_excess = central_weights @ excess
        typical_baseline = central_weights @ baseline
        pixel_count = masses.sum() / typical_excess**2
        area_confidence = pixel_count**2 / (pixel_count**2 + HALF_CONFIDENCE_PIXELS**2)
        confidence = area_confidence * np.interp(typical_excess, CONFIDENT_DENSITIES, (0, 1))
        rows.append((typical_excess + typical_baseline, typical_baseline, confidence))
    strengths, typical_baselines, confidences = np.round(rows, 4).T
    return {"strengths": strengths, "baselines": typical_baselines, "confidences": confidences}


def _compute_central_weights(values: Float64Array, masses: Float64Array) -> Float64Array:
    """Return weights (n,) that sum to 1, for the interquartile mean of `values` (n,) with `masses` (n,)."""
    order = np.argsort(values, kind="stable")
    cumulative = np.cumsum(masses[order]) / masses.sum()
    weights = np.empty(len(values))
    weights[order] = 2 * np.diff(cumulative.clip(0.25, 0.75), prepend=0.25)
    return weights


def estimate_missing_parameters(
    stored: StoredProfile, settings: FitSettings, levels: Float64Array | None
) -> dict[str, Float64Array]:
    """Return `registry.SIGNAL_PARAMETERS` for a profile without them, from its palette.

    Output metadata omits the palette, and then the less accurate `levels` (k,) are used if the method has them.
    """
    colors = np.reshape(stored.palette, (-1, 3))
    if len(colors) == 0 and levels is not None:
        colors = density_to_rgb(levels[:, None] * np.array(stored.stains), stored.white)
    weights = np.full(len(colors), max(stored.diagnostics.get("tissue_pixels", 0), 0) / max(len(colors), 1))
    return measure_stains(rgb_to_density(colors, stored.white), weights, settings)
