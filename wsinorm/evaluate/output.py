"""Writing a study as CSV files, an HTML page and a plain-text table."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from wsinorm._utils.html import encode_data_url, format_number, render_template
from wsinorm.evaluate.comparison import Study
from wsinorm.evaluate.features import AUGMENTATION_METHOD
from wsinorm.evaluate.probes import PROBE_DIRECTIONS
from wsinorm.evaluate.summary import Comparison, PairedTestResult
from wsinorm.io.csv_io import serialize_table
from wsinorm.io.writers.html_output import write_html_directory
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.qc.html.plots import render_box_plot

TABLE_FILE_NAMES = ("summary.csv", "per-image.csv", "per-group.csv", "tests.csv")
MEASURE_TITLES = {"ssim": "SSIM", "nmi": "NMI", "bicc": "BiCC", "wscc": "WsCC"}
_MEASURE_DESCRIPTIONS = {
    "ssim": "Structural similarity to the input. 1 means unchanged.",
    "nmi": "Median intensity divided by maximum intensity. Paler images also raise it.",
    "bicc": "The same ratio, between the images of a group.",
    "wscc": "NMI times BiCC, averaged over a group.",
}
#: The columns of a probe measure: its value, its interval, and the interval of its difference from no normalization.
_PROBE_COLUMN_SUFFIXES = ("", " low", " high", " change low", " change high")

_Row = Mapping[str, object]


def write_study(study: Study, output_directory: str, reference_name: str, overwrite: bool = False) -> None:
    """Write index.html and `TABLE_FILE_NAMES`. The first method is tested against the others."""
    comparison = study.comparison
    tests = comparison.tests(next(iter(comparison.scores)))
    summary_rows = [{"method": method, **values} for method, values in _collect_overall_scores(study).items()]
    image_columns = _merge_keys(scores.per_image for scores in comparison.scores.values())
    group_columns = _merge_keys(scores.per_group for scores in comparison.scores.values())
    tables = [
        _serialize_rows(_merge_keys(summary_rows), summary_rows),
        _serialize_rows(["method", "image", "group", *image_columns], _iter_image_rows(comparison)),
        _serialize_rows(["method", "group", *group_columns], _iter_group_rows(comparison)),
        _serialize_rows(PairedTestResult._fields, [test._asdict() for test in tests]),
    ]
    page = _render_page(study, tests, reference_name)
    write_html_directory(output_directory, page, dict(zip(TABLE_FILE_NAMES, tables, strict=True)), overwrite)


def format_summary_table(study: Study) -> list[str]:
    """Return the lines of a plain-text table of the measures that rank the methods."""
    measures = list(study.probes.figures) if study.probes else []
    measures += _find_best_methods(study.comparison)
    rows = [["method", *measures]]
    for method, values in _collect_overall_scores(study).items():
        rows.append([method] + [format_number(values.get(measure)) for measure in measures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def _collect_overall_scores(study: Study) -> dict[str, dict[str, float]]:
    """Return the rows of summary.csv by method. A probe measure that is unavailable still has its columns, as NaN."""
    rows = {method: dict(scores.overall) for method, scores in study.comparison.scores.items()}
    if study.probes is None:
        return rows
    rows.setdefault(AUGMENTATION_METHOD, {})
    for measure in PROBE_DIRECTIONS:
        accuracies = study.probes.figures.get(measure, {})
        columns = [measure + suffix for suffix in _PROBE_COLUMN_SUFFIXES]
        for method, row in rows.items():
            if method in accuracies:
                accuracy = accuracies[method]
                change = accuracy.subtract(accuracies[IDENTITY_METHOD])
                row.update(zip(columns, [accuracy.value, *accuracy.interval, *change.interval], strict=True))
            else:
                row.update(dict.fromkeys(columns, math.nan))
    return rows


def _iter_image_rows(comparison: Comparison) -> Iterator[_Row]:
    for method, scores in comparison.scores.items():
        for index, sample in enumerate(comparison.samples):
            values = {measure: series[index] for measure, series in scores.per_image.items()}
            yield {"method": method, "image": sample.name, "group": sample.group, **values}


def _iter_group_rows(comparison: Comparison) -> Iterator[_Row]:
    for method, scores in comparison.scores.items():
        for index, group in enumerate(comparison.groups):
            values = {measure: series[index] for measure, series in scores.per_group.items()}
            yield {"method": method, "group": group, **values}


def _merge_keys(mappings: Iterable[Mapping[str, object]]) -> list[str]:
    """Return the union of the keys, in order of first occurrence."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _serialize_rows(columns: Sequence[str], rows: Iterable[_Row]) -> bytes:
    rounded_rows = ({column: _round_cell(value) for column, value in row.items()} for row in rows)
    return serialize_table(columns, rounded_rows)


def _round_cell(value: object) -> object:
    """Round a float to six significant digits, and convert NaN to an empty cell."""
    if not isinstance(value, float):
        return value
    return None if math.isnan(value) else float(f"{value:.6g}")


def _find_best_methods(comparison: Comparison) -> dict[str, str]:
    """Return the best method for each ranking measure that at least one method has."""
    best_methods = {}
    for measure, direction in comparison.directions.items():
        values = {}
        for method, scores in comparison.scores.items():
            value = scores.overall.get(measure, math.nan)
            if not math.isnan(value):
                values[method] = direction * value
        if measure == "ssim" and len(values) > 1:
            values.pop(IDENTITY_METHOD, None)  # Unchanged images always have the highest SSIM.
        if values:
            best_methods[measure] = max(values, key=values.__getitem__)
    return best_methods


def _describe_measure(measure: str) -> str:
    if measure.endswith(" spread"):
        class_name = measure.removesuffix(" spread")
        return f"The distance of an image's {class_name} color from the mean. 2 is just noticeable."
    return _MEASURE_DESCRIPTIONS.get(measure, "The standard deviation of the estimated stain vector within a group.")


def _render_plot(comparison: Comparison, measure: str, title: str) -> str:
    series_by_method = {}
    for method, scores in comparison.scores.items():
        series = scores.get_series(measure)
        if series is not None:
            series_by_method[method] = series
    return render_box_plot(series_by_method, title)


def _render_page(study: Study, tests: Sequence[PairedTestResult], reference_name: str) -> str:
    comparison = study.comparison
    best_methods = _find_best_methods(comparison)
    titles = {measure: MEASURE_TITLES.get(measure, measure.capitalize()) for measure in best_methods}
    crop_urls = {
        image_name: {method: encode_data_url(crop) for method, crop in crops.items()}
        for image_name, crops in study.sheet.items()
    }
    return render_template(
        "wsinorm.evaluate",
        "evaluate.html",
        comparison=comparison,
        conclusions=study.verdicts,
        errors=study.left_out,
        probes=study.probes,
        probe_directions=PROBE_DIRECTIONS,
        reference_name=reference_name,
        mask_count=len([sample for sample in comparison.samples if sample.mask is not None]),
        titles=titles,
        descriptions={measure: _describe_measure(measure) for measure in titles},
        best_methods=best_methods,
        plots={measure: _render_plot(comparison, measure, title) for measure, title in titles.items()},
        tests={(test.other, test.measure): test for test in tests},
        crop_urls=crop_urls,
    )
