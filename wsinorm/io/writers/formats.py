"""Operations on outputs of any format: creating a sink, finding outputs, and reading their metadata."""

import os
from collections.abc import Iterable
from contextlib import suppress

from wsinorm.errors import InputNotFoundError, InvalidArgumentError, WsinormError
from wsinorm.io import storage
from wsinorm.io.urls import Url
from wsinorm.io.writers.image import ImageSink, is_image_edited, read_embedded_metadata
from wsinorm.io.writers.layout import MAX_LEVEL_COUNT, Layout
from wsinorm.io.writers.lease import STAGING_SUFFIX, Lease, get_staging_directory
from wsinorm.io.writers.metadata import OutputMetadata, find_unowned_metadata
from wsinorm.io.writers.registry import OUTPUT_FORMATS
from wsinorm.io.writers.sink import SIDECAR_SUFFIX, ZARR_METADATA_SUFFIX, Encoding, PyramidSink, Sink
from wsinorm.io.writers.staging_directory import get_staged_metadata_path

PYRAMID_FORMATS = tuple(name for name, entry in OUTPUT_FORMATS.items() if entry.load_pyramid_sink)
TIFF_FORMATS = tuple(name for name, entry in OUTPUT_FORMATS.items() if entry.is_pyramidal_tiff)
FORMAT_BY_SUFFIX = {suffix: name for name, entry in OUTPUT_FORMATS.items() for suffix in entry.suffixes}


def infer_format(path: str) -> str | None:
    """Return the output format that the suffix of `path` selects, or None if it selects none."""
    lowercase_path = path.lower()
    for suffix, format_name in FORMAT_BY_SUFFIX.items():
        if lowercase_path.endswith(suffix):
            return format_name
    return None


def create_sink(output_path: str, layout: Layout, encoding: Encoding) -> Sink:
    """Return a sink of any format, for operations that need no lease."""
    if encoding.format in PYRAMID_FORMATS:
        return create_pyramid_sink(output_path, layout, encoding)
    return ImageSink(output_path, layout, encoding)


def create_pyramid_sink(
    output_path: str, layout: Layout, encoding: Encoding, lease: Lease | None = None
) -> PyramidSink:
    """Return a sink that stages a new output under `lease`, or that reads the published output if `lease` is None."""
    load_sink_class = OUTPUT_FORMATS[encoding.format].load_pyramid_sink
    if load_sink_class is None:
        raise InvalidArgumentError(f"expected a pyramid format ({', '.join(PYRAMID_FORMATS)}), got {encoding.format}.")
    sink_class = load_sink_class(encoding)
    return sink_class(output_path, layout, encoding, is_published=lease is None, lease=lease)


def list_output_paths(output_path: str, format_name: str) -> list[str]:
    """Return every path that writing this output may replace, starting with `output_path`."""
    paths = [output_path]
    if format_name in TIFF_FORMATS:
        paths.append(output_path + SIDECAR_SUFFIX)
    if format_name in PYRAMID_FORMATS:
        paths.append(get_staging_directory(output_path))
    return paths


def get_metadata_path(output_path: str) -> str:
    """Return the path of a published pyramid's metadata file."""
    return output_path + (ZARR_METADATA_SUFFIX if _is_directory(output_path) else SIDECAR_SUFFIX)


def load_output_metadata(output_path: str) -> OutputMetadata | None:
    """Return the metadata of the published output at `output_path`, or None if there is no such output."""
    if _is_directory(output_path):
        return OutputMetadata.load(output_path + ZARR_METADATA_SUFFIX)
    if not storage.exists(output_path):
        return None
    if isinstance(output_path, Url) and output_path.query:
        return None  # A signature or a version ID applies to one file, and not to its sidecar.

    sidecar_path = output_path + SIDECAR_SUFFIX
    format_name = infer_format(output_path)
    if storage.is_url(output_path) or format_name == "svs":
        # Most of these are source slides, so look for the sidecar before opening the file.
        is_output = format_name in TIFF_FORMATS and storage.exists(sidecar_path) and _is_owned_tiff(output_path)
        return OutputMetadata.load(sidecar_path) if is_output else None
    if _is_owned_tiff(output_path):
        return OutputMetadata.load(sidecar_path)
    return read_embedded_metadata(output_path)


