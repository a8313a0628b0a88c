import os
import shutil

import numpy as np
import pytest
from helpers.slides import create_tissue_image, get_file_stamps, write_slide
from PIL import Image

import wsinorm
from wsinorm import WsinormError
from wsinorm._utils.cache import SharedLRUCache
from wsinorm.engine.prepare import OutputRenderer
from wsinorm.errors import OverwriteError, ReadError
from wsinorm.io import identity, slide_ref

PYRAMID_NAMES = ["a.zarr", "a.tiff"]
OUTPUT_NAMES = [*PYRAMID_NAMES, "a.png"]
#: Indices in `os.statvfs_result`.
FREE_BLOCKS_INDEX = 4
FREE_INODES_INDEX = 7


@pytest.fixture
def slide_path(tmp_path):
    return write_slide(tmp_path / "in.tiff", create_tissue_image())


def read_published_files(directory):
    return {name: (directory / name).read_bytes() for name in get_file_stamps(directory) if ".partial" not in name}


def read_renormalized_pixels(path):
    """Read an output of any format through one fixed normalization."""
    return wsinorm.open(path, source=create_tissue_image()).to_dask().compute()


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_identical_job_is_skipped_without_opening_its_input(tmp_path, slide_path, name, monkeypatch):
    output_path = tmp_path / "out" / name
    wsinorm.normalize_slide(slide_path, output_path)
    original_stamps = get_file_stamps(output_path.parent)
    monkeypatch.setattr(identity, "hash_ranges", lambda ranges: pytest.fail("the input was hashed"))
    monkeypatch.setattr(identity, "_digest_cache", SharedLRUCache(1))
    monkeypatch.setattr(slide_ref, "open_slide", lambda *_, **__: pytest.fail("the input was opened"))
    assert wsinorm.normalize_slide(slide_path, output_path).status == "skipped"
    assert get_file_stamps(output_path.parent) == original_stamps


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTPUT_NAMES)
@pytest.mark.parametrize(
    ("changed_part", "options"), [("reference", {"reference": "dark"}), ("settings", {"mpp": 1}), ("input", {})]
)
def test_changed_job_requires_overwrite(tmp_path, slide_path, name, changed_part, options):
    output_path = tmp_path / "out" / name
    wsinorm.normalize_slide(slide_path, output_path)
    original_files = read_published_files(output_path.parent)
    if changed_part == "input":
        write_slide(slide_path, create_tissue_image(seed=1))
    with pytest.raises(WsinormError, match=f"made with different {changed_part}. Pass overwrite=True"):
        wsinorm.normalize_slide(slide_path, output_path, **options)
    assert read_published_files(output_path.parent) == original_files

    wsinorm.normalize_slide(slide_path, output_path, overwrite=True, **options)
    fresh_output_path = tmp_path / name
    wsinorm.normalize_slide(slide_path, fresh_output_path, **options)
    assert np.array_equal(read_renormalized_pixels(output_path), read_renormalized_pixels(fresh_output_path))
    assert not list(output_path.parent.glob("*.partial"))


@pytest.mark.parametrize("name", PYRAMID_NAMES)
def test_failed_replacement_leaves_previous_output_intact(tmp_path, slide_path, name, monkeypatch):
    output_path = tmp_path / "out" / name
    wsinorm.normalize_slide(slide_path, output_path)
    original_files = read_published_files(output_path.parent)
    render = OutputRenderer.render

    def fail_in_lower_rows(renderer, region, out):
        if region.y > 300:
            raise ReadError("injected failure")
        return render(renderer, region, out)

    with monkeypatch.context() as patch, pytest.raises(WsinormError, match="injected failure"):
        patch.setattr(OutputRenderer, "render", fail_in_lower_rows)
        wsinorm.normalize_slide(slide_path, output_path, "dark", overwrite=True, chunk_size=32)
    assert read_published_files(output_path.parent) == original_files
    assert wsinorm.verify(output_path).fault is None

    # The next job must not reuse the blocks that the failed job staged.
    wsinorm.normalize_slide(slide_path, output_path, "light", overwrite=True, chunk_size=32, lossless=True)
    expected = wsinorm.normalize(wsinorm.normalize(create_tissue_image(), "light"), source=create_tissue_image())
    assert np.array_equal(read_renormalized_pixels(output_path), expected)


def test_inputs_and_references_are_never_overwritten(tmp_path, slide_path):
    reference_path = tmp_path / "ref.png"
    Image.fromarray(create_tissue_image(seed=1)).save(reference_path)
    (tmp_path / "link.tiff").symlink_to(slide_path)
    wsinorm.normalize_slide(slide_path, tmp_path / "a.zarr")
    slide_within_output = shutil.copy(slide_path, tmp_path / "a.zarr")
    original_files = read_published_files(tmp_path)
    cases = [
        (slide_path, slide_path),
        (slide_path, "link.tiff"),
        (slide_path, reference_path),
        (slide_within_output, "a.zarr"),
        (reference_path, "."),
    ]
    for input_path, output_name in cases:
        with pytest.raises(OverwriteError, match="would overwrite the input"):
            wsinorm.normalize_slide(input_path, tmp_path / output_name, reference_path, overwrite=True)
    assert read_published_files(tmp_path) == original_files


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_directory_with_unowned_file_is_never_replaced(tmp_path, slide_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "notes.txt").write_text("user data")
    with pytest.raises(OverwriteError, match="never replaced"):
        wsinorm.normalize_slide(slide_path, tmp_path / name, overwrite=True)
    assert (tmp_path / name / "notes.txt").exists()


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_existing_unowned_file_requires_overwrite(tmp_path, slide_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(OverwriteError, match="exists already"):
        wsinorm.normalize_slide(slide_path, tmp_path / name)
    assert (tmp_path / name).read_text() == "user data"
    wsinorm.normalize_slide(slide_path, tmp_path / name, overwrite=True)
    assert wsinorm.verify(tmp_path / name).fault is None


@pytest.mark.parametrize(
    ("field_index", "expected_message"),
    [(FREE_BLOCKS_INDEX, "are needed, but the disk has"), (FREE_INODES_INDEX, "files are needed")],
)
def test_insufficient_disk_space_fails_before_writing(tmp_path, slide_path, monkeypatch, field_index, expected_message):
    fields = [4096, 4096, *[10**6] * 6, 0, 255]
    fields[field_index] = 5
    monkeypatch.setattr(os, "statvfs", lambda directory: os.statvfs_result(fields))
    with pytest.raises(WsinormError, match=expected_message):
        wsinorm.normalize_slide(slide_path, tmp_path / "a.zarr")
    assert os.listdir(tmp_path) == ["in.tiff"]
