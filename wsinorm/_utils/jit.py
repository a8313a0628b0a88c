"""JIT compilation of kernels. This is the only module that imports Numba.

Three features rely on Numba internals, and tests/utils/test_jit.py covers each: cache files are named after a
function's `__qualname__`, initialization tolerates a missing `scipy.linalg`, and intrinsics use `context.make_array`.
"""

import hashlib
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any, cast, override

import numba
import numpy as np
from llvmlite import ir
from numba.core import event
from numba.extending import intrinsic, overload
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_JIT_OPTIONS: Any = {"nogil": True, "error_model": "numpy"}
#: What Numba raises if its disk cache is unwritable or truncated.
_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)

_compilation_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child that was forked during compilation would deadlock on Numba's lock.
    os.register_at_fork(
        before=_compilation_lock.acquire,
        after_in_parent=_compilation_lock.release,
        after_in_child=_compilation_lock.release,
    )


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate `function` so that it is compiled on first use, releases the GIL, and is cached on disk if possible.

    A kernel takes positional arguments only, and may call other kernels.
    """
    function.__qualname__ += f"_{_hash_dependencies(function.__globals__)}"  # Numba's cache key includes this name.
    dispatcher: Any = None

    @wraps(function)
    def call_kernel(*arguments: Any) -> Any:
        nonlocal dispatcher
        if dispatcher is not None:
            with suppress(*_CACHE_ERRORS):  # New argument types access the cache. The code below handles its errors.
                return dispatcher(*arguments)
        with _compilation_lock:
            try:
                if dispatcher is None:
                    dispatcher = numba.njit(function, cache=True, **_JIT_OPTIONS)
                return dispatcher(*arguments)
            except (*_CACHE_ERRORS, RuntimeError) as error:  # RuntimeError: no cache directory is writable.
                logger.debug("Compiling %s without the disk cache: %s", function.__name__, error)
            if dispatcher is not None:
                with suppress(OSError, AttributeError):
                    dispatcher.recompile()  # This resets a truncated cache index for the next run.
            dispatcher = numba.njit(function, **_JIT_OPTIONS)
            return dispatcher(*arguments)

    # Let other kernels call the wrapper.
    overload(call_kernel, jit_options=_JIT_OPTIONS, strict=False)(lambda *arguments: function)
    return cast(Function, call_kernel)


def _hash_dependencies(namespace: dict[str, Any]) -> str:
    """Hash the constants, kernels and modules in a kernel's global `namespace`.

    Numba compiles them into the kernel, but invalidates its cache only when the kernel's own file changes.
    """
    fingerprints = [(name, _get_fingerprint(value)) for name, value in namespace.items() if not name.startswith("__")]
    text = repr([_get_file_fingerprint(__file__), fingerprints])
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _get_fingerprint(value: object) -> object:
    """Return an object whose repr changes when `value` does, or None for types that kernels do not depend on."""
    if isinstance(value, tuple):
        return [_get_fingerprint(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, int | float | np.generic):
        return value
    # Reading __dict__ bypasses __getattr__, which would trigger the imports of a lazy module.
    attributes = getattr(value, "__dict__", {})
    wrapped_function = attributes.get("__wrapped__")
    if wrapped_function:
        module = sys.modules.get(wrapped_function.__module__)
        return wrapped_function.__qualname__, _get_file_fingerprint(getattr(module, "__file__", None))
    if isinstance(value, ModuleType):
        return _get_file_fingerprint(attributes.get("__file__"))
    return None


def _get_file_fingerprint(path: str | None) -> tuple[int, int] | None:
    if not path:
        return None
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


def start_without_blas() -> None:
    """Initialize Numba without its 0.2 s import of SciPy's BLAS, which no kernel uses.

    Call this only while the process has a single thread, because it makes importing `scipy.linalg` fail temporarily.
    """
    module_name = "scipy.linalg"
    if module_name in sys.modules:
        return
    sys.modules[module_name] = cast(ModuleType, None)
    try:
        _initialize_numba()
    finally:
        del sys.modules[module_name]


class _FirstCompilationListener(event.Listener):
    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._has_fired = False

    @override
    def on_start(self, compile_event: event.Event) -> None:
        if not self._has_fired:
            self._has_fired = True
            self._callback()

    @override
    def on_end(self, compile_event: event.Event) -> None:
        pass


def announce_compiling(callback: Callable[[], object]) -> None:
    """Call `callback` once, when the first kernel that is missing from the disk cache starts to compile."""
    event.register("numba:compile", _FirstCompilationListener(callback))


def _build_uint32_pointer(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    """Emit LLVM IR for a uint32 pointer to `memory[offset]`, where these are the first two `arguments`."""
    memory = context.make_array(signature.args[0])(context, builder, arguments[0])
    byte_pointer = builder.gep(memory.data, [arguments[1]])
    return builder.bitcast(byte_pointer, ir.IntType(32).as_pointer())


def _load_uint32(typing_context: Any, memory: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        pointer = _build_uint32_pointer(context, builder, signature, arguments)
        return builder.load(pointer, align=1, typ=ir.IntType(32))

    return numba.uint32(memory, numba.intp), generate_code


def _store_uint32(typing_context: Any, memory: Any, offset: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        pointer = _build_uint32_pointer(context, builder, signature, arguments)
        builder.store(arguments[2], pointer, align=1)

    return numba.void(memory, numba.intp, numba.uint32), generate_code


# Unaligned 4-byte access at a byte offset of a flat uint8 array. Only kernels can call these. Bounds are not checked.
load_uint32: Callable[[NDArray[np.uint8], int], np.uint32] = cast(Any, intrinsic(_load_uint32))
store_uint32: Callable[[NDArray[np.uint8], int, np.uint32], None] = cast(Any, intrinsic(_store_uint32))


def get_flat_memory(array: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a 1D view from the first to the last byte of `array`, whose strides must be non-negative.

    One compiled kernel can then write to any memory layout.
    """
    if array.flags.c_contiguous:
        return array.reshape(-1)
    last_offset = sum((length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True))
    return as_strided(array, (last_offset + 1,), (1,))


def as_read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` as contiguous and read-only, so that a kernel is compiled once for all layouts and flags."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@kernel
def _initialize_numba() -> None:
    """Do nothing. The first call of any kernel initializes Numba."""
