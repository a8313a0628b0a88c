"""Drawing a Profile: its stains as swatches, and its hue histogram as a polar plot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from wsinorm._utils.html import create_element, format_css_color
from wsinorm.color.density import Float64Array, compute_angle_degrees, density_to_rgb
from wsinorm.color.hsi import HUE_BIN_COUNT
from wsinorm.methods.profile import Profile
from wsinorm.methods.profile_html import SWATCH_DENSITIES
from wsinorm.methods.registry import get_method_spec
from wsinorm.qc.html.plots import create_svg

#: A density in linear light must be about this much higher to appear equally dark.
GAMMA = 2.2
UNSTAINED_CLUSTER_COLOR = "#8b8f9a"

# The layout of the hue wheel, in SVG units.
WHEEL_SIZE = 280
INNER_RADIUS = 50
OUTER_RADIUS = 134
MARKER_DISTANCE = 129
MAX_BAR_HEIGHT = 68


class StainRow(NamedTuple):
    """A row of the stain table, with swatches as CSS colors."""

    name: str
    source_colors: list[str]
    reference_colors: list[str]
    #: The angle between the source's and the reference's stain vectors.
    angle_degrees: float | None = None
    gain: float | None = None


def create_stain_rows(source: Profile, reference: Profile | None, gains: Sequence[float] | None) -> list[StainRow]:
    """Return a row for each stain, if the method estimates stains, and a last one for the background."""
    rows = []
    stain_names = source.stain_names if source.shows_stains else ()
    for index, name in enumerate(stain_names):
        reference_colors = []
        angle_degrees = None
        if reference:
            reference_colors = _compute_swatch_colors(reference, index)
            angle_degrees = float(compute_angle_degrees(source.stains[index], reference.stains[index]))
        gain = gains[index] if gains else None
        rows.append(StainRow(name, _compute_swatch_colors(source, index), reference_colors, angle_degrees, gain))
    reference_background = [format_css_color(reference.white)] if reference else []
    rows.append(StainRow("glass", [format_css_color(source.white)], reference_background))
    return rows


def _compute_swatch_colors(profile: Profile, stain_index: int) -> list[str]:
    is_linear = get_method_spec(profile.method).linear
    densities = SWATCH_DENSITIES[:, None] * profile.stains[stain_index] * (GAMMA if is_linear else 1)
    return [format_css_color(rgb) for rgb in density_to_rgb(densities, profile.white, is_linear)]


def render_hue_wheel(source: Profile, reference: Profile | None) -> Markup:
    """Return an SVG of the hue histograms and the source's clusters. It is empty if `source` has no histogram.

    Red is at the top, and hue increases clockwise. The stylesheet paints the color ring in the center.
    """
    if not source.hue_histogram.any():
        return Markup()
    heights = _compute_bar_heights(source)
    color_by_stain = {name: _compute_swatch_colors(source, index)[-1] for index, name in enumerate(source.stain_names)}

    elements = [
        create_element("circle", r=OUTER_RADIUS, class_="rim"),
        create_element("path", d=_format_outline_path(heights), class_="hues"),
    ]
    markers = []
    for cluster in source.clusters:
        color = color_by_stain.get(cluster.name, UNSTAINED_CLUSTER_COLOR)
        is_core_bin = np.isin(np.arange(HUE_BIN_COUNT), cluster.core)
        core_path = _format_outline_path(np.where(is_core_bin, heights, 0))
        elements.append(create_element("path", d=core_path, fill=color, class_="core"))
        markers.append(_render_cluster_marker(cluster.name, cluster.hue_degrees, cluster.share, color))
    if reference and reference.hue_histogram.any():
        reference_path = _format_outline_path(_compute_bar_heights(reference))
        elements.append(create_element("path", d=reference_path, class_="reference"))

    center = WHEEL_SIZE // 2
    centered_group = create_element("g", *elements, *markers, transform=f"translate({center} {center})")
    return create_svg(WHEEL_SIZE, WHEEL_SIZE, "The hue histogram, on the color circle", [centered_group])


def _render_cluster_marker(name: str, hue_degrees: float, fraction: float, color: str) -> Markup:
    """Draw a spoke at the cluster's mean hue, labeled with the initial of `name`, or else with its final digit."""
    angle = np.radians(hue_degrees)
    x = float(MARKER_DISTANCE * np.sin(angle))
    y = float(-MARKER_DISTANCE * np.cos(angle))
    label = name[0].upper() if name[-1].isalpha() else name[-1]
    return create_element(
        "g",
        create_element("title", f"{name}: hue {hue_degrees:.0f}°, {fraction:.0%} of the histogram"),
        create_element("line", x2=x, y2=y, stroke=color),
        create_element("circle", cx=x, cy=y, r=9, fill=color),
        create_element("text", label, x=x, y=y + 4),
        class_="cluster",
    )


def _compute_bar_heights(profile: Profile) -> Float64Array:
    """Return shape (HUE_BIN_COUNT,), in SVG units. The square root keeps the weaker stain visible."""
    return MAX_BAR_HEIGHT * np.sqrt(profile.hue_histogram / profile.hue_histogram.max())


def _format_outline_path(heights: Float64Array) -> str:
    """Return SVG path data for `heights`, of shape (HUE_BIN_COUNT,).

    Runs of invisible bins are omitted to keep the page small. The chord that replaces one lies beneath the color ring.
    """
    is_visible = heights > 1
    bins = np.flatnonzero(is_visible | np.roll(is_visible, 1) | np.roll(is_visible, -1))
    if not len(bins):
        return ""
    angles = np.radians(bins * 360 / HUE_BIN_COUNT)
    radii = INNER_RADIUS + np.where(is_visible, heights, 0)[bins]
    xs = (radii * np.sin(angles)).tolist()
    ys = (-radii * np.cos(angles)).tolist()
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return f"M{points}Z"
