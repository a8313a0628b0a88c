"""The search for slides in the files, directories and bucket prefixes that a user names."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from wsinorm.errors import InputNotFoundError, InvalidArgumentError
from wsinorm.io import file_types, storage
from wsinorm.io.readers.remote import convert_access_errors
from wsinorm.io.slide_files import list_dicom_series

logger = logging.getLogger(__name__)

MAX_INPUT_COUNT = 1_000_000
#: Directories at the root of a volume that ordinary users cannot list.
SYSTEM_DIRECTORIES = ("lost+found", "System Volume Information")
_BUCKET_SUFFIXES = (*file_types.SLIDE_SUFFIXES, *file_types.TIFF_SUFFIXES, *file_types.UNSUPPORTED_SUFFIXES, ".zarr")
_HIDDEN_OR_STAGED_KEY = re.compile(r"(^|/)\.|\.partial/")


class SlideInput(NamedTuple):
    """One slide or image to process."""

    path: str
    #: The name of its output, without a suffix.
    name: str
    #: Its parent directory, relative to the directory that was searched.
    relative_directory: str = ""
    #: The options that a manifest row sets for this slide, as pairs of a name in manifest.ROW_OPTIONS and a value.
    row_overrides: tuple[tuple[str, str], ...] = ()
    scene: int | None = None


def find_inputs(paths: Iterable[storage.PathOrUrl], excluded_path: str | None = None) -> list[SlideInput]:
    """Return each slide in `paths` once, in a deterministic order.

    Directories and bucket prefixes are searched recursively, except for the directory `excluded_path`.
    """
    inputs_by_path: dict[str, SlideInput] = {}
    for path in paths:
        for slide_input in _expand_path(storage.normalize_path(path), excluded_path):
            inputs_by_path.setdefault(slide_input.path, slide_input)
    if len(inputs_by_path) > MAX_INPUT_COUNT:
        raise InvalidArgumentError(f"there are over {MAX_INPUT_COUNT:,} inputs. Process one directory at a time.")
    logger.debug("found %d inputs", len(inputs_by_path))
    return list(inputs_by_path.values())


def _create_input(path: str, relative_directory: str = "") -> SlideInput:
    return SlideInput(path, file_types.get_slide_stem(path), relative_directory)


def _expand_path(path: str, excluded_directory: str | None) -> list[SlideInput]:
    """Return the inputs under `path`, or `path` itself if it is neither a directory nor a bucket prefix."""
    if not os.path.isdir(path) or file_types.is_zarr(path):
        return _search_bucket(path, excluded_directory) or [_create_input(path)]
    visited_paths = {os.path.realpath(excluded_directory)} if excluded_directory else set()
    inputs = list(islice(_search_directory(path, "", visited_paths), MAX_INPUT_COUNT + 1))
    if not inputs:
        raise InputNotFoundError(f"{path}: this directory contains no slide or image.")
    return inputs


def _search_bucket(url: str, excluded_prefix: str | None) -> list[SlideInput]:
    """Return the slides under `url`, or an empty list if it is not a bucket prefix."""
    if not storage.is_url(url) or storage.is_http_url(url):
        return []
    if url.lower().endswith((*file_types.INPUT_SUFFIXES, ".zarr")):
        return []
    with convert_access_errors(url):
        keys = sorted(storage.get_file_sizes(url))
    # All keys within one Zarr collapse to its root.
    slide_keys = dict.fromkeys(re.sub(r"(?i)(\.zarr)/.*", r"\1", key) for key in keys)
    contains_excluded_prefix = excluded_prefix is not None and excluded_prefix.startswith(f"{url}/")
    inputs = []
    for key in slide_keys:
        if _HIDDEN_OR_STAGED_KEY.search(key) or not key.lower().endswith(_BUCKET_SUFFIXES):
            continue
        path = storage.join_path(url, key)
        if contains_excluded_prefix and path.startswith(f"{excluded_prefix}/"):
            continue
        inputs.append(_create_input(path, os.path.dirname(key)))
    return inputs


def _search_directory(root: str, relative_directory: str, visited_paths: set[str]) -> Iterator[SlideInput]:
    """Yield the inputs under `relative_directory` of `root`. `visited_paths` has the real paths not to enter."""
    directory = f"{root.rstrip('/')}/{relative_directory}" if relative_directory else root
    visited_paths.add(os.path.realpath(directory))
    directory_input = SlideInput(directory, os.path.basename(directory), os.path.dirname(relative_directory))
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except OSError as error:
        logger.debug("cannot list %s: %s", directory, error)
        if directory_input.name not in SYSTEM_DIRECTORIES:
            yield directory_input  # It is reported as one failed input, and the others still run.
        return
    entries.sort(key=lambda entry: entry.name)

    dicom_series = list_dicom_series(directory)
    if len(dicom_series) == 1 and not any(entry.is_dir() or _has_input_suffix(entry.name) for entry in entries):
        yield directory_input
    else:
        for series_paths in dicom_series:
            yield _create_input(series_paths[0], relative_directory)

    # These directories and files contain the tiles of a slide whose index file is in this directory.
    mirax_directories = _get_stems(entries, (".mrxs",))
    vms_prefixes = _get_stems(entries, file_types.VMS_SUFFIXES)
    for entry in entries:
        lowercase_name = entry.name.lower()
        if not entry.is_dir():
            is_vms_tile = lowercase_name.endswith(".jpg") and entry.name.startswith(vms_prefixes)
            if _has_input_suffix(entry.name) and not is_vms_tile:
                yield _create_input(storage.normalize_path(entry.path), relative_directory)
            continue
        if entry.name in mirax_directories or lowercase_name.endswith(".partial"):
            continue
        if os.path.realpath(entry.path) in visited_paths:
            continue
        if file_types.is_zarr(entry.path):
            yield _create_input(storage.normalize_path(entry.path), relative_directory)
        else:
            yield from _search_directory(root, f"{relative_directory}/{entry.name}".lstrip("/"), visited_paths)


def _has_input_suffix(file_name: str) -> bool:
    return file_name.lower().endswith(file_types.INPUT_SUFFIXES)


def _get_stems(entries: Sequence[os.DirEntry[str]], suffixes: tuple[str, ...]) -> tuple[str, ...]:
    """Return the stems of the entries that have one of `suffixes`."""
    return tuple(file_types.get_slide_stem(entry.name) for entry in entries if entry.name.lower().endswith(suffixes))
