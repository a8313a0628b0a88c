"""Compatibility with the files in tests/data/0.2.0, which version 0.2.0 wrote. Never regenerate those files."""

import csv
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers.slides import read_output_levels
from PIL import Image

import wsinorm
from wsinorm.cli import main
from wsinorm.io.readers.registry import open_slide
from wsinorm.methods.settings import FitOptions
from wsinorm.qc.view.catalog import SlideCatalog

STORED_DIRECTORY = Path(__file__).parent / "data/0.2.0"
#: The working directory of the original run, which appears in absolute paths in FILES_WITH_PATHS.
ORIGINAL_DIRECTORY = "/data/wsinorm"
FILES_WITH_PATHS = [
    "cohort/summary.csv",
    "cohort/.wsinorm-failures/40e0bf667155e811",
    "plain-cohort/summary.csv",
    "inspection/slides.csv",
]
#: Version 0.2.0 identifies an input by its name, size and mtime, and git does not store the mtime.
INPUT_MTIME_NS = 1_700_000_000 * 10**9

SLIDE = "inputs/slides/a.tiff"
REFERENCE = "--reference profiles/rfcc-he.json"
NORMALIZE_SLIDE = f"normalize {SLIDE} {REFERENCE} --chunk-size 96"
NORMALIZE_IMAGE = f"normalize inputs/image.png {REFERENCE}"
NORMALIZE_COHORT = "normalize inputs/slides --reference inspection/reference.json --format svs"
CLASSIFIERS = ["superpixel", "patch", "cnn", "encoder"]
LEARNED_MODELS = ["staingan", "sn-gan", "ast", "distilled"]

#: The command that wrote each output, without its -o argument.
COMMANDS = {
    "outputs/ngff-0.4.zarr": NORMALIZE_SLIDE,
    "outputs/ngff-0.5.zarr": f"{NORMALIZE_SLIDE} --ngff 0.5",
    "outputs/jpeg.svs": NORMALIZE_SLIDE,
    "outputs/lossless.svs": f"{NORMALIZE_SLIDE} --lossless",
    "outputs/pyramid.tiff": NORMALIZE_SLIDE,
    "outputs/pyramid.ome.tiff": NORMALIZE_SLIDE,
    "outputs/image.png": NORMALIZE_IMAGE,
    "outputs/image.jpg": NORMALIZE_IMAGE,
    "outputs/image.webp": NORMALIZE_IMAGE,
    "plain-cohort/plain.tiff": f"normalize inputs/plain.tiff {REFERENCE}",
    "outputs/default-reference.png": f"normalize {SLIDE}",
    "outputs/hdab.png": "normalize inputs/hdab.tiff --stains hdab --reference profiles/rfcc-hdab.json",
    "outputs/macenko.png": f"normalize {SLIDE} --method macenko --reference profiles/macenko.json",
    "outputs/densities.zarr": f"separate {SLIDE}",
    **{f"predictions/{name}.png": f"classify apply {SLIDE} --model models/{name}.model" for name in CLASSIFIERS},
    **{f"predictions/{name}.png": f"normalize {SLIDE} --model models/{name}.model" for name in LEARNED_MODELS},
}
#: The optional module that the command of an output needs.
REQUIRED_MODULES = {
    "predictions/cnn.png": "torch",
    "predictions/encoder.png": "timm",
    "predictions/staingan.png": "onnxruntime",
    "predictions/sn-gan.png": "onnxruntime",
    "predictions/ast.png": "onnxruntime",
}
JPEG_OUTPUTS = ["outputs/jpeg.svs", "outputs/pyramid.tiff", "outputs/pyramid.ome.tiff", "outputs/image.jpg"]
RGB_OUTPUTS = [output for output, command in COMMANDS.items() if command.startswith("normalize")]
COHORT_OUTPUTS = ["cohort/a.svs", "cohort/b.svs", "cohort/c.svs"]
COHORT_STATUSES = {"a.svs": "done", "b.svs": "done", "c.svs": "done", "corrupt.svs": "failed"}
OUTDATED_STATUSES = COHORT_STATUSES | dict.fromkeys(["a.svs", "b.svs", "c.svs"], "outdated")


