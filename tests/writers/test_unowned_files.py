"""For any existing files and any sequence of commands, no file that wsinorm did not write is modified."""

import io
import os
import shutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pytest
from helpers.slides import create_tissue_image, write_slide
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from PIL import Image

from wsinorm.cli import main

pytestmark = pytest.mark.slow

PYRAMID_OUTPUTS = ["out/a.zarr", "out/a.tiff"]
OUTPUTS = [*PYRAMID_OUTPUTS, "out/b.png", "out/a.png"]
#: The paths at which a user's file may appear.
UNOWNED_PATHS = [
    *OUTPUTS,
    "out/a.zarr/labels/0",
    "out/a.zarr/notes.txt",
    "out/a.zarr/9/0/0/0",
    "out/a.tiff.wsinorm.json",
    "out/a.zarr.partial",
    "out/a.zarr.partial/data/user.png",
    "out/a.tiff.partial/record.json",
    "out/a.zarr.partial/data/0/0/0/0",
    "out/a.zarr.partial/lease.1",
    "out/summary.csv",
    "out/report.html",
    "out/p.json",
    "out/.wsinorm-failures/user",
    "out/index.html",
    "out/tests.csv",
    "in/sub/b.png",
    "refs/b.png",
]
INPUTS = ["in", "in/a.tiff", "in/b.png", "refs", "out", "."]
DIRECTORIES = ["out", "in", "in/sub", "refs"]
OVERWRITE_FLAGS = st.sampled_from([["--overwrite"], ["--overwrite"], []])


class UnownedFilesMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.original_directory = os.getcwd()
        self.root = tempfile.mkdtemp()
        os.chdir(self.root)
        for directory in ("in", "refs", "out"):
            os.mkdir(directory)
        write_slide("in/a.tiff", create_tissue_image(192, 160))
        Image.fromarray(create_tissue_image(192, 160, 1)).save("in/b.png")
        Image.fromarray(create_tissue_image(192, 160, 2)).save("refs/a.png")
        self.unowned_files = {path: Path(path).read_bytes() for path in ("in/a.tiff", "in/b.png", "refs/a.png")}

    def teardown(self):
        os.chdir(self.original_directory)
        shutil.rmtree(self.root)

    def run_command(self, *arguments, output=None, inputs=()):
        with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            main(arguments)
        # The one file that is named with --overwrite may be replaced, unless it is an input of the run.
        if "--overwrite" not in arguments or output not in self.unowned_files:
            return
        output_path = Path(output)
        is_input = any(output in (path, f"{path}/{output_path.name}") for path in inputs)
        is_unchanged = output_path.is_file() and output_path.read_bytes() == self.unowned_files[output]
        if not is_input and not is_unchanged:
            del self.unowned_files[output]

    @rule(path=st.sampled_from(UNOWNED_PATHS), kind=st.sampled_from(["text", "image", "hard link", "symbolic link"]))
    def create_unowned_file(self, path, kind):
        if os.path.lexists(path):
            return
        with suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if kind == "text":
                Path(path).write_text("user data")
            elif kind == "image":
                shutil.copy("refs/a.png", path)
            elif kind == "hard link":
                os.link(os.path.abspath("in/b.png"), path)
            else:
                os.symlink(os.path.abspath("in/b.png"), path)
            self.unowned_files[path] = Path(path).read_bytes()

    @rule(
        source=st.sampled_from(INPUTS),
        output=st.sampled_from([*OUTPUTS, *DIRECTORIES, "in/b.png", "in/a.tiff", "refs/a.png"]),
        reference=st.sampled_from(["dark", "light", "refs"]),
        flags=OVERWRITE_FLAGS,
    )
    def normalize_any_input(self, source, output, reference, flags):
        arguments = ["normalize", source, "-o", output, "--reference", reference, *flags]
        self.run_command(*arguments, output=output, inputs=[source, reference])

    @rule(output=st.sampled_from(PYRAMID_OUTPUTS), flags=OVERWRITE_FLAGS)
    def write_pyramid(self, output, flags):
        self.run_command("normalize", "in/a.tiff", "-o", output, *flags, output=output)

    @rule(output=st.sampled_from(["out", "out/a.zarr"]), flags=OVERWRITE_FLAGS)
    def separate_stains(self, output, flags):
        self.run_command("separate", "in/a.tiff", "-o", output, *flags, output=output)

    @rule(flags=OVERWRITE_FLAGS)
    def fit_profile(self, flags):
        self.run_command("fit", "in/b.png", "-o", "out/p.json", *flags, output="out/p.json")

    @rule(output=st.sampled_from(["out/report.html", "out/index.html"]), flags=OVERWRITE_FLAGS)
    def write_report(self, output, flags):
        self.run_command("report", "out", "-o", output, *flags, output=output)

    @rule(flags=OVERWRITE_FLAGS)
    def evaluate_method(self, flags):
        self.run_command("evaluate", "in", "-o", "out", "--methods", "reinhard", *flags)

    @rule()
    def delete_chunk_and_verify(self):
        if "out/a.zarr" not in self.unowned_files:
            Path("out/a.zarr/0/0/0/0").unlink(missing_ok=True)
        self.run_command("verify", "out")

    @invariant()
    def check_unowned_files_are_unchanged(self):
        for path, content in self.unowned_files.items():
            assert Path(path).read_bytes() == content, path


TestUnownedFiles = UnownedFilesMachine.TestCase
TestUnownedFiles.settings = settings(
    derandomize=True, max_examples=30, stateful_step_count=20, deadline=None, suppress_health_check=list(HealthCheck)
)
