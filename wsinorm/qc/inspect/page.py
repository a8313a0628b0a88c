"""Writing the files of an inspection: its HTML page, slides.csv and reference.json."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from wsinorm._utils.html import create_element, encode_data_url, format_css_color, render_template
from wsinorm.color.density import Float64Array
from wsinorm.color.lab import lab_to_rgb
from wsinorm.color.pixels import Pixels
from wsinorm.engine.previews import decode_preview
from wsinorm.engine.profile_cache import REFERENCE_FILE
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.io import storage
from wsinorm.io.csv_io import protect_text, serialize_table
from wsinorm.io.manifest import REDACTED_COLUMN, ROW_OPTIONS
from wsinorm.io.writers.html_output import write_html_directory
from wsinorm.methods.profile import Profile
from wsinorm.qc.inspect.clustering import MAX_SAMPLED_SLIDES, NUCLEI, OTHER_TISSUE, compute_color_distances
from wsinorm.qc.inspect.inspection import SLIDES_FILE, Inspection, list_redacted_columns
from wsinorm.qc.inspect.results import InspectionResult
from wsinorm.qc.issues import Severity
from wsinorm.qc.report.color_plots import create_chroma_scales, render_scatter_plot
from wsinorm.qc.report.methods_section import describe_normalization
from wsinorm.sampling.regions import sample_with_fixed_seed

#: The columns that slides.csv always has, before the `wsinorm_*` options.
RESULT_COLUMNS = ("path", "name", "status", "flags", "group", "distance", "cause", "stain_set")

MAX_FLAGGED_SLIDES = 200
MAX_COMPARISON_ROWS = 5
MAX_GROUP_EXAMPLES = 6
MAX_STAIN_SET_EXAMPLES = 24
MAX_ALTERNATIVES = 2
#: A plot with more points than this labels each group, and not each point.
MAX_LABELED_POINTS = 200
#: This scales the distances of flagged slides, so that the comparison shows them only if there are too few others.
FLAGGED_SLIDE_WEIGHT = 1e-3


class _ColorGroup(NamedTuple):
    letter: str
    slide_count: int
    #: CSS colors, by component.
    swatches: dict[str, str]
    #: The frequency of each value, by manifest column.
    value_counts: dict[str, Counter[str]]
    examples: list[InspectionResult]


class _ReferenceColumn(NamedTuple):
    title: str
    #: None for a reference that is not one of the inspected slides.
    result: InspectionResult | None
    profile: Profile


class _ComparisonRow(NamedTuple):
    result: InspectionResult
    #: The slide's crop under each reference, as data URLs.
    images: list[str]


def write_inspection(inspection: Inspection) -> None:
    """Write the page, slides.csv and reference.json, and set `inspection.previous_reference_path`."""
    files = {SLIDES_FILE: _serialize_slides_table(inspection)}
    if inspection.reference:
        files[REFERENCE_FILE] = inspection.reference.to_json().encode()
        inspection.previous_reference_path = _back_up_reference(inspection.output_directory, inspection.reference)
    write_html_directory(inspection.output_directory, _render_page(inspection), files, True)


def _back_up_reference(directory: str, new_reference: Profile) -> str | None:
    """Copy a stored reference that differs from `new_reference`, since outputs may depend on it. Return the path."""
    path = storage.join_path(directory, REFERENCE_FILE)
    if not storage.exists(path):
        return None
    digest = Profile.load(path).digest
    if digest == new_reference.digest:
        return None
    backup_path = storage.join_path(directory, f"reference-{digest}.json")
    storage.write_bytes(backup_path, storage.read_bytes(path))
    return backup_path


def _serialize_slides_table(inspection: Inspection) -> bytes:
    """Return slides.csv, which is also a manifest. Any further column appears only if some row has a value in it."""
    rows = [_create_table_row(inspection, result) for result in inspection.results]
    columns = [*RESULT_COLUMNS, *(f"wsinorm_{option}" for option in ROW_OPTIONS)]
    for row in rows:
        columns += [column for column, value in row.items() if value and column not in columns]
    return serialize_table(columns, rows)


def _create_table_row(inspection: Inspection, result: InspectionResult) -> dict[str, object]:
    job = result.job
    row: dict[str, object] = {
        "path": job.printable_input,
        "name": protect_text(result.name.replace("/", "-")),
        "status": result.status,
        "flags": " ".join(issue.label.replace(" ", "-") for issue in result.issues if issue.label != "refused"),
        "group": result.group,
        "distance": None if result.distance is None else round(result.distance, 1),
        "cause": None if result.profile else result.issues[0].message,
        "stain_set": result.stain_set,
        "wsinorm_scene": job.scene,
    }
    for option, value in job.row_overrides:
        row[f"wsinorm_{option}"] = value
    row[REDACTED_COLUMN] = " ".join(list_redacted_columns(job))
    for column, value in inspection.get_manifest_values(result).items():
        row.setdefault(column, value)
    return row


def _render_page(inspection: Inspection) -> str:
    results = inspection.results
    flagged_results = [result for result in results if result.severity < Severity.SOUND]
    flagged_results.sort(key=lambda result: result.severity)
    reference_columns = _list_reference_columns(inspection)
    return render_template(
        "wsinorm.qc.html",
        "inspect.html",
        inspection=inspection,
        status_counts=Counter(result.status for result in results),
        flagged_results=flagged_results[:MAX_FLAGGED_SLIDES],
        omitted_count=len(flagged_results[MAX_FLAGGED_SLIDES:]),
        groups=_summarize_groups(inspection),
        other_stain_results=_group_other_stains(results),
        max_examples=MAX_STAIN_SET_EXAMPLES,
        plots=_render_color_plots(inspection),
        reference_columns=reference_columns,
        comparison_rows=_create_comparison_rows(inspection, [column.profile for column in reference_columns]),
        methods_paragraph=_format_methods_paragraph(inspection),
    )


def _group_other_stains(results: Sequence[InspectionResult]) -> dict[str, list[InspectionResult]]:
    """Return the fitted slides whose stains are not the reference's, by stain set."""
    results_by_stain_set = defaultdict(list)
    for result in results:
        if len(result.group) > 1:  # The group of any other slide is a letter.
            results_by_stain_set[str(result.stain_set)].append(result)
    return dict(results_by_stain_set)


