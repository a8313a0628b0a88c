"""The `kernel` decorator's disk cache, and each feature that relies on Numba's internals."""

import os
import subprocess
import sys

import numpy as np
import pytest

from wsinorm._utils.jit import kernel, load_uint32, store_uint32

KERNEL_SCRIPT = """
import numpy as np
from wsinorm._utils.jit import kernel

@kernel
def compute_squares(count):
    return np.arange(count) ** 2

print(compute_squares(4).sum())
"""
INNER_MODULE_TEMPLATE = """
from wsinorm._utils.jit import kernel
from constants import STEP

@kernel
def apply_step(x):
    return x {operator} STEP
"""
OUTER_SCRIPT = """
from wsinorm._utils.jit import kernel
from inner import apply_step

@kernel
def call_inner(x):
    return apply_step(x)

print(call_inner(10))
"""


def run_script(path, **options):
    """Return the standard output of the Python script at `path`, run in its directory."""
    return subprocess.check_output([sys.executable, path.name], cwd=path.parent, text=True, **options)


@kernel
def copy_uint32(memory, source_offset, target_offset):
    value = load_uint32(memory, source_offset)
    store_uint32(memory, target_offset, value)
    return value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blocked_directories", "is_cached"), [([], True), (["__pycache__"], True), (["__pycache__", "home"], False)]
)
def test_kernel_runs_and_is_cached_if_any_cache_directory_is_writable(tmp_path, blocked_directories, is_cached):
    script_path = tmp_path / "module.py"
    script_path.write_text(KERNEL_SCRIPT)
    for name in blocked_directories:
        (tmp_path / name).touch()  # Unlike permissions, a file also prevents root from creating the directory.
    environment = os.environ | {"HOME": str(tmp_path / "home"), "NUMBA_DEBUG_CACHE": "1"}
    environment.pop("NUMBA_CACHE_DIR", None)
    environment.pop("XDG_CACHE_HOME", None)
    first_output = run_script(script_path, env=environment)
    second_output = run_script(script_path, env=environment)
    assert first_output.split()[-1] == second_output.split()[-1] == "14"
    assert "data loaded" not in first_output
    assert ("data loaded" in second_output) == is_cached


@pytest.mark.slow
def test_change_in_imported_constant_or_kernel_invalidates_the_cache(tmp_path):
    constants_path = tmp_path / "constants.py"
    inner_path = tmp_path / "inner.py"
    script_path = tmp_path / "outer.py"
    script_path.write_text(OUTER_SCRIPT)
    constants_path.write_text("STEP = 1")
    inner_path.write_text(INNER_MODULE_TEMPLATE.format(operator="+"))
    assert int(run_script(script_path)) == 11
    # Each edit changes the file's size, because Python's bytecode cache compares mtimes only to the second.
    constants_path.write_text("STEP = 20")
    assert int(run_script(script_path)) == 30
    inner_path.write_text(INNER_MODULE_TEMPLATE.format(operator="-  "))
    assert int(run_script(script_path)) == -10


@pytest.mark.slow
def test_kernel_runs_if_cache_is_full_or_truncated(tmp_path):
    import resource

    def set_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))

    script_path = tmp_path / "module.py"
    script_path.write_text(KERNEL_SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_script(script_path, env=environment, preexec_fn=set_file_size_limit).split()[0] == "14"

    run_script(script_path, env=environment)
    [index_path] = tmp_path.rglob("*.nbi")
    os.truncate(index_path, 30)
    assert run_script(script_path, env=environment).split()[0] == "14"


def test_uint32_intrinsics_access_unaligned_offsets():
    memory = np.arange(12, dtype=np.uint8)
    assert copy_uint32(memory, 1, 7) == int.from_bytes(bytes([1, 2, 3, 4]), sys.byteorder)
    assert memory.tolist() == [0, 1, 2, 3, 4, 5, 6, 1, 2, 3, 4, 11]


@pytest.mark.slow
def test_start_without_blas_skips_scipy_linalg_and_leaves_it_importable(tmp_path):
    script_path = tmp_path / "module.py"
    prologue = "import sys\nfrom wsinorm._utils.jit import start_without_blas\nstart_without_blas()\n"
    epilogue = "print('scipy.linalg' in sys.modules)\nimport scipy.linalg\n"
    script_path.write_text(prologue + KERNEL_SCRIPT + epilogue)
    assert run_script(script_path).split() == ["14", "False"]


@pytest.mark.slow
def test_compilation_callback_runs_once_and_only_on_a_cache_miss(tmp_path):
    script_path = tmp_path / "module.py"
    prologue = "from wsinorm._utils.jit import announce_compiling\nannounce_compiling(lambda: print('compiling'))\n"
    script_path.write_text(prologue + KERNEL_SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_script(script_path, env=environment).split() == ["compiling", "14"]
    assert run_script(script_path, env=environment).split() == ["14"]
