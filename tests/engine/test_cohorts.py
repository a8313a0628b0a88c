import csv
import json
import os

import numpy as np
import pytest
from helpers.slides import create_tissue_image, get_file_stamps, read_output_levels, run_cli, start_cli, write_slide
from PIL import Image

import wsinorm
from wsinorm import WsinormError
from wsinorm.io.csv_io import serialize_table
from wsinorm.io.manifest import read_manifest
from wsinorm.methods.phantom import draw_phantom


@pytest.fixture
def slides(tmp_path):
    for seed in range(4):
        (tmp_path / "in" / f"uuid{seed}").mkdir(parents=True)
        write_slide(tmp_path / "in" / f"uuid{seed}" / f"s{seed}.svs", create_tissue_image(400, 300, seed))
    return tmp_path / "in"


def read_summary(directory):
    with open(directory / "summary.csv", newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_failed_slide_is_isolated_and_retried(tmp_path, slides):
    (slides / "=bad.svs").write_text("half a download")
    # With a dashboard, even this small a cohort runs on worker processes.
    result = run_cli("normalize", slides, "-o", output := slides / "out", "--json", "--dashboard", 0)
    assert result.returncode == 1
    assert sorted(json.loads(line)["status"] for line in result.stdout.splitlines()) == [*["done"] * 4, "failed"]
    rows = read_summary(output)
    assert (rows["'=bad.zarr"]["status"], "not a slide" in rows["'=bad.zarr"]["cause"]) == ("failed", True)
    for seed in range(4):
        assert (rows[f"s{seed}.zarr"]["status"], float(rows[f"s{seed}.zarr"]["seconds"]) > 0) == ("done", True)
        assert np.array_equal(
            read_output_levels(output / f"s{seed}.zarr")[0], wsinorm.normalize(create_tissue_image(400, 300, seed))
        )

    write_slide(slides / "=bad.svs", np.full((64, 64, 3), 235, np.uint8))
    assert [outcome.status for outcome in wsinorm.normalize_cohort(slides, output)] == ["done", *["skipped"] * 4]
    assert [(row["status"], row["flags"]) for row in read_summary(output).values()][:2] == [
        ("done", "blank"),
        ("done", ""),
    ]
    assert sorted(os.listdir(output)) == [
        "=bad.zarr",
        "reference.json",
        "s0.zarr",
        "s1.zarr",
        "s2.zarr",
        "s3.zarr",
        "summary.csv",
    ]


def test_shards_use_one_directory_and_summary(tmp_path, slides):
    (slides / "bad.svs").write_text("half a download")
    first = wsinorm.normalize_cohort(slides, output := tmp_path / "out", part=(1, 3), format="tiff")
    assert [os.path.basename(outcome.output) for outcome in first] == ["bad.tiff", "s2.tiff"]
    assert [row["status"] for row in read_summary(output).values()] == [
        "failed",
        "pending",
        "pending",
        "done",
        "pending",
    ]
    others = [
        start_cli("normalize", slides, "-o", output, "--format", "tiff", "--part", f"{part}/3") for part in (2, 3)
    ]
    assert [process.communicate()[1].count("done in") for process in others] == [2, 1]
    assert [row["status"] for row in read_summary(output).values()] == ["failed", *["done"] * 4]
    assert wsinorm.normalize_cohort(slides, output, part=(9, 9), format="tiff") == []


def test_two_inputs_with_one_stem_are_rejected_before_any_work(tmp_path, slides):
    write_slide(slides / "uuid1" / "S0.tiff", create_tissue_image(400, 300))
    with pytest.raises(WsinormError, match=r"s0\.svs and .*S0\.tiff would both be written"):
        wsinorm.normalize_cohort(slides, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    wsinorm.normalize_cohort(slides, tmp_path / "out", keep_folders=True)
    assert run_cli("verify", tmp_path / "out").stdout.count("complete and undamaged") == 5


def test_outputs_in_input_directory_are_not_inputs(slides):
    for status in ("done", "skipped"):
        assert [outcome.status for outcome in wsinorm.normalize_cohort(slides / "uuid0", slides / "uuid0")] == [status]


def test_unowned_summary_is_not_overwritten(tmp_path, slides):
    (tmp_path / "summary.csv").write_text("patient,age\n")
    with pytest.raises(WsinormError, match="not a summary of wsinorm's"):
        wsinorm.normalize_cohort(slides, tmp_path)


@pytest.fixture
def patches(tmp_path):
    (tmp_path / "patches").mkdir()
    slices_by_name = {}
    for index, (y, x) in enumerate(np.ndindex(4, 4)):
        name = f"p{index}{('.png', '.tif', '.webp', '.PNG')[index % 4]}"
        slices_by_name[name] = np.s_[128 * y : 128 * y + 128, 128 * x : 128 * x + 128]
        Image.fromarray(create_tissue_image(512, 512)[slices_by_name[name]]).save(
            tmp_path / "patches" / name, lossless=True
        )
    return slices_by_name


@pytest.mark.slow
@pytest.mark.parametrize(("fit_option", "max_error"), [("--source", 0), ("--fit", 1)])
def test_patches_use_one_fit_and_keep_their_format(tmp_path, patches, fit_option, max_error):
    value = (
        write_slide(tmp_path / "slide.tiff", create_tissue_image(512, 512)) if fit_option == "--source" else "pooled"
    )
    Image.fromarray(create_tissue_image(512, 512)[:99, :99]).save(tmp_path / "patches" / "q.jpeg")
    command = "normalize", tmp_path / "patches", "-o", tmp_path / "out", fit_option, value
    assert run_cli(*command).returncode == 0
    expected = wsinorm.normalize(create_tissue_image(512, 512))
    for name, slices in patches.items():
        with Image.open(tmp_path / "out" / name) as image, Image.open(tmp_path / "patches" / name) as original:
            assert image.format == original.format
            assert np.abs(np.asarray(image, int) - expected[slices]).mean() <= max_error
    assert Image.open(tmp_path / "out" / "q.jpeg").format == "JPEG"
    assert sorted(os.listdir(tmp_path / "out")) == sorted([*patches, "q.jpeg", "reference.json", "summary.csv"])
    written = get_file_stamps(tmp_path / "out")
    assert (
        run_cli(*command).stderr.count("skipped") == run_cli("verify", tmp_path / "out").stdout.count("undamaged") == 17
    )
    assert {name for name, stamp in get_file_stamps(tmp_path / "out").items() if written[name] != stamp} == set()


@pytest.mark.parametrize(
    "content",
    [
        "path,name\nuuid0/s0.svs,Zoë 1\nuuid1/s1.svs,\n".encode(),
        "Name;Path;Age\r\nZoë 1;uuid0/s0.svs;61,5\r\n;uuid1/s1.svs;\r\n;;\r\n".encode("utf-8-sig"),
        "path\tname\r\nuuid0\\s0.svs\tZoë 1\r\nuuid1\\s1.svs\r\n".encode("utf-16"),
        'Slides of May\n\n PATH , name\n"uuid0/s0.svs", "Zoë 1" \r\r./uuid1/s1.svs  ,'.encode(),
        "sep=;\npath;name\nuuid0/s0.svs;Zoë 1\nuuid1/s1.svs;\n".encode(),
    ],
)
def test_manifest_dialects_parse_equally(slides, content):
    (slides / "slides.csv").write_bytes(content)
    expected = [(str(slides / "uuid0/s0.svs"), "Zoë 1"), (str(slides / "uuid1/s1.svs"), "s1")]
    assert [item[:2] for item in read_manifest(slides / "slides.csv")] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,name\na.svs,a\n", "no line names the column 'path'"),
        (b"path,name\n,a\n", "line 2 has no path"),
        (b"path,name\na,b.svs,c\n", "line 2 has more cells"),
        (b"path,name\na.svs,../a\n", "line 2 cannot be a file's name"),
        (b"path,Path\na.svs,b.svs\n", "two columns"),
        ("path\nZoë.svs\n".encode("cp1252"), "line 2 is not UTF-8"),
        (b"PK\x03\x04", "workbook"),
        (b"path\n", "lists no slide"),
    ],
)
def test_malformed_manifest_is_rejected(tmp_path, content, message):
    (tmp_path / "slides.csv").write_bytes(content)
    with pytest.raises(WsinormError, match=message):
        read_manifest(tmp_path / "slides.csv")


