"""File access by local path or by fsspec URL. Local paths never import fsspec."""

import errno
import os
import uuid
from collections.abc import Buffer, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, TypeGuard
from urllib.parse import unquote, urlsplit

from wsinorm.errors import InvalidArgumentError
from wsinorm.io.clients.base import Client
from wsinorm.io.clients.base import FileInfo as FileInfo
from wsinorm.io.urls import HTTP_SCHEMES, Url

if TYPE_CHECKING:
    from wsinorm.io.clients.object_store import ObjectStoreClient

PathOrUrl = str | os.PathLike[str]

#: A regular expression for the file names that `make_temporary_path` generates.
TEMPORARY_NAME_PATTERN = r"\.[0-9a-f]{32}\.partial"
#: Concurrent fsync calls share one commit of the file system's journal.
_SYNC_THREAD_COUNT = 16
_O_BINARY = getattr(os, "O_BINARY", 0)


def is_path_or_url(value: object) -> TypeGuard[PathOrUrl]:
    """Return whether `value` is a string or a path-like object."""
    return isinstance(value, str | os.PathLike)


def to_path_list(paths: PathOrUrl | Iterable[PathOrUrl]) -> list[PathOrUrl]:
    """Return one path, or an iterable of paths, as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def is_url(path: PathOrUrl) -> bool:
    """Return whether `path` has a URL scheme."""
    return "://" in str(path)


def is_http_url(path: PathOrUrl) -> bool:
    """Return whether `path` is on an HTTP server, whose files can be read but not listed or written."""
    return str(path).lower().startswith(("http://", "https://"))


def get_file_name(path: str) -> str:
    """Return the last component of `path`. For an HTTP URL it omits the query, which may hold a secret."""
    if is_http_url(path):
        return unquote(os.path.basename(urlsplit(path).path))
    return os.path.basename(path)


def normalize_path(path: PathOrUrl) -> str:
    """Return a `Url` or an absolute path, with forward slashes, that refers to the same file on every worker."""
    text = os.fspath(path)
    if is_url(text) and not text.startswith("file://"):
        return Url(text)
    local_path = os.path.expanduser(text.removeprefix("file://"))
    return os.path.abspath(local_path).replace(os.sep, "/")


def normalize_output_path(path: PathOrUrl) -> str:
    """Normalize `path`, and reject a URL with a query or a password, which could not apply to all output files."""
    output_path = normalize_path(path)
    if isinstance(output_path, Url) and output_path.has_secret:
        raise InvalidArgumentError(
            f"{output_path}: an output URL cannot have a query or a password. "
            "Give the store's credentials in the environment."
        )
    return output_path


def join_path(directory: str, name: str) -> str:
    """Return the relative path `name` under `directory`. A URL's query and password carry over to the result."""
    return Url(directory).join_path(name) if is_url(directory) else f"{directory}/{name}"


def make_temporary_path(directory: str) -> str:
    """Return a unique path in `directory`, for a file that is about to be renamed or deleted."""
    return f"{directory}/.{uuid.uuid4().hex}.partial"


def get_client(url: Url) -> Client:
    """Return the client for the scheme of `url`. Its library is imported only now."""
    if url.scheme in HTTP_SCHEMES:
        from wsinorm.io.clients.http import HttpClient

        return HttpClient()
    return _get_object_store_client(url)


def _get_object_store_client(url: Url) -> ObjectStoreClient:
    from wsinorm.io.clients.object_store import ObjectStoreClient
    from wsinorm.io.clients.s3 import S3Client

    if url.scheme in HTTP_SCHEMES:
        raise OSError(errno.EROFS, "files on a web server cannot be written or listed", str(url))
    return S3Client() if url.scheme in ("s3", "s3a") else ObjectStoreClient()


def _parse_url(path: PathOrUrl) -> Url:
    return Url(os.fspath(path))


def request_with_retry[Result](path: PathOrUrl, request: Callable[[Any, str], Result]) -> Result:
    """Return `request(file_system, key)` for an object store's URL, retrying through an outage."""
    url = _parse_url(path)
    return _get_object_store_client(url).run_request(url, request)


def _call_with_nfs_refresh[Result](function: Callable[[str], Result], path: str) -> Result:
    """Return `function(path)`. If `path` is not found, refresh its directory and try once more.

    NFS caches negative lookups. Opening the parent directory revalidates them, so files from other nodes are found.
    """
    try:
        return function(path)
    except FileNotFoundError:
        directory = os.path.dirname(path)
        if directory != path:
            with suppress(OSError):
                _call_with_nfs_refresh(os.scandir, directory).close()
        return function(path)


def get_file_info(path: PathOrUrl) -> FileInfo:
    """Return the size, kind and version of the file at a URL. Raise `FileNotFoundError` if there is none."""
    url = _parse_url(path)
    return get_client(url).get_file_info(url)


def list_file_info(prefix: PathOrUrl) -> dict[str, FileInfo]:
    """Return every file under a bucket prefix, by its path relative to that prefix."""
    url = _parse_url(prefix)
    return _get_object_store_client(url).list_file_info(url)


def exists(path: PathOrUrl) -> bool:
    """Return whether a file, a directory or a link exists at `path`. A failed request raises its error."""
    try:
        if is_url(path):
            get_file_info(path)  # fsspec's `exists` would return False for any failure.
        else:
            _call_with_nfs_refresh(os.lstat, str(path))
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def is_file(path: str) -> bool:
    """Return whether the existing `path` is not a directory. A symbolic link to a directory counts as a file."""
    if is_url(path):
        return get_file_info(path).is_file
    return os.path.islink(path) or not os.path.isdir(path)


