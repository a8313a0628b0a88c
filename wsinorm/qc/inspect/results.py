"""Fitting each slide of a cohort. The fits are cached, so that a second run fits only the slides that have changed."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from wsinorm.engine import previews, profile_cache
from wsinorm.engine.auto_stains import get_fitted_stain_set
from wsinorm.engine.fit import compute_thumbnail_and_masks, fit_slide
from wsinorm.engine.job import FitJob
from wsinorm.engine.profile_cache import CachedFit, SlidePreview
from wsinorm.engine.progress import CohortProgress
from wsinorm.engine.result import Outcome, create_failed_outcome
from wsinorm.engine.scheduling import MAX_CONCURRENT_SLIDES, run_jobs, start_executor
from wsinorm.errors import StainMismatchError, WsinormError, to_cli_text
from wsinorm.executors.base import INLINE_EXECUTOR, Executor, ThreadExecutor
from wsinorm.io import storage
from wsinorm.io.slide_ref import SlideRef
from wsinorm.methods.profile import Profile
from wsinorm.qc.issues import QCIssue, Severity

#: Up to this many slides are fitted on threads in less time than a local cluster takes to start.
MAX_THREADED_SLIDES = 64
STATUS_BY_SEVERITY = {Severity.UNUSABLE: "refused", Severity.DOUBTFUL: "doubtful", Severity.SOUND: "sound"}


@dataclass(eq=False)
class InspectionResult:
    """What an inspection has found for one slide."""

    job: FitJob
    #: None if the slide was refused.
    profile: Profile | None = None
    #: None if the slide could not be read.
    preview: SlidePreview | None = None
    issues: list[QCIssue] = field(default_factory=list)
    #: A letter that slides with similar colors share, or the stain names if those differ from the cohort's.
    group: str = ""
    #: The CIE76 color difference from the reference.
    distance: float | None = None
    #: Whether the slide was refused because it does not show the expected stains.
    has_stain_mismatch: bool = False
    #: The stain set that the slide was fitted with or, if it was refused, the one that it was recognized as.
    stain_set: str | None = None

    def __repr__(self) -> str:
        labels = [issue.label for issue in self.issues]
        return f"InspectionResult({self.name!r}, status={self.status!r}, issues={labels}, group={self.group!r})"

    @property
    def name(self) -> str:
        """The slide's name, which is unique within the inspection."""
        return self.job.name

    @property
    def severity(self) -> Severity:
        """The severity of the worst issue."""
        return min((issue.severity for issue in self.issues), default=Severity.SOUND)

    @property
    def status(self) -> str:
        """One of "refused", "doubtful" and "sound"."""
        return STATUS_BY_SEVERITY[self.severity]


class _FitAttempt(NamedTuple):
    profile: Profile | None = None
    preview: SlidePreview | None = None
    #: Why there is no profile.
    error: WsinormError | None = None
    seconds: float = 0.0


