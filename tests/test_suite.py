"""The test suite's own configuration."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers.processes import TIMEOUT_SECONDS

TESTS_DIRECTORY = Path(__file__).parent
#: The plugins of Zarr and Hypothesis would take most of each process's time to import.
PYTEST_COMMAND = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-pxdist", "-ptimeout", "-n1"]
# By default, pytest would also delete the temporary directories of earlier runs, which can take a minute.
PYTEST_COMMAND.append("--basetemp=temporary")

MIXED_TESTS = """
import pytest

def test_core():
    assert True

def test_optional():
    pytest.importorskip("optional_library")
"""
OPTIONAL_TESTS = """
import pytest

pytest.importorskip("optional_library")

def test_in_optional_module():
    assert True
"""
HANGING_TESTS = """
import subprocess, sys
from pathlib import Path
import pytest

@pytest.fixture
def blocking_teardown():
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True) as child:
        Path("child.pid").write_text(str(child.pid))
        yield

def test_hanging(blocking_teardown):
    assert {passes}
"""


def find_imported_libraries(path):
    """Yield the top-level name of each absolute import in the Python file at `path`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def run_pytest(directory):
    """Run the tests in `directory` with --passed-file, and return the IDs of those that passed."""
    command = [*PYTEST_COMMAND, "--passed-file=passed.json", "-rp"]
    output = subprocess.check_output(command, cwd=directory, text=True, timeout=TIMEOUT_SECONDS)
    return {line.removeprefix("PASSED ") for line in output.splitlines() if line.startswith("PASSED ")}


def test_no_test_path_shadows_a_library():
    """A module in tests/ shadows any library. A directory shadows only one that is not installed."""
    libraries = set()
    for path in (TESTS_DIRECTORY.parent / "wsinorm").rglob("*.py"):
        libraries.update(find_imported_libraries(path))
    assert "torch" in libraries
    module_names = {path.stem for path in TESTS_DIRECTORY.rglob("*.py")}
    directory_names = {path.name for path in TESTS_DIRECTORY.iterdir() if path.is_dir()}
    assert module_names & (libraries | sys.stdlib_module_names) == set()
    assert directory_names & (libraries - sys.stdlib_module_names) == set()


@pytest.mark.slow
def test_passed_file_reruns_only_skipped_tests_and_modules(tmp_path):
    shutil.copy(TESTS_DIRECTORY / "conftest.py", tmp_path)
    (tmp_path / "test_mixed.py").write_text(MIXED_TESTS)
    (tmp_path / "test_optional.py").write_text(OPTIONAL_TESTS)
    assert run_pytest(tmp_path) == {"test_mixed.py::test_core"}

    (tmp_path / "optional_library.py").touch()
    assert run_pytest(tmp_path) == {"test_mixed.py::test_optional", "test_optional.py::test_in_optional_module"}


@pytest.mark.slow
@pytest.mark.parametrize("passes", [True, False])
def test_timeout_names_the_test_dumps_stacks_and_kills_subprocesses(tmp_path, passes):
    shutil.copy(TESTS_DIRECTORY / "conftest.py", tmp_path)
    (tmp_path / "test_hanging.py").write_text(HANGING_TESTS.format(passes=passes))
    command = [*PYTEST_COMMAND, "--timeout=3", "--max-worker-restart=0", "--tb=no"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 1
    assert "test_hanging.py::test_hanging timed out after 3 s" in result.stderr
    assert "in blocking_teardown" in result.stderr
    child_pid = int((tmp_path / "child.pid").read_text())
    assert not psutil.pid_exists(child_pid) or psutil.Process(child_pid).status() == psutil.STATUS_ZOMBIE
