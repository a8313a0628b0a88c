import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.slides import create_tissue_image, get_file_stamps, read_output_levels, write_slide
from PIL import Image

import wsinorm
from wsinorm import WsinormError
from wsinorm._utils.cache import SharedLRUCache
from wsinorm.cli import main
from wsinorm.engine import disk_space
from wsinorm.io import identity
from wsinorm.io.writers.formats import load_output_metadata
from wsinorm.methods.settings import FitOptions
from wsinorm.qc.view.catalog import SlideCatalog


@pytest.fixture(autouse=True)
def slides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    write_slide("in/a.tiff", create_tissue_image(300, 200), compression=None)
    Image.fromarray(create_tissue_image(300, 200, 1)).save("in/b.png")


def read_rows():
    with open("out/summary.csv", newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def run_cohort(*arguments, **options):
    return [outcome.status for outcome in wsinorm.normalize_cohort(*arguments, **options)]


def test_copied_sources_are_recognized_and_read_only_once(monkeypatch):
    run_cohort("in", "out")
    shutil.copytree("in", "copy", copy_function=shutil.copyfile)
    shutil.rmtree("in")
    assert run_cohort("copy", "out") == ["skipped", "skipped"]
    entries = SlideCatalog(["copy", "out"], None, None, False, FitOptions()).entries
    assert {name: list(entry.outputs) for name, entry in entries.items()} == {
        "a.tiff": ["out/a.zarr"],
        "b.png": ["out/b.png"],
    }
    monkeypatch.setattr(identity, "_digest_cache", SharedLRUCache(1))
    monkeypatch.setattr(identity, "hash_ranges", lambda ranges: pytest.fail("an input was hashed again"))
    assert run_cohort("copy", "out") == ["skipped", "skipped"]


def test_replaced_input_is_outdated_everywhere(capsys):
    run_cohort("in", "out")
    stat = os.stat("in/a.tiff")
    write_slide("in/a.tiff", create_tissue_image(300, 200, 2), compression=None)
    os.utime("in/a.tiff", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    for number, outputs in enumerate(("out", "out/a.zarr")):
        main(["report", outputs, "-o", f"{number}.html"])
        assert "1 unusable" in capsys.readouterr().out
        assert "made with different input" in Path(f"{number}.html").read_text()
    assert main(["normalize", "in", "-o", "out", "--dry-run"]) == 1
    assert "outdated" in wsinorm.verify("out/a.zarr").fault
    assert read_rows()["a.zarr"]["status"] == "outdated"
    assert "--overwrite" in read_rows()["a.zarr"]["cause"]
    assert run_cohort("in", "out") == ["failed", "skipped"]
    assert run_cohort("in", "out", overwrite=True) == ["done", "done"]
    assert read_rows()["a.zarr"]["status"] == "done"
    assert np.array_equal(read_output_levels("out/a.zarr")[0], wsinorm.normalize(create_tissue_image(300, 200, 2)))


def test_output_stays_done_without_its_input():
    run_cohort("in", "out")
    os.remove("in/a.tiff")
    run_cohort("in", "out")
    assert read_rows()["a.zarr"]["status"] == "done"
    assert wsinorm.verify("out/a.zarr").fault is None


def test_refused_settings_stay_outdated_until_the_request_matches():
    run_cohort("in", "out")
    [outcome] = wsinorm.normalize_cohort("in/a.tiff", "out", mpp=1.0)
    assert "mpp was None and is now 1.0" in outcome.cause
    run_cohort("in/b.png", "out")
    assert read_rows()["a.zarr"]["status"] == "outdated"
    run_cohort("in/a.tiff", "out")
    assert read_rows()["a.zarr"]["status"] == "done"


@pytest.mark.parametrize("edited_file", ["m.csv", "out/summary.csv"])
def test_failed_and_missing_rows_can_be_cleared(edited_file):
    Path("m.csv").write_text("path\nin/a.tiff\nin/b.png\ngone.svs\n")
    run_cohort([], "out", manifest="m.csv")
    os.remove("out/b.png")
    run_cohort("in/a.tiff", "out")
    assert [row["status"] for row in read_rows().values()] == ["done", "missing", "failed"]
    Path(edited_file).write_text("".join(Path(edited_file).read_text().splitlines(keepends=True)[:2]))
    if edited_file == "m.csv":
        run_cohort([], "out", manifest="m.csv")
    run_cohort("in/a.tiff", "out")
    assert list(read_rows()) == ["a.zarr"]


def test_interruptions_between_the_two_renames_of_a_tiff_resume(monkeypatch):
    replace = os.replace

    def fail_before_record(source, target):
        if str(target).endswith("a.svs.wsinorm.json"):
            raise OSError("interrupted")
        replace(source, target)

    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(WsinormError, match="interrupted"):
            patch.setattr(os, "replace", fail_before_record)
            wsinorm.normalize_slide("in/a.tiff", "a.svs")
    assert "unfinished" in wsinorm.verify("a.svs").fault
    assert wsinorm.normalize_slide("in/a.tiff", "a.svs").status == "done"
    assert wsinorm.verify("a.svs").fault is None


@pytest.mark.parametrize("output_format", ["zarr", "svs", "png"])
def test_renamed_output_holds_no_file_name_and_is_still_paired(output_format):
    os.rename("in/a.tiff", "in/Surname.tiff")
    Path("m.csv").write_text("path,name\nin/Surname.tiff,case-1\n")
    [listed] = wsinorm.normalize_cohort([], "in/out", manifest="m.csv", format=output_format)
    named = wsinorm.normalize_slide("in/Surname.tiff", f"in/case-2.{output_format}")
    for output in (listed.output, named.output):
        assert b"Surname" not in load_output_metadata(output).to_bytes()
    assert [Path(outcome.input).name for outcome in wsinorm.normalize_cohort("in", "again")] == [
        "Surname.tiff",
        "b.png",
    ]
    assert wsinorm.fit("in") == wsinorm.fit(["in/Surname.tiff", "in/b.png"])


@pytest.mark.parametrize(("slide_count", "free_bytes"), [(1, 10_000), (6, 600_000)])
def test_dry_run_fails_without_disk_space(monkeypatch, capsys, slide_count, free_bytes):
    inputs = [shutil.copy("in/a.tiff", f"{index}.tiff") for index in range(slide_count)]
    monkeypatch.setattr(disk_space, "get_free_space", lambda directory: disk_space.DiskUsage(free_bytes, 10**6))
    before = get_file_stamps(".")
    assert main(["normalize", *inputs, "-o", "out", "--dry-run"]) == 1
    assert "are needed, but the disk has" in "".join(capsys.readouterr())
    assert get_file_stamps(".") == before
