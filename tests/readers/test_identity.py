"""The identity of inputs: which changes it detects, and which it ignores."""

import os
import shutil

import numpy as np
import pytest
from helpers.slides import create_tissue_image, write_slide
from helpers.web import serve_directory
from hypothesis import given, settings
from hypothesis import strategies as st

import wsinorm
from wsinorm.errors import InputError, WsinormError
from wsinorm.io import identity, storage
from wsinorm.io.identity import InputSnapshot, identify_input


@pytest.fixture
def small_limits(monkeypatch):
    """Make files of a megabyte count as large, with several segments."""
    monkeypatch.setattr(identity, "SMALL_INPUT_BYTES", 1000)
    monkeypatch.setattr(identity, "SEGMENT_BYTES", 300_000)
    monkeypatch.setattr(identity, "READ_BYTES", 70_000)


def flip_byte(path, offset):
    """Change one byte in place, and restore the mtime."""
    stat = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(offset)
        value = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([value ^ 1]))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("repeat_count", "expected_sample_digest", "expected_digest"),
    [
        (4, "16d4a0582acaffab08be5bee4a827f53", "16d4a0582acaffab08be5bee4a827f53"),
        (40_000, "d8782124098f41ad1c7acf7a0b61474d", "254eeebdd3b88b92ae4db6aa6f7dfacc"),
    ],
)
def test_digests_equal_those_in_stored_outputs(tmp_path, repeat_count, expected_sample_digest, expected_digest):
    (tmp_path / "a.svs").write_bytes(bytes(range(256)) * repeat_count)
    actual = identify_input(tmp_path / "a.svs", full=True)
    assert actual.sample_digest == expected_sample_digest
    assert actual.digest == expected_digest


def test_any_changed_byte_is_detected_and_any_copy_matches(tmp_path, small_limits):
    content = np.random.default_rng(0).bytes(1_000_000)
    (tmp_path / "a.svs").write_bytes(content)
    original = identify_input(tmp_path / "a.svs", full=True)

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(content) - 1))
    def check_offset(offset):
        copy = tmp_path / f"copy-{offset}.tiff"
        copy.write_bytes(content)
        assert InputSnapshot.from_path(copy).matches(original)
        flip_byte(copy, offset)
        assert not InputSnapshot.from_path(copy).matches(original)
        copy.unlink()

    check_offset()


def test_sampled_identity_reads_few_bytes_and_detects_edit(tmp_path, monkeypatch):
    path = tmp_path / "a.svs"
    path.write_bytes(np.random.default_rng(0).bytes(20_000_000))
    lengths = []
    read_bytes = storage.read_bytes

    def count_bytes(file_path, offset, length):
        lengths.append(length)
        return read_bytes(file_path, offset, length)

    monkeypatch.setattr(storage, "read_bytes", count_bytes)
    sampled = identify_input(path)
    assert 0 < sum(lengths) < 200_000
    assert InputSnapshot.from_path(path).matches(sampled)
    flip_byte(path, 100_000)
    assert not InputSnapshot.from_path(path).matches(sampled)


def test_swapping_zarr_chunks_changes_identity(tmp_path):
    wsinorm.normalize_slide(
        write_slide(tmp_path / "in.tiff", create_tissue_image()), tmp_path / "a.zarr", chunk_size=256
    )
    original = identify_input(tmp_path / "a.zarr", full=True)
    copy = shutil.copytree(tmp_path / "a.zarr", tmp_path / "b.zarr", copy_function=shutil.copyfile)
    assert InputSnapshot.from_path(copy).matches(original)
    row = copy / "0/0/0"
    for source, target in (("0", "swap"), ("1", "0"), ("swap", "1")):
        os.rename(row / source, row / target)
    assert not InputSnapshot.from_path(copy).matches(original)


@pytest.mark.parametrize(("index_name", "data_name"), [("a.mrxs", "a/Data0000.dat"), ("a.vms", "a(0,0).jpg")])
def test_changed_data_file_changes_slide_identity(tmp_path, index_name, data_name):
    (tmp_path / index_name).write_text("[Virtual Microscope Specimen]\r\nImageFile=a(0,0).jpg\r\n")
    (tmp_path / data_name).parent.mkdir(exist_ok=True)
    (tmp_path / data_name).write_bytes(b"first")
    original = identify_input(tmp_path / index_name)
    (tmp_path / data_name).write_bytes(b"other")
    assert not InputSnapshot.from_path(tmp_path / index_name).matches(original)


def test_digest_is_equal_on_disk_over_http_and_in_s3(tmp_path, s3, small_limits):
    path = write_slide(tmp_path / "a.svs", create_tissue_image(), compression=None)
    s3.put(str(path), "lab/identity/a.svs")
    with serve_directory(tmp_path) as server:
        paths = path, f"{server.url}/a.svs", "s3://lab/identity/a.svs"
        assert len({identify_input(path, full=True).digest for path in paths}) == 1


def test_attributes_ignore_url_signature_but_not_other_query_parameters(tmp_path):
    write_slide(tmp_path / "a.svs", create_tissue_image())
    with serve_directory(tmp_path) as server:
        queries = "id=1&X-Amz-Signature=a", "id=1&X-Amz-Signature=b", "id=2&X-Amz-Signature=a"
        first, signed_again, other = (InputSnapshot.from_path(f"{server.url}/a.svs?{query}") for query in queries)
    assert first.attributes == signed_again.attributes != other.attributes


@pytest.mark.slow
@pytest.mark.parametrize(("ngff", "chunk_size"), [("0.4", 256), ("0.4", 32), ("0.5", 64)])
def test_web_zarr_with_replaced_chunks_is_another_input(tmp_path, ngff, chunk_size):
    for seed, name in enumerate(("a.zarr", "b.zarr")):
        slide = write_slide(tmp_path / "in.tiff", create_tissue_image(400, 300, seed))
        wsinorm.normalize_slide(slide, tmp_path / name, ngff=ngff, chunk_size=chunk_size)
    with serve_directory(tmp_path) as server:
        job = f"{server.url}/a.zarr", tmp_path / "out.png"
        assert [wsinorm.normalize_slide(*job).status for _ in range(2)] == ["done", "skipped"]
        chunk_directory = "0/0" if ngff == "0.4" else "0/c"
        shutil.copytree(
            tmp_path / "b.zarr" / chunk_directory, tmp_path / "a.zarr" / chunk_directory, dirs_exist_ok=True
        )
        with pytest.raises(WsinormError, match="different input"):
            wsinorm.normalize_slide(*job)


@pytest.mark.parametrize("is_large", [False, True])
def test_open_slide_survives_chmod_and_rejects_replaced_file(tmp_path, request, is_large):
    if is_large:
        request.getfixturevalue("small_limits")
    path = write_slide(tmp_path / "a.tiff", create_tissue_image(), compression=None)
    slide = wsinorm.open(path)
    path.chmod(0o600)
    assert np.array_equal(slide.read_array((0, 0), 0, (700, 500)), wsinorm.normalize(create_tissue_image()))
    stat = path.stat()
    write_slide(path, create_tissue_image(seed=1), compression=None)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(InputError, match="has changed since it was fitted"):
        slide.read_array((0, 0), 0, (64, 64))
