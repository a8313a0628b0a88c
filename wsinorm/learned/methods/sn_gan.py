"""SN-GAN (Zanjani et al. 2018): reconstruct an image from its lightness, a latent code and a domain's palette."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss

from wsinorm.learned.methods.layers import (
    INPUT_GAIN,
    LEAKY_RELU_SLOPE,
    AdversarialMethod,
    Batch,
    Critic,
    Losses,
    build_local_network,
    center_images,
)

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
#: The initial color of each latent class, minus its lightness. Mixtures of these four cover most colors.
INITIAL_PALETTE = ((0.8, -0.3, -0.3), (-0.3, 0.5, -0.3), (-0.3, -0.3, 0.8), (0.0, -0.5, -0.3))
RECONSTRUCTION_LOSS_WEIGHT = 3.0
INFORMATION_LOSS_WEIGHT = 2.0


class Colorizer(nn.Module):
    """A generator in which the input's color reaches the output only through the latent code."""

    luma: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("luma", torch.tensor(LUMA_WEIGHTS)[:, None, None])
        self.encoder = build_local_network(width, len(INITIAL_PALETTE))
        self.palette = _create_palette_layer()
        self.painter = nn.Sequential(nn.Conv2d(4, width, 1), nn.LeakyReLU(LEAKY_RELU_SLOPE), nn.Conv2d(width, 3, 1))

    def encode_images(self, images: Tensor) -> Tensor:
        """Return the latent code, of shape (n, 4, height, width): the fraction of each latent class in each pixel."""
        return self.encoder(center_images(images)).softmax(1)

    def apply_chroma(self, images: Tensor, chroma: Tensor) -> Tensor:
        """Combine the lightness of `images` with `chroma`, a palette's output of shape (n, 3, height, width)."""
        lightness = (images * self.luma).sum(1, keepdim=True)
        base_colors = lightness + chroma
        correction = self.painter(torch.cat([center_images(lightness), chroma * INPUT_GAIN], 1))
        return base_colors + correction / INPUT_GAIN

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.apply_chroma(images, self.palette(self.encode_images(images)))


class SnGan(AdversarialMethod):
    """A colorizer whose code must reconstruct the source, and be recoverable from the translated image."""

    translator: Colorizer

    def __init__(self, width: int) -> None:
        super().__init__()
        self.translator = Colorizer(width)
        self.source_palette = _create_palette_layer()
        self.critics = nn.ModuleList([Critic(width)])

    @override
    def compute_losses(self, batch: Batch, translated: Tensor) -> Losses:
        adversarial = self.critics[0](batch.reference, translated)
        code, recovered_code = self.translator.encode_images(torch.cat([batch.source, translated])).chunk(2)
        reconstructed = self.translator.apply_chroma(batch.source, self.source_palette(code))
        reconstruction_loss = RECONSTRUCTION_LOSS_WEIGHT * l1_loss(reconstructed, batch.source)
        information_loss = INFORMATION_LOSS_WEIGHT * mse_loss(recovered_code, code.detach())
        content_loss = reconstruction_loss + information_loss
        return Losses(adversarial.generator + content_loss, adversarial.critic)


def _create_palette_layer() -> nn.Conv2d:
    """Create the linear map from a latent code to chroma."""
    layer = nn.Conv2d(len(INITIAL_PALETTE), 3, 1, bias=False)
    layer.weight = nn.Parameter(torch.tensor(INITIAL_PALETTE).T[:, :, None, None].contiguous())
    return layer
