"""The interface of an open input, which every reader implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size
from wsinorm.color.pixels import Pixels
from wsinorm.errors import DamagedFileError, UnsupportedInputError

#: Micrometers per pixel along x and y.
Mpp = tuple[float, float]

#: The range of a microscope's micrometers per pixel. The placeholder resolutions, 72 to 1200 dpi, are above it.
PLAUSIBLE_MPP = (0.01, 20.0)
#: The limit on the width and on the height, in pixels.
MAX_SLIDE_LENGTH = 1 << 20
MAX_SLIDE_PIXELS = 250 * 10**9


def check_size(size: Size) -> None:
    """Raise an `InputError` if `size` is empty, or exceeds `MAX_SLIDE_LENGTH` or `MAX_SLIDE_PIXELS`."""
    if min(size) < 1:
        raise DamagedFileError(
            f"the header is damaged: it declares {size.width} x {size.height} px. Copy the file again."
        )
    if max(size) > MAX_SLIDE_LENGTH or size.area > MAX_SLIDE_PIXELS:
        raise UnsupportedInputError(
            f"the image is {size.width} x {size.height} px; a side may have {MAX_SLIDE_LENGTH} px, "
            f"and a slide {MAX_SLIDE_PIXELS // 10**9} GPx."
        )


class TileByteCounts(NamedTuple):
    """The compressed size of each level-0 tile. A tile of tissue is larger than one of background."""

    tile_size: Size
    #: Bytes, shape (tile rows, tile columns).
    counts: NDArray[np.signedinteger]


@dataclass(frozen=True)
class SlideInfo:
    """The metadata that is taken from a file. It has no free text, which could identify a patient.

    The field names are keys in the output of `wsinorm info --json`.
    """

    format: str
    levels: tuple[Size, ...]
    mpp: Mpp | None = None
    objective_power: float | None = None
    #: The width of a level-0 tile in pixels, or None if the file has no tiles.
    tile_side: int | None = None
    #: The part of level 0 that was scanned, if the file declares it.
    scanned: Region | None = None
    #: Each level's downsample from its pixel spacing. None unless that contradicts the level sizes in the file, as
    #: when levels are padded to whole tiles. `levels` then has the coarse levels' sizes without the padding.
    stated_downsamples: tuple[float, ...] | None = None

    @property
    def size(self) -> Size:
        """The size of level 0."""
        return self.levels[0]

    @property
    def bounds(self) -> Region:
        """The scanned part of level 0, or all of level 0 if the file declares none."""
        return self.size.region.intersect(self.scanned or self.size.region)

    def get_downsample(self, level: int) -> float:
        """Return the declared downsample if there is one, or else OpenSlide's: the mean of the x and y size ratios."""
        if self.stated_downsamples:
            return self.stated_downsamples[level]
        level_size = self.levels[level]
        return (self.size.width / level_size.width + self.size.height / level_size.height) / 2


class Slide(ABC):
    """An image pyramid whose pixels are read on demand. Reading is thread-safe."""

    info: SlideInfo
    icc_profile: bytes | None = None
    is_icc_converted: bool = False
    tile_byte_counts: TileByteCounts | None = None
    #: The approximate memory use while it is open.
    nbytes: int = 1 << 20

    @property
    def size(self) -> Size:
        """The size of level 0."""
        return self.info.size

    @property
    def mpp(self) -> Mpp | None:
        """The pixel size of level 0, or None if it is unknown."""
        return self.info.mpp

    def get_icc_setting(self) -> bool | None:
        """Return whether the pixels are converted through the file's ICC profile, or None if it has none."""
        if self.is_icc_converted:
            return True
        return False if self.icc_profile else None

    def open(self) -> Slide:
        """Return this slide, so that it can substitute for a `SlideRef` within one process."""
        return self

    def read(self, region: Region, level: int = 0) -> Pixels:
        """Return the uint8 pixels of `region`, shape (height, width, 3).

        `region` is in pixels of `level`. Pixels outside the slide are transparent.
        """
        bounds = self.info.levels[level].region if level else self.info.bounds
        overlap = region.intersect(bounds)
        if overlap == region and region.area:
            return self._read(region, level)
        canvas = create_transparent_pixels(region)
        if overlap.area:
            paste_pixels(self._read(overlap, level), canvas, overlap.get_slices_within(region))
        return canvas

    def prefetch(self, regions: Iterable[Region], level: int = 0) -> AbstractContextManager[None]:
        """Return a context in which the calling thread will read `regions`. A remote slide starts to fetch them."""
        return nullcontext()

    def read_at_level0_origin(self, level0_origin: tuple[int, int], level: int, size: Size) -> Pixels:
        """Read a region in OpenSlide's convention: the origin is in level-0 pixels, and `size` in pixels of `level`."""
        downsample = self.info.get_downsample(level)
        x = round(level0_origin[0] / downsample)
        y = round(level0_origin[1] / downsample)
        return self.read(Region(x, y, *size), level)

    @abstractmethod
    def _read(self, region: Region, level: int) -> Pixels:
        """Read a region that is entirely inside `level`."""


class ArraySlide(Slide):
    """An image in memory, as a slide with one level."""

    def __init__(self, pixels: Pixels, format: str = "array", mpp: Mpp | None = None) -> None:
        height, width = pixels.rgb.shape[:2]
        self.pixels = pixels
        self.info = SlideInfo(format, (Size(width, height),), mpp)

    def _read(self, region: Region, level: int) -> Pixels:
        return self.pixels.crop(*region.slices)


def create_transparent_pixels(region: Region) -> Pixels:
    """Return white pixels with an alpha of 0, shape (region.height, region.width, 3)."""
    shape = (region.height, region.width)
    return Pixels(np.full((*shape, 3), 255, np.uint8), np.zeros(shape, np.uint8))


def paste_pixels(pixels: Pixels, canvas: Pixels, slices: tuple[slice, slice]) -> None:
    """Copy `pixels` to the row and column `slices` of `canvas`, which must have an alpha plane."""
    assert canvas.alpha is not None
    canvas.rgb[slices] = pixels.rgb
    canvas.alpha[slices] = 255 if pixels.alpha is None else pixels.alpha


def stitch_region(region: Region, cell_size: int, read_part: Callable[[Region, Region], Pixels]) -> Pixels:
    """Assemble `region` from a grid of square cells of `cell_size` pixels.

    `read_part(part, cell)` returns the pixels of `part`, which is the intersection of `region` and `cell`.
    """
    canvas = create_transparent_pixels(region)
    for cell in region.iter_tiles(cell_size):
        part = cell.intersect(region)
        paste_pixels(read_part(part, cell), canvas, part.get_slices_within(region))
    has_transparency = canvas.alpha is not None and canvas.alpha.min() < 255
    return canvas if has_transparency else Pixels(canvas.rgb)
