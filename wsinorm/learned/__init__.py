"""Learned normalizers. Only training imports PyTorch, and a distilled model needs no optional dependency.

Names are imported on first use, so that the command starts quickly and inference loads no training code.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
