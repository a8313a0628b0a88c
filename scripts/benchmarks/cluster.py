"""Benchmark cohorts and clusters: cluster.py [PART...] [--source SMALL_SLIDE].

workers    a 2 GPx slide on one and on two single-thread workers behind a scheduler, and the scheduler's cost per block
cohort     50 slides of 100 MPx against one of 5 GPx
patches    a directory of 256 px PNG patches that share a fit, and one ten times as large
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from distributed import Client
from make_slide import make_slide
from PIL import Image
from timing import WSINORM_COMMAND, measure_interleaved, print_measurements

import wsinorm
from wsinorm.io.writers.formats import load_output_metadata

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
NORMALIZE_COMMAND = [*WSINORM_COMMAND, "normalize"]
DISTINCT_PATCH_COUNT = 500


def start_dask_process(exit_stack, program, *arguments):
    """Start a Dask "scheduler" or "worker", which `exit_stack` terminates."""
    command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *LOOPBACK_OPTIONS, *map(str, arguments)]
    process = psutil.Popen(command, stderr=subprocess.DEVNULL)
    exit_stack.callback(process.wait)
    exit_stack.callback(process.terminate)
    return process


def install_traffic_counter():
    """On the scheduler, start counting the bytes of all messages that it serializes or deserializes."""
    from distributed import protocol

    original_dumps = protocol.dumps
    original_loads = protocol.loads
    protocol.traffic_bytes = 0

    def count_frames(frames):
        protocol.traffic_bytes += sum(memoryview(frame).nbytes for frame in frames)
        return frames

    protocol.dumps = lambda *arguments, **options: count_frames(original_dumps(*arguments, **options))
    protocol.loads = lambda frames, *arguments, **options: original_loads(count_frames(frames), *arguments, **options)


def get_traffic_bytes():
    """On the scheduler, return the count that `install_traffic_counter` started."""
    from distributed import protocol

    return protocol.traffic_bytes


def measure_workers(directory, args):
    """Measure the speedup from a second worker, and the scheduler's cost per block."""
    small_slide = make_slide(directory / "0.1.svs", 0.1, args.source)
    large_slide = make_slide(directory / "2.svs", 2, args.source)
    scheduler_file = directory / "scheduler.json"
    output_path = directory / "out.zarr"
    measurements = {}
    with ExitStack() as exit_stack:
        scheduler = start_dask_process(exit_stack, "scheduler", "--port", 0, "--scheduler-file", scheduler_file)
        client = exit_stack.enter_context(Client(scheduler_file=str(scheduler_file), set_as_default=False))
        client.run_on_scheduler(install_traffic_counter)

        def read_counters():
            """Return the wall time, and the scheduler's cumulative CPU seconds and traffic in bytes."""
            traffic_bytes = client.run_on_scheduler(get_traffic_bytes)
            cpu_times = scheduler.cpu_times()
            return np.array([time.perf_counter(), cpu_times.user + cpu_times.system, traffic_bytes])

        def measure_slide(slide_path):
            """Return the Measurement, the increase of the counters per run, and the number of blocks."""
            command = [*NORMALIZE_COMMAND, slide_path, "-o", output_path, "--scheduler", scheduler_file]
            initial_counters = read_counters()
            measurement = measure_interleaved({"normalize": command}, [output_path], args.rounds)["normalize"]
            usage = (read_counters() - initial_counters) / args.rounds
            return measurement, usage, len(load_output_metadata(str(output_path)).blocks)

        for worker_count in (1, 2):
            address = json.loads(scheduler_file.read_text())["address"]
            start_dask_process(exit_stack, "worker", address, "--nthreads", 1, "--memory-limit", 0)
            client.wait_for_workers(worker_count)
            measure_slide(small_slide)  # Warm-up.
            measurements[f"{worker_count} worker(s)"], large_usage, large_block_count = measure_slide(large_slide)
        _, small_usage, small_block_count = measure_slide(small_slide)
        initial_counters = read_counters()
        time.sleep(10)
        idle_usage = read_counters() - initial_counters
    print_measurements("workers", measurements, baseline="2 worker(s)")

    # A cost is the scheduler's CPU seconds and bytes, minus what it would have used while idle.
    idle_rates = idle_usage[1:] / idle_usage[0]
    large_cost = large_usage[1:] - large_usage[0] * idle_rates
    small_cost = small_usage[1:] - small_usage[0] * idle_rates
    task_seconds, task_bytes = (large_cost - small_cost) / (large_block_count - small_block_count)
    worker_seconds = 2 * measurements["2 worker(s)"].seconds / large_block_count
    print(f"  worker time per block: {1e3 * worker_seconds:.0f} ms")
    print(f"  scheduler cost per task: {1e3 * task_seconds:.2f} ms and {task_bytes / 1e3:.0f} kB")
    print(f"  scheduler time for one small slide: {1e3 * small_cost[0]:.0f} ms")
    print(f"  scheduler load while idle: {idle_rates[0]:.1%} of a core")


def measure_cohort(directory, args):
    """Compare the throughput on 50 small slides with that on one large slide."""
    cohort_directory = directory / "cohort"
    output_directory = directory / "out"
    cohort_directory.mkdir()
    slide_paths = [make_slide(cohort_directory / f"{seed}.svs", 0.1, args.source, seed=seed) for seed in range(50)]
    large_slide = make_slide(directory / "5.svs", 5, args.source)
    commands = {
        "one slide": [*NORMALIZE_COMMAND, large_slide, "-o", output_directory],
        "50 slides": [*NORMALIZE_COMMAND, cohort_directory, "-o", output_directory],
    }
    measurements = measure_interleaved(commands, [output_directory], round_count=1)
    print_measurements("cohort", measurements, baseline="one slide")
    slide_throughput = wsinorm.open(large_slide).dimensions[0] ** 2 / measurements["one slide"].seconds
    cohort_throughput = 50 * wsinorm.open(slide_paths[0]).dimensions[0] ** 2 / measurements["50 slides"].seconds
    print(f"  the cohort's MPx/s are {cohort_throughput / slide_throughput:.0%} of the single slide's")


def measure_patches(directory, args):
    """Measure how the time for a directory of patches scales with their number."""
    profile_path = directory / "profile.json"
    output_directory = directory / "out"
    slide = wsinorm.open(make_slide(directory / "0.1.svs", 0.1, args.source))
    slide.profile.save(profile_path)
    for index, patch in enumerate(islice(slide.patches(), DISTINCT_PATCH_COUNT)):
        Image.fromarray(patch.rgb).save(directory / f"{index}.png")
    commands = {}
    for count in (2000, 20000):
        input_directory = directory / str(count)
        input_directory.mkdir()
        for index in range(count):
            os.link(directory / f"{index % DISTINCT_PATCH_COUNT}.png", input_directory / f"{index}.png")
        commands[f"{count} patches"] = [
            *NORMALIZE_COMMAND,
            input_directory,
            "-o",
            output_directory,
            "--source",
            profile_path,
        ]
    measurements = measure_interleaved(commands, [output_directory], round_count=1)
    print_measurements("patches", measurements, baseline="2000 patches")


def main():
    benchmarks = {"workers": measure_workers, "cohort": measure_cohort, "patches": measure_patches}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(benchmarks))
    parser.add_argument("--source", help="slide to crop the generated slides from (default: a phantom)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for part in args.parts:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[part](Path(directory), args)


if __name__ == "__main__":
    main()
