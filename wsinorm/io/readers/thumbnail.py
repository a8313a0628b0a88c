"""Thumbnails of whole slides, with a bound on the number of pixels that are read.

If the slide has no level that is small enough, the thumbnail is approximated from probes: small regions of level 0.
"""

import logging
from collections.abc import Sequence
from math import ceil, sqrt

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size, ceil_div
from wsinorm.color.pixels import Pixels
from wsinorm.io.readers.resample import ResampledSlide
from wsinorm.io.readers.slide import ArraySlide, Slide, TileByteCounts, create_transparent_pixels, paste_pixels

logger = logging.getLogger(__name__)

#: Up to this area level 0 is used, so that the same pixels give the same thumbnail in any container.
ALWAYS_LEVEL_0_PIXELS = 1 << 24
#: A level with a larger area is approximated from probes.
MAX_READ_PIXELS = 1 << 26
#: The width and height of a probe, which fits inside a tile of the common sizes.
PROBE_SIZE = 224
#: Between these limits, there is one probe for every `PIXELS_PER_PROBE` pixels of level 0.
MIN_PROBE_COUNT = 144
MAX_PROBE_COUNT = 2304
PIXELS_PER_PROBE = 1 << 21
#: Probes on a grid could miss a biopsy. If at most this fraction of their pixels is dark, the level is read in full,
#: provided that it has at most `MAX_FALLBACK_READ_PIXELS`.
MIN_TISSUE_FRACTION = 0.05
MAX_FALLBACK_READ_PIXELS = 1 << 32


def create_thumbnail(slide: Slide, step: int) -> Pixels:
    """Return level 0 downsampled by `step`: uint8 pixels of shape (ceil(height / step), ceil(width / step), 3)."""
    info = slide.info
    size = slide.size.downsample(step)
    if step == 1:
        return slide.read(size.region)
    level = 0
    if info.size.area > ALWAYS_LEVEL_0_PIXELS:
        level = max(index for index in range(len(info.levels)) if info.get_downsample(index) <= 1.05 * step)
    level_area = info.bounds.area / info.get_downsample(level) ** 2
    if level_area > MAX_READ_PIXELS and not isinstance(slide, ArraySlide):
        probe_count = int(np.clip(info.bounds.area / PIXELS_PER_PROBE, MIN_PROBE_COUNT, MAX_PROBE_COUNT))
        logger.debug("level %d has %d pixels, so the thumbnail is approximated from probes", level, level_area)
        if slide.tile_byte_counts:
            return _probe_by_byte_count(slide, step, slide.tile_byte_counts, probe_count)
        thumbnail = _probe_on_grid(slide, step, probe_count)
        if level_area > MAX_FALLBACK_READ_PIXELS or _has_enough_tissue(thumbnail):
            return thumbnail
    return ResampledSlide(slide, (step, step), size, level).read(size.region)


def _has_enough_tissue(thumbnail: Pixels) -> bool:
    green = thumbnail.rgb[..., 1]
    if thumbnail.alpha is not None:
        green = green[thumbnail.alpha > 0]
    if green.size == 0:
        return False
    is_dark = green < 0.9 * np.quantile(green, 0.99)
    return bool(is_dark.mean() > MIN_TISSUE_FRACTION)


def _probe_on_grid(slide: Slide, step: int, probe_count: int) -> Pixels:
    """Return a thumbnail in which each cell of a grid is represented by one probe near its center."""
    cell_size = ceil(sqrt(slide.info.bounds.area / probe_count) / step) * step
    tile_size = slide.info.tile_side or 1
    probes = []
    for grid_cell in slide.size.region.iter_tiles(cell_size):
        cell = grid_cell.intersect(slide.size.region)
        x = (cell.x + cell.width // 2) // tile_size * tile_size
        y = (cell.y + cell.height // 2) // tile_size * tile_size
        probes.append(Region(x, y, PROBE_SIZE, PROBE_SIZE))
    column_count, row_count = slide.size.downsample(cell_size)
    probe_indices = np.arange(len(probes)).reshape(row_count, column_count)
    return _assemble_thumbnail(slide, step, Size(cell_size, cell_size), probes, probe_indices)


def _probe_by_byte_count(slide: Slide, step: int, tile_byte_counts: TileByteCounts, probe_count: int) -> Pixels:
    """Return a thumbnail in which each tile is represented by a nearby probed tile of a similar compressed size.

    Half of the probes are distributed uniformly. The other half are weighted toward the tiles with the most bytes.
    """
    from scipy.spatial import KDTree

    tile_size, byte_count_grid = tile_byte_counts
    rows, columns = np.nonzero(byte_count_grid)
    byte_counts = byte_count_grid[rows, columns]
    probe_count = max(min(probe_count, 4 * probe_count * PROBE_SIZE**2 // tile_size.area), 16)

    stratum_count = probe_count // 2
    quantiles = (np.arange(stratum_count) + np.random.RandomState(0).rand(stratum_count)) / stratum_count
    cumulative_weights = np.cumsum((byte_counts - np.quantile(byte_counts, 0.1)).clip(0) ** 2)
    uniform_indices = (quantiles * len(byte_counts)).astype(int)
    weighted_indices = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    probed_indices = np.union1d(uniform_indices, weighted_indices)

    # A factor of 2 in the byte count is the same distance as a quarter of the slide's length.
    features = np.column_stack([rows, columns, np.log2(byte_counts) * max(byte_count_grid.shape) / 4])
    _, nearest_probes = KDTree(features[probed_indices]).query(features)
    probe_indices = np.full(byte_count_grid.shape, len(probed_indices))
    probe_indices[rows, columns] = nearest_probes
    probes = [
        Region(int(columns[index]) * tile_size.width, int(rows[index]) * tile_size.height, *tile_size)
        for index in probed_indices
    ]
    return _assemble_thumbnail(slide, step, tile_size, probes, probe_indices)


def _assemble_thumbnail(
    slide: Slide, step: int, cell_size: Size, probes: Sequence[Region], probe_indices: NDArray[np.intp]
) -> Pixels:
    """Fill each cell of a grid with its probe. `cell_size` and `probes` are in level-0 pixels.

    `probe_indices` has shape (grid rows, grid columns). The index `len(probes)` gives a transparent cell.
    """
    width = ceil_div(cell_size.width, step)
    height = ceil_div(cell_size.height, step)
    # The atlas has the resampled probes in one column, followed by the transparent cell.
    atlas = create_transparent_pixels(Region(0, 0, width, height * (len(probes) + 1)))
    probes = [probe.intersect(slide.info.bounds) for probe in probes]
    with slide.prefetch(probes):
        for index, probe in enumerate(probes):
            if probe.area:
                resampled = ResampledSlide(ArraySlide(slide.read(probe)), (probe.width / width, probe.height / height))
                atlas_region = Region(0, index * height, width, height)
                paste_pixels(resampled.read(resampled.size.region), atlas, atlas_region.slices)
    grid_columns, x_offsets = np.divmod(np.arange(0, slide.size.width, step), cell_size.width)
    grid_rows, y_offsets = np.divmod(np.arange(0, slide.size.height, step), cell_size.height)
    atlas_rows = probe_indices[np.ix_(grid_rows, grid_columns)] * height + (y_offsets // step)[:, None]
    atlas_columns = x_offsets // step
    assert atlas.alpha is not None
    return Pixels(atlas.rgb[atlas_rows, atlas_columns], atlas.alpha[atlas_rows, atlas_columns])
