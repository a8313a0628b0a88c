"""The options of a run that do not concern stains."""

from dataclasses import dataclass

from wsinorm.errors import InvalidArgumentError, Parameter, UsageError
from wsinorm.executors.options import ExecutorOptions
from wsinorm.io import storage
from wsinorm.io.readers.slide import PLAUSIBLE_MPP
from wsinorm.io.writers.formats import FORMAT_BY_SUFFIX, TIFF_FORMATS
from wsinorm.io.writers.sink import Encoding

#: By format. A pyramid stays near its source's file size, while a small image can afford a higher quality.
DEFAULT_JPEG_QUALITY = dict.fromkeys(TIFF_FORMATS, 85) | {"jpg": 95}
MAX_CHUNK_SIZE = 4096
MAX_OUTPUT_MPP = 1000
MAX_WORKERS = 1024


@dataclass(frozen=True, kw_only=True)
class Options(ExecutorOptions):
    """Validated options. Each field is the command-line option of the same name, unless it says otherwise."""

    # Reading
    mpp: float | None = None
    source_mpp: float | None = None
    icc: bool = False
    scene: int | None = None
    # Writing
    format: str | None = None
    ngff: str = "0.4"
    lossless: bool = False
    quality: int | None = None
    chunk_size: int | None = None
    clear_glass: bool = False
    overwrite: bool = False
    # Cohorts
    manifest: storage.PathOrUrl | None = None
    profiles: storage.PathOrUrl | None = None
    keep_folders: bool = False
    pooled: bool = False
    part: tuple[int, int] = (1, 1)
    progress: bool = False
    #: The files that the transform was created from, such as the reference and the model. No output may replace them.
    protected_paths: tuple[storage.PathOrUrl, ...] = ()

    def __post_init__(self) -> None:
        self._validate_values()
        self._validate_combinations()

    def get_encoding(self, format: str) -> Encoding:
        """Return the encoding of an output in `format`, before any per-slide choice of JPEG settings."""
        if self.lossless and format == "jpg":
            raise InvalidArgumentError(
                t"a JPEG file cannot be lossless. Write PNG, or omit {Parameter('lossless', True)}."
            )
        quality = None
        if format in DEFAULT_JPEG_QUALITY and not self.lossless:
            quality = self.quality or DEFAULT_JPEG_QUALITY[format]
        ngff = self.ngff if format == "zarr" else None
        return Encoding(format, ngff, quality, lossless_codec="lzw" if format in TIFF_FORMATS else None)

    def _validate_values(self) -> None:
        min_mpp, max_mpp = PLAUSIBLE_MPP
        if self.mpp is not None and not min_mpp <= self.mpp <= MAX_OUTPUT_MPP:
            raise _create_value_error("mpp", self.mpp, f"micrometers per pixel, from {min_mpp} to {MAX_OUTPUT_MPP}")
        if self.source_mpp is not None and not min_mpp <= self.source_mpp <= max_mpp:
            raise _create_value_error("source_mpp", self.source_mpp, f"micrometers per pixel, up to {max_mpp:g}")
        if self.format not in (None, *FORMAT_BY_SUFFIX.values()):
            raise _create_value_error("format", self.format, "zarr, svs, tiff, ome.tiff, png, jpg or webp")
        if self.ngff not in ("0.4", "0.5"):
            raise _create_value_error("ngff", self.ngff, "'0.4' or '0.5'")
        if self.quality is not None and not 1 <= self.quality <= 100:
            raise _create_value_error("quality", self.quality, "1 to 100")
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise _create_value_error("workers", self.workers, f"1 to {MAX_WORKERS}")
        if self.chunk_size is not None and self.chunk_size not in range(16, MAX_CHUNK_SIZE + 1, 16):
            raise _create_value_error("chunk_size", self.chunk_size, f"a multiple of 16, up to {MAX_CHUNK_SIZE}")
        if self.scene is not None and self.scene < 1:
            raise _create_value_error("scene", self.scene, "a number from 1")
        shard_number, shard_count = self.part
        if not 1 <= shard_number <= shard_count:
            raise UsageError(
                t"{Parameter('part')} cannot be {shard_number}/{shard_count}. Give I/N, with I from 1 to N."
            )

    def _validate_combinations(self) -> None:
        if any(self.tls) and not self.scheduler:
            raise UsageError(t"TLS files apply only to a {Parameter('scheduler')}. Specify one, or omit them.")
        if self.scheduler and (self.workers or self.dashboard):
            raise UsageError(
                t"a {Parameter('scheduler')} has its own workers and dashboard. "
                t"Omit {Parameter('workers')} and {Parameter('dashboard')}."
            )
        if self.lossless and self.quality:
            raise UsageError(
                t"{Parameter('quality')} applies to JPEG, which {Parameter('lossless', True)} disables. "
                t"Give one of them."
            )


def list_paths(*values: object) -> tuple[storage.PathOrUrl, ...]:
    """Return the paths and URLs among `values` and within those that are lists, for `Options.protected_paths`."""
    paths: list[storage.PathOrUrl] = []
    for value in values:
        members = value if isinstance(value, list | tuple) else [value]
        paths += filter(storage.is_path_or_url, members)
    return tuple(paths)


def _create_value_error(name: str, value: object, expected: str) -> UsageError:
    return UsageError(t"{Parameter(name)} cannot be {value!r}. Give {expected}.")
