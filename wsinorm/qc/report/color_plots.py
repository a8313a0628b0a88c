"""Tissue colors across a cohort: detecting outliers, and plotting the spread before and after."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from wsinorm._utils.html import create_element, format_css_color
from wsinorm.color.density import Float64Array
from wsinorm.color.lab import lab_to_rgb
from wsinorm.qc.html.plots import LinearScale, create_svg, render_x_axis
from wsinorm.qc.issues import create_issue
from wsinorm.qc.report.entries import ReportEntry

#: In a group of at least this size, an outlier's distance exceeds both this multiple of the median and this Delta E.
MIN_OUTLIER_GROUP_SIZE = 8
OUTLIER_MEDIAN_MULTIPLE = 3.0
MIN_OUTLIER_DELTA_E = 15.0

#: In CIELAB units, so that imperceptible differences do not appear large.
MIN_AXIS_SPAN = 20.0
MAX_LARGE_DOT_COUNT = 200

# The layout of a scatter plot, in SVG units.
SVG_WIDTH = 560
SVG_HEIGHT = 340
PLOT_LEFT = 52
PLOT_RIGHT = 548
PLOT_TOP = 8
PLOT_BOTTOM = 300
STRIP_HEIGHT = 30


class ColorPanel(NamedTuple):
    """The cohort's tissue colors, either before or after."""

    title: str
    scatter_plot: Markup
    #: Each slide's color as a stripe, in the same order on both panels.
    color_strip: Markup
    #: The median Delta E from the cohort's median color.
    spread: float


def compute_distances_to_median(lab: Float64Array) -> Float64Array:
    """Return the CIE76 Delta E, of shape (n,), from CIELAB colors of shape (n, 3) to their median."""
    return np.linalg.norm(lab - np.median(lab, axis=0), axis=1)


def find_outlier_indices(distances: Float64Array) -> list[int]:
    """Return the indices of the outliers among `distances`, which has shape (n,) and is in Delta E."""
    if len(distances) < MIN_OUTLIER_GROUP_SIZE:
        return []
    threshold = max(OUTLIER_MEDIAN_MULTIPLE * np.median(distances), MIN_OUTLIER_DELTA_E)
    return np.flatnonzero(distances > threshold).tolist()


def flag_color_outliers(entries: Sequence[ReportEntry]) -> None:
    """Add an issue to each entry whose output color is an outlier among those with the same reference.

    Patches, which have no "before" color, are skipped: they are too small to have a representative color.
    """
    entries_by_target = defaultdict(list)
    for entry in entries:
        if entry.lab_before is not None and entry.matches_stains:
            entries_by_target[entry.target_digest].append(entry)
    for group in entries_by_target.values():
        distances = compute_distances_to_median(np.array([entry.lab_after for entry in group]))
        for index in find_outlier_indices(distances):
            description = (
                f"its color is still far from the others' (ΔE {distances[index]:.0f}), "
                "because of its tissue or a poor fit"
            )
            group[index].issues.append(create_issue("stands-out", description))


def create_color_panels(entries: Sequence[ReportEntry], shown_entries: Sequence[ReportEntry]) -> list[ColorPanel]:
    """Plot the same `shown_entries` before and after, on the same axes. The spreads cover all `entries`.

    Patches have no "before" color, so a directory of them gets only the panel "After".
    """
    has_before = any(entry.lab_before is not None for entry in entries)
    stages = ("before", "after") if has_before else ("after",)
    measured_entries = [entry for entry in entries if _get_lab(entry, stages[0]) is not None]
    plotted_entries = [entry for entry in shown_entries if _get_lab(entry, stages[0]) is not None]
    if len(plotted_entries) < 2:
        return []
    lightness = _stack_lab(plotted_entries, stages[0])[:, 0]
    plotted_entries = [plotted_entries[index] for index in np.argsort(-lightness, kind="stable")]

    lab_by_stage = {stage: _stack_lab(plotted_entries, stage) for stage in stages}
    x_scale, y_scale = create_chroma_scales(np.concatenate(list(lab_by_stage.values())))
    panels = []
    for stage, lab in lab_by_stage.items():
        dots = _render_dots(plotted_entries, lab, x_scale, y_scale)
        scatter_plot = render_scatter_plot(dots, x_scale, y_scale, f"Each slide's tissue color {stage}")
        color_strip = _render_color_strip(lab, f"The same colors {stage}, as a strip")
        spread = np.median(compute_distances_to_median(_stack_lab(measured_entries, stage)))
        panels.append(ColorPanel(stage.capitalize(), scatter_plot, color_strip, float(spread)))
    return panels


