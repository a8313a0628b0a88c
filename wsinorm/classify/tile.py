"""The input of every classifier: a region of a slide with its tissue mask."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm._utils.jit import kernel
from wsinorm.color.pixels import UInt8Array

BoolArray = NDArray[np.bool_]
#: Always float32. The dtype is not declared, because NumPy's type hints widen it in arithmetic.
Float32Array = NDArray[Any]

#: A pixel is background if all of its channels are at or above this value.
BACKGROUND_THRESHOLD = 200
#: The threshold is lowered to this fraction of the slide's white point, if that is lower.
WHITE_POINT_FRACTION = 0.87
#: The width of the mirrored padding in pixels. Without it, an image's edge would resemble a tissue boundary.
MIRROR_WIDTH = 16


class Tile(NamedTuple):
    """A region of a slide. All pixels outside `region` count as white background."""

    #: Shape (height, width, 3).
    rgb: UInt8Array
    #: Shape (height, width).
    tissue: BoolArray
    #: The extent of `rgb` and `tissue`, in slide coordinates.
    region: Region
    #: The bounding box of the scanned and mirrored pixels. `create_tile` computes it.
    valid_region: Region = Region(0, 0, 0, 0)

    def crop(self, region: Region) -> Tile:
        """Return a copy that covers `region`, padded with background where necessary."""
        rgb = crop_or_pad(self.rgb, self.region, region, fill_value=255)
        tissue = crop_or_pad(self.tissue, self.region, region, fill_value=False)
        return Tile(rgb, tissue, region, self.valid_region)

    def crop_to_tissue(self, margin: int, grid_step: int) -> Tile:
        """Crop to the tissue plus `margin` pixels, with the corners on a grid anchored to the slide."""
        bounding_box = _compute_bounding_box(self.tissue, self.region)
        return self.crop(bounding_box.pad(margin).align_to_grid(grid_step))


class TrainingExample(NamedTuple):
    """A tile with a mask of shape (height, width) for each class. Background belongs to neither class."""

    tile: Tile
    epithelium: BoolArray
    stroma: BoolArray


def crop_or_pad(values: NDArray[Any], source: Region, target: Region, fill_value: float) -> NDArray[Any]:
    """Convert an array (height, width, ...) that covers `source` to a new array that covers `target`."""
    result = np.full((target.height, target.width, *values.shape[2:]), fill_value, values.dtype)
    overlap = source.intersect(target)
    if overlap.area:
        result[overlap.get_slices_within(target)] = values[overlap.get_slices_within(source)]
    return result


def is_tissue(rgb: UInt8Array, white_point: NDArray[Any] | None = None) -> BoolArray:
    """Return the mask (...) of the pixels (..., 3) that are not background.

    `white_point` is the color of the slide's background, with shape (3,) and values from 0 to 255.
    """
    if white_point is None:
        thresholds = np.full(3, BACKGROUND_THRESHOLD)
    else:
        thresholds = np.minimum(BACKGROUND_THRESHOLD, white_point * WHITE_POINT_FRACTION)
    red, green, blue = (rgb[..., channel] < int(thresholds[channel]) for channel in range(3))
    return red | green | blue


def create_tile(rgb: UInt8Array, tissue: BoolArray, region: Region, scanned: BoolArray | None = None) -> Tile:
    """Create a tile whose scanned area is padded by reflection.

    `rgb` (height, width, 3), `tissue` and `scanned` (height, width) cover `region`. Pixels outside `region` count
    as unscanned. The tile extends `MIRROR_WIDTH` pixels beyond `region`.
    """
    if scanned is None:
        scanned = np.ones(tissue.shape, bool)
    tile = Tile(rgb, tissue & scanned, region).crop(region.pad(MIRROR_WIDTH))
    valid = crop_or_pad(scanned, region, tile.region, fill_value=False)
    _pad_rows_by_reflection(tile.rgb, valid)
    _pad_rows_by_reflection(tile.rgb.transpose(1, 0, 2), valid.T)
    return tile._replace(valid_region=_compute_bounding_box(valid, tile.region))


def create_training_example(
    rgb: UInt8Array, tissue: BoolArray, epithelium: BoolArray, stroma: BoolArray, scanned: BoolArray | None = None
) -> TrainingExample:
    """Create the example for a whole image (height, width, 3) and its masks (height, width)."""
    region = Region(0, 0, rgb.shape[1], rgb.shape[0])
    tile = create_tile(rgb, tissue, region, scanned)
    return TrainingExample(
        tile,
        epithelium=crop_or_pad(epithelium, region, tile.region, fill_value=False) & tile.tissue,
        stroma=crop_or_pad(stroma, region, tile.region, fill_value=False) & tile.tissue,
    )


def _compute_bounding_box(mask: BoolArray, region: Region) -> Region:
    """Return the bounding box of a mask that covers `region`, or the first pixel if the mask is empty."""
    rows = np.flatnonzero(mask.any(axis=1)).tolist() or [0]
    columns = np.flatnonzero(mask.any(axis=0)).tolist() or [0]
    width = columns[-1] + 1 - columns[0]
    height = rows[-1] + 1 - rows[0]
    return Region(region.x + columns[0], region.y + rows[0], width, height)


@kernel
def _pad_rows_by_reflection(rgb: UInt8Array, valid: BoolArray) -> None:
    """Fill the invalid pixels of each row, and update `valid`, both in place.

    A pixel within `MIRROR_WIDTH` of a valid one is reflected about the nearest edge. Any other becomes white.
    """
    height, width = valid.shape
    for y in range(height):
        was_valid = valid[y].copy()
        for x in range(width):
            if was_valid[x]:
                continue
            rgb[y, x] = 255
            # Search at offsets -1, 1, -2, 2 and so on.
            for attempt in range(2 * MIRROR_WIDTH):
                direction = 1 if attempt % 2 else -1
                edge_x = x + direction * (attempt // 2 + 1)
                if 0 <= edge_x < width and was_valid[edge_x]:
                    source_x = 2 * edge_x - x - direction
                    if not (0 <= source_x < width and was_valid[source_x]):
                        source_x = edge_x
                    rgb[y, x] = rgb[y, source_x]
                    valid[y, x] = True
                    break
