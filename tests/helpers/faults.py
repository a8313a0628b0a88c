"""Run a job in a child process that fails at one of its file system changes.

The child comes from a single-threaded fork server. A fork of the test process could deadlock, because earlier tests
leave threads running there.
"""

import errno
import itertools
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager, suppress

import psutil
from fsspec import asyn

from helpers.processes import TIMEOUT_SECONDS
from helpers.slides import wait_until

FAILURE_MODES = ("kill", "error", "full", "pause")
#: The exit status is the number of changes, up to this limit.
MAX_STEP_COUNT = 255

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["helpers.preload"])


def install_change_hook(directory, on_change):
    """Call `on_change(path, creates_file)` before each write, as audit events and the S3 client report it."""
    sync = asyn.sync

    def on_audit_event(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")) and directory in str(arguments[0]):
            on_change(arguments[0], bool(is_write))

    def intercept_request(loop, request, *arguments, **options):
        if request.__name__ in ("_pipe_file", "_rm_file"):
            on_change(arguments[0], False)
        return sync(loop, request, *arguments, **options)

    sys.addaudithook(on_audit_event)
    asyn.sync = intercept_request


def run_failing_job(job, directory, step, failure_mode, environment):
    """Run `job` in the child, and exit with the number of changes under `directory`, whatever `job` raises."""
    os.environ.clear()
    os.environ.update(environment)  # The fork server has the environment of the test that started it.
    steps = itertools.count()
    is_reentered = False

    def on_change(path, creates_file):
        nonlocal is_reentered
        if is_reentered:
            return
        current_step = next(steps)
        if current_step < step or (current_step > step and failure_mode != "full"):
            return
        if failure_mode in ("kill", "pause"):
            os.kill(os.getpid(), signal.SIGKILL if failure_mode == "kill" else signal.SIGSTOP)
            return
        if failure_mode == "error":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if creates_file:  # A full disk still creates the empty file.
            is_reentered = True
            with suppress(OSError):
                open(path, "ab").close()
            is_reentered = False
        if creates_file or current_step == step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        install_change_hook(directory, on_change)
        job()
    finally:
        os._exit(min(next(steps), MAX_STEP_COUNT))


def is_stopped(child):
    try:
        return psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


@contextmanager
def start_failing_job(job, directory, step, failure_mode):
    """Run the picklable `job`, which fails at its change number `step` under `directory`, and provide its `Process`.

    The block starts once the child has exited or, with `failure_mode` "pause", has stopped. A stopped child continues
    after the block.
    """
    child = CONTEXT.Process(target=run_failing_job, args=(job, directory, step, failure_mode, dict(os.environ)))
    child.start()
    try:
        wait_until(lambda: not child.is_alive() or is_stopped(child), TIMEOUT_SECONDS)
        yield child
        if child.is_alive():
            os.kill(child.pid, signal.SIGCONT)
            wait_until(lambda: not child.is_alive(), TIMEOUT_SECONDS)
    finally:
        child.kill()


def run_until_failure(job, directory, step, failure_mode):
    """Run `job` as `start_failing_job` does, and return its exit status: the number of changes, or -SIGKILL."""
    with start_failing_job(job, directory, step, failure_mode) as child:
        pass
    return child.exitcode
