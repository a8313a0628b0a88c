"""The metadata that is stored with every output. Resuming, `info`, `verify` and `report` need nothing else."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from wsinorm._utils.geometry import Size
from wsinorm.errors import DamagedFileError, Parameter, prefix_errors
from wsinorm.io import schema, storage
from wsinorm.io.identity import InputIdentity
from wsinorm.io.writers.layout import BLOCK_LEVELS, MAX_LEVEL_COUNT, Block, Layout
from wsinorm.io.writers.overwrite_policy import create_signature_check
from wsinorm.io.writers.registry import OUTPUT_FORMATS
from wsinorm.io.writers.sink import Encoding
from wsinorm.version import __version__

#: The `OwnershipCheck` for a metadata file.
find_unowned_metadata = create_signature_check(b'{"format": "wsinorm-record"')


@dataclass
class OutputMetadata:
    """The job, layout and progress of one output. The field names are stored JSON keys."""

    #: Everything that determines the pixels: the input's identity, the settings, and digests of the given profiles.
    job: dict[str, Any]
    encoding: Encoding
    layout: Layout
    #: The serialized profiles of the source and the reference.
    source: dict[str, Any] | None = None
    reference: dict[str, Any] | None = None
    #: The effect of that pair of profiles: gains, clipping and flags.
    diagnosis: dict[str, Any] = field(default_factory=dict)
    #: Base64 JPEG images of the source: "overview", and "crops", each with a "region" of the output and an "image".
    previews: dict[str, Any] = field(default_factory=dict)
    #: For each finished block, by key: its "checksum", the size of its files in "bytes", and the job's "counts".
    blocks: dict[str, dict[str, Any]] = field(default_factory=dict)
    complete: bool = False
    seconds: float = 0.0
    written_by: str = __version__
    #: In staged metadata: a previous attempt began to publish, so this job may replace an output without metadata.
    publishing: bool = False

    @property
    def input_name(self) -> str | None:
        """The input's file name. It can identify a patient, so a renamed output does not store it."""
        return self.job["input"].get("name")

    @property
    def input_identity(self) -> InputIdentity | None:
        """The input's identity, or None for an output of version 0.2.0 or earlier."""
        identity = self.job["input"].get("identity")
        return msgspec.convert(identity, InputIdentity) if identity else None

    @property
    def input_label(self) -> str:
        """The input's file name if it is stored, and otherwise its digest."""
        identity = self.input_identity
        return self.input_name or (f"digest {identity.digest}" if identity else "unknown")

    @property
    def flags(self) -> list[str]:
        """The names of the QC flags that apply to the output."""
        return list(self.diagnosis.get("flags", ()))

    @property
    def is_recognized(self) -> bool:
        """Whether stains="auto" has selected the stain set in the job's settings."""
        return bool(self.job.get("recognized"))

    @property
    def is_current(self) -> bool:
        """Whether this release would compute the same pixels for the job. Patch releases do not change pixels."""
        return self.written_by.split(".")[:2] == __version__.split(".")[:2]

    @property
    def total_counts(self) -> dict[str, int]:
        """The job's counts, summed over all blocks."""
        totals: Counter[str] = Counter()
        for block in self.blocks.values():
            totals.update(block["counts"])
        return dict(totals)

    def get_finished_blocks(self) -> list[Block]:
        """Return the blocks that have been written, in stage order."""
        return [block for stage in self.layout.get_stages() for block in stage if block.key in self.blocks]

    def invalidate_blocks(self, blocks: Iterable[Block]) -> None:
        """Mark `blocks` as unfinished, with their ancestors, which may have been built from the damaged data."""
        for block in blocks:
            for level_offset in range(0, self.layout.level_count - block.level, BLOCK_LEVELS):
                ancestor = Block(block.level + level_offset, block.row >> level_offset, block.column >> level_offset)
                self.blocks.pop(ancestor.key, None)

    def to_bytes(self) -> bytes:
        """Serialize the metadata as JSON."""
        return json.dumps(schema.create_header("record") | msgspec.to_builtins(self)).encode()

    @staticmethod
    def from_bytes(data: bytes, path: str) -> OutputMetadata:
        """Parse, migrate and validate JSON. Raise `DamagedFileError`, which names `path`, if it is invalid."""
        with prefix_errors(path):
            try:
                document = schema.parse_json(data)
                metadata = schema.read_document("record", document, OutputMetadata, _MIGRATIONS)
                msgspec.convert(document, _DocumentSchema)
                if metadata.encoding.format not in OUTPUT_FORMATS:
                    raise msgspec.ValidationError(f"unknown output format {metadata.encoding.format!r}")
            except msgspec.ValidationError as error:
                raise DamagedFileError(
                    t"this record is damaged. Make the output again, with {Parameter('overwrite', True)}."
                ) from error
        return metadata

    @staticmethod
    def load(path: str) -> OutputMetadata | None:
        """Read a metadata file. Return None if it does not exist."""
        try:
            return OutputMetadata.from_bytes(storage.read_bytes(path), path)
        except FileNotFoundError, NotADirectoryError:
            return None


class _InputSchema(TypedDict, total=False):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    identity: InputIdentity
    has_secret_url: bool


class _JobSchema(TypedDict):
    task: str
    input: _InputSchema
    settings: dict[str, Any]


class _BlockSchema(TypedDict):
    checksum: int | str
    counts: dict[str, int]
    bytes: NotRequired[int]


class _CropSchema(TypedDict):
    region: tuple[int, int, int, int]
    image: str


class _PreviewsSchema(TypedDict, total=False):
    overview: str
    crops: list[_CropSchema]


class _DiagnosisSchema(TypedDict, total=False):
    flags: list[str]


class _ProfileSchema(TypedDict):
    method: str
    stain_names: list[str]
    stains: list[list[float]]
    white: list[float]


class _DocumentSchema(TypedDict):
    """The required content of the fields that `OutputMetadata` keeps as plain dictionaries."""

    format: Literal["wsinorm-record"]
    job: _JobSchema
    source: _ProfileSchema | None
    reference: _ProfileSchema | None
    blocks: dict[str, _BlockSchema]
    previews: _PreviewsSchema
    diagnosis: _DiagnosisSchema


class _Version1Layout(msgspec.Struct):
    size: Size
    chunk_side: int


class _Version1Document(msgspec.Struct):
    layout: _Version1Layout
    encoding: dict[str, Any]


def _migrate_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Add the list of levels. Version 1 stored only the size, and halved it for each level, rounding up."""
    parsed = msgspec.convert(document, _Version1Document)
    levels = [(0, parsed.layout.size)]
    if parsed.encoding.get("format") in ("zarr", "tiff"):
        for level in range(1, MAX_LEVEL_COUNT):
            _, previous_size = levels[-1]
            if max(previous_size) <= parsed.layout.chunk_side:
                break
            levels.append((level, parsed.layout.size.downsample(2**level)))
    return document | {"layout": document["layout"] | {"levels": levels}}


#: Version 2 needs no migration: version 3 replaced the input's fingerprint with its identity, and both are read.
_MIGRATIONS = {1: _migrate_version_1}
