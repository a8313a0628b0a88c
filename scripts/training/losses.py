"""The training losses: the agreement study's metrics in CIE76, and penalties for degenerate ways to minimize them.

Color tensors are (views, 3, colors), from 0 to 255 unless stated otherwise.
"""

from typing import NamedTuple

import numpy as np
import torch
from dataset import ORIGINAL
from tensors import CLASS_NAMES, TrainingSet

from wsinorm.methods.rfcc.anchors import NON_NUCLEAR, NUCLEI
from wsinorm.methods.rfcc.polar import (
    opponent_to_polar,
    opponent_to_transmittance,
    polar_to_opponent,
    transmittance_to_opponent,
)
from wsinorm.methods.rfcc.transfer import transfer_colors
from wsinorm.methods.rfcc.weights import ModelWeights

LOSS_WEIGHTS = {
    # By labeled class.
    "nuclei": 4.5,
    "non-nuclear": 2.0,
    # By view category.
    "batch": 4.0,
    "laboratory": 0.8,
    "scale": 3.8,
    "field": 0.3,
    "patch": 1.3,
    "bloody": 0.1,
    "no nuclei": 0.25,
    "phantom": 1.6,
    "composition": 0.8,
    "protocol": 1.2,
    "artifact": 3.0,
    "artifact patch": 0.05,
    # Penalties.
    "round trip": 2.3,
    "preserved colors": 0.3,
    "blood hue": 0.15,
    "anchor error": 0.08,
    "hue order": 1.0,
    "lightness inversions": 6.0,
    "darkest colors": 0.07,
    "dark detail": 20.0,
}
#: The part of an error above this counts double, because a few large errors harm users more than many small ones.
OUTLIER_THRESHOLD = 6
#: In degrees. A larger change of the CIELAB hue of blood is penalized.
BLOOD_HUE_TOLERANCE = 6
#: The minimum gain in the contrast of dark colors, relative to the gain for all colors.
MIN_DARK_DETAIL = 0.97
#: A standard deviation, in 8-bit levels.
CAMERA_NOISE = 1.5
#: The minimum correlation between hues before and after normalization.
MIN_HUE_CORRELATION = 0.96
#: Transmittances that normalization should preserve, each with its tolerance in CIE76.
PRESERVED_COLORS = {
    "red cells": ((0.84, 0.26, 0.33), 9),
    "dark red cells": ((0.68, 0.17, 0.24), 12),
    "melanin": ((0.42, 0.22, 0.16), 4),
    "hemosiderin": ((0.72, 0.5, 0.25), 2),
    "carbon": ((0.06, 0.04, 0.055), 5),
    "red ink": ((0.85, 0.13, 0.2), 7),
    "crimson ink": ((0.85, 0.15, 0.33), 10),
    "green ink": ((0.15, 0.5, 0.35), 1),
    "blue ink": ((0.15, 0.33, 0.72), 7),
    "dirt": ((0.88, 0.87, 0.88), 1),
    "nearly background": ((0.975, 0.955, 0.975), 1.2),
    "background noise": ((0.99, 0.975, 0.99), 0.15),
}
RGB_TO_XYZ = torch.tensor([[0.4339, 0.3762, 0.1899], [0.2127, 0.7152, 0.0721], [0.0178, 0.1095, 0.8727]])
CUBE_ROOTS_TO_LAB = torch.tensor([[0.0, 116, 0], [500, -500, 0], [0, 200, -200]])


class Batch(NamedTuple):
    """Views and their differentiable fits."""

    training_set: TrainingSet
    #: (views,): indices into `training_set`.
    view_indices: np.ndarray
    #: (views,): the index in the batch of the original view of each view's scene.
    original_indices: np.ndarray
    #: (views, 3, 2), in polar coordinates.
    anchors: torch.Tensor
    #: (views, 3, 1)
    whites: torch.Tensor
    model: ModelWeights

    @property
    def categories(self):
        """Each view's category (views,)."""
        return self.training_set.categories[self.view_indices]

    @property
    def is_real(self):
        """Whether each view (views,) is not of a phantom."""
        return self.training_set.subsets[self.view_indices] != "phantoms"

    def normalize_colors(self, colors, source_indices, reference_indices):
        """Map `colors` (n, 3, m) from the views `source_indices` (n,) to the views `reference_indices` (n,)."""
        constants = self.model.constants
        opponent = transmittance_to_opponent(colors / self.whites[source_indices], constants, torch)
        source_anchors = self.anchors[source_indices]
        target_anchors = self.anchors[reference_indices]
        polar = opponent_to_polar(opponent, torch)
        transferred = transfer_colors(opponent, polar, source_anchors, target_anchors, self.model, torch)
        return (opponent_to_transmittance(transferred, constants, torch) * self.whites[reference_indices]).clip(0, 255)


