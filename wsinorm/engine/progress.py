"""Tracking a run's progress, and reporting it to the log, the terminal and the dashboard."""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from wsinorm.engine.eta import EtaEstimator
from wsinorm.engine.job import Job
from wsinorm.engine.result import Outcome
from wsinorm.errors import to_cli_text
from wsinorm.executors.base import Executor
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.methods.profile import FLAG_DESCRIPTIONS

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger(__name__)

UPDATE_INTERVAL_SECONDS = 0.5
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}|{postfix}"
#: Without a terminal, a log line at this interval replaces the progress bar.
LOG_INTERVAL_SECONDS = 10.0
#: A snapshot lists up to this many failed slides, and as many other ended ones.
MAX_HISTORY_LENGTH = 200

#: The JSON object that the dashboard receives, for a run or for one slide.
type ProgressSnapshot = dict[str, Any]


class SlideProgress:
    """The progress of one job. Without a `cohort`, it is not reported."""

    def __init__(self, job: Job, cohort: CohortProgress | None = None) -> None:
        self.job = job
        self.stage = "waiting"
        self.total_pixels = 0
        self.finished_pixels = 0
        self._cohort = cohort
        self._resumed_pixels = 0
        self._start_time = time.monotonic()

    def enter_stage(self, stage: str) -> None:
        """Set the name of the current processing stage."""
        self.stage = stage
        logger.debug("%s: stage %s", self.job.output, stage)

    def set_pixel_counts(self, total_pixels: int, finished_pixels: int) -> None:
        """Start measuring the throughput. Both counts are level-0 pixels of the output."""
        self.total_pixels = total_pixels
        self.finished_pixels = finished_pixels
        self._resumed_pixels = finished_pixels
        self._start_time = time.monotonic()

    def add_pixels(self, pixel_count: int) -> None:
        """Count level-0 pixels as written."""
        self.finished_pixels += pixel_count
        if self._cohort:
            self._cohort.written_pixels += pixel_count

    def get_remaining_fraction(self) -> float:
        """Return the fraction of the output's level-0 pixels that is not yet written."""
        if not self.total_pixels:
            return 1.0
        return 1 - self.finished_pixels / self.total_pixels

    def log_message(self, message: str) -> None:
        """Log `message` about this slide. Probes and plain images, which have no cohort, log at level DEBUG."""
        level = logging.INFO if self._cohort else logging.DEBUG
        logger.log(level, "%s: %s", self.job.output, message)

    def get_snapshot(self) -> ProgressSnapshot:
        """Return this slide's row for the dashboard."""
        elapsed_seconds = max(time.monotonic() - self._start_time, 1e-9)
        pixels_per_second = (self.finished_pixels - self._resumed_pixels) / elapsed_seconds
        remaining_pixels = self.total_pixels - self.finished_pixels
        return {
            "name": self.job.name,
            "stage": self.stage,
            "share": 1 - self.get_remaining_fraction(),
            "mpx_per_second": pixels_per_second / 1e6,
            "seconds_left": remaining_pixels / pixels_per_second if pixels_per_second else None,
            "cause": None,
        }