def is_output_started(output_path: str) -> bool:
    """Return whether `output_path` exists, or has staged metadata."""
    return storage.exists(output_path) or storage.exists(get_staged_metadata_path(output_path))


def find_unowned_path(output_path: str) -> str | None:
    """Return a path at or under `output_path` that wsinorm did not write. This is the `OwnershipCheck` for outputs."""
    metadata = None
    with suppress(WsinormError):
        metadata = load_output_metadata(output_path)

    if storage.is_file(output_path):
        if _is_owned_tiff(output_path):
            return None
        is_owned_image = metadata is not None and not is_image_edited(output_path, metadata)
        return None if is_owned_image else output_path

    if infer_format(output_path) != "zarr":
        return output_path
    if not _has_ownership_marker(output_path) and storage.list_directory(output_path):
        return output_path

    from wsinorm.io.writers.zarr import find_user_addition

    level_count = metadata.layout.level_count if metadata else MAX_LEVEL_COUNT
    return find_user_addition(output_path, level_count)


def _has_ownership_marker(zarr_path: str) -> bool:
    """Return whether a Zarr directory has wsinorm's metadata file or wsinorm's group."""
    metadata_paths = [zarr_path + ZARR_METADATA_SUFFIX]
    if storage.is_url(zarr_path):
        # In an object store, an unfinished output is already at its final path.
        metadata_paths.append(get_staged_metadata_path(zarr_path))
    if any(storage.exists(path) and not find_unowned_metadata(path) for path in metadata_paths):
        return True
    group_files = storage.list_directory(f"{zarr_path}/wsinorm")
    return ".zgroup" in group_files or "zarr.json" in group_files


def _is_directory(output_path: str) -> bool:
    if storage.is_url(output_path):
        return infer_format(output_path) == "zarr"
    return os.path.isdir(output_path)


def _is_owned_tiff(path: str) -> bool:
    if infer_format(path) not in TIFF_FORMATS:
        return False

    from wsinorm.io.writers.tiff import is_wsinorm_tiff

    return is_wsinorm_tiff(path)


def find_outputs(directory: str) -> list[str]:
    """Return the paths in `directory` that are named like outputs, finished or not, except a scanner's SVS files."""
    names = {
        name.removesuffix(STAGING_SUFFIX) for name in storage.list_directory(directory) if not name.startswith(".")
    }
    paths = [f"{directory}/{name}" for name in sorted(names) if infer_format(name)]
    return [path for path in paths if not _is_scanner_svs(path)]


def _is_scanner_svs(path: str) -> bool:
    if infer_format(path) != "svs":
        return False
    if storage.exists(path + SIDECAR_SUFFIX) or storage.exists(get_staging_directory(path)):
        return False
    return not _is_owned_tiff(path)


def expand_output_paths(paths: Iterable[storage.PathOrUrl]) -> list[str]:
    """Return `paths` with each cohort directory replaced by the outputs in it and in its subdirectories."""
    output_paths = []
    for path in map(storage.normalize_path, paths):
        if infer_format(path):
            output_paths.append(path)
            continue
        cohort_outputs = _find_outputs_recursively(path)
        if not cohort_outputs:
            raise InputNotFoundError(f"{path}: there is no output here. Pass an output, or a directory of outputs.")
        output_paths += cohort_outputs
    return output_paths


def _find_outputs_recursively(root: str) -> list[str]:
    """Search `root` and, if it is local, its subdirectories that are neither outputs nor staging directories."""
    output_paths = find_outputs(root)
    if storage.is_url(root):
        return output_paths
    for directory, subdirectories, _ in os.walk(root):
        subdirectories[:] = sorted(
            name for name in subdirectories if not infer_format(name.removesuffix(STAGING_SUFFIX))
        )
        if directory != root:
            output_paths += find_outputs(directory)
    return output_paths
