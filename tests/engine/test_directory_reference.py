"""An output directory has one method and reference for each stain set."""

import csv
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers.slides import create_tissue_image, get_file_stamps, read_output_levels, write_slide

import wsinorm
from wsinorm import WsinormError
from wsinorm.cli import main
from wsinorm.methods.phantom import draw_phantom

REFERENCE_IMAGE = create_tissue_image(300, 200, 7, strength=1.2)


@pytest.fixture(autouse=True)
def slides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abc"):
        write_slide(f"{name}.tiff", create_tissue_image(300, 200, seed))
    write_slide("ref.tiff", REFERENCE_IMAGE)
    write_slide("ihc.tiff", draw_phantom(300, "hdab").image)
    write_slide("ihc-ref.tiff", draw_phantom(300, "hdab", strength=0.6, seed=1).image)


def read_statuses():
    with open("out/summary.csv", newline="") as file:
        return {row["name"]: row["status"] for row in csv.DictReader(file)}


@pytest.mark.parametrize("has_stored_reference", [True, False])
@pytest.mark.parametrize("arguments", [[], ["--reference=dark"], ["--reference", "ref.tiff", "--method", "reinhard"]])
def test_other_reference_is_refused_with_the_matching_command(capsys, arguments, has_stored_reference):
    wsinorm.normalize_cohort(["a.tiff"], "out", "ref.tiff", method="macenko")
    if not has_stored_reference:
        os.remove("out/reference.json")
    before = get_file_stamps("out")
    for dry_run in (["--dry-run"], []):
        assert main(["normalize", "b.tiff", "-o", "out", *arguments, *dry_run]) == 1
    message = capsys.readouterr().err
    assert "out/reference.json" in message
    assert get_file_stamps("out") == before
    assert main(shlex.split(message.splitlines()[-1])[1:]) == 0
    expected = wsinorm.normalize(create_tissue_image(300, 200, 1), REFERENCE_IMAGE, method="macenko")
    assert np.array_equal(read_output_levels("out/b.zarr")[0], expected)
    [outcome] = wsinorm.normalize_cohort(["a.tiff"], "out", "out/reference.json")
    assert outcome.status == "skipped"


def test_overwrite_outdates_what_it_does_not_redo(capsys):
    Path("m.csv").write_text("path,wsinorm_reference\na.tiff,\nb.tiff,\nc.tiff,default\n")
    wsinorm.normalize_cohort([], "out", manifest="m.csv")
    wsinorm.normalize_slide("a.tiff", "out/named.zarr", "light")
    wsinorm.normalize_cohort(["a.tiff"], "out", "dark", overwrite=True)
    assert read_statuses() == {"a.zarr": "done", "b.zarr": "outdated", "c.zarr": "done", "named.zarr": "done"}
    assert "outdated" in wsinorm.verify("out/b.zarr").fault
    assert main(["report", "out", "-o", "page.html"]) == 0
    assert "1 unusable" in capsys.readouterr().out
    wsinorm.normalize_cohort(["a.tiff"], "out", overwrite=True)
    assert set(read_statuses().values()) == {"done"}


def test_each_stain_set_has_a_reference_and_controls_are_free():
    wsinorm.normalize_cohort(["a.tiff"], "out", "dark")
    wsinorm.normalize_cohort(["ihc.tiff"], "out", "ihc-ref.tiff", stains="hdab", control="ihc.tiff")
    assert wsinorm.Profile.load("out/reference-hdab.json") == wsinorm.fit("ihc-ref.tiff", stains="hdab")
    with pytest.raises(WsinormError, match=r"reference-hdab\.json"):
        wsinorm.normalize_cohort(["ihc-ref.tiff"], "out", stains="hdab")
    Path("m.csv").write_text("path,name,wsinorm_stains\nihc.tiff,row,hdab\n")
    wsinorm.normalize_cohort([], "out", manifest="m.csv")
    expected = wsinorm.normalize(draw_phantom(300, "hdab").image, "ihc-ref.tiff", stains="hdab")
    assert np.array_equal(read_output_levels("out/row.zarr")[0], expected)


def test_vouching_for_the_stain_is_the_same_job():
    wsinorm.normalize_cohort(["a.tiff"], "out")
    outcomes = wsinorm.normalize_cohort(["a.tiff", "b.tiff"], "out", stains="he")
    assert [outcome.status for outcome in outcomes] == ["skipped", "done"]
    assert np.array_equal(
        wsinorm.normalize(create_tissue_image(), stains="he"), wsinorm.normalize(create_tissue_image())
    )


def test_model_and_reference_are_not_mixed():
    model = Path(__file__).parents[1] / "data/0.1.0/table.model"
    wsinorm.normalize_cohort(["a.tiff"], "out", model=model)
    with pytest.raises(WsinormError, match="Give the same model"):
        wsinorm.normalize_cohort(["b.tiff"], "out")
    assert wsinorm.normalize_cohort(["b.tiff"], "out", model=model)[0].status == "done"


def test_unowned_reference_file_is_never_replaced():
    os.mkdir("out")
    Path("out/reference.json").write_text('{"doi": "10.1000/1"}')
    with pytest.raises(WsinormError, match="not a valid profile"):
        wsinorm.normalize_cohort(["a.tiff"], "out", overwrite=True)
    assert os.listdir("out") == ["reference.json"]


def test_second_inspection_keeps_its_reference_unless_told_otherwise():
    def inspect(*arguments):
        assert main(["inspect", *arguments, "-o", "qc"]) == 0
        return wsinorm.Profile.load("qc/reference.json")

    assert inspect("ref.tiff") == wsinorm.fit(REFERENCE_IMAGE)
    assert inspect("a.tiff", "b.tiff", "c.tiff") == wsinorm.fit(REFERENCE_IMAGE)
    assert main(["inspect", "a.tiff", "-o", "qc", "--method", "macenko"]) == 1
    assert inspect("a.tiff", "--overwrite") == wsinorm.fit("a.tiff")
    assert inspect("a.tiff", "b.tiff", "--reference", "b.tiff") == wsinorm.fit("b.tiff")
    with open("qc/slides.csv", newline="") as file:
        distances = [float(row["distance"]) for row in csv.DictReader(file)]
    assert distances[0] > distances[1] == 0
