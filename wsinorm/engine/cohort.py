"""Planning and running a cohort. A slide that fails does not affect the others."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched, groupby
from typing import NamedTuple

from wsinorm._utils.console import show_log
from wsinorm.engine.cohort_directory import CohortDirectory
from wsinorm.engine.disk_space import check_cohort_fits
from wsinorm.engine.job import SlideJob, collect_input_paths
from wsinorm.engine.option_checks import check_options_apply
from wsinorm.engine.options import Options
from wsinorm.engine.output_state import (
    Action,
    OutputStatus,
    choose_action,
    get_job_output_state,
)
from wsinorm.engine.planning import RowTransformFactory, create_jobs
from wsinorm.engine.pooling import apply_pooled_fits
from wsinorm.engine.process_slide import write_output
from wsinorm.engine.progress import CohortProgress, SlideProgress
from wsinorm.engine.reference_policy import (
    ReferenceUpdate,
    apply_directory_references,
    check_references,
    store_references,
)
from wsinorm.engine.result import Outcome, create_failed_outcome, create_outcome
from wsinorm.engine.scheduling import run_jobs, start_executor
from wsinorm.engine.summary import Summary
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import ClusterError
from wsinorm.executors.base import INLINE_EXECUTOR, Executor, call_with_retry
from wsinorm.io import storage
from wsinorm.io.writers import formats
from wsinorm.io.writers.lease import get_staging_directory
from wsinorm.io.writers.overwrite_policy import make_output_directory

logger = logging.getLogger(__name__)

MAX_IMAGES_PER_TASK = 32
#: Plain images are batched so that each executor slot gets about this many tasks.
IMAGE_TASKS_PER_SLOT = 8
#: In a run with more outputs than this, only failures are logged individually.
MAX_LISTED_OUTPUTS = 2000


class CohortPlan(NamedTuple):
    """Everything that is decided before a run writes anything."""

    all_jobs: list[SlideJob]
    #: The shard of `all_jobs` that `Options.part` selects.
    jobs: list[SlideJob]
    #: None if the run has one explicit output path.
    output_directory: str | None
    #: Outputs of earlier runs that were found among the inputs.
    ignored_outputs: list[str]
    #: None for an explicit output whose directory has no summary.csv.
    summary: Summary | None
    reference_updates: list[ReferenceUpdate]


def write_cohort(
    transform: Transform,
    inputs: storage.PathOrUrl | Sequence[storage.PathOrUrl],
    output: storage.PathOrUrl,
    options: Options,
    on_outcome: Callable[[Outcome], None] | None = None,
    create_row_transform: RowTransformFactory | None = None,
) -> list[Outcome]:
    """Write an output for each input, and return the outcomes in input order.

    `on_outcome` is called as each job ends. `create_row_transform` is called for each manifest row with overrides.
    Only an error that stops the whole run is raised.
    """
    with show_log(options.progress):
        plan = plan_cohort(transform, inputs, output, options, create_row_transform)
        progress = CohortProgress(transform.name, len(plan.jobs), options.progress, storage.normalize_path(output))
        return _CohortRun(plan, options, progress, on_outcome).execute()


def plan_cohort(
    transform: Transform,
    inputs: storage.PathOrUrl | Sequence[storage.PathOrUrl],
    output: storage.PathOrUrl,
    options: Options,
    create_row_transform: RowTransformFactory | None = None,
    is_dry_run: bool = False,
) -> CohortPlan:
    """Create and validate the jobs of a run, without writing anything."""
    paths = storage.to_path_list(inputs)
    jobs, output_directory, ignored_outputs = create_jobs(transform, paths, output, options, create_row_transform)
    check_options_apply(transform, jobs, options)
    input_paths = collect_input_paths(jobs)
    for job in jobs:
        for path in formats.list_output_paths(job.output, job.format):
            input_paths.check_not_input(path)

    summary = Summary(output_directory or os.path.dirname(jobs[0].output), jobs, options.overwrite)
    has_summary = bool(output_directory) or summary.is_valid()
    if has_summary:
        summary.check_writable(input_paths)

    directory = CohortDirectory(summary.directory)
    reference_updates = []
    if output_directory:
        jobs = apply_directory_references(jobs, transform, directory, create_row_transform)
        reference_updates = check_references(jobs, directory, summary, input_paths)
    if options.pooled:
        jobs = apply_pooled_fits(jobs)
    if has_summary:
        directory = replace(directory, is_writable=not is_dry_run)
        jobs = [replace(job, directory=directory) for job in jobs]

    shard = _select_shard(jobs, *options.part)
    logger.debug("planned %d jobs, of which %d are in this shard", len(jobs), len(shard))
    return CohortPlan(
        jobs, shard, output_directory, ignored_outputs, summary if has_summary else None, reference_updates
    )


def _select_shard(jobs: Sequence[SlideJob], shard_number: int, shard_count: int) -> list[SlideJob]:
    """Select by output name, so that a shard does not depend on the order of the inputs."""
    jobs_by_name = sorted(jobs, key=lambda job: job.name)
    selected = set(jobs_by_name[shard_number - 1 :: shard_count])
    return [job for job in jobs if job in selected]


class _CohortRun:
    """Executes a CohortPlan, and keeps the progress, the summary and the directory's references up to date."""

    def __init__(
        self, plan: CohortPlan, options: Options, progress: CohortProgress, on_outcome: Callable[[Outcome], None] | None
    ) -> None:
        self._plan = plan
        self._options = options
        self._progress = progress
        self._on_outcome = on_outcome
        self._outcomes: dict[SlideJob, Outcome] = {}
        self._pending_references = plan.reference_updates

    def execute(self) -> list[Outcome]:
        plan = self._plan
        self._prepare_output_directory()
        try:
            remaining = self._skip_complete_jobs()
            if remaining:
                self._run_remaining_jobs(remaining)
            if any(outcome.status != "failed" for outcome in self._outcomes.values()):
                self._store_pending_references()
        finally:
            if plan.summary:
                # A run with an explicit output updates only that output's row.
                plan.summary.refresh_rows(None if plan.output_directory else [plan.all_jobs[0].name])

        outcomes = [self._outcomes[job] for job in plan.jobs]
        if plan.output_directory and plan.summary:
            self._log_recognized_stain_sets()
            failed_count = [outcome.status for outcome in outcomes].count("failed")
            done_count = len(outcomes) - failed_count
            logger.info("%s done, %s failed; see %s", f"{done_count:,}", f"{failed_count:,}", plan.summary.path)
        return outcomes

    def _log_recognized_stain_sets(self) -> None:
        outcomes = [outcome for job, outcome in self._outcomes.items() if job.transform.recognizes_stains]
        counts = Counter(outcome.stain_set for outcome in outcomes if outcome.stain_set)
        if counts:
            logger.info("Recognized %s", ", ".join(f"{count:,} as {name}" for name, count in counts.most_common()))

    def _prepare_output_directory(self) -> None:
        plan = self._plan
        directories = {os.path.dirname(job.output) for job in plan.jobs}
        if plan.output_directory:
            directories.add(plan.output_directory)
        for directory in directories:
            make_output_directory(directory)
        if plan.ignored_outputs:
            count = f"{len(plan.ignored_outputs):,}"
            logger.info("Passed over %s earlier outputs of these inputs, such as %s", count, plan.ignored_outputs[0])
        if plan.summary:
            plan.summary.drop_stale_rows(self._options.manifest)
            plan.summary.add_pending_rows()
            outputs = (job.output for job in plan.jobs if not job.has_own_reference)
            CohortDirectory(plan.summary.directory).unmark_own_references(outputs)

    def _skip_complete_jobs(self) -> list[SlideJob]:
        """Record the outcomes that need no executor, and return the other jobs."""
        remaining = []
        for job in self._plan.jobs:
            outcome = _find_immediate_outcome(job)
            if outcome is None:
                remaining.append(job)
            else:
                self._record_outcome(job, outcome)
        return remaining

    def _run_remaining_jobs(self, jobs: Sequence[SlideJob]) -> None:
        output_directory = self._plan.output_directory
        with start_executor(jobs, [job.slide for job in jobs], self._progress) as executor:
            if output_directory and len(jobs) > 1 and not storage.is_url(output_directory):
                check_cohort_fits(output_directory, jobs, executor)
            self._store_pending_references()
            run_batch = partial(_run_batch, executor=executor, progress=self._progress)
            run_jobs(_batch_jobs(jobs, executor.slot_count), run_batch, self._record_batch, executor)

    def _record_batch(self, jobs: Sequence[SlideJob], outcomes: Sequence[Outcome]) -> None:
        for job, outcome in zip(jobs, outcomes, strict=True):
            self._record_outcome(job, outcome)

    def _record_outcome(self, job: SlideJob, outcome: Outcome) -> None:
        self._outcomes[job] = outcome
        self._progress.finish_job(job, outcome, log_success=len(self._plan.jobs) <= MAX_LISTED_OUTPUTS)
        if self._plan.summary:
            self._plan.summary.record_outcome(job, outcome)
        if self._on_outcome:
            self._on_outcome(outcome)

    def _store_pending_references(self) -> None:
        summary = self._plan.summary
        if summary and self._pending_references:
            store_references(self._pending_references, CohortDirectory(summary.directory), summary)
            self._pending_references = []


