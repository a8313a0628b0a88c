"""The HTML representation of a Profile. Notebooks do not load wsinorm's stylesheet, so all styles are inline."""

from collections.abc import Mapping

import numpy as np
from markupsafe import Markup

from wsinorm._utils.html import create_element, format_css_color
from wsinorm.color.density import Float64Array, density_to_rgb

#: The optical densities at which each stain is shown.
SWATCH_DENSITIES = np.array([0.3, 0.7, 1.3])
HISTOGRAM_WIDTH = 360
HISTOGRAM_HEIGHT = 90
#: The histogram starts at green, so that the stains' hues on both sides of red are contiguous.
FIRST_HUE_DEGREES = 120


def render_profile_html(
    method: str,
    stains: Mapping[str, Float64Array],
    white: Float64Array,
    histogram: Float64Array,
    flag_descriptions: Mapping[str, str],
) -> str:
    """Render swatches of each stain vector (3,) and of `white` (3,), the hue histogram (360,) if any, and the flags."""
    children = [create_element("b", f"Profile, by {method}")]
    for name, vector in stains.items():
        colors = density_to_rgb(SWATCH_DENSITIES[:, None] * vector, white)
        children.append(_render_swatches(name, colors))
    children.append(_render_swatches("background", white[None]))
    if histogram.any():
        children.append(_render_histogram(histogram))
    for flag, description in flag_descriptions.items():
        children.append(create_element("div", create_element("b", flag), f": {description}"))
    return str(create_element("div", *children, style="font-family: sans-serif; display: grid; gap: 4px"))


def _render_swatches(name: str, colors: np.ndarray) -> Markup:
    style = f"width: {120 // len(colors)}px; height: 20px; outline: 1px solid #8884; background: "
    swatches = [create_element("span", style=style + format_css_color(rgb)) for rgb in colors]
    label = create_element("span", name, style="margin-left: 10px")
    return create_element("div", *swatches, label, style="display: flex; align-items: center")


def _render_histogram(histogram: Float64Array) -> Markup:
    # A square-root scale keeps the weaker stain visible beside the stronger.
    scaled = np.sqrt(np.roll(histogram, -FIRST_HUE_DEGREES) / histogram.max())
    bar_heights = 4 + (HISTOGRAM_HEIGHT - 4) * scaled
    bars = []
    for x, height in enumerate(bar_heights.tolist()):
        fill = f"hsl({(x + FIRST_HUE_DEGREES) % 360} 60% 55%)"
        bars.append(create_element("rect", x=x, y=HISTOGRAM_HEIGHT - height, width=1.2, height=height, fill=fill))
    plot = create_element("svg", *bars, width=HISTOGRAM_WIDTH, height=HISTOGRAM_HEIGHT, role="img")
    return create_element("div", plot, create_element("div", "Hues of the tissue"))