class Loss:
    """The weighted `total` of the loss terms, and the unweighted mean of each in `terms`."""

    def __init__(self):
        self.total = 0
        self.terms = {}

    def add(self, name, errors):
        """Add the term `name`, a key of LOSS_WEIGHTS, for `errors` (n,)."""
        if not len(errors):
            return
        self.terms[name] = errors.detach().mean()
        self.total = self.total + LOSS_WEIGHTS[name] * (errors + (errors - OUTLIER_THRESHOLD).clip(0)).mean()


def rgb_to_smooth_lab(colors):
    """Approximate CIELAB without its linear segments and without the constant in L."""
    linear_rgb = ((colors / 255 + 0.055) / 1.055) ** 2.4
    return CUBE_ROOTS_TO_LAB @ (RGB_TO_XYZ @ linear_rgb + 0.001) ** (1 / 3)


def compute_smooth_norms(vectors):
    """Return the norms of `vectors` along the second-to-last axis, differentiable at 0."""
    return (vectors.square().sum(-2) + 1e-3).sqrt()


def compute_delta_e(first_colors, second_colors):
    """Return the approximate CIE76 differences (views, colors)."""
    return compute_smooth_norms(rgb_to_smooth_lab(first_colors) - rgb_to_smooth_lab(second_colors))


