"""The identity of an input: a digest of its content, cached by its files' attributes.

An input's files are concatenated into one byte stream, in an order that does not depend on their location. The
stream has a full digest, and a sample digest for callers that may read only a small part of a large slide.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import xxhash

from wsinorm._utils.cache import SharedLRUCache
from wsinorm.errors import InputError
from wsinorm.io import storage
from wsinorm.io.input_files import InputFile, list_input_files
from wsinorm.io.readers.remote import convert_access_errors
from wsinorm.io.urls import Url

#: An input of up to this size always gets a full digest. A fit reads about as much of it.
SMALL_INPUT_BYTES = 8 << 20
SAMPLE_BLOCK_COUNT = 16
SAMPLE_BLOCK_BYTES = 8 << 10
#: Segments are hashed independently, so that workers can share a slide. Changing this changes every stored digest.
SEGMENT_BYTES = 64 << 20
READ_BYTES = 4 << 20
REMOTE_READ_THREADS = 8
#: Query parameters that only authorize a request. They change whenever a URL is signed again.
SIGNATURE_PREFIXES = ("x-amz-", "x-goog-")
SIGNATURE_PARAMETERS = frozenset(
    {"awsaccesskeyid", "expires", "googleaccessid", "key-pair-id", "policy", "signature"}
    | {"se", "sig", "ske", "skoid", "sks", "skt", "sktid", "skv", "sp", "spr", "sr", "st", "sv"}
)

#: Full digests by `InputSnapshot.attributes`.
_digest_cache = SharedLRUCache(4096, lambda digest: 1)


class ByteRange(NamedTuple):
    """A contiguous part of one file."""

    path: str
    offset: int
    length: int


#: Applies `hash_ranges` to each segment, and returns the digests in the same order.
type SegmentHasher = Callable[[Sequence[Sequence[ByteRange]]], Iterable[bytes]]


@dataclass(frozen=True)
class InputIdentity:
    """What is stored about an input to recognize it later. It contains no path and no file name."""

    size: int
    sample_digest: str
    #: None if only a sample of a large input was read.
    digest: str | None
    #: The values of `InputSnapshot.attributes` and `InputSnapshot.revision` when the content was read.
    attributes: str | None
    revision: str


@dataclass(frozen=True, eq=False)
class InputSnapshot:
    """An input's files and their attributes at one moment. Its content is read only on demand."""

    path: str
    files: tuple[InputFile, ...]
    #: True if `files` is a sample, as for a large Zarr on a web server.
    is_partial: bool = False

    @staticmethod
    def from_path(path: storage.PathOrUrl) -> InputSnapshot:
        """List the input's files. Raise `InputNotFoundError` if there is no input at `path`."""
        normalized_path = storage.normalize_path(path)
        files, is_partial = list_input_files(normalized_path)
        return InputSnapshot(normalized_path, tuple(files), is_partial)

    @cached_property
    def size(self) -> int:
        """The total size of the files, in bytes."""
        return sum(file.size for file in self.files)

    @cached_property
    def revision(self) -> str:
        """A hash of the path and of each file's size and mtime or ETag. It survives a chmod or a new hard link."""
        values = [(str(file.path), file.size, file.version) for file in self.files]
        return _hash_values(_get_identifying_query(self.path), values)

    @cached_property
    def attributes(self) -> str | None:
        """A hash that changes whenever the content may have. None if a server sends no ETag or Last-Modified."""
        if any(file.version is None for file in self.files):
            return None
        return _hash_values(self.revision, [file.inode_state for file in self.files])

    @property
    def cache_key(self) -> str:
        """A key for what a process derives from this input, such as an open handle or a fit."""
        return self.attributes or self.sample_digest

    @property
    def is_small(self) -> bool:
        """Whether the input always gets a full digest."""
        return self.size <= SMALL_INPUT_BYTES and not self.is_partial

    @cached_property
    def sample_digest(self) -> str:
        """The digest of evenly spaced blocks, including the first and the last. For a small input, the full digest."""
        if self.is_small:
            return self.compute_digest()
        last_offset = max(self.size - SAMPLE_BLOCK_BYTES, 0)
        ranges = []
        for index in range(SAMPLE_BLOCK_COUNT):
            offset = last_offset * index // (SAMPLE_BLOCK_COUNT - 1)
            ranges += self._get_ranges(offset, offset + SAMPLE_BLOCK_BYTES)
        return self._combine_digests([hash_ranges(ranges)])

    def compute_digest(self, hash_segments: SegmentHasher | None = None) -> str:
        """Return the digest of the whole content, which is read unless this process has done so already."""
        cached_digest = _digest_cache.get(self._digest_key)
        if cached_digest:
            return str(cached_digest)
        snapshot = self
        if self.is_partial:
            files, _ = list_input_files(self.path, complete=True)
            snapshot = replace(self, files=tuple(files), is_partial=False)
        offsets = range(0, snapshot.size, SEGMENT_BYTES)
        segments = [snapshot._get_ranges(offset, offset + SEGMENT_BYTES) for offset in offsets]
        digests = hash_segments(segments) if hash_segments and len(segments) > 1 else map(hash_ranges, segments)
        return _digest_cache.add(self._digest_key, snapshot._combine_digests(digests))

    def compute_identity(self, full: bool = False, hash_segments: SegmentHasher | None = None) -> InputIdentity:
        """Return the identity. Without `full`, a large input is only sampled."""
        digest = self.compute_digest(hash_segments) if full or self.is_small else None
        return InputIdentity(self.size, self.sample_digest, digest, self.attributes, self.revision)

    def matches_attributes(self, identity: InputIdentity) -> bool:
        """Return whether the files' attributes are unchanged since `identity` was computed."""
        return self.attributes is not None and self.attributes == identity.attributes

    def matches_sample(self, identity: InputIdentity) -> bool:
        """Return False if this is certainly another input, without reading more than the sample."""
        if self.matches_attributes(identity):
            return True
        return self.size == identity.size and self.sample_digest == identity.sample_digest

    def matches(self, identity: InputIdentity, hash_segments: SegmentHasher | None = None) -> bool:
        """Return whether the content is proven to be that of `identity`.

        An identity without a full digest matches only while the attributes are unchanged.
        """
        if self.matches_attributes(identity):
            return True
        if identity.digest is None or not self.matches_sample(identity):
            return False
        return self.compute_digest(hash_segments) == identity.digest

    @cached_property
    def _digest_key(self) -> object:
        return self.attributes or object()

    @cached_property
    def _file_offsets(self) -> list[int]:
        return list(accumulate((file.size for file in self.files), initial=0))

    def _get_ranges(self, start: int, stop: int) -> list[ByteRange]:
        """Return the parts of files that make up bytes `start` to `stop` of the stream."""
        ranges = []
        first_index = bisect_right(self._file_offsets, start) - 1
        for index in range(first_index, len(self.files)):
            file = self.files[index]
            file_offset = self._file_offsets[index]
            if file_offset >= stop:
                break
            end = min(stop - file_offset, file.size)
            for offset in range(max(start - file_offset, 0), end, READ_BYTES):
                ranges.append(ByteRange(file.path, offset, min(READ_BYTES, end - offset)))
        return ranges

    def _combine_digests(self, digests: Iterable[bytes]) -> str:
        return _hash_values([(file.key, file.size) for file in self.files], [digest.hex() for digest in digests])


