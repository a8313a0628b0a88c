"""The interface of a client, and the values that it returns."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from wsinorm.errors import FileChangedError
from wsinorm.io.urls import Url


class FileInfo(NamedTuple):
    """What a server or an object store reports about one URL."""

    #: In bytes. None if an HTTP server does not report it.
    size: int | None
    #: False for a prefix.
    is_file: bool
    #: Changes when the content does: a strong ETag, else the generation or modification time, else None.
    version: str | None
    #: In whole seconds since the epoch. None unless an HTTP server or S3 reports it.
    modified_time: int | None = None


class Validators(NamedTuple):
    """The response fields that tell two versions of a file apart. Each is None if the response lacks it."""

    #: Of the whole file, in bytes.
    size: int | None
    etag: str | None = None
    #: In seconds since the epoch.
    modified_time: float | None = None

    @property
    def strong_etag(self) -> str | None:
        """The ETag, if If-Match accepts it. A weak ETag never satisfies If-Match (RFC 9110, section 13.1.1)."""
        return None if not self.etag or self.etag.startswith("W/") else self.etag

    def conflicts_with(self, other: Validators) -> bool:
        """Return whether a field that both have shows a different version."""
        if self.size is not None and other.size is not None and self.size != other.size:
            return True
        if self.etag and other.etag and self.etag.removeprefix("W/") != other.etag.removeprefix("W/"):
            return True
        if self.strong_etag and other.strong_etag:
            return False  # Mirrors of one file can differ in their modification times.
        return None not in (self.modified_time, other.modified_time) and self.modified_time != other.modified_time


class Response(NamedTuple):
    """The bytes of a range, and the validators of the version that they came from."""

    data: bytes
    validators: Validators


class Client(ABC):
    """Reads files at URLs. Each method retries transient failures, and no error contains a URL's secrets."""

    @abstractmethod
    def get_file_info(self, url: Url) -> FileInfo:
        """Raise `FileNotFoundError` if nothing is at `url`."""

    @abstractmethod
    def get_validators(self, url: Url) -> Validators:
        """Return the current validators, including the size, of a file that is about to be read in ranges."""

    @abstractmethod
    def read_range(
        self, url: Url, start: int = 0, length: int | None = None, expected: Validators | None = None
    ) -> Response:
        """Read `length` bytes, or fewer at the end of the file. A negative `start` counts from the end.

        Raise `FileChangedError` if the file no longer has the `expected` validators.
        """


def create_changed_error(url: str) -> FileChangedError:
    """Return the error for a file that was replaced or deleted between two requests."""
    return FileChangedError(f"{url}: it changed while it was being read. Run the job again once it is uploaded.")


def format_range_header(start: int, length: int | None) -> dict[str, str]:
    """Return the Range header for `Client.read_range`'s arguments, or no header for the whole file."""
    if start < 0:
        return {"Range": f"bytes={start}"}
    if length is not None:
        return {"Range": f"bytes={start}-{start + max(length, 1) - 1}"}
    return {"Range": f"bytes={start}-"} if start else {}
