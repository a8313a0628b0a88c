"""Selection of slide regions: for fitting, for previews, for training, and as a grid of patches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size, ceil_div
from wsinorm.sampling.statistics import HALO
from wsinorm.sampling.tissue_mask import TissueMasks

#: In level-0 pixels, on a grid with origin (0, 0).
SAMPLED_TILE_SIZE = 256
SAMPLED_TILE_COUNT = 128
SAMPLED_AREA = SAMPLED_TILE_COUNT * SAMPLED_TILE_SIZE**2
#: The tile size in level-0 pixels when the whole slide is read.
FULL_SCAN_TILE_SIZE = 1024


def count_per_cell(mask: NDArray[np.bool_], cell_size: int) -> NDArray[np.int32]:
    """Count the true pixels of `mask` (height, width) in each cell of a grid. Return (rows, columns)."""
    row_counts = np.add.reduceat(mask, np.arange(0, mask.shape[1], cell_size), 1, np.int32)
    return np.add.reduceat(row_counts, np.arange(0, len(mask), cell_size), 0)


def sample_evenly(items: NDArray[Any], count: int) -> NDArray[Any]:
    """Return the middle item of each of `count` equal intervals along axis 0. Items repeat if there are too few."""
    if not len(items):
        return items
    indices = ((np.arange(count) + 0.5) / count * len(items)).astype(int)
    return items[indices]


def sample_stratified(items: NDArray[Any], max_count: int) -> NDArray[Any]:
    """Return one item, drawn with a fixed seed, from each of `max_count` equal intervals along axis 0.

    Return all items if there are no more than `max_count`.
    """
    if len(items) <= max_count:
        return items
    edges = np.linspace(0, len(items), max_count + 1).astype(int)
    return items[np.random.RandomState(0).randint(edges[:-1], edges[1:])]


def sample_with_fixed_seed[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return a random sample of up to `max_count` items, in their original order.

    A constant stride could alias with the rows of a grid of patches.
    """
    indices = np.random.RandomState(0).permutation(len(items))[:max_count]
    return [items[index] for index in sorted(indices)]