@pytest.fixture(autouse=True)
def stored_copy(tmp_path, monkeypatch):
    """Change to a copy of the stored files, with the inputs' mtimes restored and absolute paths relocated."""
    directory = shutil.copytree(STORED_DIRECTORY, tmp_path / "stored")
    for path in (directory / "inputs").rglob("*"):
        os.utime(path, ns=(INPUT_MTIME_NS, INPUT_MTIME_NS))
    for name in FILES_WITH_PATHS:
        path = directory / name
        path.write_bytes(path.read_bytes().replace(ORIGINAL_DIRECTORY.encode(), directory.as_posix().encode()))
    monkeypatch.chdir(directory)


def run_command(command):
    return main(command.split())


def rerun_job(output, parent_directory=".", options=""):
    """Run the command that wrote `output`, writing below `parent_directory`. Return the exit status."""
    if output in REQUIRED_MODULES:
        pytest.importorskip(REQUIRED_MODULES[output])
    destination = Path(parent_directory, output)
    if destination.parent.name == "plain-cohort":  # A plain TIFF is written only when -o names a directory.
        destination = destination.parent
    return run_command(f"{COMMANDS[output]} -o {destination} {options}")


def read_pixels(path):
    """Read the full-resolution image with zarr, tifffile or Pillow."""
    if path.endswith(".zarr"):
        return read_output_levels(path)[0].astype(float)
    if path.endswith((".svs", ".tiff")):
        return tifffile.imread(path, key=0).astype(float)
    with Image.open(path) as image:
        return np.asarray(image, float)


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def read_summary_statuses(directory):
    return {name: row["status"] for name, row in read_rows(f"{directory}/summary.csv").items()}


def parse_statuses(json_lines):
    return [json.loads(line)["status"] for line in json_lines.splitlines()]


@pytest.mark.parametrize("output", [*COMMANDS, *COHORT_OUTPUTS])
def test_output_passes_verify_and_info(output, capsys):
    assert wsinorm.verify(output).fault is None
    assert run_command(f"info {output} --json") == 0
    info = json.loads(capsys.readouterr().out)
    assert info["status"] == "complete"
    assert info["size"] == [160, 128]
    assert info["written_by"] == "wsinorm 0.2.0"
    assert "--overwrite" in info["outdated"]


@pytest.mark.parametrize("output", COMMANDS)
def test_output_has_report(output, capsys):
    assert run_command(f"report {output} -o report.html") == 0
    assert "unusable" not in "".join(capsys.readouterr())
    assert "data:image/" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("output", RGB_OUTPUTS)
def test_output_opens_with_pixels_that_other_libraries_read(output):
    slide = open_slide(output)
    difference = np.abs(slide.read(slide.size.region).rgb - read_pixels(output))
    # JPEG decoders may upsample the chroma differently.
    assert difference.mean() <= (2 if output in JPEG_OUTPUTS else 0)


@pytest.mark.slow
@pytest.mark.parametrize("output", COMMANDS)
def test_same_job_requires_overwrite(output, capsys):
    """This applies every stored profile and model."""
    stored_pixels = read_pixels(output)
    assert rerun_job(output, options="--json") == 1
    [line] = capsys.readouterr().out.splitlines()
    assert re.search(r"made by wsinorm 0\.2\.0.*--overwrite", json.loads(line)["cause"])
    assert np.array_equal(read_pixels(output), stored_pixels)

    assert rerun_job(output, options="--json --overwrite") == 0
    assert rerun_job(output, options="--json") == 0
    assert parse_statuses(capsys.readouterr().out) == ["done", "skipped"]


@pytest.mark.slow
@pytest.mark.parametrize("output", [f"predictions/{name}.png" for name in LEARNED_MODELS])
def test_learned_model_gives_stored_pixels(output):
    assert rerun_job(output, "current") == 0
    # Floating-point results may round differently on another processor.
    assert np.abs(read_pixels(f"current/{output}") - read_pixels(output)).max() <= 1


def test_viewer_pairs_outputs_with_their_sources():
    catalog = SlideCatalog(["inputs/slides", "cohort"], None, None, False, FitOptions())
    for name in "abc":
        assert list(catalog.get_entry(f"{name}.tiff").outputs) == [f"cohort/{name}.svs"]
        assert catalog.get_output(f"{name}.tiff", f"cohort/{name}.svs").open().size == (160, 128)


