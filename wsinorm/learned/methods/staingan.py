"""StainGAN (Shaban et al. 2019)."""

from typing import override

from torch import Tensor, nn
from torch.nn.functional import l1_loss

from wsinorm.learned.methods.layers import AdversarialMethod, Batch, Critic, Generator, Losses

CYCLE_LOSS_WEIGHT = 3.0


class StainGan(AdversarialMethod):
    """A CycleGAN: a generator and a critic for each direction, with a cycle-consistency loss."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.translator = Generator(width)
        self.inverse = Generator(width)
        self.critics = nn.ModuleList([Critic(width), Critic(width)])

    @override
    def compute_losses(self, batch: Batch, translated: Tensor) -> Losses:
        reference_critic, source_critic = self.critics
        inverse_translated = self.inverse(batch.reference)
        forward_losses = reference_critic(batch.reference, translated)
        inverse_losses = source_critic(batch.source, inverse_translated)

        source_cycle_loss = l1_loss(self.inverse(translated), batch.source)
        reference_cycle_loss = l1_loss(self.translator(inverse_translated), batch.reference)
        cycle_loss = source_cycle_loss + reference_cycle_loss

        generator_loss = forward_losses.generator + inverse_losses.generator + CYCLE_LOSS_WEIGHT * cycle_loss
        return Losses(generator_loss, forward_losses.critic + inverse_losses.critic)
