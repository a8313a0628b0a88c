"""Direct decoding: regions assembled from a file's compressed tiles or strips."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from io import FileIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.buffers import allocate_pooled_array
from wsinorm._utils.cache import SharedLRUCache
from wsinorm._utils.geometry import Region, Size, ceil_div
from wsinorm.color.pixels import UInt8Array
from wsinorm.errors import ReadError
from wsinorm.io import storage
from wsinorm.io.readers.decoders import Decoder
from wsinorm.io.readers.remote import RemoteFile
from wsinorm.io.readers.slide import TileByteCounts

TILE_CACHE_BYTES = 64 << 20
#: A strip spans the slide's width, so a whole row of blocks reads it.
STRIP_CACHE_BYTES = 512 << 20
#: A tile that is wider than this many pixels is cached as a strip.
MAX_TILE_WIDTH = 4096
#: The byte counts of tiles with a greater width or height are too coarse to locate tissue.
MAX_LOCATING_TILE_LENGTH = 2048
#: The product of these two is well below the common limit of 1,024 file descriptors per process.
MAX_IDLE_HANDLES_PER_FILE = 4
MAX_OPEN_FILES = 96

_tile_cache = SharedLRUCache(TILE_CACHE_BYTES)
_strip_cache = SharedLRUCache(STRIP_CACHE_BYTES)
_handle_pools = SharedLRUCache(MAX_OPEN_FILES, lambda pool: 1)


class _HandlePool(list[FileIO]):
    """The idle handles of one file, which are closed when the pool is evicted."""

    def __del__(self) -> None:
        for handle in self:
            handle.close()


class SharedFile:
    """A local file that any thread can read at any offset. Each read has its own handle, and none survives a fork."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._cache_token = object()
        weakref.finalize(self, _handle_pools.discard, (self._cache_token, os.getpid()))

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> AbstractContextManager[None]:
        """Return an empty context. Only a `RemoteFile` prefetches."""
        return nullcontext()

    def read(self, offset: int, length: int) -> bytes:
        """Return up to `length` bytes from `offset`."""
        pool_key = (self._cache_token, os.getpid())
        pool = _handle_pools.get(pool_key)
        if pool is None:
            pool = _handle_pools.add(pool_key, _HandlePool())
        try:
            handle = pool.pop()
        except IndexError:
            handle = FileIO(self._path)
        try:
            handle.seek(offset)
            return bytes(handle.read(length))
        finally:
            if len(pool) < MAX_IDLE_HANDLES_PER_FILE:
                pool.append(handle)
            else:
                handle.close()


def open_range_reader(path: str) -> SharedFile | RemoteFile:
    """Return a reader of byte ranges for a local path or a URL."""
    return RemoteFile(path) if storage.is_url(path) else SharedFile(path)


def _convert_to_compact_array(values: Sequence[int]) -> NDArray[np.signedinteger]:
    """Return `values` as int32 if they fit, or else as int64. An invalid value of 2**63 or more becomes negative."""
    array = np.array(values, np.uint64)
    return array.astype(np.int32 if array.max(initial=0) < 2**31 else np.int64)


