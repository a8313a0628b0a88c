"""One cohort through every command that has a page, end to end in Chromium."""

import os
import shutil

import pytest
from helpers.browser import page  # noqa: F401
from helpers.slides import create_tissue_image, run_cli, start_viewer, write_slide
from playwright.sync_api import expect

# ruff: noqa: F811

pytestmark = pytest.mark.slow

MARKUP = "0 <img src=x onerror=document.title='run'> & \"a\""
PHONE_WIDTH = 390
requires_large_cohort = pytest.mark.skipif(
    not os.environ.get("WSINORM_LARGE_COHORT"), reason="WSINORM_LARGE_COHORT is not set"
)


def assert_responsive_and_escaped(page):
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    assert page.locator("img[src=x]").count() == 0
    assert page.errors == []


@pytest.mark.parametrize(
    "slide_count", [1, 30, pytest.param(2000, marks=[requires_large_cohort, pytest.mark.timeout(1800)])]
)
def test_pages_count_every_slide_fit_a_phone_and_escape_names(page, tmp_path, slide_count):
    distinct_slides = [
        write_slide(tmp_path / f"{seed}.svs", create_tissue_image(320, 320, seed, strength=0.6 + seed / 10))
        for seed in range(7)
    ]
    (tmp_path / "in").mkdir()
    for index in range(slide_count):
        stem = MARKUP if index == 0 else index
        shutil.copy(distinct_slides[index % len(distinct_slides)], tmp_path / "in" / f"{stem}.svs")

    for command, page_path in [
        ("inspect in -o qc", "qc/index.html"),
        ("normalize in -o out --profiles qc --reference qc/reference.json --format svs", None),
        ("report out -o report.html", "report.html"),
        ("evaluate in -o comparison --methods rfcc,reinhard", "comparison/index.html"),
    ]:
        result = run_cli(*command.split(), cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        if page_path:
            page.goto((tmp_path / page_path).as_uri())
            expect(page.locator("body")).to_contain_text(f"{slide_count:,} ")
            assert_responsive_and_escaped(page)

    with start_viewer("in", "out", cwd=tmp_path) as (url, _):
        page.goto(url)
        expect(page.locator("[name=slide] option")).to_have_count(slide_count)
        expect(page.locator("[name=slide] option").first).to_contain_text(MARKUP)
        expect(page.locator("#before .bar")).to_contain_text("µm")
        assert_responsive_and_escaped(page)
