"""The learned methods by name. Importing this module does not import PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wsinorm.learned.methods.layers import AdversarialMethod


@dataclass(frozen=True)
class MethodEntry:
    """How to construct a method, and what it needs."""

    #: Builds the networks from their width in channels and the number of label classes.
    create: Callable[[int, int], AdversarialMethod]
    #: Whether the method has a task network, and so needs labels for its patches.
    uses_labels: bool = False


def _create_staingan(width: int, class_count: int) -> AdversarialMethod:
    from wsinorm.learned.methods.staingan import StainGan

    return StainGan(width)


def _create_sn_gan(width: int, class_count: int) -> AdversarialMethod:
    from wsinorm.learned.methods.sn_gan import SnGan

    return SnGan(width)


def _create_ast(width: int, class_count: int) -> AdversarialMethod:
    from wsinorm.learned.methods.ast import AdversarialStainTransfer

    return AdversarialStainTransfer(width, class_count)


METHODS = {
    "staingan": MethodEntry(_create_staingan),
    "sn-gan": MethodEntry(_create_sn_gan),
    "ast": MethodEntry(_create_ast, uses_labels=True),
}
