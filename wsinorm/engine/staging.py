"""Staging and publishing an output. A plain image is staged in memory, and a pyramid in its staging directory."""

import logging
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, override

from wsinorm.engine.disk_space import estimate_disk_usage, format_bytes, reserve_disk_space
from wsinorm.engine.job import SlideJob
from wsinorm.engine.output_state import Action, choose_action, get_job_output_state, is_resumable
from wsinorm.engine.prepare import PreparedOutput
from wsinorm.engine.progress import SlideProgress, count_finished_pixels
from wsinorm.engine.verification import invalidate_damaged_blocks, verify_output, verify_pyramid
from wsinorm.errors import ClusterError, LeaseHeldError, OutputError, WsinormError
from wsinorm.executors.base import Executor
from wsinorm.io import storage
from wsinorm.io.writers import formats
from wsinorm.io.writers.image import ImageSink
from wsinorm.io.writers.layout import Block
from wsinorm.io.writers.lease import Lease, hold_lease
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.sink import PyramidSink, Sink
from wsinorm.io.writers.staging_directory import (
    check_staging_directory,
    discard_staged_files,
    get_staged_metadata_path,
    load_staged_metadata,
)

logger = logging.getLogger(__name__)

MIN_SAVE_INTERVAL_SECONDS = 0.25
#: The interval between saves of the metadata is at least this many times the duration of one save.
SAVE_INTERVAL_FACTOR = 50


class StagedOutput(ABC):
    """An output that is being written, and is not yet visible as complete."""

    #: The metadata of the published output, if that is complete and belongs to the same job.
    complete_metadata: OutputMetadata | None = None
    #: The metadata of a partial or damaged output of the same job, which is resumed.
    previous_metadata: OutputMetadata | None = None
    #: `begin_writing` sets these two.
    metadata: OutputMetadata
    sink: Sink

    def __init__(self, job: SlideJob) -> None:
        self.job = job
        self._timer_start = time.monotonic()

    @abstractmethod
    def begin_writing(self, prepared: PreparedOutput) -> None:
        """Create the sink for `prepared`."""

    def list_missing_blocks(self) -> list[list[Block]]:
        """Return the blocks that remain to be written, by stage. Each stage is built from the previous one."""
        return self.metadata.layout.get_stages()

    def record_block(self, block: Block, entry: dict[str, Any]) -> None:
        """Add a written block to the metadata."""
        self.metadata.blocks[block.key] = entry

    def publish(self) -> None:
        """Make the output visible at its path, unless the input has changed or the path may no longer be written."""
        self.job.check_input_unchanged()
        # Hours may have passed since the first check, in which the user may have created a file at the output path.
        choose_action(self.job, get_job_output_state(self.job))
        self._commit_output()

    @abstractmethod
    def _commit_output(self) -> None: ...


@contextmanager
def open_staged_output(job: SlideJob, executor: Executor, progress: SlideProgress) -> Iterator[StagedOutput]:
    """Stage the output of `job`, or raise if it may not be written. A pyramid's lease is held until the block exits."""
    if not job.is_pyramid:
        yield _StagedImage(job)
        return
    check_staging_directory(job.output)
    staged = None
    try:
        with hold_lease(job.output) as lease, ExitStack() as exit_stack:
            staged = _StagedPyramid(job, lease, executor, progress, exit_stack)
            yield staged
    except LeaseHeldError:
        if staged and staged.has_begun_writing and storage.is_url(job.output):
            _mark_for_rewrite_if_corrupt(job.output, staged.metadata)
        raise


def _mark_for_rewrite_if_corrupt(output_path: str, metadata: OutputMetadata) -> None:
    """Stage metadata without blocks for an output that fails verification and has no staged metadata.

    Object stores have no fencing: a write issued after the lease expired may have corrupted `output_path`.
    """
    if _is_output_valid(output_path) or load_staged_metadata(output_path):
        return
    logger.debug("%s: marked for a rewrite after its lease was lost", output_path)
    empty_metadata = replace(metadata, blocks={}, complete=False)
    storage.write_in_place(get_staged_metadata_path(output_path), empty_metadata.to_bytes())


def _is_output_valid(output_path: str) -> bool:
    try:
        return verify_output(output_path).fault is None
    except WsinormError:
        return False


class _StagedImage(StagedOutput):
    sink: ImageSink

    def __init__(self, job: SlideJob) -> None:
        super().__init__(job)
        if not os.path.isdir(os.path.dirname(job.output)):
            raise ClusterError(
                f"{job.output}: a worker on {socket.gethostname()} cannot see this directory. Mount it there."
            )
        state = get_job_output_state(job)
        if choose_action(job, state) == Action.SKIP:
            self.complete_metadata = state.metadata

    @override
    def begin_writing(self, prepared: PreparedOutput) -> None:
        self.metadata = prepared.metadata
        self.sink = ImageSink(self.job.output, self.metadata.layout, self.metadata.encoding)

    @override
    def _commit_output(self) -> None:
        self.metadata.complete = True
        self.metadata.seconds = round(time.monotonic() - self._timer_start, 3)
        storage.write_bytes(self.job.output, self.sink.encode_with_metadata(self.metadata))


