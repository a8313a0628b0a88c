"""The training stages, in the order of a fit: white point, artifact classifier, then anchors and color transfer."""

from collections import defaultdict
from dataclasses import asdict

import numpy as np
import torch
from dataset import UNKNOWN_CLASS
from losses import Batch, compute_loss
from torch.nn import functional

from wsinorm.methods.rfcc.anchors import AnchorInputs, estimate_anchors
from wsinorm.methods.rfcc.artifact_classifier import TISSUE_CLASS, compute_artifact_features
from wsinorm.methods.rfcc.features import compute_point_features, normalize_weights
from wsinorm.methods.rfcc.fit import analyze_tissue
from wsinorm.methods.rfcc.weights import MLP, AnchorPrior, ModelConstants, ModelWeights, SmoothMLP

INITIAL_CONSTANTS = ModelConstants(
    flare=0.03,
    red_weight=0.6,
    blue_weight=0.6,
    evidence_power=0.5,
    fade_depth=0.03,
    fade_saturation=0.3,
    red_hue_margin=0.55,
    blue_hue_margin=0.7,
    common_gain=0.5,
    common_saturation=0.2,
    common_rotation=0.2,
    dark_noise=0.6,
    tone_for_gain=0.6,
    tone_for_chroma=0.05,
    ridge=0.003,
    gain_lower_margin=0.15,
    gain_upper_margin=0.4,
    chroma_lower_margin=0.2,
    chroma_upper_margin=0.4,
)
WHITE_HIDDEN_SIZE = 24
ARTIFACT_HIDDEN_SIZE = 32
ANCHOR_HIDDEN_SIZE = 40
#: The anchor network describes the tissue to the correction network with this many values.
SUMMARY_SIZE = 10
CORRECTION_HIDDEN_SIZE = 48
TRANSFER_HIDDEN_SIZE = 20
WEIGHT_DECAY = 0.03


def create_parameter(shape, scale):
    """Return a trainable tensor of normal variates."""
    return (torch.randn(shape) * scale).requires_grad_()


def create_mlp(input_size, hidden_size, output_size, image_input_size=0):
    """Return a randomly initialized MLP."""
    return MLP(
        first=create_parameter((hidden_size, input_size), input_size**-0.5),
        first_bias=create_parameter((hidden_size, 1), 0.1),
        second=create_parameter((hidden_size, hidden_size), hidden_size**-0.5),
        context=create_parameter((hidden_size, hidden_size + image_input_size), 0.3 * hidden_size**-0.5),
        second_bias=create_parameter((hidden_size, 1), 0.1),
        last=create_parameter((output_size, hidden_size), 0.05),
        last_bias=create_parameter((output_size, 1), 0),
    )


def create_smooth_mlp(input_size, hidden_size, output_size):
    """Return a SmoothMLP whose outputs start near 0."""
    return SmoothMLP(
        first=create_parameter((hidden_size, input_size), input_size**-0.5),
        first_bias=create_parameter((hidden_size, 1), 0.3),
        last=create_parameter((output_size, hidden_size), 0.005),
        last_bias=create_parameter((output_size, 1), 0),
    )


def expand_mlp(mlp, batch_size):
    """Return `mlp` with a view of its weights for each image, which makes PyTorch's gradients several times faster."""
    return MLP(*[parameter.expand(batch_size, *parameter.shape) for parameter in mlp])


