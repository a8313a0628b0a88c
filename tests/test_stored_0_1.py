"""tests/data/0.1.0 holds what version 0.1.0 wrote from synthetic slides. Never write those files again."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.slides import read_output_levels
from PIL import Image

import wsinorm
from wsinorm import WsinormError
from wsinorm.cli import main
from wsinorm.io.readers.registry import open_slide

OUTPUTS = ["cohort/a.zarr", "sharded.zarr", "pyramid.tiff", "cohort/b.png"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "data/0.1.0", tmp_path / "stored"))


def read_pixels(path):
    slide = open_slide(path)
    return slide.read(slide.size.region).rgb.astype(int)


@pytest.mark.parametrize("output", OUTPUTS)
def test_output_supports_verify_info_and_report(output, capsys):
    assert wsinorm.verify(output).fault is None
    assert main(["info", output, "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["status"], info["size"], info["written_by"]) == ("complete", [128, 96], "wsinorm 0.1.0")
    assert main(["report", output, "-o", "page.html"]) == 0
    assert "unusable" not in "".join(capsys.readouterr())
    assert "data:image/" in Path("page.html").read_text(encoding="utf-8")


def test_pyramid_formats_have_equal_pixels():
    assert np.array_equal(read_pixels("cohort/a.zarr"), read_output_levels("sharded.zarr")[0])
    assert np.array_equal(read_pixels("cohort/a.zarr"), read_pixels("sharded.zarr"))
    assert np.abs(read_pixels("pyramid.tiff") - read_pixels("sharded.zarr")).mean() < 6  # It is JPEG.


@pytest.mark.parametrize("output", OUTPUTS[:3])
def test_replacing_output_requires_overwrite(output):
    with pytest.raises(WsinormError, match=r"made by wsinorm 0\.1\.0"):
        wsinorm.normalize_slide("slide.tiff", output)
    assert wsinorm.normalize_slide("slide.tiff", output, overwrite=True).status == "done"


def test_summary_keeps_its_rows():
    wsinorm.normalize_cohort(["image.png"], "cohort")
    with open("cohort/summary.csv", encoding="utf-8") as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    statuses = {name: row["status"] for name, row in rows.items()}
    assert statuses == {"a.zarr": "outdated", "b.png": "outdated", "c.zarr": "failed", "image.png": "done"}
    assert "not a slide" in rows["c.zarr"]["cause"]
    assert main(["report", "cohort", "-o", "page.html"]) == 0
    assert "not a slide" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", ["network", "table"])
def test_learned_model_reproduces_stored_output(kind):
    if kind == "network":
        pytest.importorskip("onnxruntime")
    wsinorm.normalize_slide("image.png", "now.png", model=f"{kind}.model")
    expected = np.asarray(Image.open(f"by-{kind}.png"), int)
    assert np.abs(read_pixels("now.png") - expected).max() <= 1 < np.abs(read_pixels("image.png") - expected).mean()
