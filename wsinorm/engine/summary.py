"""The status of every slide that any run into an output directory has listed.

A status is derived from the output itself and from its stored failure, never from the previous row alone, so that
concurrent runs can share one summary.csv. The rows only record which slides exist, and where their inputs are.
"""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import xxhash

from wsinorm.engine.cohort_directory import CohortDirectory
from wsinorm.engine.job import SlideJob
from wsinorm.engine.output_metadata import parse_stain_set
from wsinorm.engine.output_state import OutputState, OutputStatus, get_output_state
from wsinorm.engine.result import FailedOutcome, Outcome
from wsinorm.engine.summary_files import SUMMARY_FILE, Failure, FailureStore, SummaryTable
from wsinorm.engine.summary_files import SummaryRow as SummaryRow
from wsinorm.errors import OutdatedOutputError, OverwriteError, WsinormError, format_error, to_cli_text
from wsinorm.executors.base import INLINE_EXECUTOR
from wsinorm.io import storage
from wsinorm.io.identity import InputSnapshot
from wsinorm.io.writers import formats
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.overwrite_policy import InputPaths, check_overwrite

MIN_WRITE_INTERVAL_SECONDS = 30.0
#: During a run, the interval between rewrites is at least this many times the duration of one rewrite.
WRITE_INTERVAL_FACTOR = 50
MAX_REFRESH_ATTEMPTS = 4
#: Rows are computed on threads, since each may wait for a file system or read a copied input.
THREAD_COUNT = 8


