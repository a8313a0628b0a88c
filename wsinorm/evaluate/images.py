"""Selecting the pixels of one image to evaluate, and measuring a method's output on them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size
from wsinorm.color.density import Float64Array
from wsinorm.color.hsi import rgb_to_hsi
from wsinorm.color.lab import rgb_to_lab
from wsinorm.color.pixels import UInt8Array
from wsinorm.engine.fit import compute_tissue_masks
from wsinorm.errors import InputError
from wsinorm.evaluate.measures import circular_mean_and_deviation, median_and_maximum, structural_similarity
from wsinorm.io.dataset import Sample
from wsinorm.io.readers.masks import read_mask
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.readers.slide import Slide
from wsinorm.sampling.regions import count_per_cell, sample_stratified, select_fit_regions
from wsinorm.sampling.tissue_mask import TissueMasks

IndexArray = NDArray[np.intp]
#: The measurements of one method's output for one image, by CSV column name. They are JSON-serializable.
Measurements = dict[str, float]

#: A larger image is fitted as a whole, but measured only on the tiles that the fit samples.
MAX_IMAGE_PIXELS = 1 << 24
#: The size of the seeded pixel sample for a class's color statistics. All methods use the same sample.
MAX_CLASS_PIXELS = 1 << 16
#: The width of a contact sheet image, in pixels.
CROP_SIZE = 224

#: Class names, which appear in CSV columns: all tissue, a binary mask's foreground, and the tissue outside the mask.
TISSUE_CLASS = "tissue"
FOREGROUND_CLASS = "labelled"
UNLABELED_CLASS = "rest"
CHANNEL_NAMES = ("red", "green", "blue")


@dataclass(frozen=True)
class EvaluationImage:
    """An input image with the pixel sets on which all methods are measured."""

    slide: Slide
    tissue_masks: TissueMasks
    #: Shape (height, width, 3): the whole image, or the sampled tiles of a large one, stacked vertically.
    rgb: UInt8Array
    #: Flat pixel indices into `rgb`: the region of interest of eq. 19 to 21, and a sample of each class.
    roi_indices: IndexArray
    class_indices: dict[str, IndexArray]
    #: The square of `rgb` with the most tissue, for the contact sheet.
    crop: Region


def read_evaluation_image(sample: Sample) -> EvaluationImage:
    """Read an image and its mask. Pixels are selected on the input, so that no method can affect the selection."""
    slide = open_slide(sample.path)
    tissue_masks = compute_tissue_masks(slide)
    regions = _select_regions(slide.size, tissue_masks)
    tiles = [slide.read(region) for region in regions]
    rgb = np.vstack([tile.composite_over(tissue_masks.background) for tile in tiles])
    tissue = np.vstack(
        [tissue_masks.compute_tissue_mask(tile, region) for tile, region in zip(tiles, regions, strict=True)]
    )

    roi = tissue
    class_masks = {TISSUE_CLASS: tissue}
    if sample.mask:
        labels = _read_mask_regions(sample.mask, slide.size, regions)
        roi = labels != 0
        for value in sample.classes:
            class_masks[format_class_name(value)] = labels == value
        if not sample.classes:
            class_masks[FOREGROUND_CLASS] = roi
        class_masks[UNLABELED_CLASS] = tissue & ~roi
    class_indices = {
        name: sample_stratified(np.flatnonzero(mask), MAX_CLASS_PIXELS)
        for name, mask in class_masks.items()
        if mask.any()
    }
    return EvaluationImage(slide, tissue_masks, rgb, np.flatnonzero(roi), class_indices, _select_crop(tissue))


def format_class_name(mask_value: int) -> str:
    """Return the class name for a gray value, or for a color encoded as 0xRRGGBB."""
    return f"class {mask_value}" if mask_value < 256 else f"class #{mask_value:06x}"


def measure_image(image: EvaluationImage, output: UInt8Array, stains: Float64Array | None = None) -> Measurements:
    """Measure a method's `output`, which has the shape of `image.rgb`, and its estimated `stains` (k, 3), if any."""
    pixels = output.reshape(-1, 3)
    median, maximum = median_and_maximum(pixels[image.roi_indices])
    measurements = {"median": median, "maximum": maximum, "ssim": structural_similarity(image.rgb, output)}
    if stains is not None:
        for stain_number, vector in enumerate(stains.tolist(), start=1):
            for channel, density in zip(CHANNEL_NAMES, vector, strict=True):
                measurements[f"stain {stain_number} {channel}"] = density
    for class_name, indices in image.class_indices.items():
        for statistic, value in _compute_color_statistics(pixels[indices]).items():
            measurements[f"{class_name} {statistic}"] = float(value)
    return measurements


def _select_regions(size: Size, tissue_masks: TissueMasks) -> list[Region]:
    """Return the regions to measure. They have equal widths, so that they can be stacked."""
    if size.area <= MAX_IMAGE_PIXELS:
        return [size.region]
    regions = select_fit_regions(tissue_masks, select_all=False)
    max_width = max(region.width for region in regions)
    return [region for region in regions if region.width == max_width]


def _read_mask_regions(path: str, image_size: Size, regions: list[Region]) -> NDArray[np.int32]:
    mask = read_mask(path)
    height, width = mask.shape
    if (width, height) != image_size:
        raise InputError(
            f"the image is {image_size.width} x {image_size.height} px, but its mask is {width} x {height}. "
            "Provide a mask of the same size."
        )
    return np.vstack([mask[region.slices] for region in regions])


def _select_crop(tissue: NDArray[np.bool_]) -> Region:
    tissue_counts = count_per_cell(tissue, CROP_SIZE)
    row, column = divmod(int(tissue_counts.argmax()), tissue_counts.shape[1])
    height, width = tissue.shape
    return Region(column * CROP_SIZE, row * CROP_SIZE, CROP_SIZE, CROP_SIZE).intersect(Region(0, 0, width, height))


def _compute_color_statistics(pixels: UInt8Array) -> Measurements:
    """Return the HSI statistics of Sethi et al., with hue in degrees, and the median CIELAB color of pixels (n, 3)."""
    hue, saturation, intensity = rgb_to_hsi(pixels / 255)
    is_chromatic = pixels.min(axis=1) < pixels.max(axis=1)  # The hue of gray is undefined.
    saturation = np.where(is_chromatic, saturation, 0)
    hue_mean, hue_std = circular_mean_and_deviation(np.degrees(hue[is_chromatic]))
    median_lab = np.median(rgb_to_lab(pixels), axis=0)
    return {
        "hue": hue_mean,
        "hue within": hue_std,
        "saturation": saturation.mean(),
        "saturation within": saturation.std(),
        "intensity": intensity.mean(),
        "intensity within": intensity.std(),
        "L": median_lab[0],
        "a": median_lab[1],
        "b": median_lab[2],
    }
