"""Pyramidal BigTIFF output. Workers compress the tiles, and one writer concatenates them at the end."""

import io
import os
import struct
from collections.abc import Buffer, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import Any, override

import tifffile

from wsinorm.errors import ReadError
from wsinorm.io import storage
from wsinorm.io.file_types import open_tiff_quietly
from wsinorm.io.readers.remote import RemoteFile, open_header_source, pin_version
from wsinorm.io.readers.tiles import open_range_reader
from wsinorm.io.writers.layout import Block, Chunk
from wsinorm.io.writers.sink import SIDECAR_SUFFIX, PyramidSink
from wsinorm.io.writers.tile_staging import TileStagingSink
from wsinorm.version import __version__

COPY_THREAD_COUNT = 2
FETCH_THREAD_COUNT = 8
_MICROMETERS_PER_CENTIMETER = 1e4
#: What tifffile raises for a missing or corrupt file.
_PARSE_ERRORS = (ValueError, IndexError, TypeError, struct.error, FileNotFoundError)


@contextmanager
def open_tiff_header(path: str) -> Iterator[tifffile.TiffFile]:
    """Open a TIFF file's pages. A failed request raises `ReadError`, even where tifffile would skip the page."""
    pinned_path = pin_version(path) if storage.is_url(path) else nullcontext(path)
    with pinned_path as source, open_tiff_quietly(open_header_source(source)) as tiff:
        yield tiff


def get_level_pages(tiff: tifffile.TiffFile) -> list[Any]:
    """Return the page of each level of a TIFF, OME-TIFF or SVS output, from the largest to the smallest."""
    first_page = tiff.pages.first
    if first_page.subifds:
        return [first_page, *first_page.pages]
    return [page for page in tiff.pages if page.is_tiled]


def is_wsinorm_tiff(path: str) -> bool:
    """Return whether the Software tag names wsinorm. A sidecar is no proof: the TIFF may have been replaced."""
    try:
        with open_tiff_header(path) as tiff:
            return bool(tiff.pages.first.software.startswith("wsinorm "))
    except ReadError:
        raise
    except _PARSE_ERRORS:
        return False


