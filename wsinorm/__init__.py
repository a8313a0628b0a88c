"""Stain normalization of whole-slide images. Names load on first use, so that importing this package is instant."""

import logging

import lazy_loader

logging.getLogger(__name__).addHandler(logging.NullHandler())

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
