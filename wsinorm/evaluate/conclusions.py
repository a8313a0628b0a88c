"""The conclusions of a study, as text."""

import numpy as np

from wsinorm.evaluate.features import AUGMENTATION_METHOD
from wsinorm.evaluate.images import TISSUE_CLASS
from wsinorm.evaluate.probes import (
    CONFOUNDED_ACCURACY,
    PROBE_DIRECTIONS,
    SITE_ACCURACY,
    TRANSFER_ACCURACY,
    BootstrapEstimate,
    ProbeResults,
)
from wsinorm.evaluate.summary import Comparison, compute_finite_mean
from wsinorm.methods.registry import IDENTITY_METHOD

#: A method whose SSIM is further than this below the best one reduces color spread by discarding detail.
MAX_SSIM_LOSS = 0.1
#: In CIE76.
JUST_NOTICEABLE_DIFFERENCE = 2.0

_MEASURE_DESCRIPTIONS = {
    TRANSFER_ACCURACY: "the accuracy on other sites",
    CONFOUNDED_ACCURACY: "the accuracy after confounded training",
    SITE_ACCURACY: "the accuracy of predicting the site",
}
#: By the sign of the change in accuracy.
_LABEL_EFFECTS = {-1: "hurt", 0: "made no clear difference", 1: "helped"}
_SITE_EFFECTS = {-1: "reduced the site signal", 0: "made no clear difference", 1: "increased the site signal"}


def format_recommendation(comparison: Comparison) -> str:
    """Recommend the method with the highest SSIM among those whose color spread is close to the lowest.

    Mask classes take precedence over the whole tissue, whose color also varies with its composition.
    """
    class_names = [name for name in comparison.classes if name != TISSUE_CLASS] or comparison.classes
    ssim = {}
    spread = {}
    for method, scores in comparison.scores.items():
        ssim[method] = float(np.nan_to_num(scores.overall["ssim"], nan=1))
        spread[method] = compute_finite_mean(np.array([scores.overall[f"{name} spread"] for name in class_names]))
    normalizing_methods = [method for method in comparison.scores if method != IDENTITY_METHOD]
    if not normalizing_methods:
        return "No method was evaluated, so these values describe the unchanged images."
    if np.isnan(spread[normalizing_methods[0]]):
        return "No method can be recommended, because measuring color spread requires at least two images with tissue."

    min_ssim = max(ssim[method] for method in normalizing_methods) - MAX_SSIM_LOSS
    min_spread = min(spread[method] for method in spread if ssim[method] >= min_ssim)
    candidates = [method for method in spread if spread[method] <= min_spread + JUST_NOTICEABLE_DIFFERENCE]
    best = max(candidates, key=ssim.__getitem__)
    if best == IDENTITY_METHOD:
        return f"Leave these images unchanged. No method noticeably lowers their color spread ({spread[best]:.1f})."

    from_baseline = f" from {spread[IDENTITY_METHOD]:.1f}" if IDENTITY_METHOD in spread else ""
    sentences = [
        f"For color, use {best}.",
        f"It lowers the images' spread{from_baseline} to {spread[best]:.1f}, and preserves their structure "
        f"(SSIM {ssim[best]:.3f}).",
    ]
    lowest = min(normalizing_methods, key=spread.__getitem__)
    if spread[lowest] < spread[best]:
        sentences.append(f"With {lowest} the spread is {spread[lowest]:.1f}, but the SSIM falls to {ssim[lowest]:.3f}.")
    if class_names == [TISSUE_CLASS]:
        sentences.append(
            "Without masks, removing real differences between tissues also lowers the spread, so check the images."
        )
    return " ".join(sentences)


def format_probe_conclusion(probes: ProbeResults) -> str:
    """Compare the first method with the unchanged images, on the first measure that is available."""
    available_measures = [measure for measure in PROBE_DIRECTIONS if measure in probes.figures]
    if not available_measures:
        return f"There are too few sites or slides to determine whether normalizing helps {probes.encoder_name}."
    measure = available_measures[0]
    accuracies = probes.figures[measure]
    methods = [method for method in accuracies if method != IDENTITY_METHOD]
    method = methods[0]
    accuracy = accuracies[method]
    baseline = accuracies[IDENTITY_METHOD]
    change = accuracy.subtract(baseline)

    subject = "Augmenting" if method == AUGMENTATION_METHOD else f"Normalizing with {method}"
    effects = _SITE_EFFECTS if measure == SITE_ACCURACY else _LABEL_EFFECTS
    conclusion = (
        f"{subject} {effects[change.sign]}: with {probes.encoder_name}, {_MEASURE_DESCRIPTIONS[measure]} went from "
        f"{baseline.value:.1%} to {accuracy.value:.1%} ({_format_change(change)})."
    )
    better_methods = [
        other for other in methods if accuracies[other].subtract(accuracy).sign == PROBE_DIRECTIONS[measure]
    ]
    if better_methods:
        conclusion += f" It was clearly worse than {' and '.join(better_methods)}."
    return conclusion


def _format_change(change: BootstrapEstimate) -> str:
    low, high = change.interval
    return f"{100 * change.value:+.1f} points, 95% interval {100 * low:+.1f} to {100 * high:+.1f}"