def select_fit_regions(masks: TissueMasks, select_all: bool) -> list[Region]:
    """Return the level-0 tiles to fit on: an evenly distributed sample of those that contain tissue.

    If `select_all` is true or the image is small, the tiles cover all of it.
    """
    bounds = masks.size.region
    if select_all or bounds.area <= SAMPLED_AREA:
        return [tile.intersect(bounds) for tile in bounds.iter_tiles(FULL_SCAN_TILE_SIZE)]

    # A cell is one tile, or one thumbnail pixel if that is larger.
    cell_size = max(SAMPLED_TILE_SIZE // masks.step, 1)
    level0_cell_size = cell_size * masks.step
    tissue_counts = count_per_cell(masks.tissue, cell_size)
    is_candidate = tissue_counts > tissue_counts.max() / 16
    if not tissue_counts.any():
        is_candidate[:] = True
    rows, columns = np.nonzero(is_candidate)
    selected = sample_stratified(np.argsort(_compute_z_order(rows, columns)), SAMPLED_TILE_COUNT)

    tiles = []
    for row, column in sorted(zip(rows[selected].tolist(), columns[selected].tolist(), strict=True)):
        cell = Region(column * level0_cell_size, row * level0_cell_size, SAMPLED_TILE_SIZE, SAMPLED_TILE_SIZE)
        # A tile and its halo stay within one cell, so that reading them usually decodes only one stored tile.
        tile = cell.pad(-HALO).intersect(bounds)
        if tile.area:
            tiles.append(tile)
    return tiles or [Region(0, 0, SAMPLED_TILE_SIZE, SAMPLED_TILE_SIZE).intersect(bounds)]


def _compute_z_order(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the Morton codes (n,) of `rows` and `columns` (n,). An interval of codes is a compact area."""
    codes = np.zeros_like(rows)
    bit_count = int(max(rows.max(), columns.max())).bit_length()
    for bit in range(bit_count):
        codes |= (rows >> bit & 1) << (2 * bit + 1)
        codes |= (columns >> bit & 1) << (2 * bit)
    return codes


def select_preview_regions(masks: TissueMasks, image_size: Size, region_size: int, count: int) -> list[Region]:
    """Return up to `count` squares, distributed over the areas with the most tissue.

    `region_size` and the result are in pixels of the slide resampled to `image_size`.
    """
    scale = image_size.width / masks.size.width
    cell_size = max(round(region_size / scale / masks.step), 1)
    tissue_counts = count_per_cell(masks.tissue, cell_size)
    candidates = np.argwhere(tissue_counts >= 0.7 * tissue_counts.max())
    cells = np.unique(sample_evenly(candidates, count), axis=0)
    origins = cells[:, ::-1] * cell_size * masks.step * scale
    origins = np.minimum(origins, np.subtract(image_size, region_size)).clip(0).astype(int)
    return [Region(x, y, region_size, region_size).intersect(image_size.region) for x, y in origins.tolist()]


def select_probe_regions(
    masks: TissueMasks, candidates: NDArray[np.bool_], image_size: Size, region_size: int, count: int
) -> list[Region]:
    """Return `count` grid-aligned squares, evenly distributed over `candidates`, a mask with the thumbnail's shape.

    `region_size` and the result are in pixels of the slide resampled to `image_size`.
    """
    thumbnail_indices = np.unravel_index(sample_evenly(np.flatnonzero(candidates), count), candidates.shape)
    positions = np.column_stack(thumbnail_indices) * (masks.step * image_size.width / masks.size.width)
    origins = positions.astype(int) // region_size * region_size
    return [Region(x, y, region_size, region_size) for y, x in origins.tolist()]


def sample_weighted_regions(masks: TissueMasks, region_size: int, count: int, rng: np.random.Generator) -> list[Region]:
    """Draw up to `count` distinct grid-aligned level-0 squares, with probability proportional to their tissue area."""
    ys, xs = np.nonzero(masks.tissue)
    column_count = ceil_div(masks.size.width, region_size)
    rows = ys * masks.step // region_size
    columns = xs * masks.step // region_size
    cell_indices, areas = np.unique(rows * column_count + columns, return_counts=True)
    if len(cell_indices) > count:
        cell_indices = np.sort(rng.choice(cell_indices, count, replace=False, p=areas / areas.sum()))

    regions = []
    for cell_index in cell_indices.tolist():
        row, column = divmod(cell_index, column_count)
        regions.append(Region(column * region_size, row * region_size, region_size, region_size))
    return regions


def compute_tissue_grid(
    masks: TissueMasks,
    image_size: Size,
    scale: tuple[float, float],
    patch_size: int,
    stride: int,
    min_tissue_fraction: float,
) -> NDArray[np.int64]:
    """Return the x and y (n, 2), in row-major order, of the complete patches with at least `min_tissue_fraction`.

    `patch_size`, `stride` and the result are in pixels of the slide resampled to `image_size`. `scale` is the width
    and height of one such pixel, in level-0 pixels.
    """
    mask_height, mask_width = masks.tissue.shape
    xs = np.arange(0, image_size.width - patch_size + 1, stride)
    ys = np.arange(0, image_size.height - patch_size + 1, stride)
    lefts, rights = _compute_mask_spans(xs, patch_size, scale[0] / masks.step, mask_width)
    tops, bottoms = _compute_mask_spans(ys, patch_size, scale[1] / masks.step, mask_height)
    summed_area_table = np.pad(masks.tissue.cumsum(0, np.int32).cumsum(1), ((1, 0), (1, 0)))

    origins = [np.empty((0, 2), np.int64)]
    for y, top, bottom in zip(ys, tops, bottoms, strict=True):
        strip_sums = summed_area_table[bottom] - summed_area_table[top]
        tissue_counts = strip_sums[rights] - strip_sums[lefts]
        selected_xs = xs[tissue_counts >= min_tissue_fraction * (rights - lefts) * (bottom - top)]
        origins.append(np.column_stack([selected_xs, np.full_like(selected_xs, y)]))
    return np.concatenate(origins)


def _compute_mask_spans(
    origins: NDArray[np.int64], patch_size: int, scale: float, mask_length: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the start and exclusive stop (n,) in the mask of the patches at `origins` (n,), along one axis."""
    starts = np.minimum(np.rint(origins * scale), mask_length - 1).astype(int)
    stops = np.clip(np.rint((origins + patch_size) * scale), starts + 1, mask_length).astype(int)
    return starts, stops