def _format_methods_paragraph(inspection: Inspection) -> str | None:
    reference = inspection.reference
    if reference is None:
        return None
    settings = {"icc": inspection.results[0].job.options.icc}
    slide_count = sum(1 for result in inspection.compared_results if not result.job.has_override("reference"))
    return describe_normalization(reference.fitted_with, reference.digest, settings).format_paragraph(slide_count)


def _summarize_groups(inspection: Inspection) -> list[_ColorGroup]:
    indices_by_letter = defaultdict(list)
    for index, result in enumerate(inspection.compared_results):
        indices_by_letter[result.group].append(index)

    groups = []
    for letter, indices in sorted(indices_by_letter.items()):
        members = [inspection.compared_results[index] for index in indices]
        colors = inspection.colors[indices]
        median_colors = np.median(colors, axis=0)
        css_colors = map(format_css_color, lab_to_rgb(median_colors))
        swatches = dict(zip(("nuclei", "rest", "glass"), css_colors, strict=True))
        value_counts = {}
        for association in inspection.associations.values():
            values = (inspection.get_manifest_values(member).get(association.column) for member in members)
            value_counts[association.column] = Counter(value or "none" for value in values)
        distances = compute_color_distances(colors, median_colors[None])[:, 0]
        examples = [members[index] for index in distances.argsort()[:MAX_GROUP_EXAMPLES]]
        groups.append(_ColorGroup(letter, len(members), swatches, value_counts, examples))
    return groups


