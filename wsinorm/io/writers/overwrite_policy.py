"""The overwrite policy, which every command and function applies before it replaces or deletes a file.

wsinorm replaces only files that it can prove that it wrote, or the single file that the user named with `overwrite`.
It never replaces an input of the run, under any name.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath

from wsinorm.errors import OutputError, OverwriteError, Parameter, WsinormError
from wsinorm.io import storage
from wsinorm.io.discovery import find_inputs
from wsinorm.io.slide_files import list_slide_files

#: Takes an existing path. Returns a path at or under it that wsinorm cannot prove that it wrote, or None.
OwnershipCheck = Callable[[str], str | None]


class InputPaths:
    """All that a run reads: paths, URLs, directories, and lists of them. Other values, such as arrays, are ignored."""

    def __init__(self, *values: object) -> None:
        self._input_by_file_id: dict[Hashable, str] = {}
        self._input_by_ancestor_id: dict[Hashable, str] = {}
        self._list_directory_ids = cache(_list_directory_ids)
        for input_path in _iter_input_paths(values):
            member_paths = list_slide_files(input_path) if os.path.isfile(input_path) else [input_path]
            for member_path in member_paths:
                self._input_by_file_id.setdefault(_get_file_id(member_path), input_path)
                for ancestor_id in self._list_ancestor_ids(member_path):
                    self._input_by_ancestor_id.setdefault(ancestor_id, input_path)

    def check_not_input(self, path: str) -> None:
        """Raise `OverwriteError` if `path` is an input, contains an input, or lies within a Zarr input."""
        input_path = self._find_conflicting_input(path)
        if input_path:
            raise OverwriteError(f"{path}: this would overwrite the input {input_path}. Choose another output.")

    def _find_conflicting_input(self, path: str) -> str | None:
        if storage.is_url(path) or os.path.exists(path):
            file_id = _get_file_id(path)
            input_path = self._input_by_file_id.get(file_id) or self._input_by_ancestor_id.get(file_id)
            if input_path:
                return input_path
        for ancestor_id in self._list_ancestor_ids(path):
            input_path = self._input_by_file_id.get(ancestor_id)
            if input_path and input_path.lower().endswith(".zarr"):
                return input_path
        return None

    def _list_ancestor_ids(self, path: str) -> list[Hashable]:
        """Return the IDs of the directories that contain `path` and, if it is a symbolic link, its target."""
        ancestor_ids = self._list_directory_ids(os.path.dirname(path))
        if os.path.islink(path):
            return ancestor_ids + self._list_directory_ids(os.path.dirname(os.path.realpath(path)))
        return ancestor_ids


def check_overwrite(
    path: str,
    overwrite: bool,
    input_paths: InputPaths | None = None,
    ownership_check: OwnershipCheck | None = None,
    is_explicit: bool = False,
) -> None:
    """Raise `OverwriteError` unless `path` may be written.

    Parameters
    ----------
    path : str
        The file or directory to write.
    overwrite : bool
        Whether an existing `path` may be replaced at all.
    input_paths : InputPaths, optional
        The inputs of the run, which are never replaced.
    ownership_check : OwnershipCheck, optional
        Finds content that wsinorm did not write. By default, all content counts as unowned.
    is_explicit : bool
        Whether the user gave `path` explicitly. If it is a file, wsinorm then need not own it.
    """
    if input_paths:
        input_paths.check_not_input(path)
    if not storage.exists(path):
        return
    if not (is_explicit and storage.is_file(path)):
        unowned_path = ownership_check(path) if ownership_check and not os.path.islink(path) else path
        if unowned_path:
            subject = "this" if unowned_path == path else unowned_path.removeprefix(f"{path}/") + " in it"
            raise OverwriteError(
                f"{path}: {subject} is not as wsinorm wrote it, and is never replaced. Move it, or write elsewhere."
            )
    if not overwrite:
        raise OverwriteError(t"{path}: this exists already. Pass {Parameter('overwrite', True)} to replace it.")


def prepare_output_file(
    output_path: storage.PathOrUrl,
    overwrite: bool,
    input_paths: InputPaths,
    ownership_check: OwnershipCheck | None = None,
) -> str:
    """Apply the overwrite policy to a file, create its directory, and return its normalized path.

    Without `ownership_check`, the path counts as one that the user gave explicitly.
    """
    path = storage.normalize_path(output_path)
    check_overwrite(path, overwrite, input_paths, ownership_check, is_explicit=ownership_check is None)
    make_output_directory(os.path.dirname(path))
    return path


def make_output_directory(directory: str) -> None:
    """Create `directory` and its parents. Raise `OutputError` if that fails."""
    try:
        storage.make_directory(directory)
    except OSError as error:
        raise OutputError(f"{directory}: this directory cannot be made ({error.strerror}). Write elsewhere.") from error


def create_content_check(is_owned: Callable[[bytes], object], length: int | None = None) -> OwnershipCheck:
    """Return an ownership check that applies `is_owned` to a file's content, or to its first `length` bytes."""

    def find_unowned_file(path: str) -> str | None:
        with suppress(FileNotFoundError):
            if os.path.isdir(path) or not is_owned(storage.read_bytes(path, 0, length)):
                return path
        return None

    return find_unowned_file


def create_signature_check(signature: bytes) -> OwnershipCheck:
    """Return an ownership check for files that start with `signature`, or that a crash truncated or zero-filled."""
    return create_content_check(lambda prefix: signature.startswith(prefix.rstrip(b"\0")), len(signature))


def _iter_input_paths(values: Iterable[object]) -> Iterator[str]:
    """Yield each path in `values`, normalized, and the slides in those that are directories."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _iter_input_paths(value)
        elif storage.is_path_or_url(value):
            path = storage.normalize_path(value)
            yield path
            if os.path.isdir(path):
                with suppress(WsinormError):
                    yield from (slide.path for slide in find_inputs([path]))


def _get_file_id(path: str) -> Hashable:
    """Return a key that is equal for all links to a file and all mounts of it."""
    if storage.is_url(path):
        return PurePosixPath(path)
    with suppress(OSError):
        status = os.stat(path)
        if status.st_ino:
            return status.st_dev, status.st_ino
    return PurePosixPath(os.path.realpath(path))


def _list_directory_ids(directory: str) -> list[Hashable]:
    """Return the IDs of `directory` and all its ancestors."""
    if storage.is_url(directory):
        return [PurePosixPath(directory), *PurePosixPath(directory).parents]
    real_path = PurePosixPath(storage.normalize_path(os.path.realpath(directory)))
    return [_get_file_id(str(path)) for path in (real_path, *real_path.parents)]
