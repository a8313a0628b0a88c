"""The state of an output, and what a run does about it.

The run, the dry run, the summary, `verify` and the pages all get an output's state from `get_output_state`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from wsinorm.engine.auto_stains import AUTO_STAIN_SETS
from wsinorm.engine.cohort_directory import CohortDirectory, compute_reference_digest
from wsinorm.engine.job import SlideJob
from wsinorm.engine.output_metadata import create_segment_hasher, parse_reference_profile, parse_stain_set
from wsinorm.engine.stain_remedies import supports_auto_stains
from wsinorm.errors import (
    DamagedFileError,
    Message,
    OutdatedOutputError,
    OverwriteError,
    Parameter,
    ReadError,
    WsinormError,
)
from wsinorm.executors.base import INLINE_EXECUTOR, Executor
from wsinorm.io import storage
from wsinorm.io.identity import InputSnapshot
from wsinorm.io.writers import formats
from wsinorm.io.writers.lease import get_staging_directory
from wsinorm.io.writers.metadata import OutputMetadata, find_unowned_metadata
from wsinorm.io.writers.overwrite_policy import check_overwrite
from wsinorm.io.writers.sink import SIDECAR_SUFFIX
from wsinorm.io.writers.staging_directory import load_staged_metadata
from wsinorm.methods.settings import AUTO_STAINS

INPUT_CHANGED = "made with different input"


class OutputStatus(StrEnum):
    """The state of an output path."""

    ABSENT = "absent"
    #: Work has begun, and nothing is published.
    PARTIAL = "partial"
    COMPLETE = "complete"
    #: It is published, but from another input, or with another reference, other settings or another version.
    OUTDATED = "outdated"
    #: `verify` has marked it for repair, or its metadata is unreadable.
    DAMAGED = "damaged"
    #: A file without wsinorm's metadata is at its path.
    UNOWNED = "unowned"
    #: Only reading the whole input can tell complete from outdated, and the caller has not allowed that.
    UNVERIFIED = "unverified"


class Action(StrEnum):
    """What a run does with an output."""

    WRITE = "write"
    REPLACE = "replace"
    RESUME = "resume"
    SKIP = "skip"


@dataclass(frozen=True)
class OutputState:
    """An output's status, with the metadata that it was derived from."""

    status: OutputStatus
    #: The published output's metadata.
    metadata: OutputMetadata | None = None
    #: The metadata of unfinished work that can be resumed.
    staged_metadata: OutputMetadata | None = None
    #: Why it is outdated, as a phrase that starts with "made"; or why its metadata is unreadable.
    reason: str = ""
    #: Whether a run was killed between renaming a TIFF and renaming its metadata.
    is_publish_interrupted: bool = False

    @property
    def matching_metadata(self) -> OutputMetadata | None:
        """The published output's metadata, if that is the requested job's, whether it is damaged or not."""
        return self.metadata if self.status in (OutputStatus.COMPLETE, OutputStatus.DAMAGED) else None

    @property
    def remedy(self) -> str:
        """The explanation of an outdated output."""
        return Message(t"it was {self.reason}. Run the job again with {Parameter('overwrite', True)}.")


