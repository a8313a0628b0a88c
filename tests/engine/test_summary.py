import csv
import os
import shutil

import pytest
from helpers.slides import create_tissue_image, write_slide
from PIL import Image

import wsinorm
from wsinorm import WsinormError
from wsinorm.cli import main
from wsinorm.engine import disk_space
from wsinorm.io.writers import metadata


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    write_slide("in/a.tiff", create_tissue_image(300, 200))
    Image.fromarray(create_tissue_image(300, 200, 1)).save("in/b.png")
    (tmp_path / "in/c.svs").write_text("no slide")


def read_rows(delimiter=",", encoding="utf-8"):
    with open("out/summary.csv", encoding=encoding, newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file, delimiter=delimiter)}


def read_statuses():
    return {name: row["status"] for name, row in read_rows().items()}


def test_summary_accumulates_runs_and_matches_report():
    wsinorm.normalize_cohort(["in/a.tiff", "in/c.svs"], "out")
    wsinorm.normalize_cohort(["in/b.png"], "out")
    with pytest.raises(WsinormError, match=r"reference\.json"):
        wsinorm.normalize_cohort(["in/a.tiff"], "out", "dark")
    assert read_statuses() == {"a.zarr": "done", "b.png": "done", "c.zarr": "failed"}
    main(["report", "out", "-o", "page.html"])
    with open("page.html", encoding="utf-8") as page:
        assert "not a slide or an image" in page.read()

    write_slide("in/c.svs", create_tissue_image(300, 200))
    shutil.rmtree("out/a.zarr")
    wsinorm.normalize_cohort(["in/c.svs"], "out")
    assert read_statuses() == {"a.zarr": "missing", "b.png": "done", "c.zarr": "done"}


def test_damage_that_verify_finds_shows_in_summary():
    wsinorm.normalize_cohort(["in/a.tiff"], "out")
    os.remove("out/a.zarr/0/0/0/0")
    wsinorm.verify("out/a.zarr")
    assert read_statuses() == {"a.zarr": "unfinished"}


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_user_columns_and_rows_are_preserved(delimiter, encoding):
    wsinorm.normalize_cohort(["in/a.tiff", "in/c.svs"], "out")
    table = [{"seen by": f"Zoë, {name}"} | row for name, row in read_rows().items()] + [
        {"seen by": "=1+1", "name": "sum"}
    ]
    with open("out/summary.csv", "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, table[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(table)
    wsinorm.normalize_cohort(["in"], "out")
    notes = {name: row["seen by"] for name, row in read_rows(delimiter, encoding).items()}
    assert notes == {"a.zarr": "Zoë, a.zarr", "b.png": "", "c.zarr": "Zoë, c.zarr", "sum": "=1+1"}


def test_unclosed_quote_error_has_line_number(tmp_path):
    (tmp_path / "m.csv").write_text('path,note\nin/a.tiff,ok\nin/b.png,"faint\nin/c.svs,ok\n')
    with pytest.raises(WsinormError, match="line 3"):
        wsinorm.normalize_cohort([], "out", manifest="m.csv")


def test_previous_outputs_among_sources_are_skipped():
    wsinorm.normalize_cohort(["in"], "in/first")
    assert [os.path.basename(outcome.input) for outcome in wsinorm.normalize_cohort(["in"], "out")] == [
        "a.tiff",
        "b.png",
        "c.svs",
    ]
    assert len(wsinorm.normalize_cohort(["in/first"], "again")) == 2


def test_pooled_fit_is_reused_when_slides_are_added():
    os.remove("in/c.svs")
    wsinorm.normalize_cohort(["in"], "out", pooled=True)
    write_slide("in/d.tiff", create_tissue_image(300, 200, 2))
    assert [outcome.status for outcome in wsinorm.normalize_cohort(["in"], "out", pooled=True)] == [
        "skipped",
        "skipped",
        "done",
    ]


@pytest.mark.parametrize("name", ["a.zarr", "a.tiff", "a.png"])
def test_output_of_incompatible_version_requires_overwrite(monkeypatch, name):
    wsinorm.normalize_slide("in/a.tiff", name)
    monkeypatch.setattr(metadata, "__version__", "9.9.0")
    with pytest.raises(WsinormError, match=r"whose colors may differ\. Pass overwrite=True"):
        wsinorm.normalize_slide("in/a.tiff", name)
    assert wsinorm.normalize_slide("in/a.tiff", name, overwrite=True).status == "done"


def test_unreadable_subdirectory_and_format_are_isolated(tmp_path, monkeypatch):
    os.mkdir("in/locked")
    (tmp_path / "in/d.vsi").write_bytes((tmp_path / "in/a.tiff").read_bytes())
    scandir = os.scandir

    def deny_locked_directory(path):  # Root, who runs CI, can read any folder.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_locked_directory)
    causes = {os.path.basename(outcome.input): outcome.cause for outcome in wsinorm.normalize_cohort(["in"], "out")}
    assert causes["a.tiff"] is causes["b.png"] is None
    assert "Permission denied" in causes["locked"]
    assert "cannot read .vsi files. Convert it" in causes["d.vsi"]


def test_cohort_larger_than_free_space_is_rejected(monkeypatch):
    for index in range(6):
        shutil.copy("in/a.tiff", f"in/{index}.tiff")
    monkeypatch.setattr(disk_space, "get_free_space", lambda directory: disk_space.DiskUsage(600_000, 10**6))
    with pytest.raises(WsinormError, match="are needed, but the disk has"):
        wsinorm.normalize_cohort(["in"], "out")
    assert os.listdir("out") == ["summary.csv"]
    assert wsinorm.normalize_slide("in/a.tiff", "a.zarr").status == "done"
