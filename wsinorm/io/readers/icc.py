"""Conversion of a slide's colors to sRGB through its ICC profile."""

import io
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import override

import numpy as np
from PIL import Image, ImageCms

from wsinorm._utils.geometry import Region, Size
from wsinorm.color.lut_cache import CachedLUT
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.errors import Parameter, UnsupportedInputError
from wsinorm.io.readers.slide import Slide


class SrgbSlide(Slide):
    """The pixels of `slide`, converted from `icc_profile` to sRGB with the profile's default rendering intent."""

    is_icc_converted = True

    def __init__(self, slide: Slide, icc_profile: bytes) -> None:
        try:
            profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
            intent = ImageCms.Intent(ImageCms.getDefaultIntent(profile))
            transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
        except (OSError, ImageCms.PyCMSError) as error:
            raise UnsupportedInputError(
                t"its ICC profile cannot be used ({error}). Rerun without {Parameter('icc', True)}."
            ) from error

        def convert_colors(colors: UInt8Array) -> UInt8Array:
            """Convert colors of shape (count, 3), as an image with one row."""
            image = Image.fromarray(np.ascontiguousarray(colors)[None])
            return np.asarray(transform.apply(image))[0]

        self._slide = slide
        self._lut = CachedLUT(convert_colors)
        self.info = slide.info
        self.tile_byte_counts = slide.tile_byte_counts

    @override
    def prefetch(self, regions: Iterable[Region], level: int = 0) -> AbstractContextManager[None]:
        return self._slide.prefetch(regions, level)

    @override
    def read_at_level0_origin(self, level0_origin: tuple[int, int], level: int, size: Size) -> Pixels:
        rgb, alpha = self._slide.read_at_level0_origin(level0_origin, level, size)
        return Pixels(self._lut(rgb), alpha)

    def _read(self, region: Region, level: int) -> Pixels:
        rgb, alpha = self._slide.read(region, level)
        return Pixels(self._lut(rgb), alpha)