def get_output_state(
    output: str,
    find_input: Callable[[OutputMetadata], InputSnapshot | None] = lambda metadata: None,
    directory: CohortDirectory | None = None,
    job: SlideJob | None = None,
    executor: Executor | None = INLINE_EXECUTOR,
) -> OutputState:
    """Return the state of `output`, as far as the arguments allow it to be checked.

    Parameters
    ----------
    find_input
        Returns the input of the output's metadata as it is now, or None if that is unknown or unreachable.
    directory
        The cohort directory that holds the output, if there is one.
    job
        The requested job. Without one, the output's own settings count, with the directory's reference.
    executor
        Reads the input if its attributes have changed. With None, such an output is `UNVERIFIED`.
    """
    try:
        metadata = formats.load_output_metadata(output)
    except ReadError:
        raise  # A failed request says nothing about the output.
    except WsinormError as error:
        return OutputState(OutputStatus.DAMAGED, reason=error.message)

    reason = None
    if metadata:
        reason = _find_job_difference(metadata, output, directory, job)
        snapshot = None if reason else find_input(metadata)
        if snapshot:
            is_same_input = _compare_input(metadata, snapshot, directory, executor)
            if is_same_input is None:
                return OutputState(OutputStatus.UNVERIFIED, metadata)
            reason = None if is_same_input else INPUT_CHANGED
        if not reason:
            return OutputState(OutputStatus.COMPLETE if metadata.complete else OutputStatus.DAMAGED, metadata)

    if storage.is_http_url(output) and not reason:  # Nothing is ever written to a web server.
        return OutputState(OutputStatus.UNOWNED)
    staged_metadata = load_staged_metadata(output)
    resumable_metadata = (
        staged_metadata if staged_metadata and (job is None or is_resumable(staged_metadata, job, executor)) else None
    )
    if reason:
        return OutputState(OutputStatus.OUTDATED, metadata, resumable_metadata, reason)
    if _is_occupied(output):
        # An object store has no rename, so unfinished work is at the output's own path.
        is_owned = staged_metadata is not None and (
            storage.is_url(output) or staged_metadata.complete or staged_metadata.publishing
        )
        if not is_owned or formats.find_unowned_path(output):
            return OutputState(OutputStatus.UNOWNED, staged_metadata=resumable_metadata)
        return OutputState(OutputStatus.PARTIAL, staged_metadata=resumable_metadata, is_publish_interrupted=True)
    if staged_metadata or storage.exists(get_staging_directory(output)):
        return OutputState(OutputStatus.PARTIAL, staged_metadata=resumable_metadata)
    return OutputState(OutputStatus.ABSENT)


def get_job_output_state(job: SlideJob, executor: Executor | None = INLINE_EXECUTOR) -> OutputState:
    """Return the state of the output that `job` requests."""
    return get_output_state(job.output, lambda metadata: job.snapshot, job.directory, job, executor)


def choose_action(job: SlideJob, state: OutputState) -> Action:
    """Return what a run does with an output in `state`. Raise a WsinormError if it may not be written."""
    assert state.status != OutputStatus.UNVERIFIED
    overwrite = job.options.overwrite
    if state.status == OutputStatus.COMPLETE and (job.is_pyramid or not overwrite):
        return Action.SKIP
    if state.status == OutputStatus.DAMAGED:
        if state.metadata and job.is_pyramid:
            return Action.RESUME
        if not state.metadata and not overwrite:
            raise DamagedFileError(state.reason)

    if job.format in formats.TIFF_FORMATS:
        check_overwrite(job.output + SIDECAR_SUFFIX, True, ownership_check=find_unowned_metadata)
    check_overwrite(job.output, True, ownership_check=formats.find_unowned_path, is_explicit=job.is_output_explicit)
    is_occupied = state.status not in (OutputStatus.ABSENT, OutputStatus.PARTIAL)
    if is_occupied and not overwrite:
        remedy = Message(t"Pass {Parameter('overwrite', True)} to replace it.")
        if state.status == OutputStatus.OUTDATED and state.metadata:
            _check_auto_stains_repeated(state.metadata, job)
            message = Message(t"{job.output}: this exists already, {state.reason}. {remedy}")
            changes = _describe_changed_settings(state.metadata, job) if state.metadata.is_current else []
            raise OutdatedOutputError(t"{message} Its {', '.join(changes)}." if changes else message)
        raise OverwriteError(t"{job.output}: this exists already. {remedy}")
    if state.staged_metadata and job.is_pyramid:
        return Action.RESUME
    return Action.REPLACE if is_occupied else Action.WRITE


def _check_auto_stains_repeated(metadata: OutputMetadata, job: SlideJob) -> None:
    """Raise if `job` expects H&E of a slide that was recognized as another stain, which `overwrite` would refuse."""
    stain_set = parse_stain_set(metadata)
    if metadata.is_recognized and stain_set != "he" and supports_auto_stains(job.transform):
        raise OverwriteError(
            t"{job.output}: this exists already, and its slide was recognized as {stain_set}, not H&E. "
            t"Pass {Parameter('stains', AUTO_STAINS)} again."
        )


