"""The reader for formats that OpenSlide opens.

OpenSlide defines the correct pixels. Where decoding the tiles directly gives the same pixels, that faster path is used.
"""

import logging
import os
import re
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import override

import numpy as np
import openslide

from wsinorm._utils.geometry import Region, Size
from wsinorm.color.pixels import Pixels, split_alpha
from wsinorm.errors import DamagedFileError, ReadError, UnsupportedInputError, WsinormError
from wsinorm.io.file_types import BIOFORMATS_REMEDY
from wsinorm.io.readers.scenes import check_single_scene
from wsinorm.io.readers.slide import Slide, SlideInfo, create_transparent_pixels, stitch_region
from wsinorm.io.readers.spacing import Spacing, parse_mpp, parse_positive_number, remove_level_padding
from wsinorm.io.readers.tiles import TILE_CACHE_BYTES, TiledImage, create_damaged_tile_error

logger = logging.getLogger(__name__)

#: A level with a fractional downsample is read in square cells of this many pixels.
GRID_CELL_SIZE = 256
#: OpenSlide's errors for a valid file that it does not support. It has only one exception class.
_UNSUPPORTED_MESSAGE = re.compile(
    r"unsupported|not supported|n't support|cannot handle|unrecognized|value \d+ != \d", re.IGNORECASE
)
#: OpenSlide's errors for corrupt or missing data, which a check of the file's structure does not find.
_CORRUPT_DATA_MESSAGE = re.compile(
    r"short read|corrupt|premature|not a jpeg|parse xml|missing sop instance|sop instances? in concatenation [\d.]+",
    re.IGNORECASE,
)


def open_vendor_slide(path: str, vendor: str, scene: int | None) -> Slide:
    """Open a local slide that only OpenSlide can decode. `vendor` is OpenSlide's name for its format."""

    def is_intact() -> bool:
        from wsinorm.io.readers.tiff_pages import is_intact_tiff

        return is_intact_tiff(path)

    check_single_scene(scene)
    with convert_open_errors(vendor, is_intact):
        return OpenSlideReader(path)


@contextmanager
def convert_open_errors(vendor: str | None, is_intact: Callable[[], bool]) -> Iterator[None]:
    """Raise a failure to open a slide as `UnsupportedInputError` or `DamagedFileError`.

    `is_intact` checks the file's structure. It is called if OpenSlide's message does not identify the cause.
    """
    try:
        yield
    except WsinormError:
        raise
    except (openslide.OpenSlideError, ValueError, LookupError, EOFError, struct.error) as error:
        if isinstance(error, openslide.OpenSlideError) and _is_unsupported_variant(str(error), is_intact):
            raise UnsupportedInputError(
                f"OpenSlide cannot read this kind of {vendor} file ({error}). {BIOFORMATS_REMEDY}"
            ) from error
        raise DamagedFileError(f"the slide is damaged or incomplete ({error}). Copy all its files again.") from error


def _is_unsupported_variant(message: str, is_intact: Callable[[], bool]) -> bool:
    """Return whether OpenSlide's error `message` is about a valid file, as opposed to a damaged or incomplete one."""
    if _UNSUPPORTED_MESSAGE.search(message):
        return True
    return not _CORRUPT_DATA_MESSAGE.search(message) and is_intact()


