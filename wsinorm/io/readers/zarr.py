"""The reader for arrays that load or compute their slices on demand: OME-Zarr pyramids and Dask arrays."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, Size
from wsinorm.color.pixels import Pixels, check_channels
from wsinorm.errors import DamagedFileError, ReadError, UnsupportedInputError, WsinormError
from wsinorm.io import storage
from wsinorm.io.readers import remote
from wsinorm.io.readers.channels import (
    create_not_rgb_error,
    detect_channel_layout,
    find_fluorophore,
    reject_fluorescence,
)
from wsinorm.io.readers.ome import get_axis_letters, get_level_spacings, get_multiscale_mpp, parse_ome_images
from wsinorm.io.readers.scenes import Series, filter_scans, select_scan
from wsinorm.io.readers.slide import Slide, SlideInfo, check_size
from wsinorm.io.readers.spacing import parse_positive_number, remove_level_padding
from wsinorm.io.readers.tiles import create_damaged_tile_error

if TYPE_CHECKING:
    import dask.array
    import zarr

#: The width and height of the central region from which the channel layout is inferred.
CHANNEL_SAMPLE_SIZE = 1024
AZURE_URL_PREFIXES = ("az://", "abfs://", "abfss://")
#: The maxima of a display window that imply 10, 12 or 14 significant bits.
FULL_SCALE_VALUES = (1023, 4095, 16383)


class ArrayLevel(NamedTuple):
    """One pyramid level of a scan."""

    #: One letter per array dimension, such as "tczyx".
    axes: str
    #: A `zarr.Array` or a `_ComputedArray`.
    array: Any

    @property
    def size(self) -> Size:
        """The level's size in pixels."""
        return Size(self.array.shape[self.axes.index("x")], self.array.shape[self.axes.index("y")])


