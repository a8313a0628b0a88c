"""The registry of output formats.

To add a pyramid format, write a module with its `PyramidSink`, and add an entry with a loader to `OUTPUT_FORMATS`.
A loader imports that module only when the format is used, which keeps start-up fast.
"""

from collections.abc import Callable
from dataclasses import dataclass

from wsinorm.io.writers.sink import Encoding, PyramidSink


@dataclass(frozen=True)
class OutputFormat:
    """The file name suffixes of a format, and its sink."""

    suffixes: tuple[str, ...]
    #: None for a plain image, which `ImageSink` writes.
    load_pyramid_sink: Callable[[Encoding], type[PyramidSink]] | None = None
    #: Whether an output is one pyramidal TIFF file, with its metadata in a sidecar file.
    is_pyramidal_tiff: bool = False


def _load_zarr_sink(encoding: Encoding) -> type[PyramidSink]:
    from wsinorm.io.writers.zarr import ShardedZarrSink, ZarrSink

    return ShardedZarrSink if encoding.ngff == "0.5" else ZarrSink


def _load_svs_sink(encoding: Encoding) -> type[PyramidSink]:
    from wsinorm.io.writers.svs import SvsSink

    return SvsSink


def _load_ome_tiff_sink(encoding: Encoding) -> type[PyramidSink]:
    from wsinorm.io.writers.ome_tiff import OmeTiffSink

    return OmeTiffSink


def _load_tiff_sink(encoding: Encoding) -> type[PyramidSink]:
    from wsinorm.io.writers.tiff import TiffSink

    return TiffSink


#: A path has the first format whose suffix matches, so "ome.tiff" must precede "tiff".
OUTPUT_FORMATS = {
    "zarr": OutputFormat((".zarr",), _load_zarr_sink),
    "svs": OutputFormat((".svs",), _load_svs_sink, is_pyramidal_tiff=True),
    "ome.tiff": OutputFormat((".ome.tiff", ".ome.tif"), _load_ome_tiff_sink, is_pyramidal_tiff=True),
    "tiff": OutputFormat((".tiff", ".tif"), _load_tiff_sink, is_pyramidal_tiff=True),
    "png": OutputFormat((".png",)),
    "jpg": OutputFormat((".jpg", ".jpeg")),
    "webp": OutputFormat((".webp",)),
    "plain-tiff": OutputFormat(()),  # Planning selects it for an input that is a plain TIFF image.
}