@pytest.mark.parametrize("name", LEARNED_MODELS)
def test_stored_learned_model_is_not_the_identity(name):
    assert np.abs(read_pixels(f"predictions/{name}.png") - read_pixels(SLIDE)).mean() > 2


@pytest.mark.parametrize(
    ("name", "method", "second_stain"),
    [("rfcc-he", "rfcc", "eosin"), ("rfcc-hdab", "rfcc", "dab"), ("macenko", "macenko", "eosin")],
)
def test_profile_loads_with_stored_values(name, method, second_stain):
    path = Path(f"profiles/{name}.json")
    profile = wsinorm.Profile.load(path)
    assert profile.method == method
    assert list(profile.stain_names) == ["hematoxylin", second_stain]
    np.testing.assert_allclose(profile.stains, json.loads(path.read_text(encoding="utf-8"))["stains"])
    assert run_command(f"info {path}") == 0


def test_cohort_is_outdated_until_overwritten():
    assert run_command(f"{NORMALIZE_COHORT} -o cohort") == 1
    assert read_summary_statuses("cohort") == OUTDATED_STATUSES
    assert "--overwrite" in read_rows("cohort/summary.csv")["a.svs"]["cause"]
    assert run_command(f"{NORMALIZE_COHORT} -o cohort --overwrite") == 1  # corrupt.tiff fails.
    assert read_summary_statuses("cohort") == COHORT_STATUSES


def test_stored_directory_reference_is_enforced_and_kept(capsys):
    # Version 0.2.1 stored this file, in the same format.
    shutil.copy("inspection/reference.json", "cohort/reference.json")
    assert run_command("normalize inputs/image.png -o cohort") == 1
    assert "cohort/reference.json" in capsys.readouterr().err
    assert run_command("normalize inputs/image.png -o cohort --reference cohort/reference.json") == 0
    assert Path("cohort/reference.json").read_bytes() == Path("inspection/reference.json").read_bytes()


def test_summary_keeps_rows_when_slide_is_added():
    assert run_command("normalize inputs/image.png --reference inspection/reference.json --format svs -o cohort") == 0
    assert read_summary_statuses("cohort") == OUTDATED_STATUSES | {"image.svs": "done"}
    assert "not a slide" in read_rows("cohort/summary.csv")["corrupt.svs"]["cause"]


def test_cohort_report_lists_outputs_and_failure():
    assert run_command("report cohort -o report.html") == 0
    html = Path("report.html").read_text(encoding="utf-8")
    for expected in (*COHORT_STATUSES, "not a slide"):
        assert expected in html


def test_inspection_serves_as_manifest_and_reference_but_its_fits_are_ignored():
    shutil.copy("inspection/profiles/b.json", "inspection/profiles/a.json")
    options = "--manifest inspection/slides.csv --profiles inspection --reference inspection/reference.json"
    assert run_command(f"normalize {options} --format svs -o current") == 1  # corrupt.tiff fails.
    assert read_summary_statuses("current") == COHORT_STATUSES
    assert run_command(f"{NORMALIZE_COHORT} -o refitted") == 1
    for name in ("a.svs", "b.svs", "c.svs"):
        assert np.array_equal(read_pixels(f"current/{name}"), read_pixels(f"refitted/{name}"))


def test_patches_follow_the_method_of_an_inspection_whose_fits_are_ignored():
    pytest.importorskip("torch")
    from wsinorm.torch import Patches

    shutil.copy("profiles/macenko.json", "inspection/reference.json")
    data = Patches([SLIDE], 32, sources="inspection")
    assert data.profiles == [wsinorm.fit(SLIDE, "macenko")]


def test_second_inspection_keeps_reference_labels_and_sites():
    # Undo the relocation, because inspect refuses to replace an edited slides.csv.
    shutil.copy(STORED_DIRECTORY / "inspection/slides.csv", "inspection")
    reference = wsinorm.Profile.load("inspection/reference.json")
    assert run_command("inspect --manifest inputs/manifest.csv -o inspection") == 0
    np.testing.assert_allclose(wsinorm.Profile.load("inspection/reference.json").stains, reference.stains, atol=1e-4)
    rows = read_rows("inspection/slides.csv")
    assert {name: (row["label"], row["site"]) for name, row in rows.items()} == {
        "a": ("tumor", "north"),
        "b": ("normal", "north"),
        "c": ("tumor", "south"),
        "corrupt": ("normal", "south"),
    }