def _get_lab(entry: ReportEntry, stage: str) -> Float64Array | None:
    return entry.lab_before if stage == "before" else entry.lab_after


def _stack_lab(entries: Sequence[ReportEntry], stage: str) -> Float64Array:
    """Return the entries' CIELAB colors at `stage`, with shape (n, 3)."""
    return np.array([_get_lab(entry, stage) for entry in entries])


def create_chroma_scales(lab: Float64Array) -> tuple[LinearScale, LinearScale]:
    """Return the x scale for a* and the y scale for b* that cover CIELAB colors of shape (n, 3)."""
    return _create_scale(lab[:, 1], PLOT_LEFT, PLOT_RIGHT), _create_scale(lab[:, 2], PLOT_BOTTOM, PLOT_TOP)


def _create_scale(values: Float64Array, start: float, end: float) -> LinearScale:
    center = (values.min() + values.max()) / 2
    limits = [values.min(), values.max(), center - MIN_AXIS_SPAN / 2, center + MIN_AXIS_SPAN / 2]
    return LinearScale.from_values(limits, start, end)


def render_scatter_plot(dots: Sequence[Markup], x_scale: LinearScale, y_scale: LinearScale, title: str) -> Markup:
    """Return an SVG with a* and b* axes, and the elements `dots` on top of them."""
    elements = render_x_axis(x_scale, y_scale.end, PLOT_BOTTOM)
    for tick in y_scale.compute_ticks():
        y = y_scale(tick)
        elements.append(create_element("line", x1=PLOT_LEFT, x2=x_scale.end, y1=y, y2=y, class_="grid"))
        elements.append(create_element("text", f"{tick:g}", x=PLOT_LEFT - 6, y=y + 4, text_anchor="end", class_="tick"))
    x_label = create_element(
        "text", "a*: redder →", x=(PLOT_LEFT + SVG_WIDTH) / 2, y=SVG_HEIGHT - 6, text_anchor="middle"
    )
    y_label = create_element(
        "text", "← bluer: b*", x=-PLOT_BOTTOM / 2, y=14, text_anchor="middle", transform="rotate(-90)"
    )
    return create_svg(SVG_WIDTH, SVG_HEIGHT, title, [*elements, x_label, y_label, *dots])


def _render_dots(
    entries: Sequence[ReportEntry], lab: Float64Array, x_scale: LinearScale, y_scale: LinearScale
) -> list[Markup]:
    """Return a dot for each entry, linked to its card. The worst are drawn last, so that they are on top."""
    radius = 7 if len(entries) <= MAX_LARGE_DOT_COUNT else 4
    rgb = lab_to_rgb(lab)
    links = []
    for index in sorted(range(len(entries)), key=lambda index: -entries[index].severity):
        entry = entries[index]
        dot = create_element(
            "circle",
            create_element("title", entry.name),
            class_=f"dot {entry.status}",
            cx=x_scale(lab[index, 1]),
            cy=y_scale(lab[index, 2]),
            r=radius,
            fill=format_css_color(rgb[index]),
        )
        # The dots are not in the tab order, because the contact sheet has the same links.
        links.append(create_element("a", dot, href=f"#slide-{entry.number}", tabindex=-1))
    return links


def _render_color_strip(lab: Float64Array, title: str) -> Markup:
    stripe_width = (PLOT_RIGHT - PLOT_LEFT) / len(lab)
    stripes = [
        create_element(
            "rect",
            x=PLOT_LEFT + index * stripe_width,
            width=stripe_width + 0.3,  # The overlap prevents gaps from rounding.
            height=STRIP_HEIGHT,
            fill=format_css_color(rgb),
            shape_rendering="crispEdges",
        )
        for index, rgb in enumerate(lab_to_rgb(lab))
    ]
    return create_svg(SVG_WIDTH, STRIP_HEIGHT, title, stripes)
