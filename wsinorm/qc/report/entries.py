"""Finding the outputs that a report covers, and the QC issues of each."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath

from wsinorm.color.density import Float64Array
from wsinorm.color.lab import PURE_WHITE
from wsinorm.engine.output_metadata import parse_stain_set
from wsinorm.engine.output_state import OutputState, OutputStatus, get_output_state
from wsinorm.engine.summary import Summary, SummaryIndex, SummaryRow
from wsinorm.engine.verification import describe_unpublished
from wsinorm.errors import InputNotFoundError, WsinormError, format_error, to_cli_text
from wsinorm.io import storage
from wsinorm.io.writers import formats
from wsinorm.io.writers.layout import RGB
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import OTHER_STAINS
from wsinorm.qc.issues import QCIssue, Severity, find_issues
from wsinorm.qc.report.methods_section import MethodDescription, describe_output_method
from wsinorm.qc.report.previews import OutputPreviews, compute_tissue_colors

logger = logging.getLogger(__name__)

#: The longer side, in pixels, of the overview from which the tissue's color is measured.
COLOR_OVERVIEW_SIZE = 128
DELETE_ROW_ADVICE = "To exclude it, delete its row from summary.csv, or from the manifest before the next run."


@dataclass(eq=False)
class ReportEntry:
    """The QC result of one output. It holds no images, because one is kept for every output of a cohort."""

    path: str
    #: The path, relative to the common parent directory of all entries.
    name: str = ""
    #: The position in order of path, counted from 1.
    number: int = 0
    issues: list[QCIssue] = field(default_factory=list)
    #: As in `Outcome`.
    stain_set: str | None = None
    #: Whether its status comes from its directory's summary.csv.
    is_in_summary: bool = field(default=False, repr=False)
    has_pixels: bool = field(default=False, repr=False)
    #: Identifies its reference or its model. Outputs with the same digest are expected to match in color.
    target_digest: str | None = field(default=None, repr=False)
    #: False if at most its background was changed, so that its tissue need not resemble that of other outputs.
    matches_stains: bool = field(default=True, repr=False)
    method_description: MethodDescription | None = field(default=None, repr=False)
    #: The tissue's median color in CIELAB, of shape (3,). None if there is no image with tissue.
    lab_before: Float64Array | None = field(default=None, repr=False)
    lab_after: Float64Array | None = field(default=None, repr=False)

    @property
    def severity(self) -> Severity:
        """The severity of the worst issue."""
        return min((issue.severity for issue in self.issues), default=Severity.SOUND)

    @property
    def status(self) -> str:
        """One of "unusable", "doubtful" and "sound"."""
        return self.severity.name.lower()

    def get_sort_key(self) -> tuple[int, int, int]:
        """Return a key that orders entries by severity, then by descending issue count, then by path."""
        return self.severity, -len(self.issues), self.number

    def mark_unusable(self, label: str, message: str, advice: str = "") -> None:
        """Add an issue of the worst severity, before all others."""
        message = to_cli_text(message).removeprefix(f"{self.path}: ")
        self.issues.insert(0, QCIssue(label, message, Severity.UNUSABLE, advice))


@contextmanager
def record_read_errors(entry: ReportEntry) -> Iterator[None]:
    """Convert any exception into an issue of `entry`."""
    try:
        yield
    except Exception as error:  # One output's failure must not end the cohort's report.
        if os.environ.get("WSINORM_TRACEBACK"):
            raise
        logger.debug("%s: cannot be read: %s", entry.path, format_error(error))
        message = to_cli_text(format_error(error))
        if not isinstance(error, WsinormError):
            message = f"it cannot be read ({message}). Check it with wsinorm verify."
        entry.has_pixels = False
        entry.lab_before = None
        entry.lab_after = None
        # summary.csv may have the same error, and damage that `wsinorm verify` has found explains it.
        is_duplicate = any(issue.message in message or issue.label == "damaged" for issue in entry.issues)
        if not is_duplicate:
            entry.mark_unusable("unreadable", message)


def find_entries(paths: Sequence[storage.PathOrUrl]) -> list[ReportEntry]:
    """Return an entry for each output at or under `paths`, in order of path.

    A directory with a summary.csv contributes its rows, which include failed and missing outputs.
    """
    entry_by_path: dict[str, ReportEntry] = {}
    for path in paths:
        _collect_entries(storage.normalize_path(path), entry_by_path)
    if not any(entry.issues or formats.is_output_started(entry.path) for entry in entry_by_path.values()):
        missing_path = next(iter(entry_by_path), paths[0])
        raise InputNotFoundError(f"{missing_path}: there is no such output. Check the path.")

    entries = [entry_by_path[path] for path in sorted(entry_by_path)]
    prefix_length = _get_common_directory_length(entries[0].path, entries[-1].path)
    for number, entry in enumerate(entries, 1):
        entry.name = entry.path[prefix_length:]
        entry.number = number
    return entries


def _collect_entries(path: str, entry_by_path: dict[str, ReportEntry]) -> None:
    """Add the entries at or under `path` to `entry_by_path`. A summary row takes precedence over a listed file."""
    try:
        output_paths = formats.expand_output_paths([path])
    except WsinormError:
        if not Summary(path).is_valid():
            raise
        output_paths = []  # Every slide of the cohort has failed.

    for summary in _find_summaries(path, output_paths):
        summary_entry = ReportEntry(summary.path)
        with record_read_errors(summary_entry):
            row_entries = [_create_row_entry(summary.directory, row) for row in summary.compute_rows()]
            entry_by_path.update((entry.path, entry) for entry in row_entries)
            output_paths = [output for output in output_paths if os.path.dirname(output) != summary.directory]
        if summary_entry.issues:
            entry_by_path[summary_entry.path] = summary_entry

    for output_path in output_paths:
        entry_by_path.setdefault(output_path, ReportEntry(output_path))


def _find_summaries(root: str, output_paths: list[str]) -> list[Summary]:
    """Return the summaries in `root` and in every directory between it and an output."""
    directories = {root}
    for output_path in output_paths:
        relative_path = PurePath(output_path.removeprefix(root).lstrip("/"))
        directories.update(f"{root}/{parent}" for parent in relative_path.parents[:-1])
    summaries = [Summary(directory) for directory in sorted(directories) if not formats.infer_format(directory)]
    return [summary for summary in summaries if storage.exists(summary.path)]


def _get_common_directory_length(first_path: str, last_path: str) -> int:
    """Return the length of the common parent directory, with its slash. `os.path.commonpath` takes no URLs."""
    length = 0
    for first_name, last_name in zip(first_path.split("/")[:-1], last_path.split("/")[:-1], strict=False):
        if first_name != last_name:
            break
        length += len(first_name) + 1
    return length


def _create_row_entry(directory: str, row: SummaryRow) -> ReportEntry:
    entry = ReportEntry(f"{directory}/{row.name}", is_in_summary=True)
    match row.status:
        case "failed":
            entry.mark_unusable("failed", row.cause or "its last run failed.", DELETE_ROW_ADVICE)
        case "pending":
            entry.mark_unusable("unfinished", "it has not been started. Run the job again.")
        case "missing":
            entry.mark_unusable(
                "missing", "it was done, but it no longer exists. Run the job again.", DELETE_ROW_ADVICE
            )
        case "outdated":
            entry.mark_unusable("outdated", row.cause or "its input or its reference has changed.")
    return entry


def load_entry(entry: ReportEntry, summary_index: SummaryIndex) -> None:
    """Fill in `entry` from its output's metadata and overview."""
    if entry.issues and not (formats.infer_format(entry.path) and storage.exists(entry.path)):
        return
    with record_read_errors(entry):
        state = get_output_state(entry.path) if entry.is_in_summary else summary_index.get_state(entry.path)
        metadata = state.metadata
        if metadata is None:
            if not entry.issues or state.status == OutputStatus.DAMAGED:
                label = "unfinished" if state.staged_metadata else "unreadable"
                entry.mark_unusable(label, describe_unpublished(entry.path, state))
            return
        _add_state_issues(entry, state, metadata)
        entry.issues += find_issues(metadata.diagnosis)
        entry.stain_set = parse_stain_set(metadata)
        if metadata.layout.samples == RGB:
            settings = metadata.job["settings"]
            entry.target_digest = str(metadata.job["reference"] or settings.get("model"))
            entry.matches_stains = settings.get("method") != IDENTITY_METHOD and entry.stain_set != OTHER_STAINS
            entry.method_description = describe_output_method(metadata)
            entry.lab_before, entry.lab_after = _measure_tissue_colors(entry.path, metadata)
        entry.has_pixels = True


def _add_state_issues(entry: ReportEntry, state: OutputState, metadata: OutputMetadata) -> None:
    if not metadata.is_current:
        # An older version's output is still usable, but its colors do not match this version's.
        entry.issues = [issue for issue in entry.issues if issue.label != "outdated"]
        entry.issues.append(QCIssue("outdated", to_cli_text(state.remedy), Severity.DOUBTFUL))
    elif state.status == OutputStatus.OUTDATED:
        entry.mark_unusable("outdated", state.remedy)
    if not metadata.complete:
        entry.mark_unusable("damaged", "wsinorm verify found damage in it. Run the job again to repair it.")


def _measure_tissue_colors(path: str, metadata: OutputMetadata) -> tuple[Float64Array | None, Float64Array | None]:
    before, [after] = OutputPreviews(path, metadata).read_overview(COLOR_OVERVIEW_SIZE)
    background_before = metadata.source["white"] if metadata.source else PURE_WHITE
    background_after = metadata.reference["white"] if metadata.reference else PURE_WHITE
    return compute_tissue_colors(before, after, background_before, background_after)