class Summary:
    """The summary of `directory`. `jobs` and `overwrite` are those of the current run, if there is one."""

    def __init__(self, directory: str, jobs: Sequence[SlideJob] = (), overwrite: bool = False) -> None:
        self.directory = directory
        self._table = SummaryTable(directory)
        self.path = self._table.path
        self._failure_store = FailureStore(directory)
        self._jobs = {job.name: job for job in jobs}
        self._overwrite = overwrite
        #: The results of this run, which need not be read back from the disk.
        self._done_rows: dict[str, SummaryRow] = {}
        self._new_failures: dict[str, Failure] = {}
        self._next_write_time = time.monotonic() + MIN_WRITE_INTERVAL_SECONDS

    def is_valid(self) -> bool:
        """Return whether summary.csv exists and can be parsed."""
        try:
            if not storage.exists(self.path):
                return False
            self._table.load_rows()
        except WsinormError, OSError:
            return False
        return True

    def check_writable(self, input_paths: InputPaths) -> None:
        """Raise if summary.csv is another kind of file, or one of `input_paths`."""
        self._table.load_rows()
        check_overwrite(self.path, True, input_paths, lambda path: None)

    def load_rows(self) -> dict[str, SummaryRow]:
        """Return the slides' rows by name, as the file has them."""
        return self._table.load_rows()

    def add_pending_rows(self) -> None:
        """Add this run's new slides, so that they are listed even if the run is killed."""
        existing_rows = self._table.load_rows()
        new_rows = [
            SummaryRow(name, input=job.printable_input) for name, job in self._jobs.items() if name not in existing_rows
        ]
        for row in new_rows:
            self._failure_store.delete_failure(row.name)
        if new_rows:
            self._table.update_rows(new_rows)

    def invalidate_rows(self) -> None:
        """Mark every `done` row as outdated until the next refresh, before the directory's reference changes."""
        done_rows = [row for row in self._table.load_rows().values() if row.status == "done"]
        self._table.update_rows(row._replace(status="outdated") for row in done_rows)

    def drop_stale_rows(self, manifest: storage.PathOrUrl | None = None) -> None:
        """Delete the rows without an output whose input this run has renamed, or `manifest` no longer lists."""
        directory = CohortDirectory(self.directory)
        manifest_path = str(storage.normalize_path(manifest)) if manifest else None
        previously_listed = directory.load_manifest_names(manifest_path) if manifest_path else set()
        stale_names = self._find_stale_names(previously_listed)
        if stale_names:
            for name in self._table.delete_rows(stale_names):
                self._failure_store.delete_failure(name)
        if manifest_path:
            # A slide that left the manifest stays recorded while it has a row, which is dropped with its output.
            listed = (self._table.load_names() & previously_listed) | self._jobs.keys()
            if listed != previously_listed:
                directory.save_manifest_names(manifest_path, listed)

    def record_outcome(self, job: SlideJob, outcome: Outcome) -> None:
        """Record the result of `job`, and rewrite summary.csv if that is due."""
        with suppress(OSError, WsinormError):  # The job may have failed because of this very disk.
            if outcome.cause:
                self._record_failure(job, outcome)
            else:
                self._record_success(job, outcome)
            start_time = time.monotonic()
            if start_time > self._next_write_time:
                self._table.update_rows(self.compute_rows())
                duration = time.monotonic() - start_time
                self._next_write_time = start_time + max(MIN_WRITE_INTERVAL_SECONDS, WRITE_INTERVAL_FACTOR * duration)

    def refresh_rows(self, names: Sequence[str] | None = None) -> None:
        """Rewrite the rows of `names`, or all rows.

        This repeats until the file is stable, since a write may have replaced a concurrent run's newer rows.
        """
        for _ in range(MAX_REFRESH_ATTEMPTS):
            has_changed = self._table.update_rows(self.compute_rows(names))
            if not has_changed:
                break

    def compute_rows(self, names: Sequence[str] | None = None) -> list[SummaryRow]:
        """Return the current rows of `names`, or of every listed slide and every output in the directory."""
        listed_rows = self._table.load_rows()
        for name, job in self._jobs.items():
            row = listed_rows.get(name, SummaryRow(name))
            listed_rows[name] = row._replace(input=job.printable_input)
        # Only a listed slide has a failure, so deleting its row clears that.
        failures = self._failure_store.load_failures(listed_rows) | self._new_failures
        if names is None:
            found_names = [output.removeprefix(f"{self.directory}/") for output in formats.find_outputs(self.directory)]
            names = sorted({*listed_rows, *found_names})
        directory = CohortDirectory(self.directory, is_writable=bool(self._jobs))

        def compute_row(name: str) -> SummaryRow:
            previous_row = listed_rows.get(name, SummaryRow(name))
            try:
                state = self.get_state(previous_row, directory)
            except (WsinormError, OSError) as error:
                state = OutputState(OutputStatus.DAMAGED, reason=format_error(error))
            return _derive_row(previous_row, state, failures.get(name))

        rows = dict(self._done_rows)
        remaining_names = [name for name in names if name not in rows]
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            rows.update(zip(remaining_names, pool.map(compute_row, remaining_names, buffersize=1024), strict=True))
        return [rows[name] for name in names if name in listed_rows or rows[name].status != "pending"]

    def get_state(self, row: SummaryRow, directory: CohortDirectory) -> OutputState:
        """Return the state of a row's output, checked against its input if that is reachable."""
        output = storage.join_path(self.directory, row.name)
        job = self._jobs.get(row.name)

        def find_input(metadata: OutputMetadata) -> InputSnapshot | None:
            if job:
                return InputSnapshot.from_path(job.input)
            if row.input and _can_locate_input(row.input, metadata):
                return InputSnapshot.from_path(row.input)
            return None

        # An input of this run is read in full only by the shard that owns it.
        executor = None if job else INLINE_EXECUTOR
        try:
            return get_output_state(output, find_input, directory, executor=executor)
        except WsinormError, OSError:  # An output stays usable without its input.
            return get_output_state(output, directory=directory)

    def _find_stale_names(self, previously_listed: set[str]) -> set[str]:
        inputs = {job.printable_input for job in self._jobs.values()}
        inputs |= {os.path.dirname(path) for path in inputs}
        stale_names = set()
        for name, row in self._table.load_rows().items():
            is_unlisted = name in previously_listed
            is_renamed = row.input in inputs and row.status in ("failed", "pending")
            if name in self._jobs or not (is_unlisted or is_renamed):
                continue
            output = storage.join_path(self.directory, name)
            if not storage.exists(output) and (is_unlisted or not formats.is_output_started(output)):
                stale_names.add(name)
        return stale_names

    def _record_success(self, job: SlideJob, outcome: Outcome) -> None:
        self._done_rows[job.name] = SummaryRow(
            job.name,
            "done",
            flags=" ".join(outcome.flags),
            seconds=outcome.seconds,
            input=job.printable_input,
            stain_set=outcome.stain_set,
        )
        self._failure_store.delete_failure(job.name)
        if job.directory and job.has_own_reference:
            job.directory.mark_own_reference(job.output)

    def _record_failure(self, job: SlideJob, outcome: Outcome) -> None:
        metadata_hash = None
        with suppress(WsinormError, OSError):
            metadata_hash = _hash_complete_metadata(formats.load_output_metadata(job.output))
        error = outcome.error if isinstance(outcome, FailedOutcome) else None

        if metadata_hash is None:
            status = "failed"
        elif isinstance(error, OutdatedOutputError):
            status = "outdated"
        elif self._overwrite and not isinstance(error, OverwriteError):
            status = "failed"  # The run was to replace the complete output, and broke down.
        else:
            return  # The complete output stays `done`.
        failure = Failure(job.name, job.printable_input, to_cli_text(outcome.cause or ""), metadata_hash, status)
        self._new_failures[job.name] = failure
        self._failure_store.save_failure(failure)


