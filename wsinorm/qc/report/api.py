"""Writing the report. It reads only the outputs, and never opens a source slide."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tqdm import tqdm

from wsinorm._utils.console import show_log
from wsinorm._utils.html import render_template
from wsinorm.engine.summary import SummaryIndex
from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.executors.base import count_available_cores
from wsinorm.io import storage
from wsinorm.io.storage import PathOrUrl
from wsinorm.io.writers import formats
from wsinorm.io.writers.overwrite_policy import InputPaths, check_overwrite, prepare_output_file
from wsinorm.qc.issues import Severity
from wsinorm.qc.report.cards import Card, create_card
from wsinorm.qc.report.color_plots import create_color_panels, flag_color_outliers
from wsinorm.qc.report.entries import ReportEntry, find_entries, load_entry

logger = logging.getLogger(__name__)

# These limits keep the page fast to load.
MAX_DETAILED_CARDS = 50
MAX_CARDS = 2000
MAX_METHOD_PARAGRAPHS = 8


def write_report(
    outputs: PathOrUrl | Sequence[PathOrUrl], output_path: PathOrUrl, *, overwrite: bool = False, progress: bool = False
) -> list[ReportEntry]:
    """Write one self-contained HTML page that shows outputs before and after, with the worst ones first.

    The source slides are not needed. A failed or unreadable output is listed on the page, and raises no error.

    Parameters
    ----------
    outputs : path, or list of paths
        Outputs, or the output directories of cohorts.
    output_path : path
        The page to write. Its name must end in ".html" or ".htm".
    overwrite : bool
        Replace the page if it exists.
    progress : bool
        Show a progress bar on standard error, if that is a terminal.

    Returns
    -------
    list of ReportEntry
        One for each output, in the page's order. Each has a `path`, a `name`, a `status` ("unusable", "doubtful" or
        "sound"), a `stain_set` and `issues`, each of which has a `label` and a `message`.

    Examples
    --------
    >>> outcome = wsinorm.normalize_slide("slide.svs", "out/slide.zarr")
    >>> [entry] = wsinorm.write_report("out", "report.html")
    >>> entry.name, entry.status
    ('slide.zarr', 'sound')
    """
    page_path = storage.normalize_output_path(output_path)
    if not page_path.lower().endswith((".html", ".htm")):
        raise InvalidArgumentError(f"{page_path}: a report is one HTML file, so its name must end in .html or .htm.")
    paths = storage.to_path_list(outputs)
    if not paths:
        raise InvalidArgumentError(t"{Parameter('outputs')} is empty. Give at least one output or directory.")

    with show_log(progress):
        entries = find_entries(paths)
        input_paths = InputPaths([entry.path for entry in entries if formats.infer_format(entry.path)])
        check_overwrite(page_path, overwrite, input_paths, is_explicit=True)

        logger.debug("Reading the metadata of %d outputs", len(entries))
        _map_in_threads(partial(load_entry, summary_index=SummaryIndex()), entries, progress)
        flag_color_outliers(entries)
        shown_entries = _select_shown_entries(entries)
        cards = _create_cards(shown_entries, progress)

        # This is sorted last, because reading the crops may have revealed more damage.
        entries.sort(key=ReportEntry.get_sort_key)
        cards.sort(key=lambda card: card.entry.get_sort_key())
        html = _render_page(entries, shown_entries, cards)
        storage.write_bytes(
            prepare_output_file(page_path, overwrite, input_paths), html.encode(errors="backslashreplace")
        )
    return entries


def _map_in_threads[Result](
    function: Callable[[ReportEntry], Result], entries: list[ReportEntry], progress: bool
) -> list[Result]:
    with ThreadPoolExecutor(count_available_cores()) as thread_pool:
        try:
            results = thread_pool.map(function, entries)
            disable = None if progress else True  # None shows the bar on a terminal only.
            return list(tqdm(results, total=len(entries), unit="output", leave=False, disable=disable))
        finally:
            thread_pool.shutdown(cancel_futures=True)


def _select_shown_entries(entries: list[ReportEntry]) -> list[ReportEntry]:
    """Return up to `MAX_CARDS` entries: the worst ones, followed by an even sample of those that pass.

    The sample gets at least a quarter of the cards, if there are enough entries for it.
    """
    sorted_entries = sorted(entries, key=ReportEntry.get_sort_key)
    flagged = [entry for entry in sorted_entries if entry.severity < Severity.SOUND]
    passing = sorted_entries[len(flagged) :]
    reserved_count = min(len(passing), MAX_CARDS // 4)
    shown_flagged = flagged[: MAX_CARDS - reserved_count]
    sample_size = min(MAX_CARDS - len(shown_flagged), len(passing))
    sample = [passing[index * len(passing) // sample_size] for index in range(sample_size)]
    return shown_flagged + sample


def _create_cards(entries: list[ReportEntry], progress: bool) -> list[Card]:
    """Create a card per entry. If not all can be detailed, only entries with issues are."""
    candidates = [entry for entry in entries if entry.has_pixels]
    if len(candidates) > MAX_DETAILED_CARDS:
        candidates = [entry for entry in candidates if entry.issues]
    detailed_entries = set(candidates[:MAX_DETAILED_CARDS])
    return _map_in_threads(lambda entry: create_card(entry, entry in detailed_entries), entries, progress)


def _count_targets(entries: list[ReportEntry]) -> int:
    """Return the greatest number of references or models within one stain set. A model counts as H&E."""
    targets = {(entry.stain_set or "he", entry.target_digest) for entry in entries if entry.target_digest}
    return max(Counter(stain_set for stain_set, _ in targets).values(), default=0)


def _render_page(entries: list[ReportEntry], shown_entries: list[ReportEntry], cards: list[Card]) -> str:
    label_counts = Counter(issue.label for entry in entries for issue in entry.issues)
    method_counts = Counter(entry.method_description for entry in entries if entry.method_description)
    stain_set_counts = Counter(entry.stain_set for entry in entries if entry.stain_set).most_common()
    # Different stains are not expected to match, so the plots show only the most frequent stain set.
    plotted_stain_set = stain_set_counts[0][0] if len(stain_set_counts) > 1 else None

    def select_plotted(candidates: list[ReportEntry]) -> list[ReportEntry]:
        return [entry for entry in candidates if plotted_stain_set in (None, entry.stain_set)]

    return render_template(
        "wsinorm.qc.html",
        "report.html",
        entries=entries,
        cards=cards,
        status_counts=Counter(entry.status for entry in entries),
        label_counts=label_counts.most_common(),
        target_count=_count_targets(entries),
        stain_set_counts=stain_set_counts,
        plotted_stain_set=plotted_stain_set,
        method_counts=method_counts.most_common(MAX_METHOD_PARAGRAPHS),
        color_panels=create_color_panels(select_plotted(entries), select_plotted(shown_entries)),
    )
