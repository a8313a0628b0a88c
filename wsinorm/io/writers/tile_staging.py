"""The staging of a TIFF's tiles: how a chunk is encoded as tiles, and how a block stores them until publication."""

import struct
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, override

import numpy as np
import xxhash
from numpy.typing import NDArray

from wsinorm._utils.buffers import allocate_pooled_array
from wsinorm.io import storage
from wsinorm.io.writers.downsample import downsample_2x
from wsinorm.io.writers.layout import TILE_ALIGNMENT, Chunk, get_chunks_per_axis
from wsinorm.io.writers.sink import PyramidSink
from wsinorm.io.writers.tile_codecs import LosslessCodec, TileCodec, create_tile_codec

#: Patch readers decode whole tiles, so tiles should not be much larger than patches.
PREFERRED_TILE_SIZE = 256
#: The length of a tile is stored as a little-endian uint32.
_LENGTH_BYTES = 4
_DIGEST_BYTES = 8


class TileStagingSink(PyramidSink):
    """The base of the TIFF sinks. It stages compressed tiles, from which `TiffSink` assembles the file.

    An encoded chunk is the lengths of its tiles, and then the tiles, in row-major order. A tile that holds only the
    fill value has length 0. A block stages one file for each level: a header with the tile lengths of all its chunks,
    in row-major order, and then their tiles.
    """

    single_file = True
    disk_factor = 2.3  # Two copies of the tiles, and the downsampled chunks.

    @cached_property
    def tile_size(self) -> int:
        """The valid TIFF tile size, in pixels, that divides the chunk size and is nearest to `PREFERRED_TILE_SIZE`."""
        chunk_size = self.layout.chunk_side
        divisors = [size for size in range(TILE_ALIGNMENT, chunk_size + 1, TILE_ALIGNMENT) if chunk_size % size == 0]
        return min(divisors, key=lambda size: max(size / PREFERRED_TILE_SIZE, PREFERRED_TILE_SIZE / size))

    @property
    def _tiles_per_axis(self) -> int:
        return self.layout.chunk_side // self.tile_size

    @property
    def _tiles_per_chunk(self) -> int:
        return self._tiles_per_axis**2

    @cached_property
    def _codec(self) -> TileCodec:
        return create_tile_codec(self.encoding, len(self.layout.samples.channels))

    @cached_property
    def _fill_tile(self) -> bytes:
        """The encoded tile that holds only the fill value."""
        tile = self.allocate_chunk(self.tile_size)
        tile[...] = self.layout.samples.fill
        return self._codec.encode(tile, self.tile_size)[0]

    @override
    def allocate_chunk(self, size: int | None = None) -> NDArray[Any]:
        if isinstance(self._codec, LosslessCodec):
            return super().allocate_chunk(size)
        # The JPEG encoders work on RGBX, so the array has an unused fourth channel.
        size = size or self.layout.chunk_side
        return allocate_pooled_array((size, size, 4))

    @override
    def encode_chunk(self, chunk: Chunk, pixels: NDArray[Any]) -> bytes | None:
        is_in_page = np.array([index is not None for index in self._iter_tile_indices(chunk)])
        tile_grid = is_in_page.reshape(self._tiles_per_axis, -1)
        height = self.tile_size * np.count_nonzero(tile_grid[:, 0])
        width = self.tile_size * np.count_nonzero(tile_grid[0])
        encoded_tiles = iter(self._codec.encode(pixels[:height, :width], self.tile_size))
        return self._pack_tiles([next(encoded_tiles) if is_stored else b"" for is_stored in is_in_page])

    def _pack_tiles(self, tiles: list[bytes]) -> bytes | None:
        """Return an encoded chunk, or None if the published file could not tell it from one that was never written."""
        tiles = [b"" if tile == self._fill_tile else tile for tile in tiles]
        if not any(tiles):
            return None
        lengths = struct.pack(f"<{len(tiles)}I", *map(len, tiles))
        return b"".join([lengths, *tiles])

    def _unpack_tiles(self, data: bytes) -> list[bytes]:
        lengths = struct.unpack_from(f"<{self._tiles_per_chunk}I", data)
        offsets = accumulate(lengths, initial=_LENGTH_BYTES * self._tiles_per_chunk)
        return [data[start:end] for start, end in pairwise(offsets)]

    def _iter_tile_indices(self, chunk: Chunk) -> Iterator[int | None]:
        """Yield the index in its TIFF page of each tile of `chunk`, or None for a tile beyond the page's edge."""
        column_count, row_count = self.layout.level_sizes[chunk.level].downsample(self.tile_size)
        tiles_per_axis = self._tiles_per_axis
        for row in range(chunk.row * tiles_per_axis, (chunk.row + 1) * tiles_per_axis):
            for column in range(chunk.column * tiles_per_axis, (chunk.column + 1) * tiles_per_axis):
                is_in_page = row < row_count and column < column_count
                yield row * column_count + column if is_in_page else None

    @override
    def get_chunk_file_name(self, chunk: Chunk) -> str:
        return f"{chunk.level}/{chunk.block.row}/{chunk.block.column}"

    @override
    def pack_files(self, chunks: Iterable[tuple[Chunk, bytes]]) -> Iterator[tuple[str, bytes]]:
        lengths_size = _LENGTH_BYTES * self._tiles_per_chunk
        empty_chunk = bytes(lengths_size)
        for name, file_chunks in self.group_by_file(chunks).items():
            any_chunk = next(iter(file_chunks))
            views = [memoryview(file_chunks.get(chunk, empty_chunk)) for chunk in self._iter_file_chunks(any_chunk)]
            lengths = [view[:lengths_size] for view in views]
            tiles = [view[lengths_size:] for view in views]
            yield name, b"".join(lengths + tiles)

    def _iter_file_chunks(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yield all chunks that share a staged file with `chunk`."""
        return self.layout.iter_level_chunks(chunk.block, chunk.level)

    def _list_staged_files(self, level: int, file_names: Collection[str]) -> list[Chunk]:
        """Return the first chunk of each file of `level` that is in `file_names`."""
        column_count, row_count = self.layout.level_sizes[level].downsample(self.layout.chunk_side)
        step = get_chunks_per_axis(level)
        first_chunks = (
            Chunk(level, row, column) for row in range(0, row_count, step) for column in range(0, column_count, step)
        )
        return [chunk for chunk in first_chunks if self.get_chunk_file_name(chunk) in file_names]

    def _get_staged_header_size(self, level: int) -> int:
        return _LENGTH_BYTES * self._tiles_per_chunk * get_chunks_per_axis(level) ** 2

    def _read_staged_header(self, chunk: Chunk) -> bytes:
        """Read the tile lengths of the staged file that holds `chunk`."""
        return storage.read_bytes(self.get_chunk_path(chunk), 0, self._get_staged_header_size(chunk.level))

    def _parse_staged_header(self, chunk: Chunk, data: bytes) -> Iterator[tuple[Chunk, NDArray[np.uint32]]]:
        """Yield each chunk of the file that holds `chunk` and starts with `data`, with the lengths of its tiles."""
        tile_count = self._get_staged_header_size(chunk.level) // _LENGTH_BYTES
        lengths = np.frombuffer(data, "<u4", tile_count).reshape(-1, self._tiles_per_chunk)
        return zip(self._iter_file_chunks(chunk), lengths, strict=True)

    def _read_staged_tiles(self, chunk: Chunk) -> memoryview:
        """Read the concatenated tiles of the staged file that holds `chunk`."""
        data = storage.read_bytes(self.get_chunk_path(chunk))
        return memoryview(data)[self._get_staged_header_size(chunk.level) :]

    def _read_staged_chunks(self, chunk: Chunk) -> Iterator[tuple[Chunk, bytes]]:
        """Yield the encoded chunks of the staged file that holds `chunk`, or nothing if that file is missing."""
        try:
            data = storage.read_bytes(self.get_chunk_path(chunk))
        except FileNotFoundError:
            return
        offset = self._get_staged_header_size(chunk.level)
        for file_chunk, lengths in self._parse_staged_header(chunk, data):
            end = offset + int(lengths.sum())
            if lengths.any():
                yield file_chunk, lengths.tobytes() + data[offset:end]
            offset = end

    @override
    def save_downsampled_chunk(self, chunk: Chunk, pixels: NDArray[Any] | None) -> None:
        # The file is a digest and then the raw pixels, which are omitted if they all have the fill value.
        data = b""
        if pixels is not None:
            downsampled = self.allocate_chunk(self.layout.chunk_side // 2)
            downsample_2x(pixels, self.layout.get_chunk_region(chunk), downsampled)
            planes = np.unstack(downsampled, axis=2)[: len(self.layout.samples.channels)]
            data = np.dstack(planes).tobytes()
        path = self._get_downsampled_chunk_path(chunk)
        self.active_lease.remove_file(path)
        self.active_lease.write_file(path, xxhash.xxh3_64_digest(data) + data, durable=False)

    @override
    def has_downsampled_chunk(self, chunk: Chunk) -> bool:
        try:
            self._read_downsampled_chunk(chunk)
        except FileNotFoundError:
            return False
        return True

    @override
    def paste_downsampled_chunk(self, chunk: Chunk, out: NDArray[Any], row: int, column: int) -> bool:
        data = self._read_downsampled_chunk(chunk)
        if not data:
            return False
        size = self.layout.chunk_side // 2
        planes = np.frombuffer(data, out.dtype).reshape(size, size, -1).transpose(2, 0, 1)
        for channel, plane in enumerate(planes):
            out[row : row + size, column : column + size, channel] = plane
        return True

    def _get_downsampled_chunk_path(self, chunk: Chunk) -> str:
        return f"{self.get_chunk_path(chunk)}.half"

    def _read_downsampled_chunk(self, chunk: Chunk) -> bytes:
        """Return the raw pixels that `save_downsampled_chunk` stored. A corrupt file counts as a missing one."""
        path = self._get_downsampled_chunk_path(chunk)
        content = storage.read_bytes(path)
        data = content[_DIGEST_BYTES:]
        if content[:_DIGEST_BYTES] != xxhash.xxh3_64_digest(data):
            raise FileNotFoundError(f"the staged file {path} is damaged")
        return data