class _StagedPyramid(StagedOutput):
    sink: PyramidSink

    def __init__(
        self, job: SlideJob, lease: Lease, executor: Executor, progress: SlideProgress, exit_stack: ExitStack
    ) -> None:
        super().__init__(job)
        self.has_begun_writing = False
        self._lease = lease
        self._executor = executor
        self._progress = progress
        self._exit_stack = exit_stack
        self._next_save_time = 0.0

        state = get_job_output_state(job, executor)
        action = choose_action(job, state)
        logger.debug("%s: action %s", job.output, action)
        published = state.matching_metadata
        if published and job.options.overwrite:
            # An output of the same job equals a new one wherever its checksums match.
            progress.enter_stage("verify")
            if verify_pyramid(job.output, published, executor):
                lease.write_file(formats.get_metadata_path(job.output), published.to_bytes())
        if published and published.complete:
            self.complete_metadata = published
            staged_metadata = load_staged_metadata(job.output)
            if staged_metadata is None or is_resumable(staged_metadata, job, executor):
                discard_staged_files(lease)
        self.previous_metadata = published or state.staged_metadata
        self._is_repair = published is not None
        self._is_publish_interrupted = state.is_publish_interrupted

    @override
    def begin_writing(self, prepared: PreparedOutput) -> None:
        metadata = prepared.metadata
        self.sink = formats.create_pyramid_sink(self.job.output, metadata.layout, metadata.encoding, self._lease)
        self.metadata = metadata
        self.has_begun_writing = True
        metadata.publishing = self._is_publish_interrupted

        usage = self._executor.run_task("probe", estimate_disk_usage, prepared.renderer, prepared.masks, self.sink)
        if self.previous_metadata:
            self._verify_previous_blocks()
        self._progress.set_pixel_counts(metadata.layout.bounds.area, count_finished_pixels(metadata))
        peak_usage = usage._replace(byte_count=round(usage.byte_count * self.sink.disk_factor))
        reservation = reserve_disk_space(self.job.output, peak_usage, self._progress.get_remaining_fraction)
        self._exit_stack.enter_context(reservation)
        verb = "resuming" if self.previous_metadata else "writing"
        files = "one file" if self.sink.single_file else f"{usage.file_count:,} files"
        self._progress.log_message(f"{verb} about {format_bytes(usage.byte_count)} in {files}")

        self._save_metadata()
        finished_blocks = metadata.get_finished_blocks()
        if self._is_repair or not finished_blocks:
            discard_staged_files(self._lease, include_metadata=False)
        if self._is_repair:
            self.sink = self.sink.reopen_for_repair(finished_blocks)
        elif not finished_blocks:
            self.sink.clear_previous_output()
        self._exit_stack.callback(self._save_partial_metadata)

    @override
    def list_missing_blocks(self) -> list[list[Block]]:
        """Include the finished blocks whose downsampled pixels a missing block needs, if the sink has lost those."""
        layout = self.metadata.layout
        finished = self.metadata.blocks
        stages: list[list[Block]] = []
        required: set[Block] = set()
        for stage in reversed(layout.get_stages()):
            missing = [block for block in stage if block.key not in finished or block in required]
            required = set()
            for block in missing:
                for child in layout.get_child_blocks(block):
                    if child.key in finished and not self.sink.has_downsampled_chunk(child.last_chunk):
                        required.add(child)
            if missing:
                stages.insert(0, missing)
        return stages

    @override
    def record_block(self, block: Block, entry: dict[str, Any]) -> None:
        if block.level == 0 and block.key not in self.metadata.blocks:
            self._progress.add_pixels(self.metadata.layout.get_scanned_region(block).area)
        super().record_block(block, entry)
        if time.monotonic() >= self._next_save_time:
            self._save_metadata()

    @override
    def _commit_output(self) -> None:
        self._progress.enter_stage("publish")
        metadata = self.metadata
        file_sizes = storage.get_file_sizes(self.sink.data_directory)
        block_files: set[str] = set()
        lost_blocks = []
        for block in metadata.get_finished_blocks():
            names = self.sink.get_block_file_names(block)
            block_files.update(names)
            if sum(file_sizes.get(name, 0) for name in names) != metadata.blocks[block.key]["bytes"]:
                lost_blocks.append(block)

        metadata.invalidate_blocks(lost_blocks)
        metadata.complete = not lost_blocks
        self._save_metadata()
        if lost_blocks:
            raise OutputError(f"{self.sink.output_path}: a part of its staged data has been lost. Run the job again.")
        metadata.publishing = False
        self.sink.publish(metadata.to_bytes(), file_sizes.keys() & block_files)
        discard_staged_files(self._lease)

    def _verify_previous_blocks(self) -> None:
        self._progress.enter_stage("verify")
        previous_sink = replace(self.sink, is_published=self._is_repair)
        damaged_blocks = invalidate_damaged_blocks(previous_sink, self.metadata, self._executor)
        if not self._is_repair:
            # In a partial output, coarser blocks may have been built from the damaged ones.
            self.metadata.invalidate_blocks(damaged_blocks)

    def _save_partial_metadata(self) -> None:
        """Record the last finished blocks of an interrupted job, if the disk and the lease still allow it."""
        if not self.metadata.complete:
            with suppress(OSError, ValueError):
                self._save_metadata()

    def _save_metadata(self) -> None:
        start_time = time.monotonic()
        self.metadata.seconds += start_time - self._timer_start
        self._timer_start = start_time
        path = get_staged_metadata_path(self.job.output)
        self._lease.write_file(path, self.metadata.to_bytes(), durable=self.metadata.complete)
        duration = time.monotonic() - start_time
        self._next_save_time = start_time + max(MIN_SAVE_INTERVAL_SECONDS, SAVE_INTERVAL_FACTOR * duration)