def _find_immediate_outcome(job: SlideJob) -> Outcome | None:
    """Return the outcome of a job whose input is missing, or whose pyramid is complete or may not be replaced."""
    try:
        _ = job.slide  # Raises if the input is missing.
        if not job.is_pyramid:  # Plain images can be too numerous to check serially.
            return None
        state = get_job_output_state(job, executor=None)
        if state.status == OutputStatus.UNVERIFIED or choose_action(job, state) != Action.SKIP:
            return None
        # With `overwrite` the output is verified first, and a stale staging directory is deleted under a lease.
        if job.options.overwrite or storage.exists(get_staging_directory(job.output)):
            return None
        assert state.metadata is not None
        return create_outcome(job, "skipped", state.metadata)
    except Exception as error:  # One slide's failure must not end the cohort.
        return create_failed_outcome(job, error)


def _batch_jobs(jobs: Sequence[SlideJob], slot_count: int) -> Iterator[Sequence[SlideJob]]:
    """Yield pyramids singly, and plain images in batches, so that the scheduler has no task for each patch."""
    for is_pyramid, consecutive_jobs in groupby(jobs, lambda job: job.is_pyramid):
        group = list(consecutive_jobs)
        batch_size = 1
        if not is_pyramid:
            task_count = IMAGE_TASKS_PER_SLOT * max(slot_count, 1)
            batch_size = min(len(group) // task_count + 1, MAX_IMAGES_PER_TASK)
        yield from map(list, batched(group, batch_size, strict=False))


def _run_batch(jobs: Sequence[SlideJob], executor: Executor, progress: CohortProgress) -> list[Outcome]:
    """Run one pyramid job, or a batch of image jobs as a single task."""
    first_job = jobs[0]
    try:
        if first_job.is_pyramid:
            # A copy takes a new snapshot of the input, since planning may have been hours ago.
            return [write_output(replace(first_job), executor, progress.start_job(first_job))]
        outcomes = executor.run_task(first_job.transform.name, _write_images, jobs)
        return [_check_output_visible(job, outcome) for job, outcome in zip(jobs, outcomes, strict=True)]
    except Exception as error:  # One slide's failure must not end the cohort.
        return [create_failed_outcome(job, error) for job in jobs]


def _check_output_visible(job: SlideJob, outcome: Outcome) -> Outcome:
    """Return `outcome`, or a failure if the worker's output does not exist on this machine."""
    if outcome.cause or os.path.exists(outcome.output):
        return outcome
    error = ClusterError("a worker wrote its output to a disk that is not shared. Mount the output directory there.")
    return create_failed_outcome(job, error)


def _write_images(jobs: Sequence[SlideJob]) -> list[Outcome]:
    """Process each plain image entirely on the current worker."""
    # Disk I/O takes a third of a patch's compute time, so a second thread overlaps the two.
    with ThreadPoolExecutor(2, "wsinorm-image") as pool:
        return list(pool.map(_write_image, jobs))


def _write_image(job: SlideJob) -> Outcome:
    try:
        return call_with_retry(write_output, job, INLINE_EXECUTOR, SlideProgress(job))
    except Exception as error:  # One image's failure must not end its batch.
        return create_failed_outcome(job, error)
