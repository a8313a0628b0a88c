"""The options -v, -q and --log-file, and the split between standard output and the log."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.slides import create_tissue_image, write_slide
from PIL import Image

from wsinorm.cli import COMMANDS, main

DEBUG_MESSAGE = "running the command fit"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_slide("a.tiff", create_tissue_image(300, 300))


def test_status_goes_to_stderr_and_results_to_stdout(capsys):
    assert main(["fit", "a.tiff", "-o", "a.json", "--json"]) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["method"] == "rfcc"
    assert "a.json: written" in captured.err
    assert DEBUG_MESSAGE not in captured.err


def test_verbose_adds_debug_messages(capsys):
    assert main(["fit", "a.tiff", "-o", "a.json", "-v"]) == 0
    assert DEBUG_MESSAGE in capsys.readouterr().err


def test_quiet_keeps_results_and_errors(capsys):
    assert main(["fit", "a.tiff", "-o", "a.json", "--json", "-q"]) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["method"] == "rfcc"
    assert captured.err == ""
    assert main(["fit", "missing.tiff", "-o", "b.json", "-q"]) == 1
    assert capsys.readouterr().err.startswith("wsinorm: ")


def test_verbose_conflicts_with_quiet():
    with pytest.raises(SystemExit, match="2"):
        main(["info", "a.tiff", "-v", "-q"])


def test_log_file_is_appended_with_timestamps_even_when_quiet(capsys):
    for _ in range(2):
        assert main(["fit", "a.tiff", "-o", "a.json", "-q", "--log-file", "run.log"]) == 0
    assert capsys.readouterr().err == ""
    log = Path("run.log").read_text(encoding="utf-8")
    assert len(re.findall(r"^\d{4}-\d\d-\d\d [\d:,]+ INFO wsinorm\.cli\.fit: .*written$", log, re.MULTILINE)) == 2


def test_unwritable_log_file_gives_one_error_line(capsys):
    assert main(["info", "a.tiff", "--log-file", "missing/run.log"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "cannot open the log file" in line


@pytest.mark.parametrize("command", [*COMMANDS, "classify train", "classify apply"])
def test_every_command_has_the_logging_options(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    help_text = capsys.readouterr().out
    for option in ("--verbose", "--quiet", "--log-file"):
        assert option in help_text


@pytest.mark.parametrize("command", ["classify --log-file run.log apply", "classify apply --log-file run.log"])
def test_classify_accepts_logging_options_before_or_after_the_action(command):
    assert main([*command.split(), "a.tiff", "-o", "out", "--model", "missing.model"]) == 1
    assert "ERROR" in Path("run.log").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "report out -o report.html --overwrite",
        "evaluate images -o comparison --methods reinhard --overwrite",
        "classify train images masks -o a.model --overwrite",
    ],
)
def test_quiet_hides_the_progress_bar_on_a_terminal(command, capsys, monkeypatch):
    Path("images").mkdir()
    Path("masks").mkdir()
    mask = np.zeros((300, 300), np.uint8)
    mask[:150] = 255
    for seed in range(2):
        Image.fromarray(create_tissue_image(300, 300, seed)).save(f"images/{seed}.png")
        Image.fromarray(mask).save(f"masks/{seed}.png")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["normalize", "images", "-o", "out", "-q"]) == 0
    assert main([*command.split(), "-q"]) == 0
    assert capsys.readouterr().err == ""
    assert main(command.split()) == 0
    assert "\r" in capsys.readouterr().err