def list_directory(directory: PathOrUrl) -> list[str]:
    """Return the sorted names of the entries in `directory`, or an empty list if it is not a directory."""
    if is_http_url(directory):
        return []
    try:
        if is_url(directory):
            keys = request_with_retry(directory, lambda file_system, key: file_system.ls(key, detail=False))
            return sorted(key.rstrip("/").rpartition("/")[2] for key in keys)
        return sorted(_call_with_nfs_refresh(os.listdir, str(directory)))
    except FileNotFoundError, NotADirectoryError:
        return []


def get_file_sizes(directory: str) -> dict[str, int]:
    """Return the size in bytes of every file under `directory`, by relative path. Links are not followed."""
    if is_http_url(directory):
        return {}
    if is_url(directory):
        return {name: info.size or 0 for name, info in list_file_info(directory).items()}

    file_sizes: dict[str, int] = {}

    def scan_subdirectory(prefix: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{directory}/{prefix}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_dir(follow_symlinks=False):
                        scan_subdirectory(f"{prefix}{entry.name}/")
                    else:
                        file_sizes[prefix + entry.name] = entry.stat(follow_symlinks=False).st_size

    scan_subdirectory("")
    return file_sizes


def read_bytes(path: PathOrUrl, start: int = 0, length: int | None = None) -> bytes:
    """Read `length` bytes from offset `start`, by default the whole file. A negative `start` counts from the end."""
    if is_url(path):
        url = _parse_url(path)
        return get_client(url).read_range(url, start, length).data

    def read_local_file(local_path: str) -> bytes:
        with open(local_path, "rb") as file:
            if start < 0:
                file_size = os.fstat(file.fileno()).st_size
                file.seek(max(file_size + start, 0))
            elif start > 0:
                file.seek(start)
            return file.read(length)

    return _call_with_nfs_refresh(read_local_file, normalize_path(path))


def write_bytes(path: PathOrUrl, data: bytes, temporary_directory: str | None = None, durable: bool = True) -> None:
    """Replace a file atomically: a reader sees either all of the old content or all of the new.

    A local file is written in `temporary_directory`, by default its own directory, and then renamed. With `durable`,
    it is synced first, so that the guarantee also holds after a power failure.
    """
    if is_url(path):
        write_in_place(path, data)
        return
    target_path = normalize_path(path)
    temporary_path = make_temporary_path(temporary_directory or os.path.dirname(target_path))
    try:
        with open(temporary_path, "xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary_path)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, target_path) from error
        raise


def write_in_place(path: PathOrUrl, data: bytes, durable: bool = False) -> None:
    """Write a file without truncating it first, so that concurrent writers of the same bytes cannot corrupt it.

    With `durable`, writeback starts at once, so that a later `sync_to_disk` has little left to wait for.
    """
    if is_url(path):
        request_with_retry(path, lambda file_system, key: file_system.pipe_file(key, data))
        return
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | _O_BINARY, 0o666)
    with open(descriptor, "wb") as file:
        file.write(data)
        file.truncate()
        if durable:
            start_writeback(file, 0, len(data))


def create_new_file(path: PathOrUrl, data: bytes) -> None:
    """Create a file exclusively. Of several concurrent callers, all but one get `FileExistsError`."""
    if is_url(path):
        url = _parse_url(path)
        _get_object_store_client(url).create_file(url, data)
        return
    with open(path, "xb") as file:
        file.write(data)


def upload_file(path: PathOrUrl, generate_chunks: Callable[[], Iterable[Buffer]]) -> None:
    """Upload a file too large for memory. It replaces any older file atomically, after the last chunk.

    A retry may call `generate_chunks` again.
    """
    url = _parse_url(path)
    _get_object_store_client(url).upload_file(url, generate_chunks)


def start_writeback(file: IO[bytes], offset: int, length: int) -> None:
    """Have the kernel start writing a byte range of `file` to disk, without waiting for it."""
    file.flush()
    with suppress(OSError, AttributeError):  # macOS and Windows have no posix_fadvise.
        os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


def sync_to_disk(paths: Iterable[str]) -> None:
    """Block until the local files and directories in `paths` are durable."""
    with ThreadPoolExecutor(_SYNC_THREAD_COUNT) as pool:
        list(pool.map(_sync_path, paths))


def _sync_path(path: str) -> None:
    if os.path.isdir(path):
        with suppress(OSError):  # Windows cannot open a directory, and some file systems cannot sync one.
            _open_and_sync(path, os.O_RDONLY)
    else:
        _open_and_sync(path, os.O_RDWR | _O_BINARY)


def _open_and_sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(directory: PathOrUrl, root: str | None = None) -> None:
    """Create `directory` and its missing parents. The ancestor `root` is never created, and must exist."""
    if is_url(directory) or directory == root:
        return
    if root is None:
        os.makedirs(directory, exist_ok=True)
    elif not os.path.isdir(directory):
        make_directory(os.path.dirname(directory), root)
        with suppress(FileExistsError):
            os.mkdir(directory)


def remove_file(path: PathOrUrl) -> None:
    """Delete one file, if it exists. This module deliberately has no recursive deletion."""
    with suppress(FileNotFoundError):
        if is_url(path):
            request_with_retry(path, lambda file_system, key: file_system.rm_file(key))
        else:
            os.unlink(path)


def remove_empty_directories(directory: str) -> None:
    """Delete the empty directories under `directory`, and then `directory` itself if it is empty."""
    if is_url(directory):
        return
    for subdirectory, _, _ in os.walk(directory, topdown=False):
        with suppress(OSError):
            os.rmdir(subdirectory)