def compute_hue_correlation(inputs, outputs, input_whites, output_whites):
    """Return the correlation (views,) of red / (red + green) density in the darker half of `inputs` and `outputs`."""
    darker_indices = inputs.sum(1).argsort(1)[:, : inputs.shape[2] // 2]

    def compute_centered_hues(colors, whites):
        density = (whites / (colors + 1)).log().clip(0.01)
        hues = (density[:, 0] / (density[:, 0] + density[:, 1])).gather(1, darker_indices)
        return hues - hues.mean(1, keepdim=True)

    input_hues = compute_centered_hues(inputs, input_whites)
    return torch.cosine_similarity(input_hues, compute_centered_hues(outputs, output_whites))


def get_darkest_chroma(lab):
    """Return a and b (views, 2, 6) of the six darkest colors in `lab`."""
    return lab[:, 1:].take_along_dim(lab[:, :1].argsort(2)[..., :6], 2)


def compute_color_steps(lab):
    """Return mean distances (2, views) of nearby colors in `lab`, sorted by lightness: in its darker half, and all."""
    distances = compute_smooth_norms(lab[..., 16:] - lab[..., :-16])
    return torch.stack([distances[:, : lab.shape[2] // 2 - 16].mean(1), distances.mean(1)])


def compute_loss(batch, rng):
    """Normalize each view of `batch` to a random reference, and return the Loss."""
    view_count = len(batch.view_indices)
    # References come from the same images as sources. Otherwise the network would learn to distinguish the two.
    originals = np.flatnonzero(batch.categories == ORIGINAL)
    references = rng.choice(originals, view_count)
    loss = Loss()

    # One call maps the probes and the preserved colors twice: by each view's own fit, and by its original's fit.
    probes = batch.training_set.probes[batch.view_indices]
    original_probes = batch.training_set.original_probes[batch.view_indices]
    preserved = torch.tensor([transmittance for transmittance, _ in PRESERVED_COLORS.values()]).T
    inputs = torch.cat([torch.cat([colors, preserved * batch.whites], 2) for colors in (probes, original_probes)])
    source_indices = np.append(np.arange(view_count), batch.original_indices)
    by_own_fit, by_original_fit = batch.normalize_colors(inputs, source_indices, np.tile(references, 2)).chunk(2)
    split_sizes = [probes.shape[2], len(PRESERVED_COLORS)]
    outputs, preserved_outputs = by_own_fit.split(split_sizes, 2)
    expected_outputs, _ = by_original_fit.split(split_sizes, 2)

    add_consistency_terms(loss, batch.categories, outputs, expected_outputs)

    tolerances = torch.tensor([tolerance for _, tolerance in PRESERVED_COLORS.values()])
    shifts = compute_delta_e(preserved_outputs, preserved * batch.whites[references])
    loss.add("preserved colors", ((shifts - tolerances).clip(0) * (10 / (tolerances + 1)).clip(1)).mean(1))

    add_fidelity_terms(loss, batch, probes, outputs[originals], originals, references[originals])
    add_class_color_terms(loss, batch, rng.choice(originals[batch.is_real[originals]], 2, replace=False))
    return loss


def add_consistency_terms(loss, categories, outputs, expected_outputs):
    """Add, for each category of view, the difference between its outputs and those of its original."""
    actual_lab = rgb_to_smooth_lab(outputs)
    expected_lab = rgb_to_smooth_lab(expected_outputs)
    errors = compute_smooth_norms(actual_lab - expected_lab).mean(1)
    for category in sorted(set(categories) - {ORIGINAL, "protocol"}):
        loss.add(str(category), errors[categories == category])

    # Serial sections are not aligned, so they are compared by their quantiles.
    is_section = categories == "protocol"
    quantile_differences = actual_lab[is_section].sort().values - expected_lab[is_section].sort().values
    loss.add("protocol", compute_smooth_norms(quantile_differences).mean(1))


def add_fidelity_terms(loss, batch, probes, outputs, sources, references):
    """Penalize the loss of information in the `outputs` (n, 3, colors) of the views `sources` (n,)."""
    inputs = probes[sources]
    loss.add("round trip", compute_delta_e(batch.normalize_colors(outputs, references, sources), inputs).mean(1))

    # In a faded slide much of the variation in hue is noise, which the simulation fades with the stains.
    noisy_inputs = (inputs + CAMERA_NOISE * torch.randn_like(inputs)).clip(0, 255)
    noisy_outputs = batch.normalize_colors(noisy_inputs, sources, references)
    correlations = compute_hue_correlation(noisy_inputs, noisy_outputs, batch.whites[sources], batch.whites[references])
    loss.add("hue order", 100 * (MIN_HUE_CORRELATION - correlations).clip(0))

    # A clearly lighter color must remain lighter, or nuclei lose their outlines.
    input_lab = rgb_to_smooth_lab(inputs)
    output_lab = rgb_to_smooth_lab(outputs)
    lightness = output_lab[:, 0].gather(1, input_lab[:, 0].argsort(1))
    loss.add("lightness inversions", (lightness[:, :-6] - lightness[:, 6:]).clip(0).mean(1))

    # The differences between dark colors must not shrink more than those between all colors.
    order = input_lab[:, :1].argsort(2)
    input_steps = compute_color_steps(input_lab.take_along_dim(order, 2))
    gains = compute_color_steps(output_lab.take_along_dim(order, 2)) / input_steps
    loss.add("dark detail", (MIN_DARK_DETAIL - gains[0] / gains[1]).clip(0))

    # Dark chromatin should take the reference's color, and not turn gray.
    reference_chroma = get_darkest_chroma(rgb_to_smooth_lab(probes[references])).mean(2, keepdim=True)
    loss.add("darkest colors", compute_smooth_norms(get_darkest_chroma(output_lab) - reference_chroma).mean(1))


def add_class_color_terms(loss, batch, references):
    """Add the anchors' distance from the class colors, and the variation of each class under each of `references`."""
    colors = batch.training_set.class_colors[batch.view_indices]
    has_class = batch.training_set.has_class[batch.view_indices]

    constants = batch.model.constants
    anchor_transmittance = opponent_to_transmittance(polar_to_opponent(batch.anchors, torch), constants, torch)
    anchor_colors = (anchor_transmittance * batch.whites).clip(0)[..., [NON_NUCLEAR, NUCLEI]]
    anchor_classes = [CLASS_NAMES.index("non-nuclear"), CLASS_NAMES.index("nuclei")]
    loss.add("anchor error", compute_delta_e(anchor_colors, colors[..., anchor_classes])[has_class[:, anchor_classes]])

    sources = np.tile(np.arange(len(colors)), len(references))
    outputs = batch.normalize_colors(colors[sources], sources, references.repeat(len(colors)))
    output_lab = rgb_to_smooth_lab(outputs).unflatten(0, (len(references), -1))
    is_included = has_class & torch.tensor(batch.is_real)[:, None]
    weights = is_included[:, None] / is_included.sum(0).clip(1)
    errors = compute_smooth_norms(output_lab - (output_lab * weights).sum(1, keepdim=True)).mean(0)
    for index, name in enumerate(CLASS_NAMES):
        if name != "blood":
            loss.add(name, errors[is_included[:, index], index])

    blood_index = CLASS_NAMES.index("blood")
    _, input_a, input_b = rgb_to_smooth_lab(colors)[..., blood_index].T
    _, output_a, output_b = output_lab[..., blood_index].movedim(-1, 0)
    hue_shifts = (torch.atan2(output_b, output_a) - torch.atan2(input_b, input_a)).rad2deg().abs().mean(0)
    is_red = has_class[:, blood_index] & (input_a > 35) & (input_b > 0)
    loss.add("blood hue", (hue_shifts[is_red] - BLOOD_HUE_TOLERANCE).clip(0))
