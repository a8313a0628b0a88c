"""The adversarial methods. Each is one module and one entry in the registry."""

from wsinorm.learned.methods.registry import METHODS

__all__ = ["METHODS"]
