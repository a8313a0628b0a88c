"""What a user states is honored or refused, and never ignored."""

import csv
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import pyvips
import tifffile
from helpers.slides import create_tissue_image, read_output_levels, write_slide
from helpers.web import serve_directory

import wsinorm
from wsinorm import WsinormError
from wsinorm._utils.geometry import Region
from wsinorm.cli import main
from wsinorm.io.csv_io import decode_cell, encode_cell, is_coercible, protect_text
from wsinorm.io.manifest import read_manifest
from wsinorm.methods.settings import FitOptions
from wsinorm.qc.view.catalog import SlideCatalog


@pytest.fixture(autouse=True)
def slides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        write_slide(f"{name}.tiff", create_tissue_image(300, 200, seed, strength=0.7 + 0.4 * seed))


def read_inspection():
    with open("qc/slides.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("header", ["Wsinorm Reference", "wsinorm-reference", "wsinorm.reference", "WSINormReference"])
def test_option_column_is_honored_in_any_punctuation(header):
    Path("m.csv").write_text(f"path,{header},reference,source\na.tiff,dark,PMID 1,biobank\n")
    assert read_manifest("m.csv")[0].row_overrides == (("reference", "dark"),)


@pytest.mark.parametrize(
    "header", ["wsinorm_ref", "wsinrom_reference", "wsnorm stains", "Wsinorm Method", "wsinorm_source,wsinorm source"]
)
def test_misspelled_or_repeated_option_column_is_refused(header):
    Path("m.csv").write_text(f"path,{header}\na.tiff,dark\n")
    with pytest.raises(WsinormError, match=r"there is no column|two columns"):
        read_manifest("m.csv")


@pytest.mark.parametrize(
    "command",
    [
        "normalize a.tiff -o out --quality 90",
        "normalize a.tiff -o out.svs --ngff 0.5",
        "normalize a.tiff -o out --keep-folders",
        "normalize a.tiff -o out --tls-cert cert.pem",
        "normalize a.tiff -o out --scheduler scheduler.json --workers 2",
        "fit --stains 0.56,0.72,0.41;0.22,0.8,0.56 --max-densities 2 1 --icc -o out.json",
    ],
)
def test_option_without_effect_is_a_usage_error(command):
    with pytest.raises(SystemExit, match="2"):
        main(shlex.split(command))
    assert sorted(os.listdir()) == ["a.tiff", "b.tiff"]


def test_pooled_fit_applies_to_rows_with_a_reference_and_is_refused_with_a_source():
    Path("m.csv").write_text("path,wsinorm_reference\na.tiff,dark\nb.tiff,\n")
    wsinorm.normalize_cohort([], "out", manifest="m.csv", pooled=True)
    expected = wsinorm.normalize(tifffile.imread("a.tiff"), "dark", wsinorm.fit(["a.tiff", "b.tiff"]))
    assert np.array_equal(read_output_levels("out/a.zarr")[0], expected)
    with pytest.raises(WsinormError, match="pooled fit has no effect"):
        wsinorm.normalize_cohort("a.tiff", "other", source="b.tiff", pooled=True)


def test_row_options_are_honored_by_view_and_refused_by_separate(capsys):
    Path("m.csv").write_text("path,wsinorm_reference,wsinorm_source\na.tiff,dark,b.tiff\n")
    catalogue = SlideCatalog([], "m.csv", None, False, FitOptions())
    actual = catalogue.get_normalizer("a.tiff", catalogue.reference, "rfcc")(
        catalogue.get_source("a.tiff").open().read(Region(0, 0, 300, 200))
    )
    assert np.array_equal(actual, wsinorm.normalize(tifffile.imread("a.tiff"), "dark", "b.tiff"))
    assert main(["separate", "--manifest", "m.csv", "-o", "out"]) == 1
    assert "no effect on separating" in capsys.readouterr().err


@pytest.mark.parametrize(("role", "fitted_with_icc"), [("source", False), ("source", True), ("reference", False)])
def test_profile_from_another_color_space_is_refused(role, fitted_with_icc):
    image = pyvips.Image.new_from_array(create_tissue_image(300, 200), interpretation="srgb")
    image.icc_transform("p3", input_profile="srgb").write_to_file("p3.png")
    wsinorm.fit("p3.png", icc=fitted_with_icc).save("p3.json")
    for function, arguments in ((wsinorm.open, ()), (wsinorm.normalize_slide, ("out.png",))):
        with pytest.raises(WsinormError, match=r"fitted with(out)? icc"):
            function("p3.png", *arguments, icc=not fitted_with_icc, **{role: "p3.json"})
        function("p3.png", *arguments, icc=fitted_with_icc, **{role: "p3.json"})


def test_rows_for_one_file_keep_their_own_labels():
    Path("m.csv").write_text("path,name,label\na.tiff,x,tumor\na.tiff,y,normal\n")
    assert main(["inspect", "--manifest", "m.csv", "-o", "qc"]) == 0
    assert [row["label"] for row in read_inspection()] == ["tumor", "normal"]
    Path("m.csv").write_text("path,label\na.tiff,tumor\na.tiff,normal\n")
    assert main(["inspect", "--manifest", "m.csv", "-o", "qc"]) == 1


@pytest.mark.parametrize(
    "name", ["007", "3-4", "1E5", "1.10", "12345678901234567890", "MAR1", "1 Sept", "TRUE", "5%", "12:30", "2024-01-05"]
)
def test_coercible_name_is_written_as_text(name):
    cell = encode_cell(protect_text(name))
    assert cell == f"'{name}"
    assert decode_cell(cell) == name


@pytest.mark.parametrize("name", ["12345", "TCGA-01", "case 7", "May", "s1"])
def test_stable_name_is_written_as_it_is(name):
    assert not is_coercible(name)


def test_names_survive_an_inspection_and_a_converted_one_is_refused():
    os.mkdir("in")
    names = ["007", os.fsdecode(b"caf\xe9")]
    for name, source in zip(names, ("a.tiff", "b.tiff"), strict=True):
        os.rename(source, f"in/{name}.tiff")
    assert main(["inspect", "in", "-o", "qc"]) == 0
    assert [(item.name, os.path.exists(item.path)) for item in read_manifest("qc/slides.csv")] == [
        (name, True) for name in names
    ]
    manifest = Path("qc/slides.csv")
    manifest.write_text(manifest.read_text().replace(",'007,", ",7,"))
    with pytest.raises(WsinormError, match="spreadsheet's conversion of '007'"):
        read_manifest(manifest)


def test_redacted_url_must_be_completed(tmp_path):
    with serve_directory(tmp_path) as server:
        url = f"{server.url}/a.tiff"
        assert main(["inspect", f"{url}?versionId=1", "-o", "qc"]) == 0
        with pytest.raises(WsinormError, match="lacks the query or password"):
            wsinorm.normalize_cohort([], "out", manifest="qc/slides.csv")
        manifest = Path("qc/slides.csv")
        manifest.write_text(manifest.read_text().replace(url, f"{url}?versionId=1"))
        assert wsinorm.normalize_cohort([], "out", manifest=manifest)[0].status == "done"


def test_relative_path_in_a_remote_manifest_keeps_the_query(tmp_path):
    os.rename("a.tiff", "private.tiff")
    Path("m.csv").write_text("path\nprivate.tiff\n")
    with serve_directory(tmp_path) as server:
        [outcome] = wsinorm.normalize_cohort([], "out", manifest=f"{server.url}/m.csv?key=secret")
    assert (outcome.status, outcome.input) == ("done", f"{server.url}/private.tiff")
