"""OME-Zarr output. Chunks are compressed and stored without the zarr library, so that their bytes can be hashed."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, override

import numpy as np
from numcodecs import Blosc
from numpy.typing import NDArray

from wsinorm.io import storage
from wsinorm.io.writers.downsample import downsample_2x
from wsinorm.io.writers.layout import Block, Chunk, get_chunks_per_axis
from wsinorm.io.writers.ome_metadata import (
    build_ngff_documents,
    build_ome_xml,
    get_blosc_settings,
    get_image_document_name,
)
from wsinorm.io.writers.sink import ZARR_FILE_PATTERN, ZARR_METADATA_SUFFIX, PyramidSink

_METADATA_FILE_NAME = ZARR_METADATA_SUFFIX.removeprefix("/")
#: The attributes that wsinorm writes in the root group. It writes none in other nodes.
_ROOT_ATTRIBUTE_NAMES = {"version", "multiscales", "omero"}
#: In a shard index, the offset and the length of a chunk that is not stored.
_ABSENT_CHUNK = 2**64 - 1
_INDEX_ENTRY_BYTES = 16
_CRC_BYTES = 4


class ZarrSink(PyramidSink):
    """Writes OME-NGFF 0.4, with one file for each chunk."""

    planar = True

    @property
    @override
    def data_directory(self) -> str:
        # Object stores cannot rename, so there the output is built at its final path.
        if self.is_published or storage.is_url(self.output_path):
            return self.output_path
        return super().data_directory

    @property
    def ngff_version(self) -> str:
        """The OME-NGFF version, "0.4" or "0.5"."""
        return self.encoding.ngff or "0.4"

    @override
    def encode_chunk(self, chunk: Chunk, pixels: NDArray[Any]) -> bytes:
        return Blosc(**get_blosc_settings(self.layout)).encode(pixels.transpose(2, 0, 1))

    @override
    def get_chunk_file_name(self, chunk: Chunk) -> str:
        return f"{chunk.level}/0/{chunk.row}/{chunk.column}"

    @override
    def read_block(self, block: Block) -> Iterator[tuple[Chunk, bytes]]:
        for chunk in self.layout.iter_stored_chunks(block):
            data = self.read_chunk(chunk)
            if data is not None:
                yield chunk, data

    def read_chunk(self, chunk: Chunk) -> bytes | None:
        """Return the encoded bytes of `chunk`, or None if it is not stored."""
        try:
            return storage.read_bytes(self.get_chunk_path(chunk))
        except FileNotFoundError:
            return None

    @override
    def paste_downsampled_chunk(self, chunk: Chunk, out: NDArray[Any], row: int, column: int) -> bool:
        data = self.read_chunk(chunk)
        if data is None:
            return False
        pixels = self.allocate_chunk()
        Blosc().decode(data, pixels.transpose(2, 0, 1))
        downsample_2x(pixels, self.layout.get_chunk_region(chunk), out, row, column)
        return True

    @override
    def clear_previous_output(self) -> None:
        if self.data_directory != self.output_path:
            return
        # The files that mark the output as complete are deleted first.
        priorities = {_METADATA_FILE_NAME: 0, get_image_document_name("0.4"): 1, get_image_document_name("0.5"): 1}
        for name in sorted(storage.get_file_sizes(self.output_path), key=lambda name: priorities.get(name, 2)):
            if re.fullmatch(ZARR_FILE_PATTERN, name):
                self.active_lease.remove_file(f"{self.output_path}/{name}")

    @override
    def publish(self, metadata_json: bytes, file_names: Collection[str]) -> None:
        metadata_files = {"OME/METADATA.ome.xml": build_ome_xml(self.layout)}
        for name, document in self._get_documents_to_write().items():
            metadata_files[name] = json.dumps(document, indent=1).encode()
        metadata_files[_METADATA_FILE_NAME] = metadata_json
        for name, data in metadata_files.items():
            self.active_lease.write_file(f"{self.data_directory}/{name}", data)
        if self.data_directory != self.output_path:
            self._move_to_output_path([*file_names, *metadata_files])

    def _get_documents_to_write(self) -> dict[str, dict[str, Any]]:
        """Return all JSON documents. In a repair, return only the invalid ones, with the keys that a user added."""
        documents = build_ngff_documents(self.layout, self.ngff_version)
        if not self.is_published:
            return documents
        return {
            name: _merge_documents(_read_document(f"{self.data_directory}/{name}"), expected)
            for name, expected in documents.items()
            if self._find_document_error(name, expected)
        }

    def _move_to_output_path(self, file_names: Iterable[str]) -> None:
        """Sync the staged files, move any previous output into the run directory, and rename the staged directory."""
        file_paths = [f"{self.data_directory}/{name}" for name in file_names]
        directories = [directory for directory, _, _ in os.walk(self.data_directory)]
        storage.sync_to_disk(file_paths + directories)
        if storage.exists(self.output_path):
            run_directory = self.active_lease.run_directory
            if storage.is_file(self.output_path):
                os.rename(self.output_path, storage.make_temporary_path(run_directory))
            else:
                os.rename(self.output_path, f"{run_directory}/old")
        os.rename(self.data_directory, self.output_path)
        storage.sync_to_disk([os.path.dirname(self.output_path)])

    @override
    def reopen_for_repair(self, intact_blocks: Iterable[Block]) -> PyramidSink:
        # An in-place repair preserves whatever a user has added to the output.
        return replace(self, is_published=True)

    @override
    def find_metadata_error(self) -> str | None:
        for name, expected in build_ngff_documents(self.layout, self.ngff_version).items():
            error = self._find_document_error(name, expected)
            if error:
                return error
        return None

    def _find_document_error(self, name: str, expected: dict[str, Any]) -> str | None:
        """Compare a stored document with `expected`. Other tools may add keys, and change the display settings."""
        actual = _read_document(storage.join_path(self.data_directory, name))
        if not actual:
            return f"{name} is missing or unreadable"
        try:
            if name == get_image_document_name(self.ngff_version):
                is_valid = _get_datasets(actual) == _get_datasets(expected)
            else:
                is_valid = _merge_documents(actual, expected) == actual
        except LookupError, TypeError:
            is_valid = False
        return None if is_valid else f"{name} has been altered"


class ShardedZarrSink(ZarrSink):
    """Writes OME-NGFF 0.5, with one shard for each level of a block.

    A shard holds the chunks, then an index with the offset and the length of each, and then the index's CRC-32C.
    """

    @override
    def get_chunk_file_name(self, chunk: Chunk) -> str:
        return f"{chunk.level}/c/0/{chunk.block.row}/{chunk.block.column}"

    @override
    def pack_files(self, chunks: Iterable[tuple[Chunk, bytes]]) -> Iterator[tuple[str, bytes]]:
        for name, shard_chunks in self.group_by_file(chunks).items():
            first_chunk = next(iter(shard_chunks))
            chunks_per_axis = get_chunks_per_axis(first_chunk.level)
            index = np.full((chunks_per_axis, chunks_per_axis, 2), _ABSENT_CHUNK, "<u8")
            offset = 0
            for chunk, data in shard_chunks.items():
                index[chunk.row % chunks_per_axis, chunk.column % chunks_per_axis] = offset, len(data)
                offset += len(data)
            index_data = index.tobytes()
            yield name, b"".join([*shard_chunks.values(), index_data, _compute_crc32c(index_data)])

    @override
    def read_chunk(self, chunk: Chunk) -> bytes | None:
        shard_path = self.get_chunk_path(chunk)
        chunks_per_axis = get_chunks_per_axis(chunk.level)
        footer_size = _INDEX_ENTRY_BYTES * chunks_per_axis**2 + _CRC_BYTES
        try:
            footer = storage.read_bytes(shard_path, -footer_size)
        except FileNotFoundError:
            return None
        index_data = footer[:-_CRC_BYTES]
        if len(footer) < footer_size or _compute_crc32c(index_data) != footer[-_CRC_BYTES:]:
            raise ValueError(f"the index of {shard_path} is damaged")

        index = np.frombuffer(index_data, "<u8").reshape(chunks_per_axis, chunks_per_axis, 2)
        offset, length = index[chunk.row % chunks_per_axis, chunk.column % chunks_per_axis]
        if offset == _ABSENT_CHUNK:
            return None
        return storage.read_bytes(shard_path, int(offset), int(length))


def _compute_crc32c(data: bytes) -> bytes:
    import google_crc32c

    return google_crc32c.value(data).to_bytes(_CRC_BYTES, "little")


def find_user_addition(output_path: str, level_count: int) -> str | None:
    """Return the path of a file in a Zarr output that wsinorm did not write or that has extra attributes, if any."""
    for name in sorted(storage.get_file_sizes(output_path)):
        path = f"{output_path}/{name}"
        is_extra_level = re.match(r"\d", name) is not None and int(name[0]) >= level_count
        if is_extra_level or not re.fullmatch(ZARR_FILE_PATTERN, name):
            return path
        if name.endswith((".zattrs", "zarr.json")) and _has_extra_attributes(name, _read_document(path)):
            return path
    return None


def _has_extra_attributes(name: str, document: dict[str, Any]) -> bool:
    attributes = document if name == ".zattrs" else document.get("attributes") or {}
    attribute_names = set(attributes)
    if isinstance(attributes, dict):
        # OME-NGFF 0.5 nests its attributes under "ome".
        attribute_names = (attribute_names - {"ome"}) | set(attributes.get("ome", {}))
    is_root = "/" not in name
    return bool(attribute_names - _ROOT_ATTRIBUTE_NAMES if is_root else attribute_names)


def _read_document(path: str) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if the file is missing or malformed."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        document = json.loads(storage.read_bytes(path))
        if isinstance(document, dict):
            return document
    return {}


def _merge_documents(actual: Any, expected: Any) -> Any:
    """Return the JSON value `expected`, plus the keys at any depth that only `actual` has."""
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        return expected
    return actual | {key: _merge_documents(actual.get(key), value) for key, value in expected.items()}


def _get_datasets(image_document: dict[str, Any]) -> object:
    """Return the list of levels in an image document of either NGFF version."""
    attributes = image_document["attributes"]["ome"] if "attributes" in image_document else image_document
    return attributes["multiscales"][0]["datasets"]
