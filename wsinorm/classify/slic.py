"""SLIC superpixels (Achanta et al. 2012) at half resolution, on a grid anchored to the slide.

Each superpixel belongs to one grid cell and extends at most half a cell beyond it. The iteration count is fixed, so a
label depends on a bounded neighborhood, and blocks with a sufficient halo give identical results.

A *plane* is a single-channel float32 image. The planes of `Superpixels` have half the resolution of the tile.
"""

from collections.abc import Callable, Hashable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.jit import kernel
from wsinorm.classify.filters import blur, get_shifted_views, sum_neighborhoods
from wsinorm.classify.tile import BoolArray, Float32Array, Tile, crop_or_pad
from wsinorm.color.density import compute_unmixing_matrix, normalize_rows
from wsinorm.color.pixels import UInt8Array
from wsinorm.color.stains import get_published_stains

LabelArray = NDArray[np.int32]

#: The width of a grid cell, in image pixels and in plane pixels.
CELL_SIZE = 16
PLANE_CELL_SIZE = CELL_SIZE // 2
#: The maximum radius of any filter on the planes, in image pixels.
MAX_FILTER_RADIUS = 64
ITERATION_COUNT = 3
#: The RGB distance that costs as much as a spatial distance of one cell.
COMPACTNESS = 40.0
#: The radius and the Gaussian sigma of the neighborhood over which features are pooled, in cells.
POOLING_RADIUS = 2
POOLING_SIGMA = 0.75
#: The maximum distance at which the image affects a superpixel's features, in cells.
FEATURE_RADIUS = POOLING_RADIUS + MAX_FILTER_RADIUS // CELL_SIZE + 1

# The offset of 8 keeps the noise of nearly black pixels from dominating every texture feature.
_DENSITY_LUT = np.log(263 / (np.arange(256) + 8)).astype(np.float32)
_UNMIXING_MATRIX = compute_unmixing_matrix(normalize_rows(get_published_stains("he"))).astype(np.float32)


def compute_density_planes(rgb: UInt8Array) -> dict[str, Float32Array]:
    """Convert pixels (..., 3) to named planes (...) at full resolution.

    The planes are the optical density of each channel, their mean, the concentrations of the published H&E stains,
    and two hues.
    """
    red, green, blue = (_DENSITY_LUT[rgb[..., channel]] for channel in range(3))
    return _derive_planes(red, green, blue)


def _derive_planes(red: Float32Array, green: Float32Array, blue: Float32Array) -> dict[str, Float32Array]:
    density = (red + green + blue) / 3
    hematoxylin, eosin = (red * weights[0] + green * weights[1] + blue * weights[2] for weights in _UNMIXING_MATRIX.T)
    return {
        "red": red,
        "green": green,
        "blue": blue,
        "density": density,
        "hematoxylin": hematoxylin,
        "eosin": eosin,
        "red-green hue": (red - green) / (density + 0.15),
        "blue-red hue": (blue - red) / (density + 0.15),
    }


def _sum_2x2_blocks(values: NDArray[np.generic]) -> Float32Array:
    """Reduce an array (height, width, ...) to (height / 2, width / 2, ...)."""
    row_sums = np.add(values[::2], values[1::2], dtype=np.float32)
    return row_sums[:, ::2] + row_sums[:, 1::2]


