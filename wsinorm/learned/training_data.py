"""Training data: a bounded, seeded sample of tiles, their per-pixel labels, and random patches from them."""

import logging
import os
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size, ceil_div
from wsinorm.color.density import compute_unmixing_matrix, create_density_projection
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.color.stains import get_published_stains
from wsinorm.color.weighted_stats import compute_otsu_threshold
from wsinorm.engine.fit import compute_tissue_masks
from wsinorm.errors import InputError, prefix_errors
from wsinorm.io import storage
from wsinorm.io.dataset import find_samples
from wsinorm.io.discovery import SlideInput
from wsinorm.io.readers.masks import read_mask
from wsinorm.io.readers.slide import Slide
from wsinorm.sampling.regions import sample_weighted_regions
from wsinorm.sampling.tissue_mask import TissueMasks

logger = logging.getLogger(__name__)

TILE_SIZE = 256
MAX_TILE_COUNT = 256
PATCH_SIZE = 32
#: The spacing of patch corners. It is odd, so that a critic never finds the JPEG block grid at a fixed offset.
PATCH_STRIDE = 3
#: Patches with less tissue are excluded, so that a domain's background fraction is not learned as a color.
MIN_TISSUE_FRACTION = 0.25
#: The maximum relative difference between the aspect ratios of a mask and its image.
ASPECT_RATIO_TOLERANCE = 0.02
UNLABELED = -1

#: A class index, or UNLABELED, for each pixel.
type Labels = NDArray[np.int8]


class TrainingTile(NamedTuple):
    """A square of TILE_SIZE pixels from one input."""

    origin: SlideInput
    slide_size: Size
    region: Region
    pixels: Pixels
    #: The RGB of the image's background, or None if the image has none.
    background: tuple[float, float, float] | None
    #: Shape (TILE_SIZE, TILE_SIZE).
    tissue: NDArray[np.bool_]
    #: Shape (n, 2): the row and column of the top-left corner of each usable patch.
    patch_corners: NDArray[np.int16]


class Domain:
    """The tiles of the sources or of the references, with their labels.

    Attributes
    ----------
    rgb : uint8 array of shape (n, TILE_SIZE, TILE_SIZE, 3)
    labels : int8 array of shape (n, TILE_SIZE, TILE_SIZE)
    backgrounds : float array of shape (m, 3)
        The background color of each tile whose image has one.
    """

    def __init__(self, tiles: Sequence[TrainingTile], labels: Sequence[Labels] | None = None) -> None:
        self.rgb = np.stack([tile.pixels.rgb for tile in tiles])
        self.labels = np.full(self.rgb.shape[:3], UNLABELED, np.int8) if labels is None else np.stack(labels)
        self.backgrounds = np.array([tile.background for tile in tiles if tile.background]).reshape(-1, 3)
        # Each row holds a tile index, a row and a column.
        self._patch_positions = np.concatenate(
            [np.insert(tile.patch_corners, 0, index, axis=1) for index, tile in enumerate(tiles)]
        )

    def sample_patches(self, count: int, rng: np.random.Generator) -> tuple[UInt8Array, Labels]:
        """Return randomly flipped patches, (count, PATCH_SIZE, PATCH_SIZE, 3), and their per-pixel labels."""
        selection = rng.integers(len(self._patch_positions), size=count)
        tile_indices, top_rows, left_columns = self._patch_positions[selection].T
        offsets = np.arange(PATCH_SIZE)
        keeps_direction = rng.random((2, count, 1)) < 0.5
        row_offsets, column_offsets = np.where(keeps_direction, offsets, offsets[::-1])
        rows = top_rows[:, None] + row_offsets
        columns = left_columns[:, None] + column_offsets
        index = (tile_indices[:, None, None], rows[:, :, None], columns[:, None, :])
        return self.rgb[index], self.labels[index]


def sample_tiles(inputs: Sequence[SlideInput], open_input: Callable[[str], Slide], seed: int) -> list[TrainingTile]:
    """Return about MAX_TILE_COUNT tiles, equally many from each input. Tiles without a usable patch are skipped."""
    rng = np.random.default_rng(seed)
    tiles_per_input = ceil_div(MAX_TILE_COUNT, len(inputs))
    tiles: list[TrainingTile] = []
    for index in rng.permutation(len(inputs)):
        if len(tiles) >= MAX_TILE_COUNT:
            break
        slide_input = inputs[index]
        with prefix_errors(slide_input.path):
            slide = open_input(slide_input.path)
            masks = compute_tissue_masks(slide)
            for region in sample_weighted_regions(masks, TILE_SIZE, tiles_per_input, rng):
                tile = _read_tile(slide_input, slide, masks, region)
                if len(tile.patch_corners):
                    tiles.append(tile)
    if not tiles:
        other_inputs = f" or the other {len(inputs) - 1}" if len(inputs) > 1 else ""
        raise InputError(
            f"{inputs[0].path}: there is no patch of tissue of {PATCH_SIZE} x {PATCH_SIZE} px in this "
            f"image{other_inputs}. Pass larger images with stained tissue."
        )
    logger.debug("Sampled %d tiles from %d inputs", len(tiles), len(inputs))
    return tiles


