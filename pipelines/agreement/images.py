"""The study's images and their annotations."""

import csv
from functools import cache

import numpy as np
from PIL import Image

#: A mosaic consists of square tiles of this size in pixels, sampled from all over one slide.
MOSAIC_TILE_SIZE = 384
#: A cell's color is measured within this many pixels of its annotation.
CELL_RADIUS = 6
#: A cell type is measured only in fields that have at least this many cells of it.
MIN_CELL_COUNT = 15
#: The keys are the cell types' labels in the annotation files.
CELL_TYPES = {1: "other cells", 2: "tumor cells"}


def read_image(path, mode="RGB"):
    """Return an image as a uint8 array, in the Pillow mode `mode`."""
    return np.array(Image.open(path).convert(mode))


def downsample_image(image, factor):
    """Return `image` (height, width, 3), averaged over blocks of `factor` x `factor` pixels."""
    return np.array(Image.fromarray(image).reduce(factor))


@cache
def load_hospital_fields(directory):
    """Return the rows of `directory`/fields.csv, by field name."""
    with open(directory / "fields.csv") as file:
        return {row["field"]: row for row in csv.DictReader(file)}


def compute_cell_colors(image, path):
    """Return the median RGB color (3,) in `image` of each cell type that is annotated for the field at `path`."""
    lines = (path.parents[1] / "close-cells" / f"{path.stem}.csv").read_text().split()
    x, y, labels = np.array([line.split(",") for line in lines], int).reshape(-1, 3).T
    window_size = 2 * CELL_RADIUS + 1
    dy, dx = np.indices((window_size, window_size)).reshape(2, -1, 1) - CELL_RADIUS
    is_in_disk = np.hypot(dy, dx)[:, 0] <= CELL_RADIUS
    rows = (y + dy[is_in_disk]).clip(0, image.shape[0] - 1)
    columns = (x + dx[is_in_disk]).clip(0, image.shape[1] - 1)
    pixels = image[rows, columns]  # (pixels per disk, cells, 3)

    colors = {}
    for label, name in CELL_TYPES.items():
        is_selected = labels == label
        if is_selected.sum() >= MIN_CELL_COUNT:
            colors[name] = np.median(pixels[:, is_selected], (0, 1))
    return colors


def split_by_nuclear_density(image, nuclei):
    """Return two 4 x 4 mosaics from an 8 x 8 grid: the tiles with the largest area of `nuclei`, and the smallest."""
    size = min(image.shape[:2]) // 8

    def split_tiles(array):
        grid = array[: 8 * size, : 8 * size].reshape(8, size, 8, size, -1)
        return grid.swapaxes(1, 2).reshape(64, size, size, -1)

    nuclear_areas = split_tiles(nuclei).sum((1, 2, 3))
    quartiles = np.argsort(nuclear_areas, kind="stable").reshape(4, 4, 4)
    mosaics = split_tiles(image)[quartiles[[-1, 0]]]
    return mosaics.swapaxes(2, 3).reshape(2, 4 * size, 4 * size, 3)
