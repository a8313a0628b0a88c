"""The files that make up one slide: a Zarr directory, a MIRAX or Hamamatsu index with its data, or a DICOM series."""

import logging
import os
import re
import struct
from collections.abc import Iterable

from wsinorm.io import file_types, storage

logger = logging.getLogger(__name__)

MAX_VMS_INDEX_BYTES = 1 << 16
#: DICOM annotations, segmentations, reports, presentation states and key object lists, which are stored with slides.
NON_SLIDE_MODALITIES = ("ANN", "SEG", "SR", "PR", "KO", "DOC")


def list_slide_files(path: str) -> list[str]:
    """Return the paths of all files of the local slide at `path`."""
    if os.path.isdir(path):
        return _list_files_recursively(path)
    if path.lower().endswith(".mrxs"):
        data_directory = path[: -len(".mrxs")]
        return [path, *_list_files_recursively(data_directory)]
    if path.lower().endswith(file_types.VMS_SUFFIXES):
        return [path, *_find_vms_data_files(path)]
    if file_types.is_dicom(path):
        return list_series_files(path)
    return [path]


def get_slide_byte_count(path: str) -> int:
    """Return the total size of a slide's files. It is 0 for a Zarr on a web server, which cannot be listed."""
    if not storage.is_url(path):
        return sum(os.path.getsize(file_path) for file_path in list_slide_files(path))
    if not file_types.is_zarr(path):
        return storage.get_file_info(path).size or 0
    if storage.is_http_url(path):
        return 0
    return sum(storage.get_file_sizes(path).values())


def _list_files_recursively(directory: str) -> list[str]:
    paths = []
    for parent, _, file_names in os.walk(directory):
        paths += [os.path.join(parent, file_name) for file_name in file_names]
    return sorted(paths)


def _find_vms_data_files(index_path: str) -> list[str]:
    """Return the images that a Hamamatsu index file names in lines such as `ImageFile(1,0)=a(1,0).jpg`."""
    content = storage.read_bytes(index_path, 0, MAX_VMS_INDEX_BYTES)
    values = re.findall(rb"(?m)^[^=\r\n]+=([^\r\n]+)", content)
    paths = {f"{os.path.dirname(index_path)}/{os.fsdecode(value.strip())}" for value in values}
    return sorted(filter(os.path.isfile, paths))


def list_series_files(path: str) -> list[str]:
    """Return the DICOM files that share their directory and their series with the file at `path`."""
    for series_paths in list_dicom_series(os.path.dirname(path)):
        if path in series_paths:
            return series_paths
    return [path]


def list_dicom_series(directory: str) -> list[list[str]]:
    """Return the sorted file paths of each DICOM series in `directory`."""
    paths = _list_dicom_files(directory)
    if not paths:  # This avoids importing pydicom.
        return []
    return _group_by_series(paths)


def _list_dicom_files(directory: str) -> list[str]:
    paths = []
    for entry in os.scandir(directory):
        if entry.is_file() and file_types.is_dicom_candidate(entry.name) and file_types.is_dicom(entry.path):
            paths.append(storage.normalize_path(entry.path))
    return sorted(paths)


def _group_by_series(paths: Iterable[str]) -> list[list[str]]:
    """Group `paths` by SeriesInstanceUID. A file with an unreadable header is its own group, so it fails alone."""
    import pydicom

    parse_errors = (pydicom.errors.InvalidDicomError, AttributeError, OSError, EOFError, ValueError, struct.error)
    paths_by_series: dict[str, list[str]] = {}
    for path in paths:
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID", "Modality"])
            if header.get("Modality") in NON_SLIDE_MODALITIES:
                continue
            series_id = str(header.SeriesInstanceUID)
        except parse_errors as error:
            logger.debug("cannot read the DICOM header of %s: %s", path, error)
            series_id = path
        paths_by_series.setdefault(series_id, []).append(path)
    return list(paths_by_series.values())
