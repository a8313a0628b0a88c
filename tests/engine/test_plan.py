"""Job equality, and the checks that are repeated before an output is published."""

import json
import os

import numpy as np
import pytest
from helpers.slides import create_tissue_image, read_output_levels, write_slide

import wsinorm
from wsinorm import WsinormError
from wsinorm.engine import prepare, process_slide
from wsinorm.engine.prepare import OutputRenderer
from wsinorm.errors import ReadError
from wsinorm.sampling.regions import select_fit_regions


@pytest.fixture
def slide(tmp_path):
    return write_slide(tmp_path / "in.tiff", create_tissue_image())


def run_before_publishing(monkeypatch, action):
    write = process_slide.write_blocks
    monkeypatch.setattr(process_slide, "write_blocks", lambda *arguments: (write(*arguments), action()))


@pytest.mark.parametrize("name", ["a.zarr", "a.png"])
def test_input_that_changes_during_run_gives_no_output(tmp_path, slide, monkeypatch, name):
    run_before_publishing(monkeypatch, lambda: os.utime(slide, (1, 1)))
    with pytest.raises(WsinormError, match="it changed while it was being read"):
        wsinorm.normalize_slide(slide, tmp_path / name)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["a.svs", "a.png"])
def test_file_that_appears_during_run_is_kept(tmp_path, slide, monkeypatch, name):
    run_before_publishing(monkeypatch, lambda: (tmp_path / name).write_text("mine"))
    with pytest.raises(WsinormError, match="exists already"):
        wsinorm.normalize_slide(slide, tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "difference"), [({"source": create_tissue_image(seed=2)}, "source"), ({"clear_glass": True}, "settings")]
)
def test_changed_option_makes_output_outdated(tmp_path, slide, change, difference):
    wsinorm.normalize_slide(slide, tmp_path / "a.zarr", source=create_tissue_image(seed=1))
    with pytest.raises(WsinormError, match=f"made with different {difference}"):
        wsinorm.normalize_slide(slide, tmp_path / "a.zarr", **{"source": create_tissue_image(seed=1)} | change)


def test_output_of_another_minor_version_is_outdated(tmp_path, slide):
    wsinorm.normalize_slide(slide, output := tmp_path / "a.zarr")
    metadata = output / "wsinorm/record.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"written_by": "0.0.9"}))
    with pytest.raises(WsinormError, match=r"made by wsinorm 0\.0\.9"):
        wsinorm.normalize_slide(slide, output)


def test_shard_is_independent_of_input_order(tmp_path):
    slides = [write_slide(tmp_path / f"{name}.tiff", create_tissue_image(64, 64)) for name in "badc"]
    outcomes = wsinorm.normalize_cohort(slides, tmp_path / "out", source=create_tissue_image(), part=(1, 2))
    assert [os.path.basename(outcome.input) for outcome in outcomes] == ["a.tiff", "c.tiff"]


def test_resumed_run_reuses_stored_profile(tmp_path, slide, monkeypatch):
    render = OutputRenderer.render

    def fail_late(pixels, region, output):
        if region.x > 600 and region.width <= 64:
            raise ReadError("the disk has gone")
        return render(pixels, region, output)

    with monkeypatch.context() as patch, pytest.raises(WsinormError, match="the disk has gone"):
        patch.setattr(OutputRenderer, "render", fail_late)
        wsinorm.normalize_slide(slide, tmp_path / "a.zarr", chunk_size=64)
    monkeypatch.setattr(prepare, "fit_slide", lambda *_: wsinorm.fit(create_tissue_image(strength=1.4)))
    wsinorm.normalize_slide(slide, tmp_path / "a.zarr", chunk_size=64)
    assert np.array_equal(read_output_levels(tmp_path / "a.zarr")[0], wsinorm.normalize(create_tissue_image()))


def test_survey_all_reads_whole_slide(monkeypatch):
    image, areas = np.tile(create_tissue_image(1100, 900), (5, 4, 1)), []

    def record_regions(*arguments):
        regions = select_fit_regions(*arguments)
        areas.append(sum(region.area for region in regions))
        return regions

    monkeypatch.setattr("wsinorm.engine.fit.select_fit_regions", record_regions)
    for survey in ("sample", "all"):
        wsinorm.fit(image, survey=survey)
    assert areas[0] < image.size / 3 <= areas[1]
