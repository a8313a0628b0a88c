"""The plots and formatting helpers that the HTML pages share."""

import base64
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from wsinorm._utils.html import encode_data_url, format_number
from wsinorm.qc.html.plots import LinearScale, render_box_plot


def test_box_plot_shows_quartiles_whiskers_and_outliers():
    # The quartiles 2 and 6 put the upper fence at 12, so the whisker ends at 7, and 20 is an outlier.
    plot = ElementTree.fromstring(render_box_plot({"a": [0, 1, 2, 3, 4, 5, 6, 7, 20, np.nan]}, "title"))
    whisker, median = plot.find("g").findall("line")
    box = plot.find("g/rect")
    [outlier] = plot.findall("g/circle")
    box_left = float(box.get("x"))
    box_right = box_left + float(box.get("width"))
    xs = np.array([box_left, median.get("x1"), box_right, whisker.get("x2"), outlier.get("cx")], float)
    origin_x = float(whisker.get("x1"))
    np.testing.assert_allclose(20 * (xs - origin_x) / (xs[-1] - origin_x), [2, 4, 6, 7, 20], atol=0.02)


def test_markup_in_plot_labels_is_escaped():
    name = '"><script>alert(1)</script>{0}'
    plot = ElementTree.fromstring(render_box_plot({name: [1, 1]}, name))
    assert plot.get("aria-label") == name
    assert name in [element.text for element in plot.iter("text")]


def test_box_plot_without_finite_values_is_empty():
    assert render_box_plot({"a": [np.nan], "b": []}, "title") == ""


def test_ticks_are_round_values_within_the_range():
    assert LinearScale(0.13, 0.92, 0, 100).compute_ticks() == pytest.approx([0.2, 0.4, 0.6, 0.8])


def test_numbers_are_formatted_to_three_significant_digits():
    values = [0.5, 12.345, 1234.5, 0, 2.5e-11, float("nan")]
    assert [format_number(value) for value in values] == ["0.500", "12.3", "1,234", "0", "2.50e-11", "-"]


def test_lossless_data_url_preserves_pixels():
    rgb = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    header, payload = encode_data_url(rgb, lossless=True).split(",")
    assert header == "data:image/png;base64"
    np.testing.assert_array_equal(Image.open(io.BytesIO(base64.b64decode(payload))), rgb)
