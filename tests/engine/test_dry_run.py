import json
import os

import numpy as np
import pytest
from helpers.slides import create_tissue_image, get_file_stamps, run_cli, write_slide

import wsinorm


@pytest.mark.slow
def test_dry_run_predicts_each_action_and_writes_nothing(tmp_path):
    (slides := tmp_path / "in").mkdir()
    for seed, name in enumerate(("new", "finished", "other")):
        write_slide(slides / f"{name}.svs", create_tissue_image(seed=seed))
    (slides / "broken.svs").write_text("half a download")
    write_slide(slides / "gray.svs", np.repeat(create_tissue_image()[..., 1:2], 3, -1))
    wsinorm.normalize_slide(slides / "finished.svs", output := tmp_path / "out", format="svs")
    wsinorm.normalize_slide(slides / "other.svs", output / "other.svs", "dark")

    before, command = get_file_stamps(tmp_path), ("normalize", slides, "-o", output, "--format", "svs", "--json")
    result = run_cli(*command, "--dry-run")
    assert (result.returncode, get_file_stamps(tmp_path)) == (1, before)
    predicted = {os.path.basename(row["input"]): row for row in map(json.loads, result.stdout.splitlines())}
    assert (predicted["new.svs"]["action"], predicted["finished.svs"]["action"]) == ("write", "skip")
    actual = {os.path.basename(row["input"]): row for row in map(json.loads, run_cli(*command).stdout.splitlines())}
    assert {name: row["cause"] for name, row in predicted.items()} == {
        name: row["cause"] for name, row in actual.items()
    }
    assert predicted["new.svs"]["bytes_read"] == (slides / "new.svs").stat().st_size
    assert predicted["new.svs"]["bytes_written"] == pytest.approx((output / "new.svs").stat().st_size, rel=0.5)


def test_dry_run_prints_totals_and_creates_no_directory(tmp_path):
    result = run_cli(
        "normalize", write_slide(tmp_path / "a.svs", create_tissue_image()), "-o", tmp_path / "x/y", "--dry-run"
    )
    assert (result.returncode, os.listdir(tmp_path)) == (0, ["a.svs"])
    assert "1 to write" in result.stdout
    assert "in roughly" in result.stdout
