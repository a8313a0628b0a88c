"""Estimating the completed fraction and the remaining time of a run, with each slide weighted by its size."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from wsinorm.color.density import Float64Array
from wsinorm.engine.job import Job, SlideJob
from wsinorm.engine.result import Outcome
from wsinorm.io import storage
from wsinorm.io.file_types import TIFF_SUFFIXES, open_tiff_quietly
from wsinorm.io.slide_files import get_slide_byte_count

#: Costs are in units of the time to write one pixel. A fit costs this much per pixel of its slide, up to the maximum.
FIT_COST_PER_PIXEL = 3
MAX_FIT_COST = 3e7
FIXED_OUTPUT_COST = 1e5
DEFAULT_PIXELS_PER_BYTE = 5.0
#: The fraction of a job that its level-0 blocks take. The rest is the coarse levels, joining TIFF tiles, and flushing.
BLOCK_WORK_FRACTION = 0.85
#: The limits of one call of `measure_next_inputs`.
MAX_MEASURE_SECONDS = 0.05
MAX_LOCAL_MEASUREMENTS = 2000
MAX_REMOTE_MEASUREMENTS = 4
MAX_HISTORY_LENGTH = 20_000


class EtaEstimator:
    """Estimates the progress of `jobs`. With `has_equal_weights`, the slides' sizes are ignored."""

    def __init__(self, jobs: Sequence[Job], has_equal_weights: bool = False) -> None:
        self._has_equal_weights = has_equal_weights
        self._index_by_output = {job.output: index for index, job in enumerate(jobs)}
        self._unmeasured_jobs = deque([] if has_equal_weights else jobs)
        self._byte_counts = np.full(len(jobs), np.nan)
        self._pixel_counts = np.full(len(jobs), np.nan)
        #: False for a job that has failed or was skipped, whose duration says nothing about the throughput.
        self._is_counted = np.ones(len(jobs), np.bool_)
        self._end_times = np.full(len(jobs), np.inf)
        #: For each estimate so far: its time, and the completed fraction of each running job by index.
        self._history: deque[tuple[float, dict[int, float]]] = deque(maxlen=MAX_HISTORY_LENGTH)

    def measure_next_inputs(self) -> None:
        """Look up the sizes of some more inputs. Only TIFF headers are parsed, since other decoders may crash."""
        if not self._unmeasured_jobs:
            return
        is_remote = storage.is_url(self._unmeasured_jobs[0].input)
        max_count = MAX_REMOTE_MEASUREMENTS if is_remote else MAX_LOCAL_MEASUREMENTS
        deadline = time.thread_time() + MAX_MEASURE_SECONDS
        for _ in range(min(len(self._unmeasured_jobs), max_count)):
            if time.thread_time() > deadline:
                break
            job = self._unmeasured_jobs.popleft()
            index = self._index_by_output[job.output]
            # A corrupt slide can make tifffile raise anything, which must not end the cohort's progress thread.
            with suppress(Exception):
                self._byte_counts[index] = get_slide_byte_count(job.input) or np.nan
                if isinstance(job, SlideJob) and job.is_pyramid:
                    self._pixel_counts[index] = _read_tiff_pixel_count(job.input)

    def record_outcome(self, job: Job, outcome: Outcome) -> None:
        """Mark `job` as ended, and replace its estimated size by the actual one."""
        index = self._index_by_output.get(job.output)
        if index is None:
            return
        self._end_times[index] = time.monotonic()
        self._is_counted[index] = outcome.status == "done"
        if outcome.width and outcome.height and not job.options.mpp:
            self._pixel_counts[index] = outcome.width * outcome.height

    def estimate_progress(self, remaining_fractions: Mapping[str, float]) -> tuple[float, float | None]:
        """Return the completed fraction of the run, and the remaining seconds if they can be estimated yet.

        `remaining_fractions` has the unwritten fraction of each output that is being written, by path.
        """
        now = time.monotonic()
        weights = np.where(self._is_counted, self._compute_weights(), 0.0)
        running_fractions = {
            self._index_by_output[output]: BLOCK_WORK_FRACTION * (1 - remaining)
            for output, remaining in remaining_fractions.items()
            if output in self._index_by_output
        }
        completed_work = self._sum_completed_work(weights, now, running_fractions)
        if not completed_work:
            return 0.0, None

        # The first quarter of the run is excluded from the rate, since it includes worker startup and compilation.
        self._history.append((now, running_fractions))
        start_time, start_fractions = self._history[len(self._history) // 4]
        recent_work = completed_work - self._sum_completed_work(weights, start_time, start_fractions)
        total_work = weights.sum()
        remaining_seconds = None
        if now > start_time and recent_work > 0:
            rate = recent_work / (now - start_time)
            remaining_seconds = (total_work - completed_work) / rate
        return completed_work / total_work, remaining_seconds

    def _sum_completed_work(
        self, weights: Float64Array, timestamp: float, running_fractions: Mapping[int, float]
    ) -> float:
        has_ended = self._end_times <= timestamp
        running_work = sum(
            weights[index] * fraction for index, fraction in running_fractions.items() if not has_ended[index]
        )
        return float(weights[has_ended].sum() + running_work)

    def _compute_weights(self) -> Float64Array:
        """Return the cost of each job, of shape (job count,). Unknown sizes are extrapolated from the known ones."""
        if self._has_equal_weights:
            return np.ones(len(self._pixel_counts))
        has_both_counts = np.isfinite(self._pixel_counts) & np.isfinite(self._byte_counts)
        pixels_per_byte = DEFAULT_PIXELS_PER_BYTE
        if has_both_counts.any():
            pixels_per_byte = self._pixel_counts[has_both_counts].sum() / self._byte_counts[has_both_counts].sum()
        pixels = np.where(np.isnan(self._pixel_counts), pixels_per_byte * self._byte_counts, self._pixel_counts)
        mean_pixels = float(np.nanmean(pixels)) if np.isfinite(pixels).any() else 1.0
        pixels = np.nan_to_num(pixels, nan=mean_pixels)
        fit_costs = np.minimum(FIT_COST_PER_PIXEL * pixels, MAX_FIT_COST)
        return np.asarray(pixels + fit_costs + FIXED_OUTPUT_COST)


def _read_tiff_pixel_count(path: str) -> float:
    """Return the area of the first page of a local tiled TIFF or NDPI file, and NaN for any other input."""
    if storage.is_url(path) or not path.lower().endswith((".svs", ".ndpi", *TIFF_SUFFIXES)):
        return np.nan

    with open_tiff_quietly(path) as tiff:
        page = tiff.pages.first
        if page.is_tiled or tiff.is_ndpi:
            return page.imagewidth * page.imagelength
    return np.nan
