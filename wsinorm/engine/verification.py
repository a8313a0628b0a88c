"""Verifying an output against the checksums that were recorded while it was written."""

from contextlib import closing
from typing import NamedTuple

from wsinorm.engine.output_state import OutputState, OutputStatus
from wsinorm.engine.summary import SummaryIndex
from wsinorm.errors import DamagedFileError, InputNotFoundError, Message, OverwriteError, Parameter, ReadError
from wsinorm.executors.base import Executor, ThreadExecutor
from wsinorm.io import storage
from wsinorm.io.writers import formats
from wsinorm.io.writers.image import is_image_intact
from wsinorm.io.writers.layout import Block
from wsinorm.io.writers.lease import hold_lease
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.sink import PyramidSink, compute_chunk_checksum
from wsinorm.io.writers.staging_directory import check_staging_directory


class Verdict(NamedTuple):
    """The result of verifying one output.

    `fault` is None for a valid output, and otherwise a one-line message. `damaged` has the keys of the blocks that
    must be written again.
    """

    output: str
    fault: str | None = None
    damaged: tuple[str, ...] = ()


def verify_output(output: storage.PathOrUrl, workers: int | None = None, index: SummaryIndex | None = None) -> Verdict:
    """Check every chunk, and remove damaged blocks from the metadata, so that a rerun rewrites only those.

    Calls for many outputs can share an `index`, so that each summary is parsed once.
    """
    path = storage.normalize_path(output)
    index = index or SummaryIndex()
    state = index.get_state(path)
    if state.metadata is None:
        return Verdict(path, describe_unpublished(path, state))
    verdict = _verify_content(path, state.metadata, workers, index)
    # An output of an earlier version is not invalid merely because this version would give other colors.
    if state.status == OutputStatus.OUTDATED and state.metadata.is_current:
        index.refresh_row(path)
        return verdict._replace(fault=Message(t"it is outdated: {state.remedy}"))
    return verdict


def describe_unpublished(path: str, state: OutputState) -> str:
    """Return why an output has no metadata. Raise if the output is absent, or if its metadata is unreadable."""
    if state.status == OutputStatus.DAMAGED:
        raise DamagedFileError(state.reason)
    if state.status == OutputStatus.ABSENT:
        raise InputNotFoundError(f"{path}: there is no such output. Check the path.")
    if state.staged_metadata:
        finished_count = len(state.staged_metadata.blocks)
        block_count = len(_list_blocks(state.staged_metadata))
        return f"it is unfinished ({finished_count} of {block_count} blocks). Run the job again."
    if state.status == OutputStatus.PARTIAL:
        return "it is unfinished. Run the job again."
    return "it has no output metadata: it is unfinished, damaged, or not written by wsinorm."


def verify_pyramid(path: str, metadata: OutputMetadata, executor: Executor) -> str | None:
    """Return what is wrong with a published pyramid, or None. Update `metadata.blocks` and `metadata.complete`."""
    sink = formats.create_pyramid_sink(path, metadata.layout, metadata.encoding)
    invalidate_damaged_blocks(sink, metadata, executor)
    message = sink.find_metadata_error()
    missing_blocks = _list_missing_blocks(metadata)
    if missing_blocks:
        first_block = missing_blocks[0]
        region = metadata.layout.get_scanned_region(first_block)
        message = (
            f"{len(missing_blocks)} of {len(_list_blocks(metadata))} blocks are damaged or missing, "
            f"the first from ({region.x}, {region.y}) at level {first_block.level}"
        )
    metadata.complete = message is None
    return message


def invalidate_damaged_blocks(sink: PyramidSink, metadata: OutputMetadata, executor: Executor) -> list[Block]:
    """Remove from `metadata` the blocks whose stored bytes do not match their checksums, and return them."""
    checksums = executor.map_unordered("verify", _compute_stored_checksum, (sink,), metadata.get_finished_blocks())
    damaged_blocks = [block for block, checksum in checksums if checksum != metadata.blocks[block.key]["checksum"]]
    for block in damaged_blocks:
        del metadata.blocks[block.key]
    return damaged_blocks


def _verify_content(path: str, metadata: OutputMetadata, workers: int | None, index: SummaryIndex) -> Verdict:
    overwrite = Parameter("overwrite", True)
    if metadata.encoding.format not in formats.PYRAMID_FORMATS:
        if is_image_intact(path, metadata):
            return Verdict(path)
        return Verdict(path, Message(t"its pixels are damaged. Run the job again with {overwrite}."))

    original_bytes = metadata.to_bytes()
    with closing(ThreadExecutor(workers)) as executor:
        message = verify_pyramid(path, metadata, executor)
    if message is None:
        return Verdict(path)

    try:
        _mark_for_repair(path, metadata, original_bytes)
        index.refresh_row(path)
    except OSError, OverwriteError:
        remedy = Message(t"It could not be marked for repair here; run the job again with {overwrite}.")
    else:
        remedy = Message("Run the job again to rewrite only what is damaged.")
    damaged_keys = tuple(block.key for block in _list_missing_blocks(metadata))
    return Verdict(path, Message(t"{message}. {remedy}"), damaged_keys)


def _mark_for_repair(path: str, metadata: OutputMetadata, original_bytes: bytes) -> None:
    """Store `metadata`, unless another run has changed the output since `original_bytes` were loaded."""
    check_staging_directory(path)
    with hold_lease(path) as lease:
        current = formats.load_output_metadata(path)
        if current and current.to_bytes() == original_bytes:
            lease.write_file(formats.get_metadata_path(path), metadata.to_bytes())


def _list_blocks(metadata: OutputMetadata) -> list[Block]:
    return [block for stage in metadata.layout.get_stages() for block in stage]


def _list_missing_blocks(metadata: OutputMetadata) -> list[Block]:
    return [block for block in _list_blocks(metadata) if block.key not in metadata.blocks]


def _compute_stored_checksum(sink: PyramidSink, block: Block) -> str | None:
    """Return the checksum of a block's stored chunks, or None if the container is corrupt."""
    checksum = 0
    try:
        for chunk, data in sink.read_block(block):
            checksum ^= compute_chunk_checksum(chunk, data)
    except ReadError:
        raise  # A failed request says nothing about the stored block.
    except ValueError, IndexError:
        return None
    return f"{checksum:016x}"
