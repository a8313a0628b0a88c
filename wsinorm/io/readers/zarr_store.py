"""A read-only Zarr store at a URL.

zarr's own FsspecStore would append each key to a URL's query, and its connections do not survive a fork. This store
holds no connection: it reads through `wsinorm.io.storage`, as every other remote file does.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import override

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype

from wsinorm.io import storage
from wsinorm.io.clients.base import Validators, create_changed_error
from wsinorm.io.readers.remote import MAX_CONCURRENT_REQUESTS, convert_read_errors
from wsinorm.io.urls import Url

ROOT_METADATA_KEYS = ("zarr.json", ".zattrs")
#: A sparse image has many missing chunks, so they trigger a check of the root metadata at most this often.
MISSING_CHUNK_CHECK_SECONDS = 2.0


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return a pool that is separate from the prefetch pool, whose threads wait for these requests."""
    return ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS, "wsinorm-zarr")


class RemoteStore(Store):
    """A Zarr store at a URL, which raises `FileChangedError` if the image is replaced while it is open.

    A chunk's version is unknown until it is read, so the root metadata represents the image. It is fetched again when
    a chunk is missing or is newer than every file so far. All ranges of one shard must come from one version of it.
    """

    supports_writes = False
    supports_deletes = False
    supports_listing = False

    def __init__(self, url: str) -> None:
        super().__init__(read_only=True)
        self._url = Url(url)
        self._root_key: str | None = None
        self._validators: dict[str, Validators] = {}
        self._latest_modified_time = 0.0
        self._last_check_time = time.monotonic()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStore) and self._url == other._url

    def __str__(self) -> str:
        return str(self._url)

    @override
    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        thread_pool = _get_thread_pool(os.getpid())
        data = await asyncio.get_running_loop().run_in_executor(thread_pool, self._read_key, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    def _read_key(self, key: str, byte_range: ByteRequest | None) -> bytes | None:
        start, length = _get_start_and_length(byte_range)
        url = self._url.join_path(key)
        with convert_read_errors(self._url):
            try:
                data, validators = storage.get_client(url).read_range(url, start, length, self._validators.get(key))
            except FileNotFoundError:
                if time.monotonic() - self._last_check_time > MISSING_CHUNK_CHECK_SECONDS:
                    self._check_root_metadata()
                return None
            if key in ROOT_METADATA_KEYS or byte_range is not None:
                self._validators.setdefault(key, validators)
            modified_time = validators.modified_time or 0.0
            if key in ROOT_METADATA_KEYS:
                self._root_key = key
            elif modified_time > self._latest_modified_time:
                self._check_root_metadata()
            self._latest_modified_time = max(self._latest_modified_time, modified_time)
            return data

    def _check_root_metadata(self) -> None:
        if self._root_key is None:
            return
        url = self._url.join_path(self._root_key)
        expected = self._validators[self._root_key]
        _, actual = storage.get_client(url).read_range(url, expected=expected)
        # Another image of the same shape can have identical metadata, and so the same ETag.
        if actual.modified_time != expected.modified_time:
            raise create_changed_error(self._url)
        self._last_check_time = time.monotonic()

    @override
    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    @override
    async def exists(self, key: str) -> bool:
        return await self.get(key, default_buffer_prototype(), RangeByteRequest(0, 1)) is not None

    @override
    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    @override
    async def delete(self, key: str) -> None:
        self._check_writable()

    @override
    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    @override
    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self.list_prefix(prefix)

    @override
    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError("RemoteStore does not support listing.")


def _get_start_and_length(byte_range: ByteRequest | None) -> tuple[int, int | None]:
    match byte_range:
        case RangeByteRequest(start=start, end=end):
            return start, end - start
        case OffsetByteRequest(offset=offset):
            return offset, None
        case SuffixByteRequest(suffix=suffix):
            return -suffix, None
        case _:
            return 0, None


def open_store(path: str) -> RemoteStore | str:
    """Return what zarr's `open` functions take for the Zarr at `path`."""
    return RemoteStore(path) if storage.is_url(path) else path
