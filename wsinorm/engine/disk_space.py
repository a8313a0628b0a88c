"""Estimating the size of outputs, and checking that their disk has enough free bytes and inodes."""

import logging
import os
import shutil
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wsinorm.engine.fit import compute_tissue_masks
from wsinorm.engine.job import SlideJob
from wsinorm.engine.prepare import OutputRenderer, PreparedOutput, prepare_output
from wsinorm.engine.progress import SlideProgress
from wsinorm.errors import DiskSpaceError, Parameter, WsinormError
from wsinorm.executors.base import INLINE_EXECUTOR, Executor
from wsinorm.io import storage
from wsinorm.io.slide_files import get_slide_byte_count
from wsinorm.io.writers import formats
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.sink import Sink
from wsinorm.sampling.regions import select_probe_regions
from wsinorm.sampling.tissue_mask import TissueMasks

logger = logging.getLogger(__name__)

#: The width and height in pixels of a probe, a region that is rendered and compressed to measure its size.
PROBE_SIZE = 240
#: A probe that the slide's edge clips to less counts as this area.
MIN_PROBE_AREA = 64**2
#: The number of probes within tissue, and also outside it, grows with the output's area between these limits.
MIN_PROBE_COUNT = 8
MAX_PROBE_COUNT = 24
PIXELS_PER_PROBE = 20_000_000

#: Upper bounds on any output. A cohort that fits by these is not probed. Densities of JPEG slides take about 100 bytes.
MAX_OUTPUT_BYTES_PER_INPUT_BYTE = 200
MIN_INPUT_BYTES_PER_FILE = 10_000
MAX_METADATA_FILES_PER_OUTPUT = 30
#: For each pair of input and output format, this many slides are probed, and the others are scaled by file size.
MAX_PROBED_SLIDES = 8


class DiskUsage(NamedTuple):
    """An amount of disk space."""

    byte_count: int
    file_count: int


class ProbedOutput(NamedTuple):
    """An output that has been prepared and measured, but not written."""

    prepared: PreparedOutput
    sink: Sink
    usage: DiskUsage


class _Reservation(NamedTuple):
    device: int
    usage: DiskUsage
    get_remaining_fraction: Callable[[], float]