def find_settings_difference(metadata: OutputMetadata, job: SlideJob) -> str | None:
    """Return how the job of `metadata` differs from that of `job`, apart from its input and version."""
    job = _select_stored_stain_set(metadata, job)
    differences = [key for key in ("task", "source") if metadata.job.get(key) != job.signature[key]]
    if not _has_same_reference(metadata, job):
        differences.append("reference")
    if _describe_changed_settings(metadata, job):
        differences.append("settings")
    return f"made with different {' and '.join(differences)}" if differences else None


def _select_stored_stain_set(metadata: OutputMetadata, job: SlideJob) -> SlideJob:
    """Resolve stains="auto" from the output's metadata, so that the slide need not be read."""
    stain_set = parse_stain_set(metadata)
    return job.with_stain_set(stain_set if stain_set in AUTO_STAIN_SETS else "he")


def _describe_changed_settings(metadata: OutputMetadata, job: SlideJob) -> list[str]:
    stored = _canonicalize_settings(metadata.job["settings"], metadata)
    requested = _canonicalize_settings(_select_stored_stain_set(metadata, job).signature["settings"], metadata)
    # Only the default fit checks the stain, so a stain set that the user stated may not be the recognized one.
    if job.transform.recognizes_stains and not metadata.is_recognized and stored.get("stains") is not None:
        requested = requested | {"stains": AUTO_STAINS}
    names = [name for name in stored | requested if stored.get(name) != requested.get(name)]
    return [f"{name} was {stored.get(name)} and is now {requested.get(name)}" for name in names]


def _find_job_difference(
    metadata: OutputMetadata, output: str, directory: CohortDirectory | None, job: SlideJob | None
) -> str | None:
    if not metadata.is_current:
        return f"made by wsinorm {metadata.written_by}, whose colors may differ"
    if job:
        return find_settings_difference(metadata, job)
    if directory and directory.has_superseded(metadata, output):
        return "made with a reference that its directory no longer has"
    return None


def _canonicalize_settings(settings: dict[str, Any], metadata: OutputMetadata) -> dict[str, Any]:
    """Ignore stains="he" for a slide without the "not-he" flag, since it only turns an error into that flag."""
    if settings.get("stains") == "he" and "not-he" not in metadata.flags:
        return settings | {"stains": None}
    return settings


def _has_same_reference(metadata: OutputMetadata, job: SlideJob) -> bool:
    requested = job.transform.reference
    if metadata.job.get("reference") == job.signature["reference"]:
        return True
    stored = parse_reference_profile(metadata)
    if stored is None or requested is None:
        return False
    has_same_colors = compute_reference_digest(stored) == compute_reference_digest(requested)
    return has_same_colors and stored.dab_gain == requested.dab_gain


def _compare_input(
    metadata: OutputMetadata, snapshot: InputSnapshot, directory: CohortDirectory | None, executor: Executor | None
) -> bool | None:
    """Return whether `metadata` was made from this content, or None if that takes a read and there is no `executor`."""
    identity = metadata.input_identity
    if identity is None or identity.size != snapshot.size:
        return False
    if snapshot.matches_attributes(identity):
        return True
    if directory and directory.is_input_verified(snapshot, identity.digest):
        return True
    if executor is None:
        return None
    is_same = snapshot.matches(identity, create_segment_hasher(executor))
    if is_same and directory:
        directory.mark_input_verified(snapshot, identity.digest)
    return is_same


def is_resumable(staged_metadata: OutputMetadata, job: SlideJob, executor: Executor | None) -> bool:
    """Return whether `staged_metadata` is unfinished work on the job of `job`."""
    if _find_job_difference(staged_metadata, job.output, None, job):
        return False
    return bool(_compare_input(staged_metadata, job.snapshot, None, executor))


def _is_occupied(output: str) -> bool:
    """Return whether `output` is a file or a non-empty directory."""
    return storage.exists(output) and (storage.is_file(output) or bool(storage.list_directory(output)))
