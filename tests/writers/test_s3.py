import json

import numpy as np
import pytest
from helpers.slides import create_tissue_image, read_output_levels, run_cli, write_slide

import wsinorm
from wsinorm import WsinormError
from wsinorm.engine.prepare import OutputRenderer
from wsinorm.errors import LeaseHeldError, ReadError
from wsinorm.io.writers.lease import hold_lease

pytestmark = pytest.mark.slow


@pytest.fixture
def slide_path(tmp_path):
    return write_slide(tmp_path / "in [1].tiff", create_tissue_image())


def inject_read_error(patch, should_fail):
    """Make rendering fail for each region for which `should_fail(region)` is true."""
    render = OutputRenderer.render

    def render_or_fail(renderer, region, out):
        if should_fail(region):
            raise ReadError("injected failure")
        return render(renderer, region, out)

    patch.setattr(OutputRenderer, "render", render_or_fail)


@pytest.mark.parametrize(("ngff", "chunk_name"), [("0.4", "0/0/1/1"), ("0.5", "0/c/0/0/0")])
def test_zarr_in_bucket_is_skipped_verified_and_repaired(s3, slide_path, ngff, chunk_name):
    url = f"s3://lab/{ngff}/a.zarr"
    wsinorm.normalize_slide(slide_path, url, ngff=ngff, chunk_size=128)
    assert wsinorm.normalize_slide(slide_path, url, ngff=ngff, chunk_size=128).status == "skipped"
    s3.rm_file(f"{url}/{chunk_name}")
    assert wsinorm.verify(url).damaged == ("0/0/0",)
    wsinorm.normalize_slide(slide_path, url, ngff=ngff, chunk_size=128)
    expected = wsinorm.normalize(create_tissue_image())
    assert np.array_equal(read_output_levels(url)[0], expected)
    assert s3.ls(f"lab/{ngff}") == [f"lab/{ngff}/a.zarr"]
    assert wsinorm.fit(url) == wsinorm.fit(expected)


def test_cohort_and_reference_can_be_in_bucket(s3, slide_path):
    assert run_cli("fit", slide_path, "-o", "s3://lab/ref.json").returncode == 0
    result = run_cli("normalize", slide_path, "-o", "s3://lab/cohort", "--reference", "s3://lab/ref.json", "--json")
    assert json.loads(result.stdout)["output"] == "s3://lab/cohort/in [1].zarr", result.stderr
    assert b"in [1].zarr,done" in s3.cat_file("lab/cohort/summary.csv")
    assert run_cli("verify", "s3://lab/cohort").returncode == 0


def test_zarr_is_marked_unfinished_before_it_is_replaced(s3, slide_path, monkeypatch):
    url = "s3://lab/replaced.zarr"
    wsinorm.normalize_slide(slide_path, url, "dark", chunk_size=128)
    with monkeypatch.context() as patch, pytest.raises(WsinormError, match="injected failure"):
        inject_read_error(patch, lambda region: region.x > 600)
        wsinorm.normalize_slide(slide_path, url, overwrite=True, chunk_size=128)
    assert not s3.exists(f"{url}/.zattrs")
    assert "unfinished" in wsinorm.verify(url).fault
    wsinorm.normalize_slide(slide_path, url, chunk_size=128)
    assert np.array_equal(read_output_levels(url)[0], wsinorm.normalize(create_tissue_image()))


def test_held_lease_plain_image_and_missing_bucket_raise(s3, slide_path):
    with hold_lease("s3://lab/held.zarr"), pytest.raises(LeaseHeldError, match="another run is writing it"):
        wsinorm.normalize_slide(slide_path, "s3://lab/held.zarr")
    with pytest.raises(WsinormError, match="only pyramids are written to a URL"):
        wsinorm.normalize_slide(slide_path, "s3://lab/a.png")
    with pytest.raises(WsinormError, match=r"s3://no-bucket/a\.zarr: .*bucket does not exist"):
        wsinorm.normalize_slide(slide_path, "s3://no-bucket/a.zarr")


@pytest.mark.parametrize("format_name", ["svs", "tiff", "ome.tiff"])
def test_tiff_in_bucket_is_resumed_repaired_and_replaced(s3, slide_path, tmp_path, monkeypatch, format_name):
    key = f"lab/{format_name}/a.{format_name}"
    url = f"s3://{key}"
    local_path = tmp_path / f"a.{format_name}"
    wsinorm.normalize_slide(slide_path, local_path, chunk_size=128)
    expected_bytes = local_path.read_bytes()

    with monkeypatch.context() as patch, pytest.raises(WsinormError, match="injected failure"):
        inject_read_error(patch, lambda region: region.x > 600 and region.width < 64)
        wsinorm.normalize_slide(slide_path, url, chunk_size=128)
    assert not s3.exists(url)
    wsinorm.normalize_slide(slide_path, url, chunk_size=128)
    assert s3.cat_file(url) == expected_bytes
    assert s3.ls(f"lab/{format_name}") == [key, f"{key}.wsinorm.json"]
    assert wsinorm.normalize_slide(slide_path, url, chunk_size=128).status == "skipped"
    assert wsinorm.verify(url).fault is None

    s3.pipe_file(url, expected_bytes[:-20] + bytes(20))
    assert wsinorm.verify(url).damaged
    wsinorm.normalize_slide(slide_path, url, chunk_size=128)
    assert s3.cat_file(url) == expected_bytes

    with pytest.raises(WsinormError, match="exists already"):
        wsinorm.normalize_slide(slide_path, url, "dark")
    wsinorm.normalize_slide(slide_path, url, "dark", overwrite=True)
    assert s3.cat_file(url) != expected_bytes
