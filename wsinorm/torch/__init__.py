"""A dataset and transforms that normalize within a PyTorch training loop. This package needs the `torch` extra."""

from wsinorm.torch.patches import Patches
from wsinorm.torch.transforms import Augment, Normalize

__all__ = ["Augment", "Normalize", "Patches"]
