"""Measure the time, peak memory and page size of `wsinorm report` for N and for 10 N outputs."""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from PIL import Image
from timing import WSINORM_COMMAND, measure_command

import wsinorm
from wsinorm.methods.phantom import draw_phantom

DISTINCT_OUTPUT_COUNT = 10
OFFLINE_BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
WAIT_FOR_PAINT_SCRIPT = "new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
CLICK_LAST_SLIDE_SCRIPT = "[...document.querySelectorAll('.contacts a')].pop().click()"


def create_distinct_outputs(directory):
    """Return the paths of three-level Zarr pyramids. The last is blank, so that a tenth of a cohort has a QC issue."""
    directory.mkdir()
    for index in range(DISTINCT_OUTPUT_COUNT):
        strength = 0 if index == DISTINCT_OUTPUT_COUNT - 1 else 0.6 + index / 10
        Image.fromarray(draw_phantom((2400, 1800), strength=strength, seed=index).image).save(
            directory / f"{index}.bmp"
        )
    return [outcome.output for outcome in wsinorm.normalize_cohort([directory], directory / "out", format="zarr")]


def measure_report(distinct_outputs, directory, output_count):
    """Run the command on `output_count` hard-linked copies of `distinct_outputs`, and return its metrics."""
    for index in range(output_count):
        original = distinct_outputs[index % DISTINCT_OUTPUT_COUNT]
        shutil.copytree(original, directory / f"{index:05}.zarr", copy_function=os.link)
    page_path = directory / "report.html"
    measurement = measure_command([*WSINORM_COMMAND, "report", directory, "-o", page_path])
    if b"chip unusable" in page_path.read_bytes():
        raise SystemExit(f"wsinorm report could not read the outputs in {directory}")
    metrics = {"outputs": output_count, **measurement._asdict(), "page_mb": page_path.stat().st_size / 1e6}
    if shutil.which("chromium"):
        metrics |= measure_rendering(page_path)
    return metrics


def measure_rendering(page_path):
    """Return the seconds that Chromium takes to paint the page, and then to jump to the last slide."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_BROWSER_FLAGS)
        page = browser.new_page()
        start_time = time.perf_counter()
        page.goto(page_path.as_uri(), timeout=0)
        page.evaluate(WAIT_FOR_PAINT_SCRIPT)
        load_time = time.perf_counter()
        page.evaluate(f"{CLICK_LAST_SLIDE_SCRIPT}; {WAIT_FOR_PAINT_SCRIPT}")
        jump_time = time.perf_counter()
    return {"load_seconds": load_time - start_time, "jump_seconds": jump_time - load_time}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outputs", type=int, default=100, metavar="N")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        outputs = create_distinct_outputs(Path(directory, "originals"))
        counts = (args.outputs, 10 * args.outputs)
        rows = [measure_report(outputs, Path(directory, str(count)), count) for count in counts]
    for row in rows:
        row |= {f"{key}_ratio": row[key] / rows[0][key] for key in ("seconds", "peak_mib")}
        print(json.dumps(row) if args.json else ", ".join(f"{key} {value:.4g}" for key, value in row.items()))


if __name__ == "__main__":
    main()