def identify_input(path: storage.PathOrUrl, full: bool = False) -> InputIdentity:
    """Return the identity of the input at `path`. Without `full`, a large input is only sampled."""
    return InputSnapshot.from_path(path).compute_identity(full)


def hash_ranges(ranges: Sequence[ByteRange]) -> bytes:
    """Return the 128-bit XXH3 digest of the concatenated content of `ranges`."""
    hasher = xxhash.xxh3_128()
    for data in _read_ranges(ranges):
        hasher.update(data)
    return bytes(hasher.digest())


def _read_ranges(ranges: Sequence[ByteRange]) -> Iterator[bytes]:
    if not ranges or not storage.is_url(ranges[0].path):
        yield from map(_read_local_range, ranges)
        return
    with convert_access_errors(ranges[0].path), ThreadPoolExecutor(REMOTE_READ_THREADS) as pool:
        yield from pool.map(lambda byte_range: storage.read_bytes(*byte_range), ranges, buffersize=REMOTE_READ_THREADS)


def _read_local_range(byte_range: ByteRange) -> bytes:
    try:
        return storage.read_bytes(*byte_range)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"{byte_range.path}: cannot read this file ({reason}). Fix that and rerun.") from error


def _get_identifying_query(path: str) -> list[str]:
    """Return the query parameters that may select the content, such as `versionId=1`."""
    if not isinstance(path, Url):
        return []
    parameters = []
    for parameter in filter(None, path.query.split("&")):
        name = parameter.partition("=")[0].lower()
        if name not in SIGNATURE_PARAMETERS and not name.startswith(SIGNATURE_PREFIXES):
            parameters.append(parameter)
    return parameters


def _hash_values(*values: object) -> str:
    """Hash the repr of `values`. The digests are stored, so the types and the order of the arguments are fixed."""
    return str(xxhash.xxh3_128_hexdigest(ascii(values).encode()))