class LazySlide(Slide):
    """A scan whose `levels` are `ArrayLevel` objects, with the axes c, y, x and any others of length 1.

    `name` is the path, or a description for error messages. `has_alpha` declares whether a fourth channel is alpha.
    """

    def __init__(self, name: str, scan: Series, has_alpha: bool | None = None) -> None:
        reject_fluorescence(scan.fluorescence_evidence)
        self._name = name
        self._axes, level0_array = scan.levels[0]
        self._arrays = [level.array for level in scan.levels]
        axis_lengths = dict(zip(self._axes, level0_array.shape, strict=True))
        has_several_planes = any(length > 1 for axis, length in axis_lengths.items() if axis not in "cyx")
        if axis_lengths.get("c") not in (3, 4) or has_several_planes:
            raise create_not_rgb_error(axis_lengths)
        check_size(scan.size)
        if name.startswith(AZURE_URL_PREFIXES) and level0_array.shards:
            raise UnsupportedInputError(
                "the zarr library cannot read shards from Azure. Copy the image to a disk, or mount the store."
            )
        chunk_width = level0_array.chunks[self._axes.index("x")]
        chunk_height = level0_array.chunks[self._axes.index("y")]
        self.info = SlideInfo(
            format="ome-zarr",
            levels=tuple(level.size for level in scan.levels),
            mpp=scan.mpp,
            objective_power=scan.objective_power,
            tile_side=chunk_width if isinstance(chunk_width, int) else None,  # Dask lists each chunk's width.
            scanned=scan.scanned_region,
        )
        if scan.level_spacings:
            self.info = remove_level_padding(self.info, scan.level_spacings, Size(chunk_width, chunk_height))
        center = Region(scan.size.width // 2, scan.size.height // 2, 0, 0)
        sample_region = center.pad(CHANNEL_SAMPLE_SIZE // 2).intersect(scan.size.region)
        self._channel_layout = detect_channel_layout(
            scan, axis_lengths["c"], level0_array.dtype, lambda: self._read_samples(sample_region, 0), has_alpha
        )

    @override
    def prefetch(self, regions: Iterable[Region], level: int = 0) -> AbstractContextManager[None]:
        entries = {}
        if storage.is_url(self._name):
            total_bytes = 0
            for region in regions:
                overlap = region.intersect(self.info.levels[level].region)
                total_bytes += 3 * overlap.area
                if total_bytes > remote.MAX_PREFETCH_BYTES:
                    break
                if overlap.area:
                    entries[self, level, overlap] = remote.submit_fetch(self._read_samples, overlap, level)
        return remote.register_prefetches(entries)

    def _read_samples(self, region: Region, level: int) -> NDArray[Any]:
        """Return samples of shape (height, width, channels), in the array's data type."""
        rows, columns = region.slices
        slices_by_axis = {"c": slice(None), "y": rows, "x": columns}
        selection = tuple(slices_by_axis.get(axis, 0) for axis in self._axes)
        try:
            samples = np.asarray(self._arrays[level][selection])
        except ReadError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            raise create_damaged_tile_error(self._name, region, error) from error
        sample_axes = [axis for axis in self._axes if axis in slices_by_axis]
        # Stacking planes is several times faster than copying a transposed view.
        if sample_axes == ["c", "y", "x"]:
            return np.stack(list(samples), axis=-1)
        return samples.transpose([sample_axes.index(axis) for axis in "yxc"])

    def _read(self, region: Region, level: int) -> Pixels:
        for (owner, prefetched_level, prefetched_region), future in remote.get_prefetches().items():
            if owner is self and prefetched_level == level and region.intersect(prefetched_region) == region:
                samples = future.result()[region.get_slices_within(prefetched_region)]
                return self._channel_layout.to_pixels(samples)
        return self._channel_layout.to_pixels(self._read_samples(region, level))


def is_dask_array(value: object) -> bool:
    """Return whether `value` is a Dask array, without importing Dask. An xarray `DataArray` is not one."""
    return hasattr(value, "__dask_graph__") and hasattr(value, "map_blocks") and not hasattr(value, "coords")


class _ComputedArray:
    """A Dask array whose slices are computed on access, as a task requires. Dask does not traverse this wrapper."""

    def __init__(self, array: dask.array.Array, scheduler: str | None) -> None:
        self._array = array
        self._scheduler = scheduler
        self.shape = array.shape
        self.dtype = array.dtype
        self.chunks = array.chunks

    def __getitem__(self, selection: tuple[slice, ...]) -> NDArray[Any]:
        return self._array[selection].compute(scheduler=self._scheduler)


def create_dask_slide(array: Any, scheduler: str | None = None) -> LazySlide:
    """Return a Dask array of shape (height, width, 3 or 4) as a slide whose regions `scheduler` computes."""
    check_channels(array.shape)
    level = ArrayLevel("yxc", _ComputedArray(array, scheduler))
    return LazySlide("the array", Series(level.size, levels=[level]), has_alpha=True)


def open_zarr_slide(path: str, scene: int | None) -> LazySlide:
    """Open a scene of the OME-Zarr at a local path or a URL."""
    return LazySlide(path, select_scan(list_zarr_scans(path), scene))


def list_zarr_scans(path: str) -> list[Series]:
    """Return the scans of OME-NGFF 0.1 to 0.6: the image at the root, or the series of bioformats2raw's layout."""
    try:
        images = _list_zarr_images(path)
        check_size(min(image.size for image in images))
    except WsinormError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError) as error:
        raise DamagedFileError("this is not a complete OME-Zarr image: it has no readable multiscales.") from error
    return filter_scans(images)


def _list_zarr_images(path: str) -> list[Series]:
    # zarr imports fsspec.mapping before fsspec, which deadlocks with another thread that is importing fsspec.
    import fsspec  # noqa: F401
    import zarr

    from wsinorm.io.readers.zarr_store import open_store

    root = zarr.open_group(open_store(path), mode="r")
    root_attributes = _get_ome_attributes(root)
    groups: list[Any] = [root]
    if "bioformats2raw.layout" in root_attributes and "multiscales" not in root_attributes:
        groups = [root[name] for name in _list_series_names(root, path)]
    ome_images = []
    with suppress(FileNotFoundError, WsinormError):
        ome_images = parse_ome_images(storage.read_bytes(storage.join_path(path, "OME/METADATA.ome.xml")))
    if len(ome_images) != len(groups):
        ome_images = [Series(Size(0, 0))] * len(groups)
    return [_read_group_metadata(group, image) for group, image in zip(groups, ome_images, strict=True)]


def _list_series_names(root: zarr.Group, path: str) -> list[str]:
    """Return the image groups of bioformats2raw's layout: those that it declares, or else the numbered ones."""
    if "OME" in root:
        declared_names = _get_ome_attributes(root["OME"]).get("series")
        if declared_names:
            return declared_names
    if storage.is_http_url(path):  # A web server cannot list the groups, but they are numbered from 0.
        return list(itertools.takewhile(lambda name: name in root, map(str, itertools.count())))
    return sorted(filter(str.isdecimal, storage.list_directory(path)), key=int)


def _read_group_metadata(group: zarr.Group, ome_image: Series) -> Series:
    """Merge the attributes of an image's `group` with `ome_image`, its description in OME-XML."""
    attributes = _get_ome_attributes(group)
    multiscale = attributes["multiscales"][0]
    omero_channels = attributes.get("omero", {}).get("channels", [])
    custom_metadata = multiscale.get("metadata") or {}
    axes = get_axis_letters(multiscale)
    levels = [ArrayLevel(axes, group[dataset["path"]]) for dataset in multiscale["datasets"]]
    channels = tuple((str(channel.get("label", "")), str(channel.get("color", ""))) for channel in omero_channels)
    scanned_bounds = custom_metadata.get("scanned_bounds")
    return replace(
        ome_image,
        size=levels[0].size,
        name=ome_image.name or str(multiscale.get("name") or ""),
        mpp=get_multiscale_mpp(multiscale) or ome_image.mpp,
        objective_power=parse_positive_number(custom_metadata.get("objective_power")) or ome_image.objective_power,
        scanned_region=Region(*map(int, scanned_bounds)) if scanned_bounds else None,
        significant_bits=ome_image.significant_bits or _infer_significant_bits(omero_channels),
        channels=channels or ome_image.channels,
        fluorescence_evidence=ome_image.fluorescence_evidence or find_fluorophore(name for name, _ in channels),
        level_spacings=get_level_spacings(multiscale),
        levels=levels,
    )


def _infer_significant_bits(omero_channels: Iterable[Mapping[str, Any]]) -> int | None:
    window_maxima = [parse_positive_number(channel.get("window", {}).get("max")) or 0 for channel in omero_channels]
    max_value = max(window_maxima, default=0)
    return int(max_value).bit_length() if max_value in FULL_SCALE_VALUES else None


def _get_ome_attributes(node: zarr.Group | zarr.Array) -> Any:
    """Return a group's OME attributes as parsed JSON. Before NGFF 0.5, they are not nested under "ome"."""
    return node.attrs.get("ome", node.attrs)
