"""The command line, run as a subprocess."""

import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers.processes import BoundedPopen
from helpers.slides import COMMAND, create_tissue_image, get_file_stamps, read_output_levels, run_cli, write_slide
from PIL import Image

import wsinorm
from wsinorm.cli import COMMANDS
from wsinorm.methods.phantom import draw_phantom

HELP_SCRIPT = """
import contextlib, sys, wsinorm.cli
for name in wsinorm.cli.COMMANDS:
    with contextlib.suppress(SystemExit):
        wsinorm.cli.main([name, "--help"])
print(sorted({"numpy", "numba", "dask", "torch"} & set(sys.modules)))
"""


@pytest.fixture
def slide(tmp_path):
    return write_slide(tmp_path / "Åsa's slide v1.2.SVS", create_tissue_image())


def assert_one_line_error(result, *expected_fragments):
    assert result.returncode == 1, result.stderr
    [line] = result.stderr.splitlines()
    assert line.startswith("wsinorm: ")
    for fragment in expected_fragments:
        assert str(fragment) in line


@pytest.mark.slow
def test_fit_normalize_and_info_match_the_python_api(tmp_path, slide):
    reference_image = create_tissue_image(seed=3, strength=1.2)
    profile_path = tmp_path / "ref.json"
    output_path = tmp_path / "out" / "Åsa's slide v1.2.zarr"
    Image.fromarray(reference_image).save(tmp_path / "ref.png")
    assert run_cli("fit", tmp_path / "ref.png", "-o", profile_path).returncode == 0

    result = run_cli("normalize", slide, "-o", tmp_path / "out", "--reference", profile_path, "--json")
    outcome = json.loads(result.stdout)
    assert (outcome["output"], outcome["status"], outcome["mpp"]) == (str(output_path), "done", [0.5, 0.5])
    assert "MPx/s" in result.stderr
    assert np.array_equal(read_output_levels(output_path)[0], wsinorm.normalize(create_tissue_image(), reference_image))

    for path, expected_kind in [(slide, "slide"), (profile_path, "profile"), (output_path, "output")]:
        assert json.loads(run_cli("info", path, "--json").stdout)["kind"] == expected_kind
    assert re.search(r"status +complete.*size +700 x 500 px", run_cli("info", output_path).stdout, re.DOTALL)


@pytest.mark.slow
def test_fit_requires_overwrite_to_replace_a_different_profile(tmp_path, slide):
    profile_path = tmp_path / "ref.json"
    existing_profile = wsinorm.fit(create_tissue_image(seed=3))
    existing_profile.save(profile_path)
    assert_one_line_error(run_cli("fit", slide, "-o", profile_path), profile_path, "--overwrite")
    assert wsinorm.Profile.load(profile_path) == existing_profile
    assert run_cli("fit", slide, "-o", profile_path, "--overwrite").returncode == 0
    assert wsinorm.Profile.load(profile_path) == wsinorm.fit(create_tissue_image())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(None, "no such file"), (b"name,age\n" * 99, "not a slide"), (b"II*\0\xff\xff\0\0", "truncated")],
    ids=["missing", "csv", "truncated"],
)
def test_invalid_input_gives_one_error_line_and_no_output(tmp_path, content, expected_message):
    input_path = tmp_path / "a.svs"
    if content:
        input_path.write_bytes(content)
    assert_one_line_error(run_cli("normalize", input_path, "-o", tmp_path / "a.zarr"), input_path, expected_message)
    assert not list(tmp_path.glob("a.zarr*"))


@pytest.mark.slow
def test_unwritable_output_gives_one_error_line(tmp_path, slide):
    assert_one_line_error(run_cli("normalize", slide, "-o", slide / "a.zarr"), slide, "cannot be made")
    assert_one_line_error(run_cli("normalize", slide, "-o", tmp_path / "a.ndpi"), "no output format")


@pytest.mark.slow
def test_immunostain_is_rejected_with_the_option_that_accepts_it(tmp_path):
    slide = write_slide(tmp_path / "dab.tiff", draw_phantom((600, 500), "hdab").image)
    assert_one_line_error(run_cli("normalize", slide, "-o", tmp_path / "a.zarr"), slide, "--stains")
    assert not list(tmp_path.glob("a.zarr*"))
    assert run_cli("separate", slide, "-o", tmp_path / "a.zarr", "--stains", "hdab").returncode == 0


@pytest.mark.slow
def test_blank_slide_is_flagged_as_input_and_rejected_as_reference(tmp_path, slide):
    blank_slide = write_slide(tmp_path / "blank.tiff", np.full((300, 300, 3), (238, 234, 228), np.uint8))
    result = run_cli("normalize", blank_slide, "-o", tmp_path / "a.zarr")
    assert result.returncode == 0
    assert "blank: no tissue" in result.stderr
    result = run_cli("normalize", slide, "-o", tmp_path / "b.zarr", "--reference", blank_slide)
    assert_one_line_error(result, blank_slide, "too little tissue")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["normalize", "-o", "x"], ["normalize", "a", "-o", "x", "--mpp", "-1"]])
def test_usage_error_exits_with_status_2(arguments):
    assert run_cli(*arguments).returncode == 2


def test_traceback_option_shows_the_traceback(tmp_path):
    assert "Traceback" in run_cli("info", tmp_path / "a.svs", "--traceback").stderr


def test_help_imports_nothing_heavy():
    stdout = subprocess.check_output([sys.executable, "-c", HELP_SCRIPT], text=True)
    assert stdout.count("usage: wsinorm") == len(COMMANDS)
    assert stdout.endswith("[]\n")


@pytest.mark.slow
def test_terminal_shows_a_bar_with_throughput_and_remaining_time(tmp_path):
    slide = write_slide(tmp_path / "a.tiff", np.tile(create_tissue_image(), (3, 3, 1)), compression=None)
    parent_fd, child_fd = pty.openpty()
    command = [*COMMAND, "normalize", slide, "-o", tmp_path / "a.zarr", "--chunk-size", "16"]
    with BoundedPopen(command, stderr=child_fd) as process, open(parent_fd, "rb", 0) as terminal:
        os.close(child_fd)
        terminal_output = b""
        while not re.search(rb"normalize +\d+%.*\d+ MPx/s, \d+:\d\d:\d\d left", terminal_output):
            terminal_output += terminal.read(999)  # Raises OSError once the command has exited.
        process.terminate()


@pytest.mark.slow
def test_demo_draws_before_and_after_and_reuses_its_output(tmp_path):
    result = run_cli("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    image_path = tmp_path / result.stdout.split(": ")[1].strip()
    image = np.asarray(Image.open(image_path), int)
    before = image[40:400, 840:1200]
    after = image[40:400, 1250:1610]
    assert np.abs(before - after).mean() > 8
    assert np.corrcoef(before[..., 1].ravel(), after[..., 1].ravel())[0, 1] > 0.9

    output_path = tmp_path / "wsinorm-demo" / "synthetic.zarr"
    stamps = get_file_stamps(output_path)
    assert run_cli("demo", cwd=tmp_path).returncode == 0
    assert get_file_stamps(output_path) == stamps
