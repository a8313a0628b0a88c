"""Files in any fsspec file system other than HTTP."""

import errno
import os
from collections.abc import Buffer, Callable, Iterable
from contextlib import suppress
from typing import Any, override

import fsspec

from wsinorm._utils.redaction import hide_secrets_in_logs
from wsinorm.errors import InvalidArgumentError, MissingDependencyError, WsinormError
from wsinorm.io.clients.base import Client, FileInfo, Response, Validators
from wsinorm.io.clients.retry import call_with_retry, is_permanent_error, is_permanent_status
from wsinorm.io.urls import Url

#: A store takes 10,000 parts, and so a file of 320 GiB.
UPLOAD_PART_BYTES = 1 << 25
#: Each backend has its own key for a file's version. The most specific come first.
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "last_modified", "updated", "mtime")
_ERROR_NUMBERS: dict[type[Exception], int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
}

#: fsspec drops its instances in a forked child. Their finalizers would then close connections that the parent shares.
_file_systems: dict[int, Any] = {}


class ObjectStoreClient(Client):
    """Reads, lists and writes files through fsspec's generic interface."""

    def run_request[Result](self, url: Url, request: Callable[[Any, str], Result]) -> Result:
        """Return `request(file_system, path)`, with retries."""
        if url.has_secret:
            hide_secrets_in_logs(url.userinfo, url.query)

        def attempt_request() -> Result:
            try:
                return request(*open_file_system(url))
            except WsinormError:
                raise
            except Exception as error:  # Each backend has its own exception types, whose messages may hold secrets.
                replacement = _convert_error(url, error)
                if replacement is None:
                    raise
            # Outside the handler, so that the original error is not chained.
            raise replacement

        return call_with_retry(url, attempt_request)

    @override
    def get_file_info(self, url: Url) -> FileInfo:
        return _parse_file_info(self.run_request(url, lambda file_system, path: file_system.info(path)))

    def list_file_info(self, url: Url) -> dict[str, FileInfo]:
        """Return every file under the prefix `url`, by its path relative to that prefix."""

        def list_files(file_system: Any, path: str) -> dict[str, FileInfo]:
            prefix = f"{path}/"
            return {
                name.removeprefix(prefix): _parse_file_info(entry)
                for name, entry in file_system.find(path, detail=True).items()
                if name.startswith(prefix) and not name.endswith("/")
            }

        return self.run_request(url, list_files)

    @override
    def get_validators(self, url: Url) -> Validators:
        """Return only the size, since fsspec has no conditional read to check anything else with."""
        return Validators(self.get_file_info(url).size)

    @override
    def read_range(
        self, url: Url, start: int = 0, length: int | None = None, expected: Validators | None = None
    ) -> Response:
        def read_file(file_system: Any, path: str) -> Response:
            if not start and length is None:
                data = bytes(file_system.cat_file(path))
                return Response(data, Validators(len(data)))
            # Backends differ in how they treat a range that is negative, open or past the end.
            size = expected.size if expected and expected.size is not None else file_system.size(path)
            first = max(size + start, 0) if start < 0 else start
            end = size if length is None else min(first + length, size)
            data = bytes(file_system.cat_file(path, start=first, end=end)) if end > first else b""
            return Response(data, Validators(size))

        return self.run_request(url, read_file)

    def create_file(self, url: Url, data: bytes) -> None:
        """Write a file, or raise `FileExistsError` if there is one."""
        self.run_request(url, lambda file_system, path: file_system.pipe_file(path, data, mode="create"))

    def upload_file(self, url: Url, generate_chunks: Callable[[], Iterable[Buffer]]) -> None:
        """Upload the chunks as one file. A retry starts again, because an fsspec file cannot repeat a failed write."""

        def upload_chunks(file_system: Any, path: str) -> None:
            file = file_system.open(path, "wb", block_size=UPLOAD_PART_BYTES, autocommit=False)
            try:
                for chunk in generate_chunks():
                    file.write(chunk)
                file.close()
                file.commit()
            except BaseException:
                with suppress(Exception):  # No backend error during cleanup may mask the original one.
                    file.discard()
                file.closed = True
                raise

        self.run_request(url, upload_chunks)


def open_file_system(url: Url) -> tuple[Any, str]:
    """Return the fsspec file system for `url`, and the path of `url` within it."""
    try:
        # Other processes write here too, so a cached listing would be wrong.
        file_system, path = fsspec.url_to_fs(url.reveal_secrets(), use_listings_cache=False)
    except ImportError as error:
        raise MissingDependencyError(f"{url}: {error}") from None
    except ValueError as error:
        if url.has_secret:
            raise
        raise InvalidArgumentError(f"{url}: {error}") from error
    if file_system.async_impl:
        _file_systems[id(file_system)] = file_system
    return file_system, path


def _parse_file_info(entry: dict[str, Any]) -> FileInfo:
    versions = [str(entry[key]) for key in _VERSION_KEYS if entry.get(key)]
    strong_versions = [version for version in versions if not version.startswith("W/")]
    version = strong_versions[0] if strong_versions else None
    modified_time = int(entry["LastModified"].timestamp()) if entry.get("LastModified") else None
    return FileInfo(entry.get("size"), entry["type"] == "file", version, modified_time)


def _convert_error(url: Url, error: Exception) -> OSError | None:
    """Return a standard error for a backend's own, or None if `error` can be raised as it is."""
    # gcsfs's HttpError has `code`, Azure's errors have `status_code`, and aiohttp's have `status`.
    status = getattr(error, "status", None) or getattr(error, "status_code", None) or getattr(error, "code", None)
    is_gcsfs_403 = type(error) is OSError and str(error).startswith("Forbidden: ")
    if is_gcsfs_403 or status in (401, 403):
        error_number = errno.EACCES
    elif is_permanent_status(status):
        error_number = errno.EINVAL
    elif not url.has_secret:
        return None
    else:
        error_number = _ERROR_NUMBERS.get(type(error), errno.EINVAL if is_permanent_error(error) else errno.EIO)
    # A backend's message can quote any part of the URL, in any encoding.
    detail = type(error.__cause__ or error).__name__ if url.has_secret else str(error)
    return OSError(error_number, f"{os.strerror(error_number)}: {detail}", str(url))
