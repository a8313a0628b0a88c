import os

import numpy as np
import pytest
import tifffile
from helpers.slides import create_tissue_image, get_file_stamps, read_output_levels, run_cli, write_slide

import wsinorm
from wsinorm.engine import blocks


def flip_bit(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """Runs the job, and returns the keys of the blocks that it wrote."""
    slide, write_block, written = write_slide(tmp_path / "in.tiff", create_tissue_image()), blocks.write_block, []
    monkeypatch.setattr(
        blocks, "write_block", lambda *arguments: written.append(arguments[-1].key) or write_block(*arguments)
    )

    def run_job(output, **options):
        written.clear()
        wsinorm.normalize_slide(slide, output, chunk_size=32, **options)
        return sorted(written)

    return run_job


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: os.truncate(path, 9), flip_bit, lambda path: flip_bit(path, -6)]
)
@pytest.mark.parametrize(
    ("ngff", "file", "block"),
    [
        ("0.4", "0/0/5/9", "0/1/2"),
        ("0.4", "3/0/0/1", "3/0/0"),
        ("0.5", "1/c/0/2/3", "0/2/3"),
        ("0.5", "5/c/0/0/0", "3/0/0"),
    ],
)
def test_damaged_chunk_is_detected_and_only_its_block_rewritten(tmp_path, run_job, damage, ngff, file, block):
    run_job(output := tmp_path / "a.zarr", ngff=ngff)
    expected = read_output_levels(output)
    damage(output / file)
    assert wsinorm.verify(output).damaged == wsinorm.verify(output).damaged == (block,)
    assert run_job(output, ngff=ngff) == [block]
    assert all(map(np.array_equal, read_output_levels(output), expected, strict=True))
    assert wsinorm.verify(output).fault is None


@pytest.mark.parametrize(("level", "block", "rewritten_count"), [(0, "0/0/1", 1), (4, "3/0/0", 1 + 6 * 4)])
def test_damaged_tiff_tile_is_found_and_repaired(tmp_path, run_job, level, block, rewritten_count):
    """JPEG levels cannot be read back exactly, so a coarse block is made again from the blocks beneath it."""
    run_job(output := tmp_path / "a.tiff")
    expected = output.read_bytes()
    page, tile = tifffile.TiffFile(output).pages[level], 0 if level else 5
    flip_bit(output, page.dataoffsets[tile] + page.databytecounts[tile] - 9)
    assert wsinorm.verify(output).damaged == (block,)
    assert len(run_job(output)) == rewritten_count
    assert output.read_bytes() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("a.zarr", lambda output: os.remove(output / ".zattrs")),
        ("a.zarr", lambda output: (output / "1/.zarray").write_text((output / "2/.zarray").read_text())),
        ("a.tiff", lambda output: os.truncate(output, output.stat().st_size // 2)),
    ],
)
def test_damaged_metadata_is_found_and_repaired(tmp_path, run_job, name, damage):
    run_job(output := tmp_path / name)
    expected = read_output_levels(output)
    damage(output)
    result = run_cli("verify", output)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    run_job(output)
    assert all(map(np.array_equal, read_output_levels(output), expected, strict=True))


def test_overwrite_verifies_matching_output_without_rewriting(tmp_path, run_job):
    run_job(output := tmp_path / "a.zarr")
    written = get_file_stamps(output)
    assert (run_job(output, overwrite=True), get_file_stamps(output)) == ([], written)
    flip_bit(output / "0/0/0/0")
    assert run_job(output, overwrite=True) == ["0/0/0"]


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_damaged_image_is_found(tmp_path, run_job, name):
    run_job(output := tmp_path / name)
    assert wsinorm.verify(output).fault is None
    flip_bit(output)
    assert "damaged" in wsinorm.verify(output).fault


def test_unowned_or_absent_output_fails_verification(tmp_path):
    assert "no output metadata" in wsinorm.verify(write_slide(tmp_path / "a.tiff", create_tissue_image())).fault
    assert run_cli("verify", tmp_path / "b.zarr").returncode == 1
