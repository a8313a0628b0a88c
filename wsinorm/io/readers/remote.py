"""Range requests for files at a URL. A request takes far longer than decoding a tile, so tiles are prefetched."""

import io
import os
import threading
from collections.abc import Buffer, Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, override

from wsinorm.errors import InputNotFoundError, ReadError, WsinormError, format_error
from wsinorm.io import storage
from wsinorm.io.clients.base import Validators
from wsinorm.io.urls import Url

MAX_CONCURRENT_REQUESTS = 64
#: Tiles that are at most this many bytes apart are fetched in one request, until it exceeds `MAX_REQUEST_BYTES`.
MAX_GAP_BYTES = 1 << 15
MAX_REQUEST_BYTES = 1 << 22
#: The limit for one call of `prefetch`. The remaining data is fetched when it is read.
MAX_PREFETCH_BYTES = 1 << 26
HEADER_BUFFER_BYTES = 1 << 16


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.prefetches: dict[Any, Any] = {}


_thread_state = _ThreadState()
#: The failed header reads within the current `pin_version` block.
_header_errors: ContextVar[list[ReadError] | None] = ContextVar("header_errors", default=None)


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS, "wsinorm-fetch")


def submit_fetch[*Arguments, Result](fetch: Callable[[*Arguments], Result], *arguments: *Arguments) -> Future[Result]:
    """Run `fetch(*arguments)` in this process's prefetch pool."""
    return _get_thread_pool(os.getpid()).submit(fetch, *arguments)


def get_prefetches() -> dict[Any, Any]:
    """Return the calling thread's registered prefetches. The reader that registers one defines its key and value."""
    return _thread_state.prefetches


@contextmanager
def register_prefetches[Key: Hashable](entries: Mapping[Key, object]) -> Iterator[None]:
    """Add `entries` to the calling thread's prefetches for the duration of the block."""
    get_prefetches().update(entries)
    try:
        yield
    finally:
        for key in entries:
            get_prefetches().pop(key, None)


@contextmanager
def convert_access_errors(url: str) -> Iterator[None]:
    """Raise a failure to reach `url` as `InputNotFoundError` if it does not exist, or else as `ReadError`."""
    try:
        yield
    except WsinormError:
        raise
    except FileNotFoundError as error:
        raise InputNotFoundError(f"{url}: there is no such file. Check the URL.") from error
    except Exception as error:  # The exceptions of fsspec's backends have no common base class.
        reason = format_error(error).removeprefix(f"{url}: ")
        raise ReadError(f"{url}: it cannot be reached ({reason}). Check the URL and your credentials.") from error


@contextmanager
def convert_read_errors(url: str) -> Iterator[None]:
    """Raise a failed request as a `ReadError`, which no reader mistakes for damaged data."""
    try:
        yield
    except WsinormError:
        raise
    except Exception as error:  # The exceptions of fsspec's backends have no common base class.
        raise _create_read_error(url, error) from error


def _create_read_error(url: str, error: Exception) -> ReadError:
    reason = format_error(error).removeprefix(f"{url}: ")
    return ReadError(f"{url}: it could not be fetched ({reason}). Run it again.")


class PinnedUrl(Url):
    """A URL with the validators of one version of its file. A `RemoteFile` for it reads only that version."""

    validators: Validators

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"validators": self.validators}


def _pin_url(url: str) -> PinnedUrl:
    if isinstance(url, PinnedUrl):
        return url
    parsed_url = Url(url)
    pinned_url = PinnedUrl.from_parts(str(parsed_url), parsed_url.userinfo, parsed_url.query)
    pinned_url.validators = storage.get_client(parsed_url).get_validators(parsed_url)
    return pinned_url


@contextmanager
def pin_version(url: str) -> Iterator[PinnedUrl]:
    """Yield the URL with which to open a remote TIFF, so that its header and its tiles come from one version.

    tifffile skips a page or a tag that it cannot read. If a request for the header failed within the block, this raises
    that error, instead of a result that lacks metadata or an error that reports the file as damaged.
    """
    with convert_access_errors(url):
        pinned_url = _pin_url(url)
    errors: list[ReadError] = []
    token = _header_errors.set(errors)
    try:
        yield pinned_url
    except OSError as error:
        errors.append(_create_read_error(pinned_url, error))
    except Exception:  # After a failed request, any exception is a consequence of it.
        if not errors:
            raise
    finally:
        _header_errors.reset(token)
    if errors:
        raise errors[0]


class RemoteFile:
    """One version of the file at `url`: the pinned one, or else the current one."""

    def __init__(self, url: str) -> None:
        with convert_read_errors(url):
            self._url = _pin_url(url)
        self._client = storage.get_client(self._url)

    def read(self, offset: int, length: int) -> bytes:
        """Return up to `length` bytes from `offset`, from a prefetch if this thread has registered one."""
        prefetch = get_prefetches().get((self, offset, length))
        if prefetch is None:
            return self._fetch(offset, offset + length)
        request_offset, future = prefetch
        start = offset - request_offset
        return bytes(future.result()[start : start + length])

    @contextmanager
    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> Iterator[None]:
        """Start to fetch `ranges`, pairs of an offset and a length, which this thread will read within the block."""
        new_ranges = [(offset, length) for offset, length in ranges if (self, offset, length) not in get_prefetches()]
        entries = {}
        for group in _coalesce_ranges(new_ranges):
            request_offset, _ = group[0]
            request_end = max(offset + length for offset, length in group)
            future = submit_fetch(self._fetch, request_offset, request_end)
            for offset, length in group:
                entries[self, offset, length] = (request_offset, future)
        with register_prefetches(entries):
            yield

    def _fetch(self, start: int, stop: int) -> bytes:
        with convert_read_errors(self._url):
            return self._client.read_range(self._url, start, stop - start, self._url.validators).data


def _coalesce_ranges(ranges: Iterable[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Group (offset, length) pairs into requests. Ranges beyond the first `MAX_PREFETCH_BYTES` are omitted."""
    groups: list[list[tuple[int, int]]] = []
    total_bytes = 0
    group_offset = 0
    previous_end = 0
    for offset, length in sorted(ranges):
        total_bytes += length
        if total_bytes > MAX_PREFETCH_BYTES:
            break
        if not groups or offset - previous_end > MAX_GAP_BYTES or offset - group_offset > MAX_REQUEST_BYTES:
            groups.append([])
            group_offset = offset
        groups[-1].append((offset, length))
        previous_end = offset + length
    return groups


class _HeaderStream(io.RawIOBase):
    """A seekable stream over a remote file, which reports its failed requests to `pin_version`."""

    def __init__(self, url: str, size: int) -> None:
        self._file = RemoteFile(url)
        self._size = size
        self._position = 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    @override
    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer)
        length = min(len(target), self._size - self._position)
        errors = _header_errors.get()
        if errors:
            raise errors[0]  # Another request could take another full retry timeout.
        try:
            data = self._file.read(self._position, length) if length > 0 else b""
        except ReadError as error:
            if errors is not None:
                errors.append(error)
            raise
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_header_source(path: str) -> str | io.BufferedReader:
    """Return the argument for `tifffile.TiffFile`: a local path unchanged, or a buffered stream over a URL."""
    if not storage.is_url(path):
        return path
    url = _pin_url(path)
    return io.BufferedReader(_HeaderStream(url, url.validators.size or 0), HEADER_BUFFER_BYTES)