def _render_color_plots(inspection: Inspection) -> dict[str, Markup]:
    """Return an SVG scatter plot for each tissue component, by title."""
    indices = sample_with_fixed_seed(range(len(inspection.compared_results)), MAX_SAMPLED_SLIDES)
    if len(indices) < 2:
        return {}
    results = [inspection.compared_results[index] for index in indices]
    plots = {}
    for component, title in ((NUCLEI, "The nuclei"), (OTHER_TISSUE, "The rest of the tissue")):
        lab = np.ascontiguousarray(inspection.colors[indices, component])
        plots[title] = _render_color_plot(results, lab, f"The color of {title.lower()}, for each slide")
    return plots


def _render_color_plot(results: Sequence[InspectionResult], lab: Float64Array, description: str) -> Markup:
    """Plot a* against b*. `lab` has one CIELAB color for each result, of shape (n, 3)."""
    x_scale, y_scale = create_chroma_scales(lab)
    is_dense = len(results) > MAX_LABELED_POINTS
    elements = []
    for result, (_, a, b), rgb in zip(results, lab, lab_to_rgb(lab), strict=True):
        point = create_element(
            "circle",
            create_element("title", f"{result.name}, group {result.group}"),
            class_=f"dot {result.status}",
            cx=x_scale(a),
            cy=y_scale(b),
            r=4 if is_dense else 8,
            fill=format_css_color(rgb),
        )
        elements.append(point)
        if not is_dense:
            elements.append(create_element("text", result.group, x=x_scale(a), y=y_scale(b) + 3.5, class_="letter"))
    if is_dense:
        for group in sorted({result.group for result in results}):
            is_member = [result.group == group for result in results]
            _, a, b = np.median(lab[is_member], axis=0)
            elements.append(create_element("text", group, x=x_scale(a), y=y_scale(b) + 6, class_="letter large"))
    return render_scatter_plot(elements, x_scale, y_scale, description)


def _list_reference_columns(inspection: Inspection) -> list[_ReferenceColumn]:
    """Return the reference, followed by its alternatives."""
    if inspection.reference is None:
        return []
    title = "Kept" if inspection.kept_reference else "Suggested"
    alternative_title = "Alternative" if inspection.kept_reference else "Runner-up"
    alternatives = [
        _ReferenceColumn(alternative_title, candidate, candidate.profile)
        for candidate in inspection.candidates
        if candidate.profile and candidate is not inspection.reference_slide
    ]
    return [_ReferenceColumn(title, inspection.reference_slide, inspection.reference), *alternatives[:MAX_ALTERNATIVES]]


def _create_comparison_rows(inspection: Inspection, references: Sequence[Profile]) -> list[_ComparisonRow]:
    """Normalize a crop of several dissimilar slides to each of `references`."""
    if not inspection.candidates or inspection.candidates[0].distance is None:
        return []
    rows = []
    for result in _select_dissimilar_slides(inspection):
        assert result.preview is not None
        crop = Pixels(decode_preview(result.preview.crop))
        images = []
        for reference in references:
            normalizer = Normalizer(
                fit_settings=reference.settings, reference=reference, source=result.profile, is_single_use=True
            )
            images.append(encode_data_url(normalizer(crop)))
        rows.append(_ComparisonRow(result, images))
    return rows


def _select_dissimilar_slides(inspection: Inspection) -> list[InspectionResult]:
    """Select slides by farthest-point sampling, starting from the reference slide, which is not returned."""
    results = inspection.compared_results
    weights = [1 if result.severity == Severity.SOUND else FLAGGED_SLIDE_WEIGHT for result in results]
    selected = [results.index(inspection.reference_slide or inspection.candidates[0])]
    for _ in range(min(MAX_COMPARISON_ROWS, len(results) - 1)):
        distances = compute_color_distances(inspection.colors, inspection.colors[selected]).min(axis=1) * weights
        distances[selected] = -1
        selected.append(int(distances.argmax()))
    return [results[index] for index in selected[1:]]
