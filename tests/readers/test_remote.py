"""Slides at HTTP and S3 URLs, on servers that the tests start."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from helpers.slides import create_tissue_image, have_same_pixels, read_output_levels, run_cli, write_slide
from helpers.web import serve_directory

import wsinorm
from wsinorm import WsinormError
from wsinorm.io.writers.formats import load_output_metadata

APERIO_DESCRIPTION = "Aperio Image Library\n|AppMag = 20|MPP = 0.5"


@pytest.fixture
def server(tmp_path):
    write_slide(
        tmp_path / "a b.svs", create_tissue_image(1100, 800), 64, "jpeg", levels=2, description=APERIO_DESCRIPTION
    )
    with serve_directory(tmp_path) as http_server:
        yield http_server


def assert_same_output_as_local(url, path, output_directory):
    remote_output = output_directory / "remote.zarr"
    local_output = output_directory / "local.zarr"
    wsinorm.normalize_slide(url, remote_output, overwrite=True)
    wsinorm.normalize_slide(path, local_output, overwrite=True)
    assert have_same_pixels(remote_output, local_output)
    assert load_output_metadata(str(remote_output)).layout == load_output_metadata(str(local_output)).layout


def test_adjacent_tiles_are_fetched_in_one_request(server, tmp_path):
    assert_same_output_as_local(f"{server.url}/a%20b.svs", tmp_path / "a b.svs", tmp_path)
    tile_count = 18 * 13
    assert server.requests < tile_count / 4


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("b.zarr", {}), ("b.zarr", {"ngff": "0.5"}), ("b.ome.tiff", {})])
def test_ome_formats_over_http_and_s3_equal_local_input(server, s3, tmp_path, name, options):
    path = tmp_path / name
    wsinorm.normalize_slide(tmp_path / "a b.svs", path, "dark", chunk_size=256, **options)
    assert_same_output_as_local(f"{server.url}/{name}", path, tmp_path)
    key = f"lab/{tmp_path.name}/{name}"
    s3.put(str(path), key, recursive=path.is_dir())
    assert_same_output_as_local(f"s3://{key}", path, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["skin-jpeg.svs", "frozen-jpeg2000.svs", "skin-webp.tiff"])
def test_real_slide_over_http_equals_local_input(data, tmp_path, name):
    with serve_directory(data / "slides") as server:
        assert_same_output_as_local(f"{server.url}/{name}", data / "slides" / name, tmp_path)


@pytest.mark.slow
def test_bucket_prefix_is_searched_recursively(s3, server, tmp_path):
    for key in ("in/a.svs", "in/deep/b.svs", "in/notes.txt"):
        s3.put(str(tmp_path / "a b.svs"), f"lab/{key}")
    result = run_cli("normalize", "s3://lab/in", "-o", tmp_path / "out", "--json")
    inputs = sorted(json.loads(line)["input"] for line in result.stdout.splitlines())
    assert inputs == ["s3://lab/in/a.svs", "s3://lab/in/deep/b.svs"]
    expected = wsinorm.normalize(tifffile.imread(tmp_path / "a b.svs"))
    assert np.array_equal(read_output_levels(tmp_path / "out/b.zarr")[0], expected)


@pytest.mark.slow
def test_signed_url_secret_is_neither_printed_nor_stored(server, tmp_path):
    shutil.copy(tmp_path / "a b.svs", tmp_path / "private.svs")
    for name in ("private", "private-missing"):
        result = run_cli("normalize", f"{server.url}/{name}.svs?key=secret&x=1", "-o", tmp_path / "out", "--json")
        assert "key=" not in result.stdout + result.stderr
    assert "private-missing.svs: there is no such file" in result.stderr
    assert wsinorm.verify(tmp_path / "out/private.zarr").fault is None
    assert not any(b"key=" in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("missing.svs", "there is no such file"),
        ("private.svs", "403 Forbidden"),
        ("a.ndpi", "a .ndpi file needs a local file"),
        ("strips.tiff", "a TIFF without tiles needs a local file"),
        ("short.svs", "truncated"),
    ],
)
def test_unreadable_url_error_states_cause(server, tmp_path, name, expected_message):
    shutil.copy(tmp_path / "a b.svs", tmp_path / "a.ndpi")
    tifffile.imwrite(tmp_path / "strips.tiff", create_tissue_image())
    (tmp_path / "short.svs").write_bytes((tmp_path / "a b.svs").read_bytes()[:50_000])
    with pytest.raises(WsinormError, match=f"{name}: .*{expected_message}"):
        wsinorm.fit(f"{server.url}/{name}")


def test_server_without_range_support_is_rejected(server, tmp_path):
    with (
        serve_directory(tmp_path, ranges=False) as server_without_ranges,
        pytest.raises(WsinormError, match="does not send parts of files"),
    ):
        wsinorm.fit(f"{server_without_ranges.url}/a%20b.svs")
