"""The `clear_glass` option: empty background is set to the fill value, which takes no storage."""

import zlib
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, ceil_div
from wsinorm.color.pixels import Pixels
from wsinorm.engine.transforms.transform import Transform
from wsinorm.sampling.tissue_mask import TissueMasks

#: Background is cleared in square cells of this size. It divides every chunk size, so that has no effect on the result.
CELL_SIZE = 16
#: The level-0 pixels of background that are kept around any content in the thumbnail.
MARGIN_PIXELS = 96
#: How far below the background color, in 8-bit values, a thumbnail pixel and any single pixel of a cell may be.
THUMBNAIL_TOLERANCE = 10
PIXEL_TOLERANCE = 24


@dataclass(frozen=True)
class BackgroundMask:
    """The thumbnail pixels that have no content nearby. The bits are compressed, since every task carries them."""

    #: The background's RGB, from 0 to 255.
    color: tuple[float, float, float]
    #: Level-0 pixels per mask pixel.
    step: int
    shape: tuple[int, ...]
    compressed_bits: bytes

    @staticmethod
    def from_thumbnail(thumbnail: Pixels, masks: TissueMasks) -> BackgroundMask:
        """Detect the background in `thumbnail`, and erode it by MARGIN_PIXELS."""
        from scipy import ndimage

        min_color = np.array(masks.background) - THUMBNAIL_TOLERANCE
        is_empty = (thumbnail.composite_over(masks.background) >= min_color).all(axis=-1)
        window_size = 2 * ceil_div(MARGIN_PIXELS, masks.step) + 1
        is_empty = ndimage.minimum_filter(is_empty, window_size)
        compressed_bits = zlib.compress(np.packbits(is_empty, axis=1).tobytes())
        return BackgroundMask(masks.background, masks.step, is_empty.shape, compressed_bits)

    def sample_grid(self, level0_y: NDArray[Any], level0_x: NDArray[Any]) -> NDArray[np.bool_]:
        """Return the mask on a grid of level-0 coordinates, of shape (len(level0_y), len(level0_x))."""
        height, width = self.shape
        packed_rows = np.frombuffer(zlib.decompress(self.compressed_bits), np.uint8).reshape(height, -1)
        rows = np.minimum(level0_y // self.step, height - 1).astype(int)
        columns = np.minimum(level0_x // self.step, width - 1).astype(int)
        return np.unpackbits(packed_rows[rows], axis=1)[:, columns].astype(bool)


@dataclass(frozen=True)
class ClearBackground(Transform):
    """Applies `inner`, and clears each cell in which both the thumbnail and every source pixel show background."""

    inner: Transform
    mask: BackgroundMask
    #: Level-0 pixels per output pixel, along x and y.
    scale: tuple[float, float]

    @staticmethod
    def wrap_transform(inner: Transform, mask: BackgroundMask, scale: tuple[float, float]) -> ClearBackground:
        """Return a transform with the pixel format and the halo of `inner`."""
        return ClearBackground(inner, mask, scale, pixel_format=inner.pixel_format, halo=inner.halo)

    @property
    def name(self) -> str:  # type: ignore[override]
        """The name of the inner transform."""
        return self.inner.name

    @override
    def apply(self, pixels: Pixels, region: Region, out: NDArray[Any]) -> dict[str, int] | None:
        counts = self.inner.apply(pixels, region, out)
        cell_tops = np.arange(0, region.height, CELL_SIZE)
        cell_lefts = np.arange(0, region.width, CELL_SIZE)
        scale_x, scale_y = self.scale
        is_cell_empty = self.mask.sample_grid((region.y + cell_tops) * scale_y, (region.x + cell_lefts) * scale_x)
        if not is_cell_empty.any():
            return counts

        without_halo = pixels.crop(*region.get_slices_within(region.pad(self.halo)))
        rgb = without_halo.composite_over(self.mask.color)
        row_minima = np.stack([rgb[top : top + CELL_SIZE].min(axis=0) for top in cell_tops])
        cell_minima = np.minimum.reduceat(row_minima, cell_lefts, axis=1)
        is_cell_empty &= (cell_minima >= np.array(self.mask.color) - PIXEL_TOLERANCE).all(axis=-1)

        is_cleared = is_cell_empty.repeat(CELL_SIZE, axis=0).repeat(CELL_SIZE, axis=1)[: region.height, : region.width]
        for channel in range(out.shape[2]):
            np.copyto(out[..., channel], self.pixel_format.fill, casting="unsafe", where=is_cleared)
        return counts