def compute_nucleus_labels(tiles: Sequence[TrainingTile]) -> list[Labels]:
    """Return labels of shape (TILE_SIZE, TILE_SIZE) that are 1 where the hematoxylin density is high, and else 0.

    Each image has its own Otsu threshold, so that the labels do not depend on its stain intensity.
    """
    hematoxylin_unmixing = compute_unmixing_matrix(get_published_stains("he"))[:, :1]
    labels: list[Labels] = []
    for _, group in groupby(tiles, lambda tile: tile.origin):
        image_tiles = list(group)
        background = image_tiles[0].background or (255, 255, 255)
        project_hematoxylin = create_density_projection(background, hematoxylin_unmixing)
        densities = []
        tissue_samples = []
        for tile in image_tiles:
            density = project_hematoxylin(tile.pixels.rgb.reshape(-1, 3)).reshape(TILE_SIZE, TILE_SIZE)
            densities.append(density)
            tissue_samples.append(density[tile.tissue][::16])
        tissue_densities = np.concatenate(tissue_samples)
        threshold = compute_otsu_threshold(tissue_densities, np.ones(len(tissue_densities)))
        labels += [(density > threshold).astype(np.int8) for density in densities]
    return labels


def load_mask_labels(
    tiles: Sequence[TrainingTile], images: Sequence[SlideInput], mask_directory: storage.PathOrUrl
) -> list[Labels]:
    """Return labels of shape (TILE_SIZE, TILE_SIZE) from the masks in `mask_directory`.

    Masks are paired with `images` and read as classes as in `evaluate`. An image without a mask is UNLABELED.
    """
    samples = find_samples([image.path for image in images], mask_directory)
    samples_by_path = {sample.path: sample for sample in samples}
    labels: list[Labels] = []
    for image, image_tiles in groupby(tiles, lambda tile: tile.origin):
        sample = samples_by_path.get(image.path)
        if sample is None or sample.mask is None:
            labels += [np.full((TILE_SIZE, TILE_SIZE), UNLABELED, np.int8) for _ in image_tiles]
            continue
        mask = read_mask(sample.mask)
        class_values = sorted((0, *sample.classes))
        for tile in image_tiles:
            with prefix_errors(sample.mask):
                mask_values = _crop_mask_to_tile(mask, tile)
            class_indices = np.searchsorted(class_values, mask_values) if sample.classes else mask_values != 0
            labels.append(class_indices.astype(np.int8))

    present_classes = {value for tile_labels in labels for value in np.unique(tile_labels).tolist()} - {UNLABELED}
    if len(present_classes) < 2:
        raise InputError(
            f"{mask_directory}: the masks must have at least 2 classes on the sampled tissue, "
            f"got {len(present_classes)}. Label more tissue."
        )
    return labels


def _read_tile(origin: SlideInput, slide: Slide, masks: TissueMasks, region: Region) -> TrainingTile:
    """Read `region`, and find its patches that have enough tissue, and neither ink nor unscanned pixels."""
    pixels = slide.read(region)
    is_excluded = masks.get_ink_mask(region)
    if pixels.alpha is not None:
        is_excluded = is_excluded | (pixels.alpha < 255)
    tissue = masks.compute_tissue_mask(pixels, region) & ~is_excluded
    has_enough_tissue = _count_per_patch(tissue) >= MIN_TISSUE_FRACTION * PATCH_SIZE**2
    is_usable = has_enough_tissue & (_count_per_patch(is_excluded) == 0)
    return TrainingTile(
        origin=origin,
        slide_size=slide.size,
        region=region,
        pixels=Pixels(pixels.rgb.copy(), pixels.alpha),  # A view would keep the whole image in memory.
        background=masks.background if masks.has_background else None,
        tissue=tissue,
        patch_corners=(np.argwhere(is_usable) * PATCH_STRIDE).astype(np.int16),
    )


def _count_per_patch(mask: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Count the true pixels of the 2D `mask` in each patch. Element (i, j) has its corner at PATCH_STRIDE * (i, j)."""
    integral_image = np.pad(mask.cumsum(0, np.int32).cumsum(1, np.int32), (1, 0))
    counts = (
        integral_image[PATCH_SIZE:, PATCH_SIZE:]
        - integral_image[:-PATCH_SIZE, PATCH_SIZE:]
        - integral_image[PATCH_SIZE:, :-PATCH_SIZE]
        + integral_image[:-PATCH_SIZE, :-PATCH_SIZE]
    )
    return counts[::PATCH_STRIDE, ::PATCH_STRIDE]


def _crop_mask_to_tile(mask: NDArray[np.int32], tile: TrainingTile) -> NDArray[np.int32]:
    """Return the nearest mask values, (TILE_SIZE, TILE_SIZE). The 2D `mask` covers the whole image, at any scale."""
    mask_height, mask_width = mask.shape
    image_width, image_height = tile.slide_size
    expected_height = mask_width * image_height / image_width
    if abs(mask_height - expected_height) > 1 + ASPECT_RATIO_TOLERANCE * mask_height:
        raise InputError(
            f"the mask is {mask_width} x {mask_height} px, but {os.path.basename(tile.origin.path)} is "
            f"{image_width} x {image_height} px. Pass a mask of the whole image."
        )
    rows = (np.arange(tile.region.y, tile.region.bottom) + 0.5) * mask_height / image_height
    columns = (np.arange(tile.region.x, tile.region.right) + 0.5) * mask_width / image_width
    row_indices = rows.astype(int).clip(max=mask_height - 1)
    column_indices = columns.astype(int).clip(max=mask_width - 1)
    return mask[np.ix_(row_indices, column_indices)]
