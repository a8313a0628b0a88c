"""Tissue detection: the background color and the tissue, ink and artifact masks of a thumbnail."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wsinorm._utils.geometry import Region, Size
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.sampling.artifacts import BoolArray, detect_marks
from wsinorm.sampling.background import Color, estimate_background

MAX_THUMBNAIL_PIXELS = 1 << 20
#: A pixel with at least this transmittance in every channel is background.
MIN_BACKGROUND_TRANSMITTANCE = 0.9
#: Marks are flagged if they are more than this fraction of the stained area.
MIN_FLAGGED_FRACTION = 0.02


@dataclass(frozen=True, eq=False)
class TissueMasks:
    """A slide's background color and masks. Unless cropped, the masks have the thumbnail's shape, (height, width)."""

    #: Pure white if the slide has no visible background.
    background: Color
    #: Excludes the ink.
    tissue: BoolArray
    #: Pen, margin ink, coverslip edges and folds.
    ink: BoolArray
    #: Level-0 pixels per mask pixel.
    step: int
    #: The slide's level-0 size.
    size: Size
    #: The fraction of the slide that is background.
    background_fraction: float = 1.0
    #: The fraction of the stained area that is `ink`, and the fraction of the section that lies under it.
    marked_fraction: float = 0.0
    covered_fraction: float = 0.0
    #: In level-0 pixels, for the whole slide.
    stained_area: int = 0
    #: The (x, y) of the masks' first pixel in the thumbnail.
    origin: tuple[int, int] = (0, 0)

    @property
    def has_background(self) -> bool:
        """Whether `background` was measured."""
        return self.background_fraction > 0

    @property
    def has_marks(self) -> bool:
        """Whether `ink` is large enough to flag. Almost every slide has a speck of dirt or a small fold."""
        return self.marked_fraction > MIN_FLAGGED_FRACTION

    def crop(self, region: Region) -> TissueMasks:
        """Return a copy whose masks cover only the level-0 `region`."""
        rows, columns = self._get_mask_indices(region)
        window = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return replace(
            self,
            tissue=self.tissue[window].copy(),
            ink=self.ink[window].copy(),
            origin=(self.origin[0] + int(columns[0]), self.origin[1] + int(rows[0])),
        )

    def get_ink_mask(self, region: Region) -> BoolArray:
        """Return a new level-0 mask (region.height, region.width) of the ink."""
        if not self.ink.any():
            return np.zeros((region.height, region.width), np.bool_)
        rows, columns = self._get_mask_indices(region)
        strip = self.ink[rows[0] : rows[-1] + 1]
        return strip.take(columns, 1).take(rows - rows[0], 0)

    def compute_tissue_mask(self, pixels: Pixels, region: Region) -> BoolArray:
        """Return the tissue mask (region.height, region.width) of `pixels`, which covers the level-0 `region`."""
        stained = is_stained(pixels.composite_over(self.background), self.background)
        return stained & ~self.get_ink_mask(region)

    def _get_mask_indices(self, region: Region) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the nearest mask row for each row of the level-0 `region`, and likewise for its columns."""
        rows = np.arange(region.y, region.bottom) // self.step - self.origin[1]
        columns = np.arange(region.x, region.right) // self.step - self.origin[0]
        return rows.clip(0, self.ink.shape[0] - 1), columns.clip(0, self.ink.shape[1] - 1)


def compute_background_thresholds(background: ArrayLike) -> UInt8Array:
    """Return the minimum red, green and blue (3,) of a background pixel, for the color `background` (3,)."""
    return np.ceil(np.asarray(background) * MIN_BACKGROUND_TRANSMITTANCE).astype(np.uint8)


def is_stained(rgb: UInt8Array, background: ArrayLike) -> BoolArray:
    """Return which pixels (...) of `rgb` (..., 3) are darker than `background`, excluding a scanner's black padding."""
    red, green, blue = rgb[..., 0], rgb[..., 1], rgb[..., 2]
    min_red, min_green, min_blue = compute_background_thresholds(background)
    is_darker = (red < min_red) | (green < min_green) | (blue < min_blue)
    return is_darker & ((red | green | blue) > 0)


def compute_thumbnail_step(size: Size) -> int:
    """Return the level-0 pixels per thumbnail pixel: a power of two, and at least 4 unless the image is tiny."""
    step = 4 if min(size) >= 64 else 1
    while size.downsample(step).area > MAX_THUMBNAIL_PIXELS:
        step *= 2
    return step


def detect_tissue(thumbnail: Pixels, step: int, size: Size) -> TissueMasks:
    """Compute the masks of a slide of level-0 `size` from its `thumbnail`, which is downsampled by `step`."""
    scanned = np.ones(thumbnail.rgb.shape[:2], np.bool_) if thumbnail.alpha is None else thumbnail.alpha > 0
    background, background_fraction = estimate_background(thumbnail.rgb, scanned)
    rgb = thumbnail.composite_over(background)
    stained = is_stained(rgb, background)
    marks = detect_marks(rgb, stained, background, step)
    return TissueMasks(
        background=background,
        tissue=stained & ~marks.mask,
        ink=marks.mask,
        step=step,
        size=size,
        background_fraction=background_fraction,
        marked_fraction=marks.marked_fraction,
        covered_fraction=marks.covered_fraction,
        stained_area=int(np.count_nonzero(stained)) * step**2,
    )
