"""Resampling of a slide to another pixel size. Each pixel depends only on its position, so regions have no seams."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from math import ceil, floor, inf
from typing import override

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size
from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.io.readers.slide import Slide, SlideInfo, create_transparent_pixels, stitch_region

#: The number of source pixels per resampled pixel, along x and y.
type Scale = tuple[float, float]

#: The limit on the width and height of a source region that is in memory at once, in pixels.
MAX_SOURCE_LENGTH = 2048


def compute_resampling_scale(info: SlideInfo, mpp: float | None) -> Scale:
    """Return the scale that gives pixels of `mpp` micrometers, or (1, 1) if `mpp` is None."""
    if mpp is None:
        return 1, 1
    if not 0 < mpp < inf:
        raise InvalidArgumentError(t"{Parameter('mpp')} cannot be {mpp}. Pass a pixel size in micrometers, above 0.")
    if info.mpp is None:
        raise InvalidArgumentError(
            t"its pixel size is unknown, so it cannot be resampled to {mpp:g} um/px. Give {Parameter('source_mpp')}."
        )
    return mpp / info.mpp[0], mpp / info.mpp[1]


def resample_to_mpp(slide: Slide, mpp: float | None) -> Slide:
    """Return `slide` with pixels of `mpp` micrometers, or unchanged if `mpp` is None or is its pixel size."""
    scale = compute_resampling_scale(slide.info, mpp)
    return slide if scale == (1, 1) else ResampledSlide(slide, scale)


def scale_slide_info(info: SlideInfo, scale: Scale, size: Size | None = None) -> SlideInfo:
    """Return the metadata of level 0 after resampling by `scale`. `size` overrides the rounded size."""
    x_scale, y_scale = scale
    if size is None:
        size = Size(max(round(info.size.width / x_scale), 1), max(round(info.size.height / y_scale), 1))
    left = floor(info.bounds.x / x_scale)
    top = floor(info.bounds.y / y_scale)
    right = ceil(info.bounds.right / x_scale)
    bottom = ceil(info.bounds.bottom / y_scale)
    mpp = None
    if info.mpp:
        mpp = (round(info.mpp[0] * x_scale, 9), round(info.mpp[1] * y_scale, 9))
    return replace(
        info,
        levels=(size,),
        mpp=mpp,
        objective_power=info.objective_power / x_scale if info.objective_power else None,
        tile_side=None,
        stated_downsamples=None,
        scanned=Region(left, top, right - left, bottom - top),
    )


def read_scaled_region(
    slide: Slide, level0_origin: tuple[int, int], level: int, size: Size, scale: Scale | None
) -> Pixels:
    """Read a region like `Slide.read_at_level0_origin`, and resample it if `scale` is given.

    `scale` is relative to level 0. `size` is then in resampled pixels, and the origin is rounded to the nearest one.
    """
    if scale is None or (scale == (1, 1) and level == 0):
        return slide.read_at_level0_origin(level0_origin, level, size)
    x = round(level0_origin[0] / scale[0])
    y = round(level0_origin[1] / scale[1])
    return ResampledSlide(slide, scale, level=level).read(Region(x, y, *size))


class ResampledSlide(Slide):
    """One level of `slide`, resampled by `scale` relative to level 0. `size` overrides the rounded size.

    Downsampling averages over each new pixel's area. Upsampling interpolates linearly.
    """

    def __init__(self, slide: Slide, scale: Scale, size: Size | None = None, level: int = 0) -> None:
        self._slide = slide
        self._source_level = level
        self._source_size = slide.info.levels[level]
        if slide.info.stated_downsamples:
            downsample = slide.info.get_downsample(level)
            self._x_scale = scale[0] / downsample
            self._y_scale = scale[1] / downsample
        else:
            self._x_scale = scale[0] * (self._source_size.width / slide.size.width)
            self._y_scale = scale[1] * (self._source_size.height / slide.size.height)
        self.info = scale_slide_info(slide.info, scale, size)

    @override
    def prefetch(self, regions: Iterable[Region], level: int = 0) -> AbstractContextManager[None]:
        return self._slide.prefetch(map(self._get_source_region, regions), self._source_level)

    def _get_source_region(self, region: Region) -> Region:
        return Region(
            int(region.x * self._x_scale),
            int(region.y * self._y_scale),
            ceil(region.width * self._x_scale),
            ceil(region.height * self._y_scale),
        ).pad(1)

    def _read(self, region: Region, level: int) -> Pixels:
        cell_size = max(int(MAX_SOURCE_LENGTH / max(self._x_scale, self._y_scale)), 1)
        if max(region.width, region.height) <= cell_size:
            return self._resample_region(region)
        with self.prefetch([region]):
            return stitch_region(region, cell_size, lambda part, cell: self._resample_region(part))

    def _resample_region(self, region: Region) -> Pixels:
        column_spans = _compute_spans(region.x, region.width, self._x_scale, self._source_size.width)
        row_spans = _compute_spans(region.y, region.height, self._y_scale, self._source_size.height)
        left = int(column_spans[0, 0])
        top = int(row_spans[0, 0])
        right = ceil(column_spans[-1, 1])
        bottom = ceil(row_spans[-1, 1])
        source = self._slide.read(Region(left, top, right - left, bottom - top), self._source_level)
        if source.alpha is not None and not source.alpha.any():
            return create_transparent_pixels(region)
        source_rgb = as_read_only(source.rgb).reshape(len(source.rgb), -1)
        source_alpha = as_read_only(np.empty((0, 0), np.uint8) if source.alpha is None else source.alpha)
        rgb, alpha = _average_spans(source_rgb, source_alpha, column_spans - left, row_spans - top)
        return Pixels(rgb) if source.alpha is None else Pixels(rgb, alpha)


@kernel
def _compute_spans(first_index: int, count: int, scale: float, source_length: int) -> NDArray[np.float64]:
    """Return the start and the stop of `count` resampled pixels along one axis, in source pixels, shape (count, 2)."""
    spans = np.empty((count, 2))
    radius = max(scale, 1.0) / 2
    for index in range(count):
        center = (first_index + index + 0.5) * scale
        spans[index, 0] = min(max(center - radius, 0.0), source_length - 0.5)
        spans[index, 1] = min(center + radius, source_length)
    return spans


@kernel
def _average_spans(
    rgb: UInt8Array, alpha: UInt8Array, column_spans: NDArray[np.float64], row_spans: NDArray[np.float64]
) -> tuple[UInt8Array, UInt8Array]:
    """Average the source pixels within each span, weighted by their overlap with it and by their alpha.

    `rgb` has shape (height, 3 * width). `alpha` has shape (height, width), or is empty if all pixels are opaque. The
    spans have shapes (columns, 2) and (rows, 2). Return RGB of shape (rows, columns, 3) and alpha of (rows, columns).
    """
    width = rgb.shape[1] // 3
    output_rgb = np.empty((len(row_spans), len(column_spans), 3), np.uint8)
    output_alpha = np.empty((len(row_spans), len(column_spans)), np.uint8)
    sample_sums = np.empty(3 * width, np.float32)
    weight_sums = np.empty(width, np.float32)
    for row in range(len(row_spans)):
        top = row_spans[row, 0]
        bottom = row_spans[row, 1]

        # The vertical pass sums the span's source rows.
        sample_sums[:] = 0
        weight_sums[:] = 0
        for y in range(int(top), int(np.ceil(bottom))):
            y_overlap = np.float32(min(y + 1, bottom) - max(y, top))
            source_row = rgb[y]
            if alpha.size == 0:
                for index in range(3 * width):
                    sample_sums[index] += y_overlap * np.float32(source_row[index])
                for x in range(width):
                    weight_sums[x] += y_overlap
            else:
                for x in range(width):
                    pixel_weight = y_overlap * np.float32(alpha[y, x] / 255)
                    weight_sums[x] += pixel_weight
                    for index in range(3 * x, 3 * x + 3):
                        sample_sums[index] += pixel_weight * np.float32(source_row[index])

        # The horizontal pass reduces those sums to one output row.
        for column in range(len(column_spans)):
            left = column_spans[column, 0]
            right = column_spans[column, 1]
            red = green = blue = weight = 0.0
            for x in range(int(left), int(np.ceil(right))):
                x_overlap = min(x + 1, right) - max(x, left)
                red += x_overlap * sample_sums[3 * x]
                green += x_overlap * sample_sums[3 * x + 1]
                blue += x_overlap * sample_sums[3 * x + 2]
                weight += x_overlap * weight_sums[x]
            if weight == 0:
                output_rgb[row, column, 0] = 255
                output_rgb[row, column, 1] = 255
                output_rgb[row, column, 2] = 255
            else:
                output_rgb[row, column, 0] = red / weight + 0.5
                output_rgb[row, column, 1] = green / weight + 0.5
                output_rgb[row, column, 2] = blue / weight + 0.5
            output_alpha[row, column] = 255 * weight / ((right - left) * (bottom - top)) + 0.5
    return output_rgb, output_alpha
