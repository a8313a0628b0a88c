"""The method "none" returns the source's pixels through every interface, without a fit or a LUT."""

import json
import shlex
from pathlib import Path

import dask.array
import numpy as np
import pytest
from helpers.archive import STAIN_SETS, archive, create_image, fitted_settings, read_column  # noqa: F401
from helpers.slides import read_output_levels, write_slide
from PIL import Image

import wsinorm
from wsinorm.cli import main
from wsinorm.color.pixels import Pixels
from wsinorm.engine import blocks
from wsinorm.methods.settings import FitOptions
from wsinorm.qc.view.catalog import SlideCatalog

#: Random colors, which no stain check would accept.
NOISE = np.random.default_rng(0).integers(0, 256, (300, 333, 3), np.uint8)


@pytest.fixture(autouse=True)
def forbid_sampling_and_luts(archive, monkeypatch):  # noqa: F811
    monkeypatch.setattr("wsinorm.engine.fit.compute_tile_statistics", None)
    monkeypatch.setattr("wsinorm.engine.transforms.normalizer.CachedLUT", None)


def run_command(command):
    return main(shlex.split(command))


@pytest.mark.parametrize("output", ["a.zarr", "a.svs", "a.tiff", "a.ome.tiff", "a.png", "a.webp"])
def test_lossless_output_has_source_pixels(output):
    outcome = wsinorm.normalize_slide(write_slide("noise.tiff", NOISE), output, method="none", lossless=True)
    assert (outcome.flags, outcome.stain_set) == ((), None)
    pixels = Image.open(output) if output.endswith(("png", "webp")) else read_output_levels(output)[0]
    assert np.array_equal(pixels, NOISE)
    assert wsinorm.verify(output).fault is None


def test_jpeg_output_is_close_to_the_source():
    wsinorm.normalize_slide("slides/ihc.tiff", "a.svs", method="none")
    assert np.abs(read_output_levels("a.svs")[0] - create_image("ihc").astype(int)).mean() < 3


def test_arrays_and_open_slides_are_unchanged_copies():
    result = wsinorm.normalize(NOISE, method="none")
    assert np.array_equal(result, NOISE)
    assert not np.shares_memory(result, NOISE)
    batch = np.stack([NOISE, NOISE[::-1]])
    for source in (None, "each"):
        assert np.array_equal(wsinorm.normalize(batch, source=source, method="none"), batch)
    assert np.array_equal(wsinorm.normalize(dask.array.from_array(NOISE, chunks=128), method="none").compute(), NOISE)
    with wsinorm.open(write_slide("noise.tiff", NOISE), method="none") as slide:
        rgba = np.asarray(slide.read_region((0, 0), 0, slide.dimensions))
        assert np.array_equal(rgba, np.dstack([NOISE, np.full(NOISE.shape[:2], 255)]))
        assert np.array_equal(slide.to_dask().compute(), NOISE)


def test_control_arm_repeats_the_options_of_another_run(capsys):
    Path("manifest.csv").write_text("path,wsinorm_stains,wsinorm_reference\nslides/ihc.tiff,hdab,ihc-ref.tiff\n")
    command = "normalize slides/he.tiff --manifest manifest.csv -o out --method none"
    assert run_command(f"{command} --reference he-ref.tiff --stains auto --fit pooled") == 0
    assert "does not use --reference, --stains, --fit" in capsys.readouterr().err
    for name in ("he", "ihc"):
        assert np.array_equal(read_output_levels(f"out/{name}.zarr")[0], create_image(name))
    assert run_command(f"{command} --json") == 0
    assert [json.loads(line)["status"] for line in capsys.readouterr().out.splitlines()] == ["skipped"] * 2


def test_cohort_resumes_and_supports_verify_info_and_report(capsys, monkeypatch):
    command = "normalize slides -o out --method none --format svs"
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "write_block", None)
        assert run_command(command) == 1
    assert run_command(command) == 0
    assert capsys.readouterr().err.count("resuming") == len(STAIN_SETS)
    assert read_column("out/summary.csv", "status") == dict.fromkeys(STAIN_SETS, "done")
    assert run_command("verify out") == 0
    capsys.readouterr()
    assert run_command("info out/ihc.svs --json") == 0
    info = json.loads(capsys.readouterr().out)
    assert info["method"] == "none"
    assert "stains" not in info
    assert {entry.status for entry in wsinorm.write_report("out", "report.html")} == {"sound"}
    assert "were converted with wsinorm" in Path("report.html").read_text(encoding="utf-8")


def test_directory_does_not_mix_source_and_normalized_pixels():
    wsinorm.normalize_cohort("slides/ihc.tiff", "out", method="none")
    for stains in (None, "auto"):
        with pytest.raises(wsinorm.OverwriteError, match="outputs have none"):
            wsinorm.normalize_cohort("slides/he.tiff", "out", stains=stains)
    wsinorm.normalize_cohort("slides/he.tiff", "out", "out/reference.json")
    assert np.array_equal(read_output_levels("out/he.zarr")[0], create_image("he"))


def test_viewer_shows_source_pixels():
    catalog = SlideCatalog(["slides"], None, "he-ref.tiff", False, FitOptions())
    assert np.array_equal(catalog.get_normalizer("ihc.tiff", catalog.reference, "none")(Pixels(NOISE)), NOISE)


@pytest.mark.parametrize("command", ["separate", "inspect"])
def test_command_that_needs_a_fit_says_so(command, capsys):
    assert run_command(f"{command} slides -o out --method none") == 1
    assert "--method none" in capsys.readouterr().err


def test_tensors_and_patches_are_unchanged():
    torch = pytest.importorskip("torch")
    from wsinorm.torch import Normalize, Patches

    batch = torch.rand(2, 3, 40, 50, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Normalize(method="none")(batch), batch)
    data = Patches("slides", 64, method="none")
    assert all(data.counts)
    for item in (data[index] for index in range(len(data))):
        x, y = item["xy"].tolist()
        image = create_image(Path(data.slides[item["slide"]]).stem)
        assert np.array_equal(item["image"].permute(1, 2, 0), image[y : y + 64, x : x + 64])
