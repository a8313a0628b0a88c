"""The viewer's tile pyramid. At zoom 0 one tile covers the slide, and at the maximum zoom its pixels are level 0's."""

from math import ceil, log2

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.io.readers.resample import ResampledSlide
from wsinorm.io.readers.slide import ArraySlide, Slide
from wsinorm.io.slide_ref import SlideRef
from wsinorm.methods.settings import FitSettings
from wsinorm.qc.view.catalog import SlideCatalog
from wsinorm.sampling.regions import select_fit_regions
from wsinorm.sampling.tissue_mask import TissueMasks, compute_thumbnail_step, is_stained

TILE_SIZE = 256
#: A level's downsample may exceed the requested one by this factor, because level sizes are rounded.
DOWNSAMPLE_TOLERANCE = 1.01
#: If a level would have to be reduced by more than this factor, reading the cached thumbnail is faster.
MAX_LEVEL_REDUCTION = 2.1

ARTIFACT_COLOR = (255, 140, 0)
OUTLINE_COLOR = (0, 140, 70)
#: A sampled region is drawn at least this many tile pixels wide, so that it is visible at low zoom.
MIN_DRAWN_REGION_SIZE = 4


def compute_max_zoom(slide_size: Size) -> int:
    """Return the zoom at which a tile pixel is a level-0 pixel."""
    return max(ceil(log2(max(slide_size) / TILE_SIZE)), 0)


def locate_tile(slide_size: Size, zoom: int, column: int, row: int) -> tuple[Region, int]:
    """Return a tile's region in the pixels of `zoom`, and that zoom's downsample. Raise LookupError if out of range."""
    max_zoom = compute_max_zoom(slide_size)
    if not (0 <= zoom <= max_zoom and 0 <= column < 2**zoom and 0 <= row < 2**zoom):
        raise LookupError(f"there is no tile at zoom {zoom}, column {column}, row {row}.")
    return Region(column * TILE_SIZE, row * TILE_SIZE, TILE_SIZE, TILE_SIZE), 2 ** (max_zoom - zoom)


def read_tile(catalog: SlideCatalog, slide_ref: SlideRef, source_size: Size, downsample: int, region: Region) -> Pixels:
    """Read `region` of a slide as if it were resized to `source_size` and then reduced by `downsample`.

    The resizing aligns an output with its source, even if the output was written at another pixel size.
    """
    slide = slide_ref.open()
    scale_x = slide.size.width / source_size.width * downsample
    scale_y = slide.size.height / source_size.height * downsample
    if scale_x == 1 and scale_y == 1:
        return slide.read(region)

    zoom_size = Size(max(source_size.width // downsample, 1), max(source_size.height // downsample, 1))
    level = _select_level(slide, scale_x)
    thumbnail_step = compute_thumbnail_step(slide.size)
    if thumbnail_step <= scale_x and scale_x > MAX_LEVEL_REDUCTION * slide.info.get_downsample(level):
        thumbnail, _ = catalog.get_thumbnail_and_masks(slide_ref)
        thumbnail_scale = (scale_x / thumbnail_step, scale_y / thumbnail_step)
        return ResampledSlide(ArraySlide(thumbnail), thumbnail_scale, zoom_size, 0).read(region)
    return ResampledSlide(slide, (scale_x, scale_y), zoom_size, level).read(region)


def _select_level(slide: Slide, downsample: float) -> int:
    """Return the coarsest level whose resolution suffices for `downsample`."""
    max_downsample = DOWNSAMPLE_TOLERANCE * downsample
    levels = range(len(slide.info.levels))
    return max((level for level in levels if slide.info.get_downsample(level) <= max_downsample), default=0)


def draw_fit_overlay(
    rgb: UInt8Array, masks: TissueMasks, downsample: int, region: Region, fit_settings: FitSettings
) -> UInt8Array:
    """Return a copy of a tile, of shape (TILE_SIZE, TILE_SIZE, 3), that shows which pixels the fit uses.

    The background and unsampled tissue are faded, excluded artifacts are orange, and sampled regions are outlined.
    """
    # The level-0 coordinates of the centers of the tile's pixels.
    ys = np.arange(region.y, region.y + TILE_SIZE) * downsample + downsample // 2
    xs = np.arange(region.x, region.x + TILE_SIZE) * downsample + downsample // 2
    is_sampled = _compute_sampled_mask(masks, fit_settings, ys, xs, downsample)
    is_excluded = _compute_excluded_mask(masks, fit_settings, ys, xs)
    is_fitted = is_sampled & is_stained(rgb, masks.background)

    faded = 0.4 * rgb.mean(axis=2, keepdims=True) + 0.6 * 255
    overlay = np.where(is_fitted[..., None], rgb, faded)
    overlay[is_excluded] = 0.4 * rgb[is_excluded] + 0.6 * np.array(ARTIFACT_COLOR)
    is_horizontal_edge = is_sampled[1:] != is_sampled[:-1]
    is_vertical_edge = is_sampled[:, 1:] != is_sampled[:, :-1]
    overlay[1:][is_horizontal_edge] = OUTLINE_COLOR
    overlay[:, 1:][is_vertical_edge] = OUTLINE_COLOR
    return overlay.astype(np.uint8)


def _compute_sampled_mask(
    masks: TissueMasks, fit_settings: FitSettings, ys: NDArray[np.intp], xs: NDArray[np.intp], downsample: int
) -> NDArray[np.bool_]:
    """Return which points of the level-0 grid `ys` by `xs` are in a sampled region, with shape (len(ys), len(xs))."""
    is_sampled = np.zeros((len(ys), len(xs)), np.bool_)
    for fit_region in select_fit_regions(masks, fit_settings.survey == "all"):
        margin = max((MIN_DRAWN_REGION_SIZE * downsample - fit_region.width) // 2, 0)
        x, y, width, height = fit_region.pad(margin)
        is_row_inside = (ys >= y) & (ys < y + height)
        is_column_inside = (xs >= x) & (xs < x + width)
        is_sampled[np.ix_(is_row_inside, is_column_inside)] = True
    return is_sampled


def _compute_excluded_mask(
    masks: TissueMasks, fit_settings: FitSettings, ys: NDArray[np.intp], xs: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Return which points of the level-0 grid `ys` by `xs` are masked artifacts, with shape (len(ys), len(xs))."""
    if not fit_settings.sampling_config.mask_ink:
        return np.zeros((len(ys), len(xs)), np.bool_)
    mask = masks.ink
    mask_rows = (ys // masks.step).clip(0, mask.shape[0] - 1)
    mask_columns = (xs // masks.step).clip(0, mask.shape[1] - 1)
    is_inside_slide = np.outer(ys < masks.size.height, xs < masks.size.width)
    return mask[np.ix_(mask_rows, mask_columns)] & is_inside_slide
