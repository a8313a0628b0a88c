"""The interface of an output format. A pyramid is staged in OUT.partial, and published when it is complete."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, override

import xxhash
from msgspec import Meta
from numpy.typing import NDArray

from wsinorm._utils.buffers import allocate_pooled_array
from wsinorm._utils.geometry import Size
from wsinorm.io import storage
from wsinorm.io.writers.layout import Block, Chunk, Layout, Level
from wsinorm.io.writers.lease import Lease, get_staging_directory

#: Appended to the path of a Zarr output, this gives the path of its metadata file.
ZARR_METADATA_SUFFIX = "/wsinorm/record.json"
#: Appended to the path of a single-file output, this gives the path of its metadata file.
SIDECAR_SUFFIX = ".wsinorm.json"

#: A regular expression for the relative path of any file in a Zarr output.
ZARR_FILE_PATTERN = "|".join(
    [
        r"\d/(c/)?0/\d+/\d+",  # Chunks and shards.
        r"\d/(\.zarray|zarr\.json)",  # Array metadata.
        r"(OME/|wsinorm/)?(\.zgroup|zarr\.json)",  # Group metadata.
        r"\.zattrs",
        r"OME/METADATA\.ome\.xml",
        rf"wsinorm/(record\.json|{storage.TEMPORARY_NAME_PATTERN})",
    ]
)
#: A regular expression for the path, relative to `PyramidSink.data_directory`, of a staged file of any format.
STAGED_FILE_PATTERN = "|".join(
    [
        ZARR_FILE_PATTERN,
        r"\d+/\d+/\d+(\.half)?",  # A TIFF's tiles and downsampled chunks.
        r"whole(\.wsinorm\.json)?",  # The assembled TIFF and its sidecar.
    ]
)
#: The allowance for metadata files in the file count of a pyramid.
METADATA_FILE_COUNT = 20


@dataclass(frozen=True)
class Encoding:
    """The format and the compression of an output. The field names are stored JSON keys."""

    #: A key of `registry.OUTPUT_FORMATS`.
    format: str
    #: The OME-NGFF version of a Zarr output.
    ngff: str | None = None
    #: JPEG quality, or None for lossless compression.
    quality: int | None = None
    #: The uniform quantization step of JPEG tiles, for a slide whose colors `quality` would not preserve.
    step: Annotated[int, Meta(ge=2, le=255)] | None = None
    #: The codec of a TIFF's lossless tiles. Metadata from version 0.2.0 or earlier has None, which means Deflate.
    lossless_codec: Literal["lzw"] | None = None


def compute_chunk_checksum(chunk: Chunk, data: bytes) -> int:
    """Hash a chunk's encoded bytes, seeded with its address. A block's checksum is the XOR of those of its chunks."""
    return xxhash.xxh3_64_intdigest(data, seed=chunk.level << 48 | chunk.row << 24 | chunk.column)


@dataclass(frozen=True)
class Sink(ABC):
    """Encodes the chunks of one output, and builds the output from them."""

    output_path: str
    layout: Layout
    encoding: Encoding

    #: Whether `encode_chunk` needs planar memory, in which each channel is contiguous, instead of interleaved memory.
    planar: ClassVar[bool] = False

    def allocate_chunk(self, size: int | None = None) -> NDArray[Any]:
        """Return an uninitialized (size, size, channels) array for `encode_chunk`. The default is the chunk size."""
        size = size or self.layout.chunk_side
        channel_count = len(self.layout.samples.channels)
        dtype = self.layout.samples.dtype
        if self.planar:
            return allocate_pooled_array((channel_count, size, size), dtype).transpose(1, 2, 0)
        return allocate_pooled_array((size, size, channel_count), dtype)

    @abstractmethod
    def encode_chunk(self, chunk: Chunk, pixels: NDArray[Any]) -> bytes | None:
        """Compress an array from `allocate_chunk`. Return None if nothing needs to be stored for it."""

    @abstractmethod
    def write_block(self, block: Block, chunks: Iterable[tuple[Chunk, bytes]], is_rewrite: bool = False) -> int:
        """Store a block's encoded chunks as they arrive, and return the size of their files in bytes.

        A chunk that is not in `chunks` holds only the fill value. With `is_rewrite`, stale files may exist.
        """

    def measure_encoded_size(self, pixels: NDArray[Any]) -> int:
        """Return the bytes that a small (size, size, channels) array from `allocate_chunk` would take in the output."""
        size = Size(len(pixels), len(pixels))
        single_chunk_layout = replace(self.layout, levels=(Level(0, size),), bounds=size.region, chunk_side=size.width)
        data = replace(self, layout=single_chunk_layout).encode_chunk(Chunk(0, 0, 0), pixels)
        return len(data or b"")

    def count_files(self) -> int:
        """Return the maximum number of files that the output takes while it is built."""
        return 1


@dataclass(frozen=True)
class PyramidSink(Sink):
    """A sink whose blocks are written independently. Every task gets a copy."""

    #: Whether the sink operates on the published output, instead of on staged files.
    is_published: bool = False
    #: Required for writing.
    lease: Lease | None = None

    #: Whether the published output is one file, however many files are staged.
    single_file: ClassVar[bool] = False
    #: The ratio of peak disk usage to the size of the published output.
    disk_factor: ClassVar[float] = 1.0

    @property
    def active_lease(self) -> Lease:
        """The lease of a sink that writes."""
        assert self.lease is not None
        return self.lease

    @property
    def data_directory(self) -> str:
        """The directory of the chunk files."""
        if storage.is_url(self.output_path):
            # Object stores cannot rename, so a later run must find the files where this run wrote them.
            return f"{get_staging_directory(self.output_path)}/data"
        return f"{self.active_lease.run_directory}/data"

    @override
    def count_files(self) -> int:
        file_names = {
            self.get_chunk_file_name(chunk)
            for stage in self.layout.get_stages()
            for block in stage
            for chunk in self.layout.iter_stored_chunks(block)
            if self.layout.is_chunk_in_bounds(chunk)
        }
        return len(file_names) + METADATA_FILE_COUNT

    @abstractmethod
    def get_chunk_file_name(self, chunk: Chunk) -> str:
        """Return the path, relative to `data_directory`, of the file that holds `chunk` while the output is built."""

    def get_chunk_path(self, chunk: Chunk) -> str:
        """Return the full path of the file that holds `chunk`."""
        return storage.join_path(self.data_directory, self.get_chunk_file_name(chunk))

    def get_block_file_names(self, block: Block) -> set[str]:
        """Return the paths, relative to `data_directory`, of all files that `block` can have."""
        return {self.get_chunk_file_name(chunk) for chunk in self.layout.iter_stored_chunks(block)}

    def group_by_file(self, chunks: Iterable[tuple[Chunk, bytes]]) -> dict[str, dict[Chunk, bytes]]:
        """Group encoded chunks by the name of their file."""
        chunks_by_file: dict[str, dict[Chunk, bytes]] = {}
        for chunk, data in chunks:
            chunks_by_file.setdefault(self.get_chunk_file_name(chunk), {})[chunk] = data
        return chunks_by_file

    def pack_files(self, chunks: Iterable[tuple[Chunk, bytes]]) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the content of each file for a block's chunks. By default, each chunk is one file."""
        for chunk, data in chunks:
            yield self.get_chunk_file_name(chunk), data

    @override
    def write_block(self, block: Block, chunks: Iterable[tuple[Chunk, bytes]], is_rewrite: bool = False) -> int:
        lease = self.active_lease
        lease.check_held()
        file_sizes = {}
        for name, data in self.pack_files(chunks):
            path = f"{self.data_directory}/{name}"
            if is_rewrite and not self.is_published:
                lease.remove_file(path)  # A previous holder of the lease may still have the old file open.
            lease.write_file(path, data, durable=not self.single_file)
            file_sizes[name] = len(data)
        if is_rewrite:
            for stale_name in self.get_block_file_names(block) - file_sizes.keys():
                lease.remove_file(f"{self.data_directory}/{stale_name}")
        return sum(file_sizes.values())

    @abstractmethod
    def read_block(self, block: Block) -> Iterator[tuple[Chunk, bytes]]:
        """Yield the encoded chunks that `write_block` stored for `block`, in any order."""

    def save_downsampled_chunk(self, chunk: Chunk, pixels: NDArray[Any] | None) -> None:
        """Save a block's last chunk for the next stage, if the format cannot read it back exactly.

        `pixels` is an array from `allocate_chunk`, or None if the chunk holds only the fill value.
        """

    def has_downsampled_chunk(self, chunk: Chunk) -> bool:
        """Return whether `paste_downsampled_chunk` has the data that it needs for a block's last chunk."""
        return True

    @abstractmethod
    def paste_downsampled_chunk(self, chunk: Chunk, out: NDArray[Any], row: int, column: int) -> bool:
        """Write the exact 2x downsample of a block's last chunk at (`row`, `column`) of `out`, from `allocate_chunk`.

        Return False, and leave `out` unchanged, if the chunk holds only the fill value.
        """

    def clear_previous_output(self) -> None:
        """Delete a previous output before the first block is written, if the format is built at its final path."""

    @abstractmethod
    def publish(self, metadata_json: bytes, file_names: Collection[str]) -> None:
        """Build the output from the chunk files in `file_names`, and replace any previous output with it."""

    @abstractmethod
    def reopen_for_repair(self, intact_blocks: Iterable[Block]) -> PyramidSink:
        """Return a sink that has `intact_blocks` of the published output, and to which the others can be rewritten."""

    @abstractmethod
    def find_metadata_error(self) -> str | None:
        """Describe a defect of the published output other than in its chunks, or return None if there is none."""