class OpenSlideReader(Slide):
    """A slide that OpenSlide opens.

    Parameters
    ----------
    path
        A local file.
    candidates
        The file's tiled images. Each is decoded directly for the level of its size, if level 0 matches OpenSlide.
    trusted_sizes
        The sizes of the candidates that are used even if they do not match OpenSlide.
    spacings
        The pixel spacing that the file declares for each level size.
    """

    def __init__(
        self,
        path: str,
        candidates: Iterable[TiledImage] = (),
        trusted_sizes: Collection[Size] = (),
        spacings: Mapping[Size, Spacing | None] | None = None,
    ) -> None:
        self._path = path
        self._handles_by_process: dict[int, openslide.OpenSlide] = {}
        handle = self._get_handle()
        self._openslide_downsamples = handle.level_downsamples
        self.info = _read_slide_info(handle, spacings)

        stored_sizes = [Size(*size) for size in handle.level_dimensions]
        images_by_size: dict[Size, TiledImage] = {}
        for image in candidates:
            images_by_size.setdefault(image.size, image)
        images = {level: images_by_size[size] for level, size in enumerate(stored_sizes) if size in images_by_size}
        self.tile_byte_counts = images[0].tile_byte_counts if 0 in images else None
        self._trusted_levels = {level for level in images if stored_sizes[level] in trusted_sizes}
        #: The levels that are decoded without OpenSlide.
        self.direct_levels = self._select_direct_levels(images)
        logger.debug("%s: levels decoded without OpenSlide: %s", path, list(self.direct_levels))
        if len(self.direct_levels) == len(self.info.levels):  # OpenSlide's handle may never be needed again.
            self._handles_by_process.clear()
            self.nbytes = (1 << 16) + sum(image.nbytes for image in self.direct_levels.values())

    def _select_direct_levels(self, images: Mapping[int, TiledImage]) -> dict[int, TiledImage]:
        is_level0_valid = 0 in self._trusted_levels or (0 in images and self._matches_openslide(images[0]))
        direct_levels = {}
        for level, image in images.items():
            # OpenSlide fills a coarse level's missing tiles from the next finer level.
            needs_openslide = level > 0 and image.is_sparse
            if level in self._trusted_levels or (is_level0_valid and not needs_openslide):
                direct_levels[level] = image
        return direct_levels

    def _matches_openslide(self, level0_image: TiledImage) -> bool:
        """Return whether the largest tile decodes to the same pixels as in OpenSlide."""
        region = level0_image.find_largest_tile()
        try:
            actual, _ = level0_image.read(region)
            expected = self._read_openslide_region((region.x, region.y), 0, Size(region.width, region.height))
        except ReadError:
            return False
        return actual is not None and expected.alpha is None and np.array_equal(actual, expected.rgb)

    @cached_property
    def icc_profile(self) -> bytes | None:  # type: ignore[override]
        """The embedded ICC profile, which is read on first use."""
        profile = self._get_handle().color_profile
        return None if profile is None else profile.tobytes()

    @override
    def read_at_level0_origin(self, level0_origin: tuple[int, int], level: int, size: Size) -> Pixels:
        # OpenSlide interpolates between a coarse level's pixels. Its regions align only if the downsample is integral.
        downsample = self._openslide_downsamples[level]
        is_misaligned = self.info.stated_downsamples is not None and downsample != self.info.get_downsample(level)
        if level and downsample.is_integer() and not is_misaligned and level not in self._trusted_levels:
            return self._read_openslide_region(level0_origin, level, size)
        return super().read_at_level0_origin(level0_origin, level, size)

    def _read(self, region: Region, level: int) -> Pixels:
        if level not in self.direct_levels:
            return self._read_with_openslide(region, level)
        try:
            rgb, alpha = self.direct_levels[level].read(region)
        except ReadError:
            if level not in self._trusted_levels:
                with suppress(ReadError):
                    return self._read_with_openslide(region, level)
            raise  # Unlike OpenSlide's error, this one identifies the tile.
        return create_transparent_pixels(region) if rgb is None else Pixels(rgb, alpha)

    def _read_with_openslide(self, region: Region, level: int) -> Pixels:
        """Read `region`, which is in pixels of `level`."""
        downsample = self._openslide_downsamples[level]

        def read_region(level_region: Region) -> Pixels:
            level0_origin = (round(level_region.x * downsample), round(level_region.y * downsample))
            return self._read_openslide_region(level0_origin, level, Size(level_region.width, level_region.height))

        def read_part(part: Region, cell: Region) -> Pixels:
            return read_region(cell).crop(*part.get_slices_within(cell))

        if downsample.is_integer():
            return read_region(region)
        # Rounding the origin to level-0 pixels shifts a region slightly. On a fixed grid, each pixel has one shift.
        return stitch_region(region, GRID_CELL_SIZE, read_part)

    def _read_openslide_region(self, level0_origin: tuple[int, int], level: int, size: Size) -> Pixels:
        try:
            return split_alpha(np.asarray(self._get_handle().read_region(level0_origin, level, size)))
        except openslide.OpenSlideError as error:
            # OpenSlide's errors latch, so the next read needs a new handle.
            self._handles_by_process.pop(os.getpid(), None)
            raise create_damaged_tile_error(self._path, Region(*level0_origin, *size), error) from error

    def _get_handle(self) -> openslide.OpenSlide:
        """Return this process's handle. A handle must not be used after a fork."""
        process_id = os.getpid()
        handle = self._handles_by_process.get(process_id)
        if handle is None:
            handle = openslide.OpenSlide(self._path)
            handle.set_cache(_get_shared_cache(process_id))
            self._handles_by_process[process_id] = handle
        return handle


def _read_slide_info(handle: openslide.OpenSlide, spacings: Mapping[Size, Spacing | None] | None) -> SlideInfo:
    properties = handle.properties
    bounds = [properties.get(f"openslide.bounds-{name}", "") for name in ("x", "y", "width", "height")]
    tile_width = int(properties.get("openslide.level[0].tile-width", 0))
    tile_height = int(properties.get("openslide.level[0].tile-height", 0))
    info = SlideInfo(
        format=properties["openslide.vendor"],
        levels=tuple(Size(*size) for size in handle.level_dimensions),
        mpp=parse_mpp(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")),
        objective_power=parse_positive_number(properties.get("openslide.objective-power")),
        tile_side=tile_width or None,
        scanned=Region(*map(int, bounds)) if all(bounds) else None,
    )
    if spacings:
        level_spacings = [spacings.get(size) for size in info.levels]
        return remove_level_padding(info, level_spacings, Size(tile_width, tile_height))
    if info.format == "philips":
        # OpenSlide takes the downsamples from the spacing and crops the levels, rounding their sizes down.
        size_ratios = tuple(info.get_downsample(level) for level in range(len(info.levels)))
        if size_ratios != handle.level_downsamples:
            return replace(info, stated_downsamples=handle.level_downsamples)
    return info


@cache
def _get_shared_cache(process_id: int) -> openslide.OpenSlideCache:
    """Return the one tile cache of a process's handles, so that memory does not grow with the number of slides."""
    return openslide.OpenSlideCache(TILE_CACHE_BYTES)