class TiledImage:
    """One image of a file, stored in tiles of `tile_size` pixels.

    `offsets` and `lengths` have each tile's byte range, in row-major order. A tile of length 0 was not scanned.
    """

    def __init__(
        self,
        path: str,
        size: Size,
        tile_size: Size,
        offsets: Sequence[int],
        lengths: Sequence[int],
        decode: Decoder,
        file_size: int,
    ) -> None:
        self.path = path
        self.size = size
        self.tile_size = tile_size
        self._offsets = _convert_to_compact_array(offsets)
        self._lengths = _convert_to_compact_array(lengths)
        self._decode = decode
        self._file_size = file_size
        self._file = open_range_reader(path)
        tile_count = 0
        if min(tile_size) > 0:
            self._column_count = ceil_div(size.width, tile_size.width)
            tile_count = self._column_count * ceil_div(size.height, tile_size.height)
        if tile_count < 1 or len(offsets) != tile_count or len(lengths) != tile_count:
            raise ReadError(f"{path}: the file's tile index is damaged. Copy the file again.")
        self._cache = _strip_cache if tile_size.width > MAX_TILE_WIDTH else _tile_cache
        # A small image is read three times: for its thumbnail, its statistics and its output.
        self._fits_in_cache = 3 * size.area <= self._cache.capacity
        self._cache_token = object()

    @property
    def nbytes(self) -> int:
        """The memory use of the tile index."""
        return self._offsets.nbytes + self._lengths.nbytes

    @property
    def is_sparse(self) -> bool:
        """Whether any tile is missing."""
        return not self._lengths.all()

    @property
    def tile_byte_counts(self) -> TileByteCounts | None:
        """The tiles' compressed sizes, or None if they cannot locate tissue: for strips, and without compression."""
        if max(self.tile_size) > MAX_LOCATING_TILE_LENGTH or np.ptp(self._lengths) == 0:
            return None
        return TileByteCounts(self.tile_size, self._lengths.reshape(-1, self._column_count))

    def get_tile_region(self, tile_index: int) -> Region:
        """Return the part of the image that a tile covers."""
        row, column = divmod(tile_index, self._column_count)
        width, height = self.tile_size
        return Region(column * width, row * height, width, height).intersect(self.size.region)

    def find_largest_tile(self) -> Region:
        """Return the region of the tile with the most bytes, and so the most detail."""
        return self.get_tile_region(int(self._lengths.argmax()))

    def prefetch(self, regions: Iterable[Region]) -> AbstractContextManager[None]:
        """Return a context in which the calling thread will read `regions`."""
        return self._file.prefetch(self._iterate_uncached_ranges(regions))

    def _iterate_uncached_ranges(self, regions: Iterable[Region]) -> Iterator[tuple[int, int]]:
        """Yield the offset and the length of each uncached tile. A local file never runs this generator."""
        tile_indices = set()
        for region in regions:
            overlap = region.intersect(self.size.region)
            if overlap.area:
                for cell in overlap.iter_tiles(*self.tile_size):
                    tile_indices.add(cell.y // cell.height * self._column_count + cell.x // cell.width)
        for tile_index in tile_indices:
            if self._lengths[tile_index] > 0 and self._cache.get((self._cache_token, tile_index)) is None:
                yield int(self._offsets[tile_index]), int(self._lengths[tile_index])

    def read(self, region: Region) -> tuple[NDArray[Any] | None, UInt8Array | None]:
        """Decode a region that is inside the image.

        Returns
        -------
        samples
            Shape (height, width, channels), in the file's data type. None if every tile is missing.
        alpha
            Shape (height, width): 0 in missing tiles, and 255 elsewhere. None if no tile is missing.
        """
        with self.prefetch([region]):
            return self._assemble_region(region)

    def _assemble_region(self, region: Region) -> tuple[NDArray[Any] | None, UInt8Array | None]:
        # This loop runs for every tile of a slide, so it uses integers instead of Region objects.
        tile_width, tile_height = self.tile_size
        left, top, width, height = region
        right = left + width
        bottom = top + height
        samples = None
        alpha = None
        for tile_y in range(top - top % tile_height, bottom, tile_height):
            start_y = max(tile_y, top)
            stop_y = min(tile_y + tile_height, bottom)
            target_rows = slice(start_y - top, stop_y - top)
            tile_rows = slice(start_y - tile_y, stop_y - tile_y)
            for tile_x in range(left - left % tile_width, right, tile_width):
                start_x = max(tile_x, left)
                stop_x = min(tile_x + tile_width, right)
                target_columns = slice(start_x - left, stop_x - left)
                tile_index = tile_y // tile_height * self._column_count + tile_x // tile_width
                is_partial = (stop_x - start_x, stop_y - start_y) != self.tile_size
                tile = self._get_tile(tile_index, should_cache=self._fits_in_cache or is_partial)
                if tile is None:
                    if alpha is None:
                        alpha = np.full((height, width), 255, np.uint8)
                    alpha[target_rows, target_columns] = 0
                    continue
                if samples is None:
                    samples = allocate_pooled_array((height, width, tile.shape[2]), tile.dtype)
                samples[target_rows, target_columns] = tile[tile_rows, start_x - tile_x : stop_x - tile_x]
        if samples is not None and alpha is not None:
            samples[alpha == 0] = 255
        return samples, alpha

    def _get_tile(self, tile_index: int, should_cache: bool) -> NDArray[Any] | None:
        """Return a tile's samples, shape (height, width, channels), or None if it was not scanned."""
        length = int(self._lengths[tile_index])
        if length == 0:
            return None
        cache_key = (self._cache_token, tile_index)
        tile = self._cache.get(cache_key)
        if tile is not None:
            return tile
        try:
            data = self._read_exactly(int(self._offsets[tile_index]), length)
            tile = self._decode(data, tile_index)
            self._check_tile_size(tile, tile_index)
        except ReadError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            raise create_damaged_tile_error(self.path, self.get_tile_region(tile_index), error) from error
        if should_cache:
            self._cache.add(cache_key, tile)
        return tile

    def _read_exactly(self, offset: int, length: int) -> bytes:
        if min(offset, length) >= 0 and offset + length <= self._file_size:
            data = self._file.read(offset, length)
            if len(data) >= length:
                return data
        raise ValueError("the file ends too early")

    def _check_tile_size(self, tile: NDArray[Any], tile_index: int) -> None:
        height, width = tile.shape[:2]
        if (width, height) == self.tile_size:
            return
        region = self.get_tile_region(tile_index)
        if width < region.width or height < region.height:
            raise ValueError(f"expected {region.width} x {region.height} px, got {width} x {height} px")


def create_damaged_tile_error(path: str, region: Region, error: Exception) -> ReadError:
    """Return the error to raise when decoding `region` has failed with `error`."""
    return ReadError(f"{path}: the tile at ({region.x}, {region.y}) is damaged ({error}). Copy the file again.")
