"""Plots as inline SVG. Their colors and fonts come from the stylesheet."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike, NDArray

from wsinorm._utils.html import create_element

# The layout of a box plot, in SVG units.
BOX_PLOT_WIDTH = 420
ROW_HEIGHT = 22
BOX_HEIGHT = 14
CHARACTER_WIDTH = 7

MAX_DRAWN_OUTLIERS = 200


def create_svg(width: int, height: int, title: str, children: Iterable[str]) -> Markup:
    """Return an <svg> that scales to its container. `title` is its accessible name."""
    view_box = f"0 0 {width} {height}"
    return create_element("svg", *children, viewBox=view_box, class_="plot", role="img", aria_label=title)


class LinearScale(NamedTuple):
    """Maps data values from `low` to `high` onto SVG coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def from_values(cls, values: ArrayLike, start: float, end: float) -> LinearScale:
        """Return a scale that covers `values` with a margin, which is nonzero even if they are all equal."""
        array = np.asarray(values)
        low = float(array.min())
        high = float(array.max())
        margin = 0.04 * (high - low) if high - low > 1e-9 else 0.05 * (abs(high) or 1)
        return cls(low - margin, high + margin, start, end)

    def __call__(self, value: float) -> float:
        """Return the SVG coordinate of `value`."""
        fraction = (value - self.low) / (self.high - self.low)
        return float(self.start + fraction * (self.end - self.start))

    def compute_ticks(self, max_interval_count: int = 6) -> list[float]:
        """Return the values in the range that are multiples of a step of 1, 2 or 5 times a power of ten."""
        min_step = (self.high - self.low) / max_interval_count
        magnitude = 10 ** math.floor(math.log10(min_step))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_step)
        first_index = math.ceil(self.low / step)
        last_index = math.floor(self.high / step)
        return [index * step for index in range(first_index, last_index + 1)]


def render_x_axis(scale: LinearScale, top: float, bottom: float) -> list[Markup]:
    """Return a vertical grid line for each tick, with its value beneath."""
    elements = []
    for tick in scale.compute_ticks():
        x = scale(tick)
        elements.append(create_element("line", x1=x, x2=x, y1=top, y2=bottom, class_="grid"))
        elements.append(create_element("text", f"{tick:.6g}", x=x, y=bottom + 14, text_anchor="middle", class_="tick"))
    return elements


def render_box_plot(series: Mapping[str, ArrayLike], title: str) -> Markup:
    """Return a Tukey box plot with a row per series. Non-finite values are ignored; with no others, it is empty."""
    finite_series = {}
    for name, values in series.items():
        array = np.asarray(values, float)
        finite_values = array[np.isfinite(array)]
        if finite_values.size:
            finite_series[name] = finite_values
    if not finite_series:
        return Markup()

    left = 10 + CHARACTER_WIDTH * max(len(name) for name in finite_series)
    bottom = ROW_HEIGHT * len(finite_series)
    scale = LinearScale.from_values(np.concatenate(list(finite_series.values())), left, BOX_PLOT_WIDTH - 14)
    elements = render_x_axis(scale, 0, bottom)
    for row, (name, finite_values) in enumerate(finite_series.items()):
        y = ROW_HEIGHT * (row + 0.5)
        elements.append(create_element("text", name, x=left - 8, y=y + 4, text_anchor="end"))
        elements.append(_render_box(finite_values, scale, y, name))
    return create_svg(BOX_PLOT_WIDTH, bottom + 20, title, elements)


def _render_box(values: NDArray[np.float64], scale: LinearScale, y: float, name: str) -> Markup:
    """Draw the quartiles of `values`, whiskers to the last values within 1.5 IQR of the box, and dots beyond."""
    lower_quartile, median, upper_quartile = np.quantile(values, [0.25, 0.5, 0.75])
    interquartile_range = upper_quartile - lower_quartile
    box_center = (lower_quartile + upper_quartile) / 2
    is_inlier = np.abs(values - box_center) <= 2 * interquartile_range + 1e-12
    inliers = values[is_inlier]
    outliers = np.unique(values[~is_inlier])
    if len(outliers) > MAX_DRAWN_OUTLIERS:
        outliers = outliers[np.linspace(0, len(outliers) - 1, MAX_DRAWN_OUTLIERS).round().astype(int)]

    tooltip = f"{name}: median {median:.4g}, quartiles {lower_quartile:.4g} to {upper_quartile:.4g}, n = {len(values)}"
    left = scale(lower_quartile)
    right = scale(upper_quartile)
    top = y - BOX_HEIGHT / 2
    return create_element(
        "g",
        create_element("title", tooltip),
        create_element("line", x1=scale(inliers.min()), x2=scale(inliers.max()), y1=y, y2=y, class_="whisker"),
        create_element("rect", x=left, width=right - left, y=top, height=BOX_HEIGHT, class_="box"),
        create_element("line", x1=scale(median), x2=scale(median), y1=top, y2=top + BOX_HEIGHT, class_="median"),
        *(create_element("circle", cx=scale(value), cy=y, r=2, class_="outlier") for value in outliers),
    )
