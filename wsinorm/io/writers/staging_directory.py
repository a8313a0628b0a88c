"""The staging directory, OUT.partial: which files in it are wsinorm's, and their deletion."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

from wsinorm.errors import WsinormError
from wsinorm.io import storage
from wsinorm.io.writers.lease import (
    LEASE_NAME_PATTERN,
    LEASE_SIGNATURE,
    RUN_DIRECTORY_PATTERN,
    Lease,
    get_staging_directory,
)
from wsinorm.io.writers.metadata import OutputMetadata, find_unowned_metadata
from wsinorm.io.writers.overwrite_policy import check_overwrite, create_signature_check
from wsinorm.io.writers.sink import STAGED_FILE_PATTERN

logger = logging.getLogger(__name__)

_METADATA_FILE_NAME = "record.json"
_DELETE_THREAD_COUNT = 32
#: "data" holds the output that is being built, and "old" the output that it has replaced.
_DATA_FILE = re.compile(rf"(data|old)/({STAGED_FILE_PATTERN})|{storage.TEMPORARY_NAME_PATTERN}")
_RUN_FILE = re.compile(rf"({RUN_DIRECTORY_PATTERN}/)+({_DATA_FILE.pattern}|heartbeat)|{storage.TEMPORARY_NAME_PATTERN}")

_find_unowned_lease = create_signature_check(LEASE_SIGNATURE)


def get_staged_metadata_path(output_path: str) -> str:
    """Return the path of an unfinished output's metadata file."""
    return storage.join_path(get_staging_directory(output_path), _METADATA_FILE_NAME)


def load_staged_metadata(output_path: str) -> OutputMetadata | None:
    """Return an unfinished output's metadata. If it is missing or invalid, return None: no block can be reused."""
    try:
        return OutputMetadata.load(get_staged_metadata_path(output_path))
    except WsinormError as error:
        logger.debug("ignoring staged metadata: %s", error)
        return None


def check_staging_directory(output_path: str) -> None:
    """Raise `OverwriteError` if the output's staging directory holds a file that wsinorm did not write."""
    check_overwrite(get_staging_directory(output_path), overwrite=True, ownership_check=_find_unowned_staging_path)


def _find_unowned_staging_path(staging_directory: str) -> str | None:
    if storage.is_file(staging_directory):
        return staging_directory
    names = storage.get_file_sizes(staging_directory).keys()
    has_metadata = _METADATA_FILE_NAME in names
    for name in names:
        path = f"{staging_directory}/{name}"
        if name == _METADATA_FILE_NAME:
            is_unowned = find_unowned_metadata(path) is not None
        elif re.fullmatch(LEASE_NAME_PATTERN, name):
            is_unowned = _find_unowned_lease(path) is not None
        else:
            is_unowned = not _is_staged_file(name, has_metadata)
        if is_unowned:
            return path
    return None


def _is_staged_file(name: str, has_metadata: bool) -> bool:
    """Return whether wsinorm stages files at `name`, a path relative to the staging directory."""
    if _RUN_FILE.fullmatch(name):
        return True
    # Version 0.1.0 had no run directories, so only the metadata file shows that its files are wsinorm's.
    return has_metadata and _DATA_FILE.fullmatch(name) is not None


def discard_staged_files(lease: Lease, include_metadata: bool = True) -> None:
    """Delete the staged data, any output that it has replaced and, with `include_metadata`, the staged metadata."""
    staging_directory = get_staging_directory(lease.output)
    names = storage.get_file_sizes(staging_directory).keys()
    lease.check_held()
    has_metadata = _METADATA_FILE_NAME in names
    paths = [f"{staging_directory}/{name}" for name in names if _is_staged_file(name, has_metadata)]
    paths = [path for path in paths if path != lease.heartbeat_path]
    logger.debug("deleting %d staged files in %s", len(paths), staging_directory)

    if storage.is_url(staging_directory):
        with ThreadPoolExecutor(_DELETE_THREAD_COUNT) as pool:
            list(pool.map(lease.remove_file, paths))
    else:
        for path in paths:
            lease.remove_file(path)
    for parent in (staging_directory, lease.run_directory):
        for name in ("data", "old"):
            storage.remove_empty_directories(f"{parent}/{name}")
    if include_metadata:
        lease.remove_file(get_staged_metadata_path(lease.output))
