import faulthandler
import json
import os
import signal
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil
import pytest

#: How much later than the timer thread faulthandler exits. Unlike the thread, it does not need the GIL.
FAULTHANDLER_DELAY_SECONDS = 10
#: A duplicate of stderr, which pytest does not capture.
STDERR_KEY = pytest.StashKey[int]()
TIMER_KEY = pytest.StashKey[threading.Timer]()
TIMEOUT_SETTINGS_KEY = pytest.StashKey[tuple]()

# Mirrors of Hugging Face ask for a timeout of decades, which overflows the client's wait for a new connection.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


def pytest_addoption(parser):
    parser.addoption(
        "--passed-file",
        type=Path,
        metavar="PATH",
        help="deselect the tests listed in PATH, and add the tests that pass to it",
    )


def pytest_configure(config):
    config.stash[STDERR_KEY] = os.dup(sys.__stderr__.fileno())
    # A shell starts background jobs with SIGINT ignored. Subprocesses would inherit that, but not a handler.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def exit_after_timeout(item, settings):
    """Print the test's ID and every thread's stack, kill all descendant processes, and exit."""
    from pytest_timeout import is_debugging

    if is_debugging() and not settings.disable_debugger_detection:
        faulthandler.cancel_dump_traceback_later()
        return
    stderr = item.config.stash[STDERR_KEY]
    os.write(stderr, f"\n{item.nodeid} timed out after {settings.timeout:g} s\n".encode())
    faulthandler.dump_traceback(stderr)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            command = " ".join(child.cmdline())
            child.kill()
            os.write(stderr, f"Killed process {child.pid}: {command[:200]}\n".encode())
    os._exit(1)


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_set_timer(item, settings):
    """Replace both methods of pytest-timeout.

    Its signal method raises once, so the test can block again in a `finally` clause or in Hypothesis's replay. Its
    thread method leaves subprocesses running, and prints to stdout, which a pytest-xdist worker discards.
    """
    timer = threading.Timer(settings.timeout, exit_after_timeout, (item, settings))
    timer.daemon = True
    timer.start()
    item.stash[TIMER_KEY] = timer
    item.stash[TIMEOUT_SETTINGS_KEY] = settings
    stderr = item.config.stash[STDERR_KEY]
    faulthandler.dump_traceback_later(settings.timeout + FAULTHANDLER_DELAY_SECONDS, file=stderr, exit=True)
    return True


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_cancel_timer(item):
    faulthandler.cancel_dump_traceback_later()
    if TIMER_KEY in item.stash:
        item.stash[TIMER_KEY].cancel()
        del item.stash[TIMER_KEY]
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """Restart the timer, which pytest-timeout cancels when a test fails."""
    if TIMEOUT_SETTINGS_KEY in item.stash and TIMER_KEY not in item.stash:
        pytest_timeout_set_timer(item, item.stash[TIMEOUT_SETTINGS_KEY])


def read_passed_ids(path):
    return set(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else set()


def pytest_collection_modifyitems(config, items):
    deselect_passed_tests(config, items)
    if hasattr(config, "workerinput"):
        sort_slow_files_first(items)


def sort_slow_files_first(items):
    """Sort the files by their fraction of slow tests, so that no pytest-xdist worker ends the run on a long one."""
    slow_flags_by_path = defaultdict(list)
    for item in items:
        slow_flags_by_path[item.path].append(item.get_closest_marker("slow") is not None)
    slow_fraction_by_path = {path: fmean(flags) for path, flags in slow_flags_by_path.items()}
    items.sort(key=lambda item: slow_fraction_by_path[item.path], reverse=True)


def deselect_passed_tests(config, items):
    """Deselect the tests that passed earlier.

    Passes are recorded instead of skips, because the tests of a module that was skipped on import have no IDs yet.
    """
    path = config.getoption("passed_file")
    if path is None:
        return
    passed_ids = read_passed_ids(path)
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed_ids])
    items[:] = [item for item in items if item.nodeid not in passed_ids]


def pytest_terminal_summary(terminalreporter, config):
    """Record the tests that passed. With pytest-xdist, only the controller has every report."""
    path = config.getoption("passed_file")
    if path is None or hasattr(config, "workerinput"):
        return
    passed_ids = {report.nodeid for report in terminalreporter.getreports("passed")}
    passed_ids -= {report.nodeid for report in terminalreporter.getreports("error")}
    path.write_text(json.dumps(sorted(passed_ids | read_passed_ids(path))), encoding="utf-8")


@pytest.fixture(autouse=True)
def reset_sigterm_handler():
    """Remove the handler that `wsinorm.cli.main` installs. A forked worker that inherits it can survive SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture(scope="session")
def data():
    """The directory of real images; see docs/data.md."""
    if not os.environ.get("WSINORM_DATA"):
        pytest.skip("WSINORM_DATA is not set")
    return Path(os.environ["WSINORM_DATA"])


@pytest.fixture(scope="session")
def s3():
    """A local S3 server, with the bucket `lab`."""
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        system = fsspec.filesystem("s3", use_listings_cache=False)
        system.mkdir("lab")
        yield system
    server.stop()
