"""The networks and losses that the methods share.

Images have shape (n, 3, height, width) and values from 0 to 1. The attribute names of all submodules and buffers,
here and in the methods, are keys in stored checkpoints.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

#: The distance in pixels over which the output of `build_local_network` depends on its input.
RECEPTIVE_RADIUS = 3
# Stained tissue has about this mean, and a spread of about 1 / INPUT_GAIN. Networks learn fastest from centered inputs.
INPUT_MEAN = 0.65
INPUT_GAIN = 4
LEAKY_RELU_SLOPE = 0.2
SSIM_WINDOW_SIZE = 8
SSIM_STABILIZER = 0.03**2


class Batch(NamedTuple):
    """Unpaired patches of the two domains. Labels are (n, height, width) class indices, with -1 for unlabeled."""

    source: Tensor
    reference: Tensor
    source_labels: Tensor
    reference_labels: Tensor


class Losses(NamedTuple):
    """The scalar losses that the generators and the critics minimize."""

    generator: Tensor
    critic: Tensor


class AdversarialMethod(nn.Module, ABC):
    """The networks and losses of one method."""

    #: The network from source to reference, which is the only one that is exported.
    translator: nn.Module
    #: The networks that minimize `Losses.critic`. All others minimize `Losses.generator`.
    critics: nn.ModuleList

    @abstractmethod
    def compute_losses(self, batch: Batch, translated: Tensor) -> Losses:
        """Return the method's losses. `translated` is the translator's output for `batch.source`."""


class Generator(nn.Module):
    """A residual image-to-image network, initialized to the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.correction = build_local_network(width, 3)
        for parameter in self.correction[-1].parameters():
            nn.init.zeros_(parameter)

    @override
    def forward(self, images: Tensor) -> Tensor:
        return images + self.correction(center_images(images)) / INPUT_GAIN


class Critic(nn.Module):
    """Score each square of CELL_SIZE pixels, with 1 for real and 0 for generated.

    So small a receptive field shows color and noise, but no anatomy.
    """

    CELL_SIZE = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channel_count = 2 * width
        self.trunk = nn.Sequential(
            nn.Conv2d(3, self.channel_count, 2, stride=2),
            nn.LeakyReLU(LEAKY_RELU_SLOPE),
            nn.Conv2d(self.channel_count, self.channel_count, 2, stride=2),
            nn.LeakyReLU(LEAKY_RELU_SLOPE),
            nn.Conv2d(self.channel_count, self.channel_count, 1),
            nn.LeakyReLU(LEAKY_RELU_SLOPE),
        )
        self.score = nn.Conv2d(self.channel_count, 1, 1)

    def extract_features(self, real: Tensor, generated: Tensor) -> Tensor:
        """Return features of shape (2 n, channel_count, height / CELL_SIZE, width / CELL_SIZE), with `real` first."""
        return self.trunk(center_images(torch.cat([real, generated])))

    def compute_losses(self, features: Tensor) -> Losses:
        """Return the least-squares adversarial losses for the output of `extract_features`."""
        real_scores, generated_scores = self.score(features).chunk(2)
        generator_loss = (generated_scores - 1).square().mean()
        critic_loss = (real_scores - 1).square().mean() + generated_scores.square().mean()
        return Losses(generator_loss, critic_loss)

    @override
    def forward(self, real: Tensor, generated: Tensor) -> Losses:
        return self.compute_losses(self.extract_features(real, generated))


def center_images(images: Tensor) -> Tensor:
    """Shift and scale `images` so that stained tissue has about zero mean and unit spread."""
    return (images - INPUT_MEAN) * INPUT_GAIN


def build_local_network(width: int, output_channel_count: int) -> nn.Sequential:
    """Build a convolutional network for RGB input. It has no stride or normalization, so it is shift-equivariant."""
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1, padding_mode="replicate"),
        nn.LeakyReLU(LEAKY_RELU_SLOPE),
        nn.Conv2d(width, width, 1),
        nn.LeakyReLU(LEAKY_RELU_SLOPE),
        nn.Conv2d(width, width, 3, padding=2, dilation=2, padding_mode="replicate"),
        nn.LeakyReLU(LEAKY_RELU_SLOPE),
        nn.Conv2d(width, output_channel_count, 1),
    )


def compute_structure_loss(x: Tensor, y: Tensor) -> Tensor:
    """Return 1 minus the mean of SSIM's contrast and structure terms for two batches. A color offset costs nothing."""
    moments = avg_pool2d(torch.cat([x, y, x * x + y * y, x * y]), SSIM_WINDOW_SIZE)
    mean_x, mean_y, mean_squares, mean_product = moments.chunk(4)
    numerator = 2 * (mean_product - mean_x * mean_y) + SSIM_STABILIZER
    denominator = mean_squares - mean_x**2 - mean_y**2 + SSIM_STABILIZER
    return 1 - (numerator / denominator).mean()