class Superpixels:
    """The superpixels of a tile. Per-superpixel values are arrays (rows, columns, ...) over the cell grid."""

    def __init__(self, tile: Tile) -> None:
        self._tile_region = tile.region
        self._cropped_tile = tile.crop_to_tissue(MAX_FILTER_RADIUS, CELL_SIZE)
        rgb = self._cropped_tile.rgb
        #: The numbers of rows and columns of the cell grid.
        self.shape = (rgb.shape[0] // CELL_SIZE, rgb.shape[1] // CELL_SIZE)
        self.cell_count = self.shape[0] * self.shape[1]
        red, green, blue = (_sum_2x2_blocks(_DENSITY_LUT[rgb[..., channel]]) / 4 for channel in range(3))
        self.planes = _derive_planes(red, green, blue)
        self._tissue_counts = _sum_2x2_blocks(self._cropped_tile.tissue)
        smoothed_rgb = blur(_sum_2x2_blocks(rgb) / 4, sigma=1)
        #: For each plane pixel, the flat index of its superpixel's cell, or -1 in the background.
        self.labels = _cluster_pixels(smoothed_rgb, self._tissue_counts > 0)
        self._cache: dict[Hashable, Float32Array] = {}

    @cached_property
    def area(self) -> Float32Array:
        """The area of each superpixel in image pixels, with shape (rows, columns)."""
        return self.sum_planes(self._tissue_counts)[..., 0]

    @cached_property
    def _geometry(self) -> Float32Array:
        return _accumulate_geometry(self.labels).reshape(*self.shape, -1)

    @property
    def pixel_count(self) -> Float32Array:
        """The area of each superpixel in plane pixels, with shape (rows, columns)."""
        return self._geometry[..., 0]

    @property
    def coordinate_sums(self) -> Float32Array:
        """The sums of x, y, xx, xy and yy in plane pixels from the cell's corner, with shape (rows, columns, 5)."""
        return self._geometry[..., 1:6]

    @property
    def border_length(self) -> Float32Array:
        """The perimeter of each superpixel in plane pixels, with shape (rows, columns)."""
        return self._geometry[..., 6]

    @property
    def background_border_length(self) -> Float32Array:
        """The part of `border_length` that adjoins the background."""
        return self._geometry[..., 7]

    def get_or_compute(self, key: Hashable, compute: Callable[[], Float32Array]) -> Float32Array:
        """Cache an intermediate result that several features use."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def sum_planes(self, *planes: Float32Array) -> Float32Array:
        """Sum each plane over each superpixel, and return shape (rows, columns, len(planes))."""
        sums = [_sum_by_label(plane, self.labels, self.cell_count) for plane in planes]
        return np.stack(sums, axis=-1).reshape(*self.shape, -1)

    def count_pixels(self, mask: BoolArray) -> Float32Array:
        """Count each superpixel's image pixels in a mask that covers the tile, and return shape (rows, columns)."""
        cropped_mask = crop_or_pad(mask, self._tile_region, self._cropped_tile.region, fill_value=False)
        return self.sum_planes(_sum_2x2_blocks(cropped_mask & self._cropped_tile.tissue))[..., 0]

    def render_values(self, values: Float32Array) -> Float32Array:
        """Convert per-superpixel values (rows, columns) to an image of the tile's size, with 0 in the background."""
        # The label -1 selects the appended zero.
        plane = np.append(values, np.float32(0))[self.labels]
        image = plane.repeat(2, axis=0).repeat(2, axis=1) * self._cropped_tile.tissue
        return crop_or_pad(image, self._cropped_tile.region, self._tile_region, fill_value=0)

    def compute_squared_distances(self, radius: int) -> Float32Array:
        """Return the squared distances, in cells, from each centroid to the centroids within `radius` cells.

        The shape is that of `get_shifted_views`: (2 * radius + 1, 2 * radius + 1, rows, columns).
        """
        pixel_count = np.maximum(self.pixel_count, 1)
        centroid_x = self.coordinate_sums[..., 0] / pixel_count / PLANE_CELL_SIZE
        centroid_y = self.coordinate_sums[..., 1] / pixel_count / PLANE_CELL_SIZE
        offsets = np.arange(-radius, radius + 1, dtype=np.float32)[:, None, None]
        dx = get_shifted_views(centroid_x, radius) - centroid_x + offsets
        dy = get_shifted_views(centroid_y, radius) - centroid_y + offsets[:, None]
        return dx**2 + dy**2

    def pool_neighbors(self, sums: Float32Array) -> Float32Array:
        """Add the neighbors' values to `sums` (rows, columns, channels), weighted by a Gaussian of their distance."""
        return sum_neighborhoods(sums, self._pooling_weights)

    @cached_property
    def _pooling_weights(self) -> Float32Array:
        return np.exp(self.compute_squared_distances(POOLING_RADIUS) / np.float32(-2 * POOLING_SIGMA**2))


@kernel
def _sum_by_label(plane: Float32Array, labels: LabelArray, cell_count: int) -> Float32Array:
    sums = np.zeros(cell_count, np.float32)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            if labels[y, x] >= 0:
                sums[labels[y, x]] += plane[y, x]
    return sums


@kernel
def _cluster_pixels(colors: Float32Array, tissue: BoolArray) -> LabelArray:
    """Run SLIC on `colors` (height, width, 3), and return each pixel's cell index, or -1 outside `tissue`.

    The outermost cells must contain no tissue.
    """
    height, width = tissue.shape
    column_count = width // PLANE_CELL_SIZE
    labels = np.full((height, width), -1, np.int32)
    # For each cell: 1 if its cluster has pixels, the centroid's y and x from the cell's corner, and the mean RGB.
    centers = np.zeros((height // PLANE_CELL_SIZE * column_count, 6), np.float32)
    for iteration in range(ITERATION_COUNT + 1):
        # Iteration 0 assigns each pixel to its own cell. The others choose among the four nearest cells.
        candidate_count = 4 if iteration else 0
        sums = np.zeros_like(centers)
        for y in range(height):
            for x in range(width):
                if not tissue[y, x]:
                    continue
                best_row = y // PLANE_CELL_SIZE
                best_column = x // PLANE_CELL_SIZE
                min_cost = np.inf
                for candidate in range(candidate_count):
                    row = (y - PLANE_CELL_SIZE // 2) // PLANE_CELL_SIZE + candidate // 2
                    column = (x - PLANE_CELL_SIZE // 2) // PLANE_CELL_SIZE + candidate % 2
                    cell = row * column_count + column
                    if not centers[cell, 0]:
                        continue
                    dy = y - row * PLANE_CELL_SIZE - centers[cell, 1]
                    dx = x - column * PLANE_CELL_SIZE - centers[cell, 2]
                    cost = dy**2 + dx**2
                    cost *= (COMPACTNESS / PLANE_CELL_SIZE) ** 2
                    for channel in range(3):
                        cost += (colors[y, x, channel] - centers[cell, 3 + channel]) ** 2
                    if cost < min_cost:
                        best_row = row
                        best_column = column
                        min_cost = cost
                cell = best_row * column_count + best_column
                labels[y, x] = cell
                sums[cell, 0] += 1
                sums[cell, 1] += y - best_row * PLANE_CELL_SIZE
                sums[cell, 2] += x - best_column * PLANE_CELL_SIZE
                for channel in range(3):
                    sums[cell, 3 + channel] += colors[y, x, channel]
        for cell in range(len(sums)):
            for index in range(6):
                centers[cell, index] = sums[cell, index] / max(sums[cell, 0], 1)
    return labels


@kernel
def _accumulate_geometry(labels: LabelArray) -> Float32Array:
    """Return shape (cells, 8): the sums of 1, x, y, xx, xy and yy, the border length, and its background part."""
    column_count = labels.shape[1] // PLANE_CELL_SIZE
    sums = np.zeros((labels.shape[0] // PLANE_CELL_SIZE * column_count, 8), np.float32)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            cell = labels[y, x]
            if cell < 0:
                continue
            dx = x - cell % column_count * PLANE_CELL_SIZE
            dy = y - cell // column_count * PLANE_CELL_SIZE
            for index, term in enumerate((1, dx, dy, dx * dx, dx * dy, dy * dy)):
                sums[cell, index] += term
            for neighbor in (labels[y - 1, x], labels[y + 1, x], labels[y, x - 1], labels[y, x + 1]):
                if neighbor != cell:
                    sums[cell, 6] += 1
                if neighbor < 0:
                    sums[cell, 7] += 1
    return sums
