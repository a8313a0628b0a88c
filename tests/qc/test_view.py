"""The viewer: its HTTP endpoints, and its page in Chromium."""

import io
import json
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import parse_qsl, urlencode, urlsplit
from urllib.request import urlopen

import numpy as np
import psutil
import pytest
from helpers.browser import page  # noqa: F401
from helpers.processes import TIMEOUT_SECONDS
from helpers.slides import (
    compute_expected_downsample,
    create_tissue_image,
    get_file_stamps,
    start_viewer,
    wait_until,
    write_slide,
)
from PIL import Image
from playwright.sync_api import expect

import wsinorm
from wsinorm.methods.phantom import draw_phantom
from wsinorm.qc.view.server import find_bokeh_bundles

# ruff: noqa: F811

MARKUP_NAME = "b <img src=x onerror=document.title='run'> & \"a\" #{X}.svs"
FIRST_IMAGE = create_tissue_image(1100, 800)
SECOND_IMAGE = create_tissue_image(1100, 800, 1, strength=1.3)


@pytest.fixture
def input_directory(tmp_path):
    directory = tmp_path / "in"
    directory.mkdir()
    write_slide(directory / "a.svs", FIRST_IMAGE)
    write_slide(directory / MARKUP_NAME, SECOND_IMAGE, levels=2)
    write_slide(directory / "c.svs", draw_phantom((1100, 800), "hdab").image)
    return directory


def fetch_endpoint(viewer_url, endpoint, **query):
    endpoint_url = viewer_url.replace("/?", f"/{endpoint}?")
    with urlopen(f"{endpoint_url}&{urlencode(query)}", timeout=TIMEOUT_SECONDS) as response:
        return response.read()


def decode_image(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"), float)


def assert_tile_matches(jpeg, expected):
    assert np.abs(decode_image(jpeg) - expected).mean() < 3


def wait_until_pane_shows(page, selector, expected):
    """Compare the central 128 x 128 pixels with `expected`, in blocks of 16 x 16."""

    def compute_block_means(rgb):
        return rgb.reshape(8, 16, 8, 16, 3).mean((1, 3))

    def matches_expected():
        screenshot = decode_image(page.locator(selector).screenshot())
        top = screenshot.shape[0] // 2 - 64
        left = screenshot.shape[1] // 2 - 64
        center = screenshot[top : top + 128, left : left + 128]
        return np.abs(compute_block_means(center) - compute_block_means(expected)).mean() < 3

    wait_until(matches_expected, 30)


def get_saved_state(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def test_bokeh_bundles_are_in_the_static_directory_of_bokeh():
    from bokeh.settings import settings

    for path in find_bokeh_bundles():
        assert path.is_file()
        assert path.parent == Path(settings.bokehjs_path()) / "js"


@pytest.mark.slow
def test_tiles_match_the_python_api_and_require_the_token(tmp_path, input_directory):
    wsinorm.normalize_slide(input_directory / "a.svs", tmp_path / "out/a.zarr", "light")
    unlisted_path = str(write_slide(tmp_path / "other.svs", FIRST_IMAGE))
    stamps = get_file_stamps(tmp_path)
    tile = {"slide": "a.svs", "z": 3, "x": 1, "y": 2}
    tile_slices = np.s_[512:768, 256:512]
    with start_viewer(input_directory, tmp_path / "out") as (url, process):
        assert_tile_matches(fetch_endpoint(url, "tile", **tile), FIRST_IMAGE[tile_slices])

        downsampled_tile = fetch_endpoint(url, "tile", slide="a.svs", z=2, x=1, y=0)
        assert_tile_matches(downsampled_tile, compute_expected_downsample(FIRST_IMAGE)[:256, 256:512])

        normalized_slide = wsinorm.open(input_directory / "a.svs", input_directory / MARKUP_NAME, method="macenko")
        normalized_tile = fetch_endpoint(url, "tile", **tile, reference=f"/slide/{MARKUP_NAME}", method="macenko")
        assert_tile_matches(normalized_tile, normalized_slide.read_array((256, 512), 0, (256, 256)))

        [output_name] = json.loads(fetch_endpoint(url, "slide", slide="a.svs"))["outputs"]
        output_tile = fetch_endpoint(url, "tile", **tile, output=output_name)
        assert_tile_matches(output_tile, wsinorm.normalize(FIRST_IMAGE, "light")[tile_slices])

        overlay_tile = decode_image(fetch_endpoint(url, "tile", slide="a.svs", z=0, x=0, y=0, survey="rfcc"))
        assert overlay_tile.shape == (256, 256, 3)

        url_without_token = url.partition("?")[0]
        url_with_wrong_token = url[:-1]
        for unauthorized_url in (url_without_token, url_with_wrong_token):
            with pytest.raises(HTTPError, match="403"):
                urlopen(unauthorized_url, timeout=TIMEOUT_SECONDS)
        for query in [
            {"slide": unlisted_path},
            {"output": unlisted_path},
            {"reference": unlisted_path, "method": "rfcc"},
            {"x": 8},
        ]:
            with pytest.raises(HTTPError, match="404"):
                fetch_endpoint(url, "tile", **tile | query)
        connections = psutil.Process(process.pid).net_connections()
        assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
    assert get_file_stamps(tmp_path) == stamps


@pytest.mark.slow
def test_page_restores_the_viewport_and_responds_to_keys(input_directory, page):
    center = np.s_[336:464, 536:664]
    with start_viewer(input_directory, "--reference", "dark") as (url, _):
        page.goto(f"{url}#x=600&y=400&step=1")
        wait_until_pane_shows(page, "#before", FIRST_IMAGE[center])
        wait_until_pane_shows(page, "#after", wsinorm.normalize(FIRST_IMAGE, "dark")[center])
        scale_bar = page.locator("#before .bar")
        assert scale_bar.text_content() == "50 µm"
        assert scale_bar.bounding_box()["width"] == 100

        page.select_option("[name=method]", "reinhard")
        reinhard_result = wsinorm.normalize(FIRST_IMAGE, "dark", method="reinhard")[center]
        wait_until_pane_shows(page, "#after", reinhard_result)
        for expected in (FIRST_IMAGE[center], reinhard_result):
            page.keyboard.press("f")
            wait_until_pane_shows(page, "#panes", expected)

        page.keyboard.press("s")
        page.keyboard.press("n")
        wait_until_pane_shows(page, "#before", SECOND_IMAGE[center])
        wait_until(lambda: get_saved_state(page).get("slide") == MARKUP_NAME)
        state = get_saved_state(page)
        assert [state[name] for name in ("x", "y", "step", "method")] == ["600", "400", "1", "reinhard"]
        page.reload()
        wait_until_pane_shows(page, "#before", SECOND_IMAGE[center])

        for key in ("-", "ArrowRight"):  # Zoom out by 1.5, then pan by 100 screen pixels.
            page.keyboard.press(key)
        wait_until(lambda: get_saved_state(page)["x"] == "750", 30)
        assert get_saved_state(page)["step"] == "1.5"

        page.keyboard.press("n")
        expect(page.locator("#error")).to_contain_text("immunostain")
    assert not page.errors
    assert page.locator("img[src=x]").count() == 0
    allowed_prefixes = (url.partition("?")[0], "data:")
    assert all(requested_url.startswith(allowed_prefixes) for requested_url in page.requested)