class TiffSink(TileStagingSink):
    """Writes a generic pyramidal TIFF, with one top-level page for each level. Subclasses override `_write_pages`."""

    @cached_property
    def _remote_file(self) -> RemoteFile:
        """The published file. It is cached, because opening it costs a request."""
        return RemoteFile(self.output_path)

    @cached_property
    def _published_pages(self) -> list[Any]:
        """The page of each level of the published file, or an empty list if its header is corrupt."""
        try:
            with open_tiff_header(self.output_path) as tiff:
                return get_level_pages(tiff)
        except ReadError:
            raise
        except _PARSE_ERRORS:
            return []

    @override
    def read_block(self, block: Block) -> Iterator[tuple[Chunk, bytes]]:
        if self.is_published:
            for chunk in self.layout.iter_stored_chunks(block):
                data = self._read_published_chunk(chunk)
                if data:
                    yield chunk, data
        else:
            # A block has one staged file for each level, and any of its chunks identifies that file.
            chunk_by_level = {chunk.level: chunk for chunk in self.layout.iter_stored_chunks(block)}
            for chunk in chunk_by_level.values():
                yield from self._read_staged_chunks(chunk)

    def _read_published_chunk(self, chunk: Chunk) -> bytes | None:
        page = self._published_pages[list(self.layout.level_sizes).index(chunk.level)]
        file = self._remote_file if storage.is_url(self.output_path) else open_range_reader(self.output_path)
        max_tile_bytes = 8 * self.tile_size**2 + 4096  # A corrupt byte count must not cause a huge read.
        tile_indices = list(self._iter_tile_indices(chunk))
        byte_ranges = {
            index: (page.dataoffsets[index], min(page.databytecounts[index], max_tile_bytes))
            for index in tile_indices
            if index is not None
        }
        with file.prefetch(byte_ranges.values()):
            tiles = [b"" if index is None else file.read(*byte_ranges[index]) for index in tile_indices]
        return self._pack_tiles(tiles)

    @override
    def publish(self, metadata_json: bytes, file_names: Collection[str]) -> None:
        header, file_offsets = self._build_header(file_names)
        if storage.is_url(self.output_path):
            self._publish_to_object_store(metadata_json, header, list(file_offsets))
        else:
            self._publish_locally(metadata_json, header, file_offsets)

    def _publish_locally(self, metadata_json: bytes, header: bytes, file_offsets: Mapping[Chunk, int]) -> None:
        lease = self.active_lease
        staged_path = f"{self.data_directory}/whole"
        staged_sidecar_path = staged_path + SIDECAR_SUFFIX
        sidecar_path = self.output_path + SIDECAR_SUFFIX
        # A previous holder of the lease may still have these files open.
        lease.remove_file(staged_path)
        lease.remove_file(staged_sidecar_path)
        lease.write_file(staged_sidecar_path, metadata_json)
        lease.write_file(staged_path, header, durable=False)

        def copy_tiles(first_chunk: Chunk) -> None:
            offset = file_offsets[first_chunk]
            with open(staged_path, "r+b") as file:
                file.seek(offset)
                length = file.write(self._read_staged_tiles(first_chunk))
                storage.start_writeback(file, offset, length)

        with ThreadPoolExecutor(COPY_THREAD_COUNT) as pool:
            list(pool.map(copy_tiles, file_offsets))
        storage.sync_to_disk([staged_path, staged_sidecar_path])

        lease.remove_file(sidecar_path)  # The old sidecar must never describe the new pixels.
        os.replace(staged_path, self.output_path)
        os.replace(staged_sidecar_path, sidecar_path)
        storage.sync_to_disk([os.path.dirname(self.output_path)])

    def _publish_to_object_store(self, metadata_json: bytes, header: bytes, first_chunks: list[Chunk]) -> None:
        sidecar_path = self.output_path + SIDECAR_SUFFIX

        def generate_content() -> Iterator[Buffer]:
            yield header
            with ThreadPoolExecutor(FETCH_THREAD_COUNT) as pool:
                yield from pool.map(self._read_staged_tiles, first_chunks, buffersize=FETCH_THREAD_COUNT)
            self.active_lease.remove_file(sidecar_path)  # The old sidecar must never describe the new pixels.

        storage.upload_file(self.output_path, generate_content)
        self.active_lease.write_file(sidecar_path, metadata_json)

    def _build_header(self, file_names: Collection[str]) -> tuple[bytes, dict[Chunk, int]]:
        """Return the file up to its tiles, and the offset for the tiles of each staged file, by its first chunk."""
        file = io.BytesIO()
        with tifffile.TiffWriter(file, bigtiff=True, ome=False, shaped=False) as writer:
            self._write_pages(writer, file_names)
        # OpenSlide rejects missing tiles, so all empty tiles point to a single copy of the fill tile.
        fill_offset = file.seek(0, os.SEEK_END)
        next_offset = fill_offset + file.write(self._fill_tile)
        file.seek(0)

        file_offsets = {}
        thread_count = FETCH_THREAD_COUNT if storage.is_url(self.output_path) else 1
        with tifffile.TiffFile(file, mode="r+") as tiff, ThreadPoolExecutor(thread_count) as pool:
            for level, page in zip(self.layout.level_sizes, get_level_pages(tiff), strict=True):
                tile_count = len(page.dataoffsets)
                tile_offsets = [fill_offset] * tile_count
                tile_lengths = [len(self._fill_tile)] * tile_count
                first_chunks = self._list_staged_files(level, file_names)
                staged_headers = pool.map(self._read_staged_header, first_chunks)
                for first_chunk, staged_header in zip(first_chunks, staged_headers, strict=True):
                    file_offsets[first_chunk] = next_offset
                    for index, length in self._iter_staged_tile_lengths(first_chunk, staged_header):
                        tile_offsets[index] = next_offset
                        tile_lengths[index] = length
                        next_offset += length
                if page.compression == tifffile.COMPRESSION.JPEG:
                    page.tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.YCBCR)
                page.tags["TileOffsets"].overwrite(tile_offsets)
                page.tags["TileByteCounts"].overwrite(tile_lengths)
        return file.getvalue(), file_offsets

    def _iter_staged_tile_lengths(self, first_chunk: Chunk, staged_header: bytes) -> Iterator[tuple[int, int]]:
        """Yield the index in its page and the length in bytes of each nonempty tile of a staged file, in file order."""
        for chunk, lengths in self._parse_staged_header(first_chunk, staged_header):
            for index, length in zip(self._iter_tile_indices(chunk), lengths.tolist(), strict=True):
                if index is not None and length:
                    yield index, length

    def _get_page_shape(self, level: int) -> tuple[int, ...]:
        width, height = self.layout.level_sizes[level]
        return (height, width, 3) if len(self.layout.samples.channels) == 3 else (height, width)

    def _write_pages(self, writer: tifffile.TiffWriter, file_names: Collection[str]) -> None:
        """Write all pages, with empty tiles. `file_names` lists the staged files, for a format that has a thumbnail."""
        for level in self.layout.level_sizes:
            self._write_level_page(writer, level)

    def _write_level_page(
        self,
        writer: tifffile.TiffWriter,
        level: int,
        description: str | bytes | None = None,
        subifd_count: int | None = None,
        subfile_type: int | None = None,
    ) -> None:
        """Write the page of `level`, with empty tiles. By default, levels after 0 are marked as reduced images."""
        if subfile_type is None:
            subfile_type = 1 if level > 0 else 0
        shape = self._get_page_shape(level)
        options: dict[str, Any] = {
            "shape": shape,
            "dtype": "uint8",
            "photometric": "rgb" if len(shape) == 3 else "minisblack",
            "tile": (self.tile_size, self.tile_size),
            "description": description,
            "subifds": subifd_count,
            "subfiletype": subfile_type,
            "software": f"wsinorm {__version__}",
            "metadata": None,
        }
        if self.layout.mpp:
            options["resolution"] = [_MICROMETERS_PER_CENTIMETER / (mpp * 2**level) for mpp in self.layout.mpp]
            options["resolutionunit"] = tifffile.RESUNIT.CENTIMETER
        options |= self._codec.get_tiff_options()
        tile_count = self.layout.level_sizes[level].downsample(self.tile_size).area
        writer.write(repeat(b"", tile_count), **options)

    @override
    def reopen_for_repair(self, intact_blocks: Iterable[Block]) -> PyramidSink:
        published_sink = replace(self, is_published=True)
        for block in intact_blocks:
            self.write_block(block, published_sink.read_block(block))
        return self

    @override
    def find_metadata_error(self) -> str | None:
        expected_shapes = [self._get_page_shape(level) for level in self.layout.level_sizes]
        if [page.shape for page in self._published_pages] != expected_shapes:
            return "the file is truncated or has lost levels"
        return None
