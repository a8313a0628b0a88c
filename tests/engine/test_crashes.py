"""A small job is interrupted at each file system change, with each of four failure modes.

A seeded sample of the steps is tried, unless WSINORM_EVERY_STEP is set.
"""

import os
import random
import shutil
from functools import partial

import numpy as np
import pytest
from helpers.faults import FAILURE_MODES, MAX_STEP_COUNT, run_until_failure, start_failing_job
from helpers.slides import create_tissue_image, read_output_levels, write_slide
from PIL import Image

import wsinorm
from wsinorm.io import storage
from wsinorm.io.writers import lease

OPTIONS = {"chunk_size": 32, "workers": 1, "overwrite": True}


def read_pixels(output):
    return [np.asarray(Image.open(output))] if output.endswith(".png") else read_output_levels(output)


def has_equal_levels(first, second):
    return len(first) == len(second) and all(map(np.array_equal, first, second, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("failure_mode", FAILURE_MODES)
@pytest.mark.parametrize("is_replacing", [False, True])
@pytest.mark.parametrize("name", ["a.zarr", "a.tiff", "a.png", "s3.zarr"])
def test_interrupted_output_is_complete_or_absent_and_resumes(
    tmp_path, request, monkeypatch, name, is_replacing, failure_mode
):
    slide, source = (
        write_slide(tmp_path / "in.tiff", create_tissue_image()[200:230, 200:360]),
        wsinorm.fit(create_tissue_image()),
    )
    store = request.getfixturevalue("s3") if name == "s3.zarr" else None
    directory = f"s3://lab/{tmp_path.name}" if store else str(tmp_path / "out")
    output, local_output = f"{directory}/{name}", str(tmp_path / name)

    normalize = partial(wsinorm.normalize_slide, slide, source=source, **OPTIONS)
    run_job = partial(normalize, output)

    def reset():
        if store:
            store.rm(store.find(directory) or [f"{directory}/none"])
        else:
            shutil.rmtree(directory, ignore_errors=True)
        if is_replacing:
            run_job("dark")

    normalize(local_output, "dark")
    old = read_pixels(local_output)
    normalize(local_output)
    new = read_pixels(local_output)
    assert not has_equal_levels(old, new)
    reset()
    count = run_until_failure(run_job, directory, MAX_STEP_COUNT, failure_mode)
    assert 2 <= count < MAX_STEP_COUNT
    rng = random.Random(f"{name} {is_replacing} {failure_mode}")
    for step in range(count) if "WSINORM_EVERY_STEP" in os.environ else rng.sample(range(count), 1 if store else 2):
        reset()
        with start_failing_job(run_job, directory, step, failure_mode) as child:
            is_paused = child.is_alive()
            if is_paused:
                with monkeypatch.context() as patch:
                    patch.setattr(lease, "EXPIRY_SECONDS", 0)
                    run_job()
        if is_paused:
            assert store or has_equal_levels(read_pixels(output), new), step
        if storage.exists(output) and not (store and wsinorm.verify(output).fault):
            assert has_equal_levels(read_pixels(output), new) or (
                is_replacing and has_equal_levels(read_pixels(output), old)
            ), step
        run_job()
        assert has_equal_levels(read_pixels(output), new), step
        assert wsinorm.verify(output).fault is None, step
        assert not storage.exists(f"{output}.partial"), step


@pytest.mark.parametrize("name", ["a.zarr", "a.tiff"])
def test_missing_staged_file_prevents_publishing(tmp_path, monkeypatch, name):
    from wsinorm.engine.job import SlideJob

    slide, check = write_slide(tmp_path / "in.tiff", create_tissue_image()), SlideJob.check_input_unchanged
    wsinorm.normalize_slide(slide, expected := tmp_path / "expected" / name, chunk_size=64)

    def delete_staged_file(plan):
        min(path for path in tmp_path.glob("*.partial/run-*/data/0/**/2") if path.is_file()).unlink()
        check(plan)

    with monkeypatch.context() as patch, pytest.raises(wsinorm.WsinormError, match="has been lost"):
        patch.setattr(SlideJob, "check_input_unchanged", delete_staged_file)
        wsinorm.normalize_slide(slide, tmp_path / name, chunk_size=64)
    assert not (tmp_path / name).exists()
    wsinorm.normalize_slide(slide, tmp_path / name, chunk_size=64)
    assert has_equal_levels(read_output_levels(tmp_path / name), read_output_levels(expected))


@pytest.mark.parametrize("name", ["a.zarr", "a.tiff", "a.png"])
def test_files_are_synced_before_publishing(tmp_path, monkeypatch, name):
    """Simulates a power failure: only synced files survive one."""
    synced, unsynced, output = set(), [], tmp_path / name
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))

    def wrap_with_sync_check(move):
        def call(source, target):
            if target == str(output):
                files = [os.path.join(parent, file) for parent, _, names in os.walk(source) for file in names]
                unsynced.append([file for file in files or [source] if os.stat(file).st_ino not in synced])
            move(source, target)

        return call

    for move in ("rename", "replace"):
        monkeypatch.setattr(os, move, wrap_with_sync_check(getattr(os, move)))
    wsinorm.normalize_slide(write_slide(tmp_path / "in.tiff", create_tissue_image()), output)
    assert unsynced == [[]]
