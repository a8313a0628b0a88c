"""Preview images of one output: "before" from the JPEGs in its metadata, and "after" from its own pixels."""

import base64
from functools import partial
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from wsinorm._utils.geometry import Region, Size
from wsinorm.color.density import Float64Array
from wsinorm.color.lab import rgb_to_lab
from wsinorm.color.pixels import UInt8Array
from wsinorm.errors import DamagedFileError
from wsinorm.io.readers.raw import RawLevel, open_raw_levels
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.writers.layout import RGB, PixelFormat
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.sampling.tissue_mask import is_stained

MIN_TISSUE_PIXELS = 16
#: In 8-bit values of the green channel. The background's standard deviation is far lower.
MIN_TISSUE_STANDARD_DEVIATION = 10


class Comparison(NamedTuple):
    """One region before and after, as RGB images of the same shape (height, width, 3)."""

    #: None if the metadata has no preview.
    before: UInt8Array | None
    #: One image for an RGB output, and otherwise one for each channel.
    after: list[UInt8Array]


class OutputPreviews:
    """Reads the regions of an output for which its metadata has previews of the source."""

    def __init__(self, path: str, metadata: OutputMetadata) -> None:
        self._metadata = metadata
        self._pixel_format = metadata.layout.samples
        self._levels = _open_rgb_levels(path) if self._pixel_format == RGB else open_raw_levels(path)

    def read_overview(self, max_size: int) -> Comparison:
        """Return the whole image, at most `max_size` pixels long and no larger than the stored preview."""
        encoded_preview = self._metadata.previews.get("overview")
        before = _decode_preview(encoded_preview) if encoded_preview else None
        size = fit_within(self._metadata.layout.size if before is None else get_image_size(before), max_size)
        if before is not None:
            before = resize_image(before, size)

        sufficient_levels = [level for level in self._levels if max(level.size) >= max(size)]
        level = sufficient_levels[-1] if sufficient_levels else self._levels[0]
        images = _convert_to_rgb_images(level.read(level.size.region), self._pixel_format)
        comparison = Comparison(before, [resize_image(image, size) for image in images])
        self._check_not_blank(comparison)
        return comparison

    def read_crops(self, count: int, max_size: int) -> list[tuple[Region, Comparison]]:
        """Return the middle `count` of the stored crops at level 0, each trimmed to `max_size` around its center."""
        stored_crops = self._metadata.previews.get("crops", [])
        first_index = max(len(stored_crops) - count, 0) // 2
        crops = []
        for stored_crop in stored_crops[first_index : first_index + count]:
            stored_region = Region(*stored_crop["region"])
            region = _crop_center(stored_region, max_size)
            before = _decode_preview(stored_crop["image"])[region.get_slices_within(stored_region)]
            after = _convert_to_rgb_images(self._levels[0].read(region), self._pixel_format)
            comparison = Comparison(before, after)
            self._check_not_blank(comparison)
            crops.append((region, comparison))
        return crops

    def _check_not_blank(self, comparison: Comparison) -> None:
        """Detect a missing Zarr chunk, which reads as the fill value without an error."""
        may_be_white = self._pixel_format != RGB or self._metadata.job["settings"]["clear_glass"]
        if may_be_white or comparison.before is None:
            return
        source_has_tissue = comparison.before[..., 1].std() > MIN_TISSUE_STANDARD_DEVIATION
        if source_has_tissue and comparison.after[0].min() == RGB.fill:
            raise DamagedFileError("it is blank where the source has tissue. Check it with wsinorm verify.")


def _open_rgb_levels(path: str) -> list[RawLevel]:
    slide = open_slide(path)

    def read_rgb(level_index: int, region: Region) -> UInt8Array:
        return slide.read(region, level_index).rgb

    return [RawLevel(size, partial(read_rgb, index)) for index, size in enumerate(slide.info.levels)]


def _crop_center(region: Region, max_size: int) -> Region:
    width = min(region.width, max_size)
    height = min(region.height, max_size)
    return Region(region.x + (region.width - width) // 2, region.y + (region.height - height) // 2, width, height)


def _decode_preview(jpeg_base64: str) -> UInt8Array:
    return simplejpeg.decode_jpeg(base64.b64decode(jpeg_base64))


def _convert_to_rgb_images(samples: NDArray, pixel_format: PixelFormat) -> list[UInt8Array]:
    """Convert `samples` of shape (height, width, channels) to one RGB image, or else to one for each channel."""
    if pixel_format == RGB:
        return [samples]
    if pixel_format.dtype == "uint8":
        return [samples[..., [index] * 3] for index in range(len(pixel_format.channels))]
    # The samples are optical densities. A channel's color is the light that is transmitted at the density `top`.
    images = []
    for index, channel in enumerate(pixel_format.channels):
        color = np.frombuffer(bytes.fromhex(channel.color), np.uint8)
        transmittance = np.maximum(color, 1) / np.float32(255)
        relative_density = samples[..., index, None].clip(0) / pixel_format.top
        images.append(np.rint(255 * transmittance**relative_density).astype(np.uint8))
    return images


def get_image_size(image: UInt8Array) -> Size:
    """Return the size of an image of shape (height, width, 3)."""
    return Size(image.shape[1], image.shape[0])


def fit_within(size: Size, max_size: int) -> Size:
    """Scale `size` down, keeping its aspect ratio, until neither dimension exceeds `max_size`."""
    downsample = max(max(size) / max_size, 1)
    return Size(max(round(size.width / downsample), 1), max(round(size.height / downsample), 1))


def resize_image(rgb: UInt8Array, size: Size) -> UInt8Array:
    """Resample an image of shape (height, width, 3) to `size` with a box filter."""
    return np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling.BOX))


def compute_tissue_colors(
    before: UInt8Array | None, after: UInt8Array, background_before: ArrayLike, background_after: ArrayLike
) -> tuple[Float64Array | None, Float64Array | None]:
    """Return the median CIELAB color, of shape (3,), of the same tissue pixels before and after.

    The images have shape (height, width, 3), and the backgrounds are 8-bit RGB. The median is robust to ink among the
    pixels. A color is None if its image is None, or if there is too little tissue.
    """
    is_tissue = is_stained(after, background_after) if before is None else is_stained(before, background_before)
    if is_tissue.sum() < MIN_TISSUE_PIXELS:
        return None, None
    lab_before = None if before is None else np.median(rgb_to_lab(before[is_tissue]), axis=0)
    lab_after = np.median(rgb_to_lab(after[is_tissue]), axis=0)
    return lab_before, lab_after
