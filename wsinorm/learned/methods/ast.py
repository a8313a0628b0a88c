"""Adversarial stain transfer (BenTaieb and Hamarneh 2018)."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from wsinorm.learned.methods.layers import AdversarialMethod, Batch, Critic, Generator, Losses

TASK_LOSS_WEIGHT = 0.3
EDGE_LOSS_WEIGHT = 10.0


class AdversarialStainTransfer(AdversarialMethod):
    """One generator, and a critic that shares its features with a task network that labels pixels in both domains."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.translator = Generator(width)
        self.critic = Critic(width)
        self.task = nn.Sequential(
            nn.Conv2d(self.critic.channel_count, class_count * Critic.CELL_SIZE**2, 1),
            nn.PixelShuffle(Critic.CELL_SIZE),
        )
        self.critics = nn.ModuleList([self.critic, self.task])

    @override
    def compute_losses(self, batch: Batch, translated: Tensor) -> Losses:
        features = self.critic.extract_features(batch.reference, translated)
        adversarial = self.critic.compute_losses(features)

        labels = torch.cat([batch.reference_labels, batch.source_labels])
        # reduction="mean" gives NaN for a batch without a labeled pixel.
        total_cross_entropy = cross_entropy(self.task(features), labels, ignore_index=-1, reduction="sum")
        labeled_count = (labels >= 0).sum().clamp(min=1)
        task_loss = TASK_LOSS_WEIGHT * total_cross_entropy / labeled_count

        edge_weights = _compute_gradient_magnitude(batch.source)
        edge_loss = EDGE_LOSS_WEIGHT * (edge_weights * (translated - batch.source).square()).mean()
        return Losses(adversarial.generator + task_loss + edge_loss, adversarial.critic + task_loss)


def _compute_gradient_magnitude(images: Tensor) -> Tensor:
    """Return the gradient magnitude, (n, 1, height, width), of the channel mean of `images`."""
    gray = images.mean(1, keepdim=True)
    gradient_x = pad(gray.diff(dim=3), (0, 1))
    gradient_y = pad(gray.diff(dim=2), (0, 0, 0, 1))
    return torch.hypot(gradient_x, gradient_y)
