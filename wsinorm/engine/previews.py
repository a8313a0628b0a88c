"""The JPEG previews of a source slide that output metadata and inspections store for reports."""

import base64
from typing import NamedTuple, TypedDict

import numpy as np
import simplejpeg

from wsinorm._utils.geometry import Region
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.io.readers.resample import ResampledSlide
from wsinorm.io.readers.slide import ArraySlide, Slide
from wsinorm.sampling.regions import select_preview_regions
from wsinorm.sampling.tissue_mask import TissueMasks


class PreviewSizes(NamedTuple):
    """The sizes in pixels, the number and the JPEG quality of a slide's previews."""

    thumbnail_size: int
    crop_size: int
    crop_count: int
    quality: int


class EncodedCrop(TypedDict):
    """A region of a slide, and its pixels as a base64 JPEG."""

    region: Region
    image: str


PYRAMID_SIZES = PreviewSizes(thumbnail_size=512, crop_size=256, crop_count=3, quality=85)
INSPECTION_SIZES = PreviewSizes(thumbnail_size=160, crop_size=224, crop_count=1, quality=88)
#: With the rest of the metadata, these fit in the 64 KiB of a JPEG file's EXIF segment.
IMAGE_SIZES = PreviewSizes(thumbnail_size=160, crop_size=112, crop_count=1, quality=75)


def encode_thumbnail(thumbnail: Pixels, sizes: PreviewSizes) -> str:
    """Return `thumbnail` as a base64 JPEG, downsampled to at most `sizes.thumbnail_size`."""
    scale = max(max(thumbnail.rgb.shape[:2]) / sizes.thumbnail_size, 1.0)
    downsampled = ResampledSlide(ArraySlide(thumbnail), (scale, scale))
    return encode_preview(downsampled.read(downsampled.size.region), sizes)


def encode_crops(slide: Slide, masks: TissueMasks, sizes: PreviewSizes) -> list[EncodedCrop]:
    """Return representative regions of `slide`, at full resolution."""
    regions = select_preview_regions(masks, slide.size, sizes.crop_size, sizes.crop_count)
    return [EncodedCrop(region=region, image=encode_preview(slide.read(region), sizes)) for region in regions]


def encode_preview(pixels: Pixels, sizes: PreviewSizes) -> str:
    """Return `pixels`, composited over white, as a base64 JPEG."""
    rgb = np.ascontiguousarray(pixels.composite_over((255, 255, 255)))
    return base64.b64encode(simplejpeg.encode_jpeg(rgb, sizes.quality)).decode()


def decode_preview(preview: str) -> UInt8Array:
    """Return a base64 JPEG as RGB, of shape (height, width, 3)."""
    return np.asarray(simplejpeg.decode_jpeg(base64.b64decode(preview)))