def optimize_parameters(decayed_parameters, other_parameters, step_count, compute_batch_loss):
    """Run AdamW. `compute_batch_loss()` returns the total loss, and a dict of terms whose means are printed."""
    parameter_groups = [
        {"params": list(decayed_parameters), "weight_decay": WEIGHT_DECAY},
        {"params": list(other_parameters), "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.008, step_count, pct_start=0.1, cycle_momentum=False)
    history = defaultdict(list)
    for step in range(1, step_count + 1):
        optimizer.zero_grad()
        total, terms = compute_batch_loss()
        total.backward()
        torch.nn.utils.clip_grad_norm_([*decayed_parameters, *other_parameters], 3, error_if_nonfinite=True)
        optimizer.step()
        schedule.step()
        for name, value in terms.items():
            history[name].append(value.detach())
        if step % max(step_count // 8, 1) == 0:
            summary = " ".join(f"{name} {torch.stack(values).mean():.3g}" for name, values in sorted(history.items()))
            print(step, summary, flush=True)
            history.clear()


def train_white_point(training_set, step_count, rng):
    """Return the SmoothMLP with which part of an image yields the slide's background, under any illuminant."""
    network = create_smooth_mlp(17, WHITE_HIDDEN_SIZE, 4)

    def compute_batch_loss():
        view_indices = rng.integers(len(training_set), size=512)
        errors = training_set.estimate_whites(network, view_indices) - training_set.true_whites[view_indices]
        mean_errors = errors.mean(1, keepdim=True)
        # A tint is more visible than an error in brightness.
        loss = mean_errors.abs().mean() + 3 * (errors - mean_errors).abs().mean()
        return loss, {"white error": loss}

    optimize_parameters(network, [], step_count, compute_batch_loss)
    return SmoothMLP(*[parameter.detach() for parameter in network])


def train_artifact_classifier(training_set, white_network, step_count, rng):
    """Return the MLP that gives each point's logits of the three classes."""

    def compute_inputs(points):
        features = compute_point_features(points.vectors, points.is_valid, points.white, torch)
        return compute_artifact_features(features, torch).half(), features.stain_weights

    inputs, stain_weights = training_set.map_views(white_network, compute_inputs)
    has_artifacts = ((training_set.point_classes > TISSUE_CLASS).sum(1) > 30).tolist()
    probabilities = normalize_weights(np.where(has_artifacts, 2.0, 1.0))
    mlp = create_mlp(inputs.shape[1], ARTIFACT_HIDDEN_SIZE, 3)

    def compute_batch_loss():
        view_indices = rng.choice(len(inputs), 96, p=probabilities)
        first_point = rng.integers(3) * 256
        batch = np.s_[view_indices, ..., first_point : first_point + 256]
        weights = stain_weights[batch] + 1e-9
        logits = expand_mlp(mlp, len(view_indices))(inputs[batch].float(), normalize_weights(weights), None, torch)
        classes = training_set.point_classes[batch].long()
        point_losses = functional.cross_entropy(logits, classes, ignore_index=UNKNOWN_CLASS, reduction="none")
        loss = (point_losses * weights[:, 0]).mean()
        return loss, {"cross entropy": loss}

    optimize_parameters(mlp, [], step_count, compute_batch_loss)
    return MLP(*[parameter.detach() for parameter in mlp])


def create_anchor_prior():
    """Return the initial AnchorPrior, of trainable tensors."""
    # Tone, saturation and hue, each for the non-nuclear and the nuclear anchor, which are strongly correlated.
    mean = torch.tensor([-0.75, 0.0, -0.2, -0.4, -0.2, 0.2])[:, None]
    factor = torch.kron(torch.diag(torch.tensor([0.4, 0.2, 0.2])), torch.tensor([[1, 0], [0.7, 0.6]]))
    log_variance = torch.full((6, 1), -5.0)
    return AnchorPrior(mean.requires_grad_(), factor.requires_grad_(), log_variance.requires_grad_())


def train_anchors(training_set, white_network, artifact_mlp, step_count, rng):
    """Train the anchors' networks and prior, and the color transfer, jointly. Return the complete ModelWeights."""

    def compute_inputs(points):
        inputs = analyze_tissue(points, artifact_mlp, xp=torch).anchor_inputs
        return inputs._replace(point_features=inputs.point_features.half(), transmittance=inputs.transmittance.clone())

    all_inputs = AnchorInputs(*training_set.map_views(white_network, compute_inputs))
    whites = training_set.estimate_whites(white_network)
    anchor_mlp = create_mlp(all_inputs.point_features.shape[1], ANCHOR_HIDDEN_SIZE, 2 + SUMMARY_SIZE, 3)
    correction_mlp = create_smooth_mlp(SUMMARY_SIZE + 9, CORRECTION_HIDDEN_SIZE, 14)
    transfer_mlp = create_smooth_mlp(8, TRANSFER_HIDDEN_SIZE, 5)
    prior = create_anchor_prior()
    log_constants = {
        name: torch.tensor(float(value)).log().requires_grad_() for name, value in asdict(INITIAL_CONSTANTS).items()
    }

    def create_model(classes_mlp):
        current_constants = ModelConstants(**{name: value.exp() for name, value in log_constants.items()})
        return ModelWeights(
            current_constants, white_network, artifact_mlp, classes_mlp, correction_mlp, prior, transfer_mlp
        )

    def compute_batch_loss():
        view_indices, original_indices = training_set.sample_views(rng)
        model = create_model(expand_mlp(anchor_mlp, len(view_indices)))
        inputs = AnchorInputs(*[values[view_indices].float() for values in all_inputs])
        anchors = estimate_anchors(inputs, model, torch)
        loss = compute_loss(
            Batch(training_set, view_indices, original_indices, anchors, whites[view_indices], model), rng
        )
        return loss.total, loss.terms

    decayed_parameters = [*anchor_mlp, *correction_mlp, *transfer_mlp]
    optimize_parameters(decayed_parameters, [*log_constants.values(), *prior], step_count, compute_batch_loss)
    return create_model(anchor_mlp)
