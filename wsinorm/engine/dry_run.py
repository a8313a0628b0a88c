"""The dry run: each slide is planned and fitted as in a real run, and a few chunks are encoded in memory."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.engine.cohort import plan_cohort
from wsinorm.engine.disk_space import DiskUsage, check_output_fits, format_bytes, probe_output
from wsinorm.engine.job import SlideJob
from wsinorm.engine.options import Options
from wsinorm.engine.output_metadata import parse_stain_set
from wsinorm.engine.output_state import Action, choose_action, get_job_output_state
from wsinorm.engine.planning import RowTransformFactory
from wsinorm.engine.prepare import OutputRenderer
from wsinorm.engine.progress import count_finished_pixels
from wsinorm.engine.result import create_failed_outcome
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import to_cli_text
from wsinorm.executors.base import count_available_cores
from wsinorm.io import storage
from wsinorm.io.slide_files import get_slide_byte_count
from wsinorm.io.writers.layout import Chunk
from wsinorm.io.writers.sink import PyramidSink, Sink
from wsinorm.io.writers.staging_directory import check_staging_directory
from wsinorm.sampling.regions import sample_stratified

TIMED_CHUNK_COUNT = 8
#: Downsampling, storing and publishing multiply the time for rendering and encoding by about this factor.
OVERHEAD_FACTOR = 1.4


class DryRunResult(NamedTuple):
    """What a run would do with one slide.

    `action` is "write", "replace", "resume", "skip" or "refuse", the last with a `cause`. `bytes_written` is an
    estimate, and `core_seconds` is the estimated time on one core.
    """

    input: str
    output: str
    action: str
    cause: str | None = None
    bytes_read: int = 0
    bytes_written: int = 0
    core_seconds: float = 0.0
    #: As in `Outcome`.
    stain_set: str | None = None

    def __str__(self) -> str:
        if self.cause:
            description = to_cli_text(self.cause)
        elif self.action == Action.SKIP:
            description = f"{self.input}: {self.output} is finished."
        else:
            input_size = format_bytes(self.bytes_read)
            output_size = format_bytes(self.bytes_written)
            description = f"{self.input} ({input_size}) -> {self.output} (about {output_size})"
            if self.stain_set not in (None, "he"):
                description += f", as {self.stain_set}"
        return f"{self.action:8}{description}"


def dry_run_cohort(
    transform: Transform,
    inputs: storage.PathOrUrl | Sequence[storage.PathOrUrl],
    output: storage.PathOrUrl,
    options: Options,
    create_row_transform: RowTransformFactory | None = None,
) -> Iterator[DryRunResult]:
    """Yield what `write_cohort` would do with each input, in input order.

    An error that would stop the whole run is raised. DiskSpaceError for the whole cohort follows the last result.
    """
    jobs = plan_cohort(transform, inputs, output, options, create_row_transform, is_dry_run=True).jobs
    pool = ThreadPoolExecutor(options.workers or count_available_cores())
    new_byte_count = 0
    try:
        for result in pool.map(_simulate_job_safely, jobs):
            if result.action != Action.REPLACE:
                new_byte_count += result.bytes_written
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
    if jobs:
        check_output_fits(storage.normalize_path(output), DiskUsage(new_byte_count, 0))


def format_dry_run_summary(results: Sequence[DryRunResult], options: Options) -> str:
    """Return the totals of a dry run as one paragraph."""
    action_counts = Counter(result.action for result in results)
    actions = ", ".join(f"{count:,} to {action}" for action, count in action_counts.items())
    sentences = [f"{actions or 'There is nothing to do'}."]
    bytes_written = sum(result.bytes_written for result in results)
    if bytes_written:
        bytes_read = sum(result.bytes_read for result in results)
        core_count = options.workers or count_available_cores()
        seconds = sum(result.core_seconds for result in results) / core_count
        sentences.append(
            f"It would read {format_bytes(bytes_read)} and write about {format_bytes(bytes_written)}, "
            f"in roughly {_format_duration(seconds)} on {core_count} of this machine's cores."
        )
    sentences.append("Nothing has been written.")
    return " ".join(sentences)


def _format_duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.0f} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{max(seconds, 1):.0f} s"


def _simulate_job_safely(job: SlideJob) -> DryRunResult:
    try:
        return _simulate_job(job)
    except Exception as error:  # One slide's failure must not end the cohort.
        return DryRunResult(job.printable_input, job.output, "refuse", create_failed_outcome(job, error).cause)


def _simulate_job(job: SlideJob) -> DryRunResult:
    if job.is_pyramid:
        check_staging_directory(job.output)
    state = get_job_output_state(job)
    action = choose_action(job, state)
    if action == Action.SKIP:
        assert state.metadata is not None
        return DryRunResult(job.printable_input, job.output, action.value, stain_set=parse_stain_set(state.metadata))

    previous_metadata = None
    if action == Action.RESUME:
        previous_metadata = state.matching_metadata or state.staged_metadata
    prepared, sink, usage = probe_output(job, previous_metadata)
    remaining_fraction = 1 - count_finished_pixels(prepared.metadata) / prepared.metadata.layout.bounds.area
    if isinstance(sink, PyramidSink):
        peak_bytes = round(remaining_fraction * usage.byte_count * sink.disk_factor)
        check_output_fits(job.output, DiskUsage(peak_bytes, round(remaining_fraction * usage.file_count)))
    return DryRunResult(
        job.printable_input,
        job.output,
        action.value,
        bytes_read=round(remaining_fraction * get_slide_byte_count(job.input)),
        bytes_written=round(remaining_fraction * usage.byte_count),
        core_seconds=round(remaining_fraction * _estimate_core_seconds(prepared.renderer, sink), 3),
        stain_set=parse_stain_set(prepared.metadata),
    )


def _estimate_core_seconds(renderer: OutputRenderer, sink: Sink) -> float:
    """Time the rendering and encoding of a few level-0 chunks, and extrapolate to the whole output."""
    layout = sink.layout
    chunk_size = layout.chunk_side
    positions = np.array(
        [(tile.y // chunk_size, tile.x // chunk_size) for tile in layout.bounds.iter_tiles(chunk_size)]
    )
    chunks = [Chunk(0, row, column) for row, column in sample_stratified(positions, TIMED_CHUNK_COUNT).tolist()]
    buffer = sink.allocate_chunk()

    def render_chunk(chunk: Chunk) -> NDArray[Any]:
        region = layout.get_chunk_region(chunk)
        buffer[...] = layout.samples.fill
        renderer.render(region, buffer[: region.height, : region.width])
        return buffer

    for chunk in chunks:  # An untimed pass fills the LUT.
        render_chunk(chunk)
    start_time = time.thread_time()
    for chunk in chunks:
        sink.encode_chunk(chunk, render_chunk(chunk))
    seconds_per_chunk = (time.thread_time() - start_time) / len(chunks)
    return OVERHEAD_FACTOR * seconds_per_chunk * len(positions)