def test_manifest_names_outputs(tmp_path, slides):
    rows = [{"path": "uuid2/s2.svs", "name": "case 7"}, {"path": "gone.svs"}]
    (slides / "slides.csv").write_bytes(serialize_table(["path", "name"], rows))
    assert run_cli("normalize", "--manifest", slides / "slides.csv", "-o", tmp_path / "out").returncode == 1
    assert {name: row["status"] for name, row in read_summary(tmp_path / "out").items()} == {
        "case 7.zarr": "done",
        "gone.zarr": "failed",
    }


def test_manifest_rows_override_stains_reference_source_and_control(tmp_path):
    images = {
        "he": create_tissue_image(),
        "ref": create_tissue_image(seed=1, strength=1.2),
        "other": create_tissue_image(seed=2, strength=0.6),
    }
    images |= {
        name: draw_phantom(400, "hdab", strength=index).image for name, index in (("ihc", 0.8), ("control", 0.6))
    }
    for name, image in images.items():
        write_slide(tmp_path / f"{name}.svs", image)
    wsinorm.fit(images["control"], stains="hdab").save(tmp_path / "dab.json")
    (manifest := tmp_path / "m.csv").write_text(
        "path,name,wsinorm_stains,wsinorm_reference,wsinorm_source,wsinorm_control\n"
        "he.svs,a\nhe.svs,b,,dark\nhe.svs,c,,,other.svs\nihc.svs,d,hdab,,,control.svs\nihc.svs,e,,dab.json\n"
    )
    assert (
        run_cli(
            "normalize", "--manifest", manifest, "-o", tmp_path / "out", "--reference", tmp_path / "ref.svs"
        ).returncode
        == 0
    )
    expected = {
        "a": wsinorm.normalize(images["he"], images["ref"]),
        "b": wsinorm.normalize(images["he"], "dark"),
        "c": wsinorm.normalize(images["he"], images["ref"], images["other"]),
        "d": wsinorm.normalize(images["ihc"], stains="hdab", control=images["control"]),
        "e": wsinorm.normalize(images["ihc"], tmp_path / "dab.json"),
    }
    for name, image in expected.items():
        assert np.array_equal(read_output_levels(tmp_path / f"out/{name}.zarr")[0], image), name
    for text, message in (
        ("wsinorm_stain\nhe.svs,he", "no column"),
        ("wsinorm_reference\nhe.svs,gone.svs", "gone.svs"),
    ):
        manifest.write_text(f"path,{text}")
        with pytest.raises(WsinormError, match=message):
            wsinorm.normalize_cohort([], tmp_path / "never", manifest=manifest)
    assert not (tmp_path / "never").exists()
