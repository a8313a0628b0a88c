"""Fitting: from a slide's thumbnail and masks, through its pixel statistics, to its Profile.

Every fit goes through `fit_slide`. Arrays and batches of patches are converted to slides first.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from math import isqrt
from typing import Any

import numpy as np

from wsinorm._utils.geometry import Region, Size, ceil_div
from wsinorm.color.pixels import Pixels, convert_to_pixels
from wsinorm.engine.auto_stains import AutoFitSettings, FitRequest
from wsinorm.errors import StainMismatchError, UnsupportedInputError
from wsinorm.executors.base import INLINE_EXECUTOR, Executor, ThreadExecutor
from wsinorm.io.readers.slide import ArraySlide, Slide, create_transparent_pixels, paste_pixels
from wsinorm.io.readers.thumbnail import create_thumbnail
from wsinorm.io.readers.zarr import create_dask_slide, is_dask_array
from wsinorm.io.slide_ref import SlideRef
from wsinorm.methods import fit_profile
from wsinorm.methods.identity import create_identity_profile
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import get_method_spec
from wsinorm.methods.settings import FitSettings
from wsinorm.sampling.regions import sample_with_fixed_seed, select_fit_regions
from wsinorm.sampling.statistics import HALO, PixelStatistics, SamplingConfig, compute_tile_statistics, merge_statistics
from wsinorm.sampling.tissue_mask import TissueMasks, compute_thumbnail_step, detect_tissue

#: The sampled regions are split into one task per idle executor slot, up to this many.
MAX_SAMPLE_TASKS = 8
#: This limit splits a fit on all tiles into more tasks.
MAX_TASK_PIXELS = 1 << 24
#: For a smaller slide, starting threads costs more than it saves.
MIN_THREADED_PIXELS = 1 << 21

#: Patches that share a fit are arranged in a mosaic of about MOSAIC_PIXELS, in cells of up to this size in pixels.
MOSAIC_CELL_SIZE = 256
MOSAIC_PIXELS = 1 << 23
MAX_MOSAIC_CELLS = 1024


def compute_thumbnail_and_masks(slide: Slide) -> tuple[Pixels, TissueMasks]:
    """Return the thumbnail of `slide`, and the masks that are detected in it."""
    step = compute_thumbnail_step(slide.size)
    thumbnail = create_thumbnail(slide, step)
    return thumbnail, detect_tissue(thumbnail, step, slide.size)


def compute_tissue_masks(slide: Slide | SlideRef) -> TissueMasks:
    """Return the masks of `slide`, at the resolution of its thumbnail."""
    _, masks = compute_thumbnail_and_masks(slide.open())
    return masks


def fit_slide(
    slide: Slide | SlideRef,
    settings: FitRequest,
    executor: Executor = INLINE_EXECUTOR,
    masks: TissueMasks | None = None,
) -> Profile:
    """Fit `slide` on `executor`. `masks` are the slide's masks, if they have been computed already.

    An open Slide cannot be pickled, so it requires an executor that runs in this process.
    """
    if isinstance(settings, AutoFitSettings):
        return settings.fit_recognized(partial(fit_slide, slide, executor=executor, masks=masks))
    if not get_method_spec(settings.method).reads_pixels:
        return create_identity_profile()

    config = settings.sampling_config
    masks = masks or executor.run_task("overview", compute_tissue_masks, slide)
    regions = select_fit_regions(masks, settings.survey == "all")

    task_count = min(max(executor.idle_slot_count, 1), MAX_SAMPLE_TASKS)
    batch_size = min(ceil_div(len(regions), task_count), ceil_div(MAX_TASK_PIXELS, regions[0].area))
    tiles = [(region, masks.crop(region.pad(HALO))) for region in regions]
    batches = [tiles[start : start + batch_size] for start in range(0, len(tiles), batch_size)]

    futures = executor.map_reduce("survey", _compute_batch_statistics, (slide, config), batches, _merge_statistics)
    result = executor.run_task("fit", _fit_statistics, slide, masks, settings, inputs=futures)
    if isinstance(result, StainMismatchError):
        raise result
    return result


def fit_slide_locally(slide: Slide, settings: FitRequest) -> Profile:
    """Fit `slide` in this process, on a thread pool if it is large."""
    if slide.size.area < MIN_THREADED_PIXELS:
        return fit_slide(slide, settings)
    with closing(ThreadExecutor()) as executor:
        return fit_slide(slide, settings, executor)


def convert_array_to_slide(array: Any) -> Slide:
    """Wrap an image of shape (height, width, channels) as a slide. `array` may be NumPy, Dask or Pillow.

    A batch of shape (..., height, width, channels) becomes a mosaic, and colors of shape (n, channels) one row.
    """
    if is_dask_array(array) and array.ndim == 3:
        return create_dask_slide(array)
    if len(getattr(array, "shape", ())) > 3:
        return _convert_batch_to_slide(array.reshape(-1, *array.shape[-3:]))
    pixels = convert_to_pixels(array)
    if not pixels.rgb.size:
        raise UnsupportedInputError(f"the array of shape {pixels.rgb.shape} has no pixels to fit.")
    if pixels.rgb.ndim < 3:
        pixels = pixels.flatten_leading_axes()
    return ArraySlide(pixels)


def sample_mosaic_cells(image: Slide, max_count: int) -> list[Pixels]:
    """Return copies of up to `max_count` tiles of `image`, each at most MOSAIC_CELL_SIZE pixels wide and high."""
    bounds = image.size.region
    cells = []
    for region in sample_with_fixed_seed(list(bounds.iter_tiles(MOSAIC_CELL_SIZE)), max_count):
        rgb, alpha = image.read(region.intersect(bounds))
        cells.append(Pixels(rgb.copy(), None if alpha is None else alpha.copy()))
    return cells


def create_mosaic(cells: Sequence[Pixels]) -> Slide:
    """Arrange a sample of `cells` on a transparent, roughly square grid of at most about MOSAIC_PIXELS."""
    cell_height, cell_width = np.max([cell.rgb.shape[:2] for cell in cells], axis=0).tolist()
    cells = sample_with_fixed_seed(cells, MOSAIC_PIXELS // (cell_width * cell_height))
    column_count = isqrt(len(cells))
    row_count = ceil_div(len(cells), column_count)
    bounds = Size(column_count * cell_width, row_count * cell_height).region
    canvas = create_transparent_pixels(bounds)
    for cell, slot in zip(cells, bounds.iter_tiles(cell_width, cell_height), strict=False):
        height, width = cell.rgb.shape[:2]
        paste_pixels(cell, canvas, Region(slot.x, slot.y, width, height).slices)
    return ArraySlide(canvas)


def _convert_batch_to_slide(batch: Any) -> Slide:
    """Return a mosaic of a sample of `batch`, a NumPy or Dask array of shape (n, height, width, channels)."""
    values_per_image = max(batch[:1].size, 1)
    image_count = min(MAX_MOSAIC_CELLS, ceil_div(4 * MOSAIC_PIXELS, values_per_image))
    indices = sample_with_fixed_seed(range(len(batch)), image_count)
    rgb, alpha = convert_to_pixels(batch[indices])
    cells = []
    for index in range(len(rgb)):
        image = ArraySlide(Pixels(rgb[index], None if alpha is None else alpha[index]))
        cells += sample_mosaic_cells(image, MAX_MOSAIC_CELLS)
    if not cells:
        return convert_array_to_slide(rgb.reshape(-1, 3))
    return create_mosaic(cells)


def _compute_batch_statistics(
    slide: Slide | SlideRef, config: SamplingConfig, tiles: Sequence[tuple[Region, TissueMasks]]
) -> PixelStatistics:
    reader = slide.open()
    statistics = []
    with reader.prefetch(region.pad(HALO) for region, _ in tiles):
        for region, masks in tiles:
            statistics.append(compute_tile_statistics(reader.read(region.pad(HALO)), region, masks, config))
        return merge_statistics(statistics)


def _merge_statistics(*statistics: PixelStatistics) -> PixelStatistics:
    return merge_statistics(statistics)


def _fit_statistics(
    slide: Slide | SlideRef, masks: TissueMasks, settings: FitSettings, *statistics: PixelStatistics
) -> Profile | StainMismatchError:
    """Return a stain mismatch instead of raising it, because Dask would log a failed task for a recognized stain."""
    try:
        profile = fit_profile(merge_statistics(statistics), masks, settings)
    except StainMismatchError as error:
        return error
    icc = slide.open().get_icc_setting()
    return profile if icc is None else profile.updated(icc=icc)