class CohortProgress:
    """The progress of a run. With `show_bar`, a progress bar is drawn if standard error is a terminal."""

    def __init__(self, task: str, job_count: int, show_bar: bool, output: str = "") -> None:
        self.task = task
        self.job_count = job_count
        self.output = output
        self.written_pixels = 0
        self._is_bar_enabled = show_bar
        self._estimator = EtaEstimator([])
        self._state = "running"
        self._start_time = time.monotonic()
        self._active_slides: dict[str, SlideProgress] = {}
        self._status_counts = {"done": 0, "skipped": 0, "failed": 0}
        self._failed_rows: deque[ProgressSnapshot] = deque(maxlen=MAX_HISTORY_LENGTH)
        self._finished_rows: deque[ProgressSnapshot] = deque(maxlen=MAX_HISTORY_LENGTH)
        self._bar: tqdm[Any] | None = None
        self._lock = threading.RLock()

    def start_job(self, job: Job) -> SlideProgress:
        """Register `job` as running, and return its progress."""
        slide = SlideProgress(job, self)
        self._active_slides[job.output] = slide
        return slide

    def finish_job(self, job: Job, outcome: Outcome, log_success: bool = True) -> None:
        """Register the `outcome` of `job`. A failure is always logged."""
        is_written = outcome.status == "done"
        pixel_count = (outcome.width or 0) * (outcome.height or 0)
        mpx_per_second = pixel_count / 1e6 / max(outcome.seconds, 0.005) if is_written else 0.0
        row: ProgressSnapshot = {
            "name": job.name,
            "stage": outcome.status,
            "share": 1.0,
            "mpx_per_second": mpx_per_second,
            "seconds_left": None,
            "cause": None,
        }
        with self._lock:
            slide = self._active_slides.pop(job.output, None)
            self._estimator.record_outcome(job, outcome)
            self._status_counts[outcome.status] += 1
            if is_written and slide is None:  # A plain image does not report its blocks.
                self.written_pixels += pixel_count
            if outcome.cause:
                row["cause"] = to_cli_text(outcome.cause)
                row["share"] = 1 - slide.get_remaining_fraction() if slide else 0.0
                self._failed_rows.append(row)
            else:
                self._finished_rows.append(row)

        if outcome.cause:
            logger.error("%s", outcome.cause)
        elif log_success:
            _log_success(outcome, mpx_per_second, job.transform.recognizes_stains)

    def get_snapshot(self) -> ProgressSnapshot:
        """Return the state of the run and of its recent slides, for the dashboard."""
        with self._lock:
            active_slides = dict(self._active_slides)
            status_counts = dict(self._status_counts)
            rows = [slide.get_snapshot() for slide in active_slides.values()]
            rows += reversed(self._failed_rows)
            rows += reversed(self._finished_rows)
            remaining_fractions = {
                output: slide.get_remaining_fraction() for output, slide in active_slides.items() if slide.total_pixels
            }
            fraction, remaining_seconds = self._estimator.estimate_progress(remaining_fractions)
        elapsed_seconds = time.monotonic() - self._start_time
        is_finished = sum(status_counts.values()) == self.job_count
        state = "finished" if is_finished else self._state
        return {
            "task": self.task,
            "output": self.output,
            "state": state,
            "count": self.job_count,
            **status_counts,
            "share": 1.0 if is_finished else fraction,
            "seconds": elapsed_seconds,
            "mpx_per_second": self.written_pixels / 1e6 / max(elapsed_seconds, 1e-9),
            "seconds_left": remaining_seconds if state == "running" else None,
            "slides": rows,
        }

    @contextmanager
    def monitor_jobs(self, executor: Executor, jobs: Sequence[Job], has_equal_weights: bool = False) -> Iterator[None]:
        """Report the progress of `jobs` from a background thread until the block exits."""
        self._estimator = EtaEstimator(jobs, has_equal_weights)
        stop_event = threading.Event()
        thread = threading.Thread(
            target=self._report_until_stopped, args=(executor, stop_event), name="wsinorm-progress", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            if self._bar is not None:
                self._bar.close()
                self._bar = None
            self._state = "stopped"
            executor.publish_progress(self.get_snapshot())

    def _report_until_stopped(self, executor: Executor, stop_event: threading.Event) -> None:
        last_log_time = time.monotonic()
        while not stop_event.wait(UPDATE_INTERVAL_SECONDS):
            self._state = "running" if executor.slot_count else "waiting for workers"
            self._estimator.measure_next_inputs()
            snapshot = self.get_snapshot()
            executor.publish_progress(snapshot)
            if self._is_bar_enabled and sys.stderr.isatty():
                self._draw_bar(snapshot)
            elif time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                percentage = 100 * snapshot["share"]
                logger.info("%s %.0f%%, %s", self._format_title(snapshot), percentage, _format_rate_and_eta(snapshot))

    def _format_title(self, snapshot: ProgressSnapshot) -> str:
        if self.job_count == 1 and snapshot["slides"]:
            return str(snapshot["slides"][0]["stage"])
        ended_count = snapshot["done"] + snapshot["skipped"] + snapshot["failed"]
        return f"{self.task} {ended_count:,} of {self.job_count:,}"

    def _draw_bar(self, snapshot: ProgressSnapshot) -> None:
        from tqdm import tqdm

        with self._lock:
            if self._bar is None:
                self._bar = tqdm(total=1, leave=False, ncols=79, nrows=2, bar_format=BAR_FORMAT)
            self._bar.n = snapshot["share"]
            self._bar.desc = self._format_title(snapshot)
            self._bar.set_postfix_str(_format_rate_and_eta(snapshot))


def count_finished_pixels(metadata: OutputMetadata) -> int:
    """Return the number of level-0 pixels in the finished blocks of an output."""
    return sum(
        metadata.layout.get_scanned_region(block).area for block in metadata.get_finished_blocks() if block.level == 0
    )


def _log_success(outcome: Outcome, mpx_per_second: float, shows_stain_set: bool) -> None:
    suffix = f", as {outcome.stain_set}" if shows_stain_set else ""
    if mpx_per_second:
        logger.info("%s: done in %.1f s, %.0f MPx/s%s", outcome.output, outcome.seconds, mpx_per_second, suffix)
    else:
        logger.info("%s: finished before%s, so skipped", outcome.output, suffix)
    for flag in outcome.flags:
        logger.info("  %s: %s", flag, FLAG_DESCRIPTIONS[flag])


def _format_rate_and_eta(snapshot: ProgressSnapshot) -> str:
    seconds = snapshot["seconds_left"]
    eta = "?" if seconds is None else timedelta(seconds=round(seconds))
    rate = snapshot["mpx_per_second"]
    return f"{rate:.0f} MPx/s, {eta} left" if rate else f"{eta} left"