class _LoadedSummary(NamedTuple):
    summary: Summary
    directory: CohortDirectory
    rows: dict[str, SummaryRow]


class SummaryIndex:
    """Finds the summary that lists an output, which is where the path of its input is stored."""

    def __init__(self) -> None:
        self._summaries: dict[str, _LoadedSummary | None] = {}

    def get_state(self, output: str) -> OutputState:
        """Return the state of `output`, checked against its input and its directory if a summary lists it."""
        match = self._find_row(output)
        if match is None:
            return get_output_state(output)
        loaded, row = match
        return loaded.summary.get_state(row, loaded.directory)

    def refresh_row(self, output: str) -> None:
        """Rewrite the row of `output`, unless no summary lists it, or it is outdated already."""
        match = self._find_row(output)
        if match is None:
            return
        loaded, row = match
        if row.status != "outdated":
            with suppress(OSError):  # A read-only archive can still be verified.
                loaded.summary.refresh_rows([row.name])

    def _find_row(self, output: str) -> tuple[_LoadedSummary, SummaryRow] | None:
        """Search the ancestors of `output`, from the nearest."""
        directory = output.rpartition("/")[0]
        while "/" in directory.rstrip("/:") and not storage.is_http_url(directory):
            if directory not in self._summaries:
                self._summaries[directory] = _load_summary(directory)
            loaded = self._summaries[directory]
            name = output.removeprefix(f"{directory}/")
            if loaded and name in loaded.rows:
                return loaded, loaded.rows[name]
            directory = directory.rpartition("/")[0]
        return None


def _load_summary(directory: str) -> _LoadedSummary | None:
    if not storage.exists(f"{directory}/{SUMMARY_FILE}"):
        return None
    summary = Summary(directory)
    if not summary.is_valid():
        return None
    return _LoadedSummary(summary, CohortDirectory(directory), summary.load_rows())


def _derive_row(previous_row: SummaryRow, state: OutputState, failure: Failure | None) -> SummaryRow:
    """Return a slide's row, given its previous row, the state of its output, and its last failure."""
    empty_row = SummaryRow(previous_row.name, input=previous_row.input)
    if state.status == OutputStatus.DAMAGED and not state.metadata:
        return empty_row._replace(status="failed", cause=failure.cause if failure else to_cli_text(state.reason))

    metadata_hash = _hash_complete_metadata(state.metadata) if failure else None
    if failure and failure.status == "failed" and metadata_hash in (None, failure.metadata_hash):
        return empty_row._replace(status="failed", cause=failure.cause)

    metadata = state.metadata or state.staged_metadata
    if metadata is None:
        if previous_row.status == "failed":
            return previous_row
        had_output = previous_row.status in ("done", "outdated", "missing")
        return empty_row._replace(status="missing" if had_output else "pending")

    cause = None
    if failure and metadata_hash and metadata_hash == failure.metadata_hash:
        status = "outdated"
        cause = failure.cause
    elif state.status == OutputStatus.OUTDATED:
        status = "outdated"
        cause = to_cli_text(state.remedy)
    elif state.status == OutputStatus.COMPLETE:
        status = "done"
    elif state.status == OutputStatus.UNVERIFIED:
        status = "pending"
    else:
        status = "unfinished"
    return SummaryRow(
        previous_row.name,
        status,
        cause,
        flags=" ".join(metadata.flags),
        seconds=round(metadata.seconds, 2),
        input=previous_row.input or metadata.input_name,
        stain_set=parse_stain_set(metadata),
    )


def _can_locate_input(path: str, metadata: OutputMetadata) -> bool:
    """Return False for a URL whose secret was removed, and for the bare file name of a slide that no run has listed."""
    if storage.is_url(path):
        return not metadata.job["input"].get("has_secret_url")
    return os.path.isabs(path)


def _hash_complete_metadata(metadata: OutputMetadata | None) -> str | None:
    if metadata is None or not metadata.complete:
        return None
    return xxhash.xxh3_64_hexdigest(metadata.to_bytes())