_reservations: dict[str, _Reservation] = {}
_reservations_lock = threading.Lock()


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in decimal units, such as "1.5 GB" or "20 kB"."""
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
    unit, unit_size = next(((name, size) for name, size in units if byte_count >= size), ("kB", 1e3))
    decimals = 1 if byte_count < 10 * unit_size else 0
    return f"{byte_count / unit_size:.{decimals}f} {unit}"


def estimate_disk_usage(renderer: OutputRenderer, masks: TissueMasks, sink: Sink) -> DiskUsage:
    """Estimate an output's size by rendering and compressing a few probes within and outside its tissue."""
    layout = sink.layout
    bounds = layout.bounds
    output_pixels_per_mask_pixel = masks.step * layout.size.width / masks.size.width
    mask_height, mask_width = masks.tissue.shape
    y = np.arange(mask_height) * output_pixels_per_mask_pixel
    x = np.arange(mask_width) * output_pixels_per_mask_pixel
    is_row_scanned = (y + output_pixels_per_mask_pixel > bounds.y) & (y < bounds.bottom)
    is_column_scanned = (x + output_pixels_per_mask_pixel > bounds.x) & (x < bounds.right)
    is_scanned = np.outer(is_row_scanned, is_column_scanned)

    probe_count = int(np.clip(bounds.area // PIXELS_PER_PROBE, MIN_PROBE_COUNT, MAX_PROBE_COUNT))
    bytes_per_pixel = 0.0
    for stratum in (is_scanned & masks.tissue, is_scanned & ~masks.tissue):
        probe_weight = stratum.sum() / is_scanned.sum() / probe_count
        regions = select_probe_regions(masks, stratum, layout.size, PROBE_SIZE, probe_count)
        with renderer.prefetch(regions):
            for region in regions:
                probe = sink.allocate_chunk(PROBE_SIZE)
                renderer.render(region, probe)
                area = max(region.intersect(layout.size.region).area, MIN_PROBE_AREA)
                bytes_per_pixel += probe_weight * sink.measure_encoded_size(probe) / area

    pyramid_factor = sum(0.25**level for level in layout.level_sizes)
    return DiskUsage(round(bytes_per_pixel * bounds.area * pyramid_factor), sink.count_files())


def probe_output(job: SlideJob, previous_metadata: OutputMetadata | None = None) -> ProbedOutput:
    """Prepare and measure the output of `job` on this thread. The slide is always fitted on a sample."""
    settings = job.transform.fit_settings
    if settings:
        transform = replace(job.transform, fit_settings=replace(settings, survey="sample"))
        job = replace(job, transform=transform)
    prepared = prepare_output(job, INLINE_EXECUTOR, SlideProgress(job), previous_metadata)
    sink = formats.create_sink(job.output, prepared.metadata.layout, prepared.metadata.encoding)
    masks = prepared.masks or compute_tissue_masks(prepared.renderer.slide)
    return ProbedOutput(prepared, sink, estimate_disk_usage(prepared.renderer, masks, sink))


def check_cohort_fits(directory: str, jobs: Sequence[SlideJob], executor: Executor) -> None:
    """Raise DiskSpaceError if the new outputs of the local inputs among `jobs` do not fit in `directory`."""
    input_sizes: dict[SlideJob, int] = {}
    for job in jobs:
        with suppress(OSError):
            if not storage.is_url(job.input) and not formats.is_output_started(job.output):
                input_sizes[job] = get_slide_byte_count(job.input)

    free = get_free_space(directory)
    total_input_bytes = sum(input_sizes.values())
    max_bytes = MAX_OUTPUT_BYTES_PER_INPUT_BYTE * total_input_bytes
    max_files = total_input_bytes / MIN_INPUT_BYTES_PER_FILE + MAX_METADATA_FILES_PER_OUTPUT * len(input_sizes)
    if max_bytes < free.byte_count and max_files < free.file_count:
        return

    required = _estimate_cohort_usage(input_sizes, executor)
    _check_free_space(directory, required, directory)
    logger.info(
        "%s: the cohort needs about %s, and %s are free",
        directory,
        format_bytes(required.byte_count),
        format_bytes(free.byte_count),
    )


def check_output_fits(output_path: str, required: DiskUsage) -> None:
    """Raise DiskSpaceError if the disk of `output_path`, which need not exist yet, has too little space."""
    if storage.is_url(output_path):
        return
    directory = output_path
    while not os.path.isdir(directory):
        directory = os.path.dirname(directory)
    _check_free_space(directory, required, output_path)


@contextmanager
def reserve_disk_space(
    output_path: str, usage: DiskUsage, get_remaining_fraction: Callable[[], float]
) -> Iterator[None]:
    """Reserve space for an output until the block exits.

    Raise DiskSpaceError unless the disk can hold all that this process's running jobs have yet to write to it.
    """
    try:
        if not storage.is_url(output_path):
            directory = os.path.dirname(output_path)
            with _reservations_lock:
                device = os.stat(directory).st_dev
                _reservations[output_path] = _Reservation(device, usage, get_remaining_fraction)
                _check_free_space(directory, _sum_reservations(device), output_path)
        yield
    finally:
        with _reservations_lock:
            _reservations.pop(output_path, None)


def get_free_space(directory: str) -> DiskUsage:
    """Return the free bytes and inodes of the disk that holds `directory`."""
    free_inodes = sys.maxsize
    # Windows has no statvfs, and file systems that allocate inodes dynamically report a total of 0.
    if hasattr(os, "statvfs"):
        statistics = os.statvfs(directory)
        if statistics.f_files:
            free_inodes = statistics.f_favail
    return DiskUsage(shutil.disk_usage(directory).free, free_inodes)


def _estimate_cohort_usage(input_sizes: dict[SlideJob, int], executor: Executor) -> DiskUsage:
    """Group the jobs by format and by input size in bytes, and extrapolate from the median job of each group."""
    jobs_by_formats = defaultdict(list)
    for job in input_sizes:
        input_suffix = os.path.splitext(job.input)[1].lower()
        jobs_by_formats[input_suffix, job.format].append(job)

    byte_count = 0.0
    file_count = 0.0
    for jobs in jobs_by_formats.values():
        jobs.sort(key=lambda job: input_sizes[job])
        for indices in np.array_split(np.arange(len(jobs)), min(MAX_PROBED_SLIDES, len(jobs))):
            group = [jobs[index] for index in indices]
            median_job = group[len(group) // 2]
            scale = sum(input_sizes[job] for job in group) / max(input_sizes[median_job], 1)
            with suppress(WsinormError):
                usage = executor.run_task("probe", _try_estimate_job_usage, median_job)
                byte_count += scale * usage.byte_count
                file_count += scale * usage.file_count
    return DiskUsage(round(byte_count), round(file_count))


def _try_estimate_job_usage(job: SlideJob) -> DiskUsage:
    try:
        return probe_output(job).usage
    except Exception:  # One slide's failure must not end the cohort. Its own job reports the error later.
        return DiskUsage(0, 0)


def _sum_reservations(device: int) -> DiskUsage:
    byte_count = 0.0
    file_count = 0.0
    for reservation in _reservations.values():
        if reservation.device == device:
            remaining_fraction = reservation.get_remaining_fraction()
            byte_count += remaining_fraction * reservation.usage.byte_count
            file_count += remaining_fraction * reservation.usage.file_count
    return DiskUsage(round(byte_count), round(file_count))


def _check_free_space(directory: str, required: DiskUsage, subject: str) -> None:
    free = get_free_space(directory)
    if required.byte_count > free.byte_count:
        raise DiskSpaceError(
            t"{subject}: about {format_bytes(required.byte_count)} are needed, but the disk has "
            t"{format_bytes(free.byte_count)} free. Free some space, or reduce the output with .svs, "
            t"{Parameter('clear_glass', True)} or {Parameter('mpp')}."
        )
    if required.file_count > free.file_count:
        raise DiskSpaceError(
            t"{subject}: about {required.file_count:,} files are needed, but the disk can take {free.file_count:,} "
            t"more. Free some inodes, or write fewer files with {Parameter('ngff', '0.5')}."
        )
