"""Subprocesses that are killed if a wait for them times out."""

import subprocess
import threading

TIMEOUT_SECONDS = 300


class BoundedPopen(subprocess.Popen):
    """A `Popen` whose waits have a default timeout, after which it is killed and `TimeoutExpired` is raised."""

    def wait(self, timeout=TIMEOUT_SECONDS):
        """`Popen.__exit__` calls this too."""
        try:
            return super().wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def communicate(self, input=None, timeout=TIMEOUT_SECONDS):
        try:
            return super().communicate(input, timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def read_stdout_line(self, timeout=TIMEOUT_SECONDS):
        """Return the next line of stdout, stripped. Fail with stderr if the process ends first."""
        kill_timer = threading.Timer(timeout, self.kill)
        kill_timer.start()
        try:
            line = self.stdout.readline()
        finally:
            kill_timer.cancel()
        assert line, f"stdout ended, or had no line within {timeout} s. stderr: {self.communicate()[1]}"
        return line.strip()