def fit_cohort(jobs: Sequence[FitJob], output_directory: str) -> list[InspectionResult]:
    """Fit the slides that have no valid fit in the cache of `output_directory`, and return a result for each job."""
    progress = CohortProgress("inspect", len(jobs), jobs[0].options.progress, output_directory)
    results: dict[FitJob, InspectionResult] = {}

    def record_attempt(job: FitJob, attempt: _FitAttempt, status: str = "done") -> None:
        result = InspectionResult(
            job, attempt.profile, attempt.preview, stain_set=get_fitted_stain_set(attempt.profile)
        )
        cause = None
        if attempt.error:
            status = "failed"
            cause = attempt.error.message
            if isinstance(attempt.error, StainMismatchError):
                result.has_stain_mismatch = True
                result.stain_set = attempt.error.stains
            message = to_cli_text(cause).removeprefix(f"{job.printable_input}: ")
            result.issues.append(QCIssue("refused", message, Severity.UNUSABLE))
        results[job] = result
        outcome = Outcome(job.printable_input, job.output, status, cause, seconds=attempt.seconds)
        if attempt.preview:
            width, height = attempt.preview.size
            outcome = outcome._replace(width=width, height=height)
        progress.finish_job(job, outcome, log_success=False)

    for job in jobs:
        cached_fit = _load_cached_fit(job, output_directory)
        if cached_fit:
            record_attempt(job, _FitAttempt(cached_fit.profile, cached_fit.preview), "skipped")

    remaining_jobs = [job for job in jobs if job not in results]
    if remaining_jobs:
        storage.make_directory(f"{output_directory}/{profile_cache.CACHE_DIRECTORY}")
        # The executor is selected by the size of these slides, so an empty list selects threads.
        slides = _list_existing_slides(remaining_jobs) if len(remaining_jobs) > MAX_THREADED_SLIDES else []
        with start_executor(remaining_jobs, slides, progress, has_equal_weights=True) as executor:
            run_job = partial(_run_fit_job, output_directory=output_directory, executor=executor, progress=progress)
            # On a cluster a job is a single task, so that many must be submitted to occupy the workers.
            concurrency = executor.slot_count if isinstance(executor, ThreadExecutor) else MAX_CONCURRENT_SLIDES
            run_jobs(remaining_jobs, run_job, record_attempt, executor, concurrency)
    return [results[job] for job in jobs]


def _load_cached_fit(job: FitJob, output_directory: str) -> CachedFit | None:
    with suppress(WsinormError):
        fit = profile_cache.load_fit(output_directory, job.name, job.slide, job.snapshot)
        if (
            fit
            and job.transform.needs_fit
            and fit.profile.fitted_with == fit.resolve_settings(job.transform.fit_request)
        ):
            return fit
    return None


def _list_existing_slides(jobs: Sequence[FitJob]) -> list[SlideRef]:
    slides = []
    for job in jobs:
        with suppress(WsinormError):
            slides.append(job.slide)
    return slides


def _run_fit_job(job: FitJob, output_directory: str, executor: Executor, progress: CohortProgress) -> _FitAttempt:
    """Fit one slide and cache the result. This runs on a coordinator thread."""
    start_time = time.monotonic()
    progress.start_job(job).enter_stage("fit")
    try:
        identity = job.snapshot.compute_identity()
        # The threads of one process can share an open slide. On a cluster, one task per slide costs the least.
        if isinstance(executor, ThreadExecutor):
            attempt = _fit_with_preview(job, executor)
        else:
            attempt = executor.run_task("fit", _fit_with_preview, job)
    except Exception as error:  # One slide's failure must not end the cohort.
        attempt = _FitAttempt(error=create_failed_outcome(job, error).error)
    else:
        # A source from the manifest is not a fit of this slide, so it is not cached.
        if attempt.profile and attempt.preview and job.transform.needs_fit:
            fit = CachedFit(attempt.profile, attempt.preview, job.transform.recognizes_stains)
            profile_cache.save_fit(output_directory, job.name, job.slide, identity, fit)
    return attempt._replace(seconds=time.monotonic() - start_time)


def _fit_with_preview(job: FitJob, executor: Executor = INLINE_EXECUTOR) -> _FitAttempt:
    """Fit a slide. One that is readable but refused still gets its preview."""
    slide = job.slide.open_uncached()
    thumbnail, masks = compute_thumbnail_and_masks(slide)
    [crop] = previews.encode_crops(slide, masks, previews.INSPECTION_SIZES)
    preview = SlidePreview(slide.size, previews.encode_thumbnail(thumbnail, previews.INSPECTION_SIZES), crop["image"])
    try:
        profile = job.transform.source or fit_slide(slide, job.transform.fit_request, executor, masks)
    except WsinormError as error:
        return _FitAttempt(preview=preview, error=create_failed_outcome(job, error).error)
    return _FitAttempt(profile, preview)
