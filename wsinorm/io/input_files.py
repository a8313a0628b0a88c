"""The files that make up one input, with their attributes."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from wsinorm.errors import InputNotFoundError, prefix_errors
from wsinorm.io import storage
from wsinorm.io.file_types import is_zarr
from wsinorm.io.readers.remote import MAX_CONCURRENT_REQUESTS, convert_access_errors
from wsinorm.io.readers.zarr import list_zarr_scans
from wsinorm.io.slide_files import list_slide_files

if TYPE_CHECKING:
    import zarr

#: A web server cannot list a Zarr, so each chunk costs a request. At most this many per level are checked for changes.
MAX_CHECKED_CHUNKS = 64
ZARR_METADATA_FILES = (".zattrs", "zarr.json", "OME/METADATA.ome.xml", "wsinorm/record.json")


class InputFile(NamedTuple):
    """One file of an input."""

    path: str
    #: The part of the path that is content, such as a Zarr chunk's key. Empty for a file that may be renamed.
    key: str
    size: int
    #: The mtime in nanoseconds, or a store's ETag. None if a server sends neither.
    version: int | str | None
    #: The inode number and the ctime in nanoseconds, for a local file. For a remote Zarr's metadata, its mtime.
    inode_state: tuple[int, ...] | None = None


def list_input_files(path: str, complete: bool = False) -> tuple[list[InputFile], bool]:
    """Return the input's files in a canonical order, and whether some were omitted.

    Only a Zarr on a web server has files omitted, and none if `complete` is set.
    """
    is_partial = False
    if storage.is_url(path):
        with convert_access_errors(path):
            files, is_partial = _list_remote_files(path, complete)
    else:
        files = _list_local_files(path)
    if not files and not os.path.isdir(path):
        raise InputNotFoundError(f"{path}: there is no such file. Check the path.")
    files.sort(key=lambda file: (file.key, file.size, file.path))
    return files, is_partial


def _list_remote_files(url: str, complete: bool) -> tuple[list[InputFile], bool]:
    if not is_zarr(url):
        info = storage.get_file_info(url)
        return [InputFile(url, "", info.size or 0, info.version)], False
    if storage.is_http_url(url):
        return _list_web_zarr_files(url, complete)
    files = [_create_zarr_file(url, key, info) for key, info in storage.list_file_info(url).items()]
    return files, False


def _list_local_files(path: str) -> list[InputFile]:
    if not os.path.exists(path):
        return []
    keyed_directory = None
    if os.path.isdir(path) and is_zarr(path):
        keyed_directory = path
    elif path.lower().endswith(".mrxs"):
        keyed_directory = path[: -len(".mrxs")]
    files = []
    for file_path in list_slide_files(path):
        key = ""
        if keyed_directory and file_path != path:
            key = file_path[len(keyed_directory) + 1 :].replace(os.sep, "/")
        stat = os.stat(file_path)
        files.append(InputFile(file_path, key, stat.st_size, stat.st_mtime_ns, (stat.st_ino, stat.st_ctime_ns)))
    return files


def _list_web_zarr_files(url: str, complete: bool) -> tuple[list[InputFile], bool]:
    """Derive the chunk keys from the metadata, and request the attributes of each."""
    with prefix_errors(url):
        arrays = [level.array for scan in list_zarr_scans(url) for level in scan.levels]
    keys = list(ZARR_METADATA_FILES)
    is_partial = False
    for array in arrays:
        chunk_shape = array.shards or array.chunks
        grid_shape = [math.ceil(length / step) for length, step in zip(array.shape, chunk_shape, strict=True)]
        chunk_count = math.prod(grid_shape)
        indices: Sequence[int] = range(chunk_count)
        if chunk_count > MAX_CHECKED_CHUNKS and not complete:
            indices = np.linspace(0, chunk_count - 1, MAX_CHECKED_CHUNKS, dtype=int).tolist()
            is_partial = True
        keys += [f"{array.path}/.zarray", f"{array.path}/zarr.json"]
        keys += [_get_chunk_key(array, index, grid_shape) for index in indices]
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        files = pool.map(lambda key: _find_web_file(url, key), keys)
        return [file for file in files if file], is_partial


def _get_chunk_key(array: zarr.Array, index: int, grid_shape: Sequence[int]) -> str:
    coordinates = tuple(map(int, np.unravel_index(index, grid_shape)))
    return f"{array.path}/{array.metadata.encode_chunk_key(coordinates)}"


def _find_web_file(url: str, key: str) -> InputFile | None:
    try:
        info = storage.get_file_info(storage.join_path(url, key))
    except FileNotFoundError:
        return None
    return _create_zarr_file(url, key, info)


def _create_zarr_file(url: str, key: str, info: storage.FileInfo) -> InputFile:
    """Include a metadata file's mtime: rewriting it invalidates an open remote Zarr, so the cache key must change."""
    file = InputFile(storage.join_path(url, key), key, info.size or 0, info.version)
    if key in ZARR_METADATA_FILES and info.modified_time is not None:
        return file._replace(inode_state=(info.modified_time,))
    return file
