"""The stored channels of an output that is not RGB, such as stain densities or class probabilities.

A `Slide` always yields RGB, so `open_slide` rejects these files. This module parses and decodes them with the same
functions, and omits only the conversion to RGB.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size
from wsinorm.errors import DamagedFileError, Parameter
from wsinorm.io import storage
from wsinorm.io.file_types import TIFF_SUFFIXES, is_zarr
from wsinorm.io.readers.image import open_image_header
from wsinorm.io.readers.zarr import list_zarr_scans

if TYPE_CHECKING:
    import zarr

    from wsinorm.io.readers.tiles import TiledImage


class RawLevel(NamedTuple):
    """One pyramid level."""

    size: Size
    #: Takes a region in the level's pixels, and returns shape (height, width, channels) in the stored dtype.
    read: Callable[[Region], NDArray[np.generic]]


def open_raw_levels(path: str) -> list[RawLevel]:
    """Return the levels of the wsinorm output at `path`, largest first."""
    if is_zarr(path):
        return _open_zarr_levels(path)
    if storage.get_file_name(path).lower().endswith(TIFF_SUFFIXES):
        return _open_tiff_levels(path)
    return [_open_image_level(path)]


def _open_zarr_levels(path: str) -> list[RawLevel]:
    [scan] = list_zarr_scans(path)
    levels = []
    for _, array in scan.levels:
        _, height, width = array.shape
        levels.append(RawLevel(Size(width, height), partial(_read_zarr_region, array)))
    return levels


def _read_zarr_region(array: zarr.Array, region: Region) -> NDArray[np.generic]:
    planes = np.asarray(array[:, *region.slices])
    return np.moveaxis(planes, 0, -1)


def _open_tiff_levels(path: str) -> list[RawLevel]:
    from wsinorm.io.readers.tiff_pages import create_page_tiles, list_tiff_scans, open_tiff

    levels = []
    with open_tiff(path) as tiff:
        [scan] = list_tiff_scans(tiff)
        for _, [page] in scan.levels:
            [image] = create_page_tiles(path, page)
            levels.append(RawLevel(image.size, partial(_read_tiff_region, image)))
    return levels


def _read_tiff_region(image: TiledImage, region: Region) -> NDArray[np.generic]:
    samples, _ = image.read(region)
    return np.array(samples)


def _open_image_level(path: str) -> RawLevel:
    image = open_image_header(path)
    if image is None:
        raise DamagedFileError(t"{path}: this is not a valid image. Recreate it with {Parameter('overwrite', True)}.")
    with image:
        samples = np.atleast_3d(np.asarray(image))
    return RawLevel(Size(*image.size), lambda region: samples[region.slices])
