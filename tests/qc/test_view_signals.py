"""The viewer exits on a signal, wherever the signal interrupts it."""

import subprocess
import sys

import pytest
from helpers.slides import create_tissue_image, write_slide

pytestmark = pytest.mark.slow

#: Python ignores an exception in a finalizer, so a handler that raises KeyboardInterrupt has no effect there.
SIGNAL_IN_FINALIZER = """
class Signaler:
    def __del__(self):
        signal.raise_signal(signal.{signal_name})

def send_signal(loop):
    loop.call_soon(Signaler)
"""
#: The kernel may deliver a signal to any thread. That does not interrupt the main thread's wait for a request.
SIGNAL_IN_OTHER_THREAD = """
def send_signal(loop):
    threading.Timer(1, signal.raise_signal, [signal.{signal_name}]).start()
"""
RUN_VIEWER = """
import asyncio, signal, sys, threading
from tornado.httpserver import HTTPServer
from wsinorm.cli import main

def add_sockets_and_send_signal(server, sockets, add_sockets=HTTPServer.add_sockets):
    add_sockets(server, sockets)
    send_signal(asyncio.get_running_loop())

HTTPServer.add_sockets = add_sockets_and_send_signal
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main(["view", "a.svs", "--no-browser"]))
"""


@pytest.mark.parametrize(
    ("signal_name", "sender"),
    [
        pytest.param("SIGTERM", SIGNAL_IN_FINALIZER, id="SIGTERM-finalizer"),
        pytest.param("SIGTERM", SIGNAL_IN_OTHER_THREAD, id="SIGTERM-thread"),
        pytest.param("SIGINT", SIGNAL_IN_OTHER_THREAD, id="SIGINT-thread"),
    ],
)
def test_viewer_exits_on_signal(tmp_path, signal_name, sender):
    write_slide(tmp_path / "a.svs", create_tissue_image(320, 320))
    command = [sys.executable, "-c", sender.format(signal_name=signal_name) + RUN_VIEWER]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("http://127.0.0.1:")
    assert "Traceback" not in result.stderr
