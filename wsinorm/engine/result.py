"""The result of a job."""

import copy
import logging
import os
import traceback
from typing import NamedTuple

from wsinorm.engine.job import Job, SlideJob
from wsinorm.engine.output_metadata import parse_stain_set
from wsinorm.engine.stain_remedies import format_cohort_message
from wsinorm.errors import Message, OutputError, StainMismatchError, WsinormError, format_error
from wsinorm.io.writers.metadata import OutputMetadata

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The result for one slide. `status` is "done", "skipped" (already complete) or "failed", with a `cause`.

    `width` and `height` are the output's, in pixels, and `mpp` is its pixel size in micrometers, if that is known.
    """

    input: str
    output: str
    status: str
    cause: str | None = None
    flags: tuple[str, ...] = ()
    seconds: float = 0.0
    width: int | None = None
    height: int | None = None
    mpp: tuple[float, float] | None = None
    #: The transform's counts, summed over the whole slide.
    totals: dict[str, int] | None = None
    #: The stain set that the slide was treated as, such as "he", "hdab" or "other". None if no stain was modeled.
    stain_set: str | None = None


class FailedOutcome(Outcome):
    """An Outcome that also has its exception, whose message is the `cause`."""

    error: WsinormError

    @staticmethod
    def from_error(input_path: str, output: str, error: WsinormError) -> FailedOutcome:
        """Return the outcome of a job that raised `error`."""
        outcome = FailedOutcome(input_path, output, "failed", error.message)
        outcome.error = error
        return outcome


def create_outcome(job: Job, status: str, metadata: OutputMetadata) -> Outcome:
    """Return the outcome of a job whose output is complete. `status` is "done" or "skipped"."""
    layout = metadata.layout
    return Outcome(
        job.printable_input,
        job.output,
        status,
        flags=tuple(metadata.flags),
        seconds=round(metadata.seconds, 2),
        width=layout.size.width,
        height=layout.size.height,
        mpp=layout.mpp,
        totals=metadata.total_counts,
        stain_set=parse_stain_set(metadata),
    )


def create_failed_outcome(job: Job, error: BaseException) -> FailedOutcome:
    """Return the outcome of a job that raised `error`. Its cause starts with the input or the output path."""
    if os.environ.get("WSINORM_TRACEBACK"):
        traceback.print_exception(error)
    logger.debug("%s: failed with %s", job.printable_input, type(error).__name__)

    cause = format_error(error)
    if isinstance(error, StainMismatchError) and not (isinstance(job, SlideJob) and job.is_output_explicit):
        cause = format_cohort_message(error, job.transform)
    failure: WsinormError
    if isinstance(error, OSError) and not cause.startswith(job.printable_input):
        reason = error.strerror or error
        failure = OutputError(f"{job.output}: it cannot be written ({reason}). Fix that, and run the job again.")
    else:
        if not cause.startswith((job.printable_input, job.output)):
            cause = Message(t"{job.printable_input}: {cause}")
        # A copy has no traceback, which would keep the slide's arrays alive.
        failure = copy.copy(error) if isinstance(error, WsinormError) else WsinormError(cause)
        failure.args = (cause,)
    return FailedOutcome.from_error(job.printable_input, job.output, failure)
