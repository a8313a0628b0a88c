"""Lossless TIFF tiles are LZW. An output that was started with Deflate keeps it through resuming and repair."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import tifffile
from helpers.slides import create_tissue_image, read_output_levels, write_slide

import wsinorm
from wsinorm.engine import blocks
from wsinorm.engine.options import Options
from wsinorm.io.writers.tiff import get_level_pages

OUTPUT_NAMES = ["a.svs", "a.tiff", "a.ome.tiff"]
RGB = create_tissue_image(300, 260)


def normalize_lossless(output_path, **options):
    source_path = output_path.parent / "source.tiff"
    if not source_path.exists():
        write_slide(source_path, RGB)
    return wsinorm.normalize_slide(source_path, output_path, lossless=True, chunk_size=32, workers=1, **options)


def use_deflate(patch):
    get_encoding = Options.get_encoding
    patch.setattr(Options, "get_encoding", lambda *arguments: replace(get_encoding(*arguments), lossless_codec=None))


def remove_codec_field(metadata_path):
    """Convert a metadata file to that of version 0.2.0, which has no `lossless_codec`."""
    metadata = json.loads(metadata_path.read_text())
    del metadata["encoding"]["lossless_codec"]
    metadata_path.write_text(json.dumps(metadata))


def assert_valid_output(path, compression, expected):
    assert wsinorm.verify(path).fault is None
    with tifffile.TiffFile(path) as tiff:
        assert {(page.compression.name, page.predictor) for page in get_level_pages(tiff)} == {(compression, 2)}
    assert np.array_equal(read_output_levels(path)[0], expected)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_new_output_uses_lzw(tmp_path, name):
    normalize_lossless(tmp_path / name)
    assert_valid_output(tmp_path / name, "LZW", wsinorm.normalize(RGB))


@pytest.mark.parametrize("name", OUTPUT_NAMES)
@pytest.mark.skipif(find_spec("cucim") is None, reason="cuCIM is not installed")
def test_cucim_reads_lossless_output_exactly(tmp_path, name):
    normalize_lossless(tmp_path / name)
    # A separate process, because cuCIM crashes on a codec that it does not support.
    script = (
        "import sys, numpy, cucim.clara\n"
        "numpy.save(sys.argv[2], numpy.asarray(cucim.clara.CuImage(sys.argv[1]).read_region((0, 0), (300, 260), 0)))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / name, tmp_path / "pixels.npy"], check=True, timeout=120)
    assert np.array_equal(np.load(tmp_path / "pixels.npy"), wsinorm.normalize(RGB))


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_finished_deflate_output_is_skipped_and_repaired_with_deflate(tmp_path, monkeypatch, name):
    path = tmp_path / name
    with monkeypatch.context() as patch:
        use_deflate(patch)
        normalize_lossless(path)
    remove_codec_field(tmp_path / f"{name}.wsinorm.json")
    assert_valid_output(path, "ADOBE_DEFLATE", wsinorm.normalize(RGB))
    assert normalize_lossless(path).status == "skipped"

    original_bytes = path.read_bytes()
    damaged_bytes = bytearray(original_bytes)
    with tifffile.TiffFile(path) as tiff:
        damaged_bytes[tiff.pages.first.dataoffsets[15] + 9] ^= 1
    path.write_bytes(damaged_bytes)
    assert wsinorm.verify(path).damaged == ("0/0/1",)
    normalize_lossless(path)
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize("name", OUTPUT_NAMES)
@pytest.mark.parametrize(("reference", "compression"), [("default", "ADOBE_DEFLATE"), ("light", "LZW")])
def test_unfinished_deflate_output_resumes_or_restarts(tmp_path, monkeypatch, name, reference, compression):
    path = tmp_path / name
    write_block = blocks.write_block

    def fail_in_second_row(*arguments):
        if arguments[-1].row == 1:
            raise wsinorm.WsinormError("injected failure")
        return write_block(*arguments)

    with monkeypatch.context() as patch:
        use_deflate(patch)
        patch.setattr(blocks, "write_block", fail_in_second_row)
        with pytest.raises(wsinorm.WsinormError, match="injected failure"):
            normalize_lossless(path, reference="default")
    metadata_path = tmp_path / f"{name}.partial/record.json"
    assert json.loads(metadata_path.read_text())["blocks"]
    remove_codec_field(metadata_path)

    normalize_lossless(path, reference=reference)
    assert_valid_output(path, compression, wsinorm.normalize(RGB, reference))
