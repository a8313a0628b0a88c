"""Shared benchmark utilities: the wall time and peak memory of whole commands, including their child processes."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

WSINORM_COMMAND = [sys.executable, "-m", "wsinorm"]
POLL_INTERVAL_SECONDS = 0.004
MEMORY_SAMPLE_INTERVAL_SECONDS = 0.05
#: Children are listed less often, because that reads the entry of every process on the machine.
CHILD_SCAN_INTERVAL_SECONDS = 0.5


class Measurement(NamedTuple):
    """The cost of one command."""

    seconds: float
    peak_mib: float


def measure_command(command):
    """Run `command`, sampling the total resident memory of its process tree. Exit if it fails."""
    with tempfile.TemporaryFile() as stderr_file:
        start_time = time.perf_counter()
        process = psutil.Popen([str(argument) for argument in command], stdout=subprocess.DEVNULL, stderr=stderr_file)
        processes = [process]
        peak_bytes = 0
        last_sample_time = last_scan_time = 0.0
        while process.poll() is None:
            now = time.perf_counter()
            if now - last_sample_time > MEMORY_SAMPLE_INTERVAL_SECONDS:
                last_sample_time = now
                with suppress(psutil.Error):
                    if now - last_scan_time > CHILD_SCAN_INTERVAL_SECONDS:
                        last_scan_time = now
                        processes = [process, *process.children(recursive=True)]
                    peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            time.sleep(POLL_INTERVAL_SECONDS)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            stderr_file.seek(0)
            raise SystemExit(f"{' '.join(process.args)} failed:\n{stderr_file.read().decode()}")
    return Measurement(seconds, peak_bytes / 2**20)


def measure_interleaved(commands, output_paths=(), round_count=3):
    """Return the median time and maximum memory of each of `commands`, by name.

    Interleaving the runs compensates for drift in the machine's speed. Before each run, `output_paths` are deleted
    and pending writes are flushed.
    """
    runs_by_name = {name: [] for name in commands}
    for _ in range(round_count):
        for name, command in commands.items():
            for path in map(Path, output_paths):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            os.sync()
            runs_by_name[name].append(measure_command(command))
    return {
        name: Measurement(statistics.median(run.seconds for run in runs), max(run.peak_mib for run in runs))
        for name, runs in runs_by_name.items()
    }


def print_measurements(title, measurements, baseline):
    """Print each of `measurements`, with its time relative to the one named `baseline`."""
    print(title)
    for name, (seconds, peak_mib) in measurements.items():
        ratio = seconds / measurements[baseline].seconds
        print(f"  {name:28}{seconds:8.2f} s {ratio:6.2f} x {baseline} {peak_mib:7.0f} MiB", flush=True)


def get_total_bytes(path):
    """Return the size of a file, or the total size of the files under a directory."""
    if path.is_file():
        return path.stat().st_size
    return sum(child.stat().st_size for child in path.rglob("*") if child.is_file())
