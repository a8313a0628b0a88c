"""Real processes that are killed, stopped or starved. Afterwards, the pixels equal an undisturbed run's."""

import json
import os
import random
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
import zarr
from distributed import Client, LocalCluster
from helpers.processes import TIMEOUT_SECONDS
from helpers.slides import COMMAND, create_tissue_image, get_file_stamps, run_cli, start_cli, wait_until, write_slide

import wsinorm
from wsinorm import WsinormError
from wsinorm.io.readers import tiles
from wsinorm.io.writers import lease
from wsinorm.io.writers.staging_directory import load_staged_metadata

SMALL_CHUNKS = ("--chunk-size", 64)  # 120 blocks, so that there is a middle to interrupt.


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("in") / "a.tiff", np.tile(create_tissue_image(1024, 800), (3, 3, 1)))


@pytest.fixture(scope="module")
def expected_directory(slide, tmp_path_factory):
    directory = tmp_path_factory.mktemp("undisturbed")
    for name in ("a.zarr", "a.tiff"):
        wsinorm.normalize_slide(slide, directory / name, chunk_size=64)
    return directory


def has_same_bytes(one, other):
    """Compare every file except the metadata. That is much faster than comparing pixels."""
    if one.is_file():
        return one.read_bytes() == other.read_bytes()
    names = get_file_stamps(one).keys() | get_file_stamps(other).keys()
    return all((one / name).read_bytes() == (other / name).read_bytes() for name in names - {"wsinorm/record.json"})


def get_staging_directory(output):
    [directory] = output.parent.glob(f"{output.name}.partial/run-*/data")
    return directory


def list_finished_blocks(output):
    metadata = load_staged_metadata(str(output))
    return list(metadata.blocks) if metadata else []


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_stopped_run_resumes_and_leaves_no_process(tmp_path, slide, expected_directory, stop_signal):
    write_slide(other := tmp_path / "b.tiff", create_tissue_image())
    command = "normalize", slide, other, "-o", tmp_path / "out", *SMALL_CHUNKS, "--dashboard", 0
    process, output = start_cli(*command, start_new_session=True), tmp_path / "out" / "a.zarr"
    wait_until(lambda: len(list_finished_blocks(output)) > 5)
    children = psutil.Process(process.pid).children(recursive=True)
    listening = [
        connection.laddr.ip
        for member in [psutil.Process(process.pid), *children]
        for connection in member.net_connections()
        if connection.status == "LISTEN"
    ]
    assert set(listening) == {"127.0.0.1"}
    # A terminal sends Ctrl-C to the workers too.
    if stop_signal == signal.SIGINT:
        os.killpg(process.pid, stop_signal)
    else:
        process.send_signal(stop_signal)
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode == (-stop_signal if stop_signal == signal.SIGKILL else 128 + stop_signal)
    assert "Traceback" not in stderr
    assert children
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 30)

    assert not output.exists()
    assert "unfinished" in wsinorm.verify(output).fault
    assert not list((output.parent / "a.zarr.partial").rglob(".zattrs"))
    kept, written = list_finished_blocks(output), get_file_stamps(get_staging_directory(output))
    assert "resuming" in run_cli(*command[:-2]).stderr
    assert has_same_bytes(output, expected_directory / "a.zarr")
    now = get_file_stamps(output)
    for _, row, column in (key.split("/") for key in kept):
        assert now[f"2/0/{row}/{column}"] == written[f"2/0/{row}/{column}"]
    assert sorted(os.listdir(output.parent)) == ["a.zarr", "b.zarr", "reference.json", "summary.csv"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.zarr", "a.tiff"])
def test_kills_at_random_moments_never_leave_a_wrong_output(tmp_path, slide, expected_directory, name):
    output, rng = tmp_path / name, random.Random(0)
    for _ in range(4):
        process = start_cli("normalize", slide, "-o", output, *SMALL_CHUNKS)
        process.stderr.readline()
        time.sleep(rng.uniform(0, 0.6))
        process.kill()
        process.communicate()
        assert not output.exists() or has_same_bytes(output, expected_directory / name)
    assert run_cli("normalize", slide, "-o", output, *SMALL_CHUNKS).returncode == 0
    assert has_same_bytes(output, expected_directory / name)
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.slow
def test_workers_may_join_late_and_be_killed(tmp_path, slide, expected_directory):
    output = tmp_path / "a.zarr"
    with LocalCluster(n_workers=0, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        process = start_cli(
            "normalize", slide, "-o", output, *SMALL_CHUNKS, "--scheduler", cluster.scheduler_address, "--wait", 200
        )
        wait_until(lambda: "no workers" in process.stderr.readline())
        cluster.scale(2)
        wait_until(lambda: len(list_finished_blocks(output)) > 5)
        with Client(cluster) as client:
            os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)
        assert not output.exists()
        stderr = process.communicate(timeout=200)[1]
    assert process.returncode == 0, stderr
    assert has_same_bytes(output, expected_directory / "a.zarr")


@pytest.mark.slow
def test_full_disk_keeps_finished_blocks(tmp_path, slide, expected_directory):
    """A limit on file size fails writes half-way, as a full disk does: here, that of the finished TIFF."""
    command = "normalize", slide, "-o", tmp_path / "a.tiff", *SMALL_CHUNKS
    limited_command = ["bash", "-c", 'ulimit -f 1024 && exec "$@"', "bash", *COMMAND, *map(str, command)]  # In KiB.
    result = subprocess.run(limited_command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 1
    assert f"{tmp_path / 'a.tiff'}: it cannot be written" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "a.tiff").exists()
    assert "resuming" in run_cli(*command).stderr
    assert has_same_bytes(tmp_path / "a.tiff", expected_directory / "a.tiff")


@pytest.mark.slow
def test_chunk_that_failed_with_enospc_is_rewritten(tmp_path, slide, expected_directory):
    process = start_cli("normalize", slide, "-o", output := tmp_path / "a.zarr", *SMALL_CHUNKS)
    wait_until(lambda: list_finished_blocks(output))
    last = get_staging_directory(output) / "0/0/37/47"
    last.parent.mkdir()
    last.symlink_to("/dev/full")
    assert "No space left on device" in process.communicate()[1].splitlines()[-1]
    assert (process.returncode, output.exists()) == (1, False)
    assert "resuming" in run_cli("normalize", slide, "-o", output, *SMALL_CHUNKS).stderr
    assert has_same_bytes(output, expected_directory / "a.zarr")


def test_transient_read_error_is_retried(tmp_path, monkeypatch):
    image = create_tissue_image(1024, 800)
    slide = write_slide(tmp_path / "in.ome.tiff", image)  # Read by the direct decoder alone.
    failures, read = [OSError(5, "Input/output error")], tiles.SharedFile.read

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return read(*arguments)

    monkeypatch.setattr(tiles.SharedFile, "read", fail_once)
    wsinorm.normalize_slide(slide, tmp_path / "a.zarr")
    assert not failures
    assert np.array_equal(np.moveaxis(zarr.open_array(tmp_path / "a.zarr/0")[:], 0, -1), wsinorm.normalize(image))


@pytest.mark.slow
def test_second_run_is_rejected_and_a_superseded_one_stops_writing(tmp_path, slide, expected_directory, monkeypatch):
    first = start_cli("normalize", slide, "-o", output := tmp_path / "a.zarr", *SMALL_CHUNKS, "--reference", "dark")
    try:
        wait_until(lambda: list_finished_blocks(output))
        first.send_signal(signal.SIGSTOP)
        with pytest.raises(WsinormError, match=f"another run is writing it .process {first.pid}"):
            wsinorm.normalize_slide(slide, output, chunk_size=64)
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
        wsinorm.normalize_slide(slide, output, chunk_size=64)
        written = get_file_stamps(output)
    finally:
        first.send_signal(signal.SIGCONT)
    first.communicate()
    assert first.returncode == 1
    assert get_file_stamps(output) == written
    assert has_same_bytes(output, expected_directory / "a.zarr")


@pytest.mark.parametrize(("age", "is_free"), [(5, False), (lease.EXPIRY_SECONDS + 1, True)])
def test_lease_from_another_node_holds_until_it_expires(tmp_path, age, is_free):
    (tmp_path / "a.zarr.partial").mkdir()
    claim = {"token": "t", "host": "node7", "pid": 2**22 + 1, "renewed": time.time() - age, "process_table": "node7"}
    (tmp_path / "a.zarr.partial" / "lease.3").write_text(json.dumps(claim))
    [outcome] = wsinorm.normalize_cohort(write_slide(tmp_path / "in.tiff", create_tissue_image()), tmp_path / "a.zarr")
    assert outcome.status == "done" if is_free else "node7" in outcome.cause


def test_heartbeat_keeps_a_lease_alive(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.01)
    with lease.hold_lease(str(tmp_path / "a.zarr")) as held_lease:
        first = wait_until(lambda: lease._read_lease_file(f"{held_lease.run_directory}/heartbeat"))["renewed"]
        wait_until(lambda: lease._read_lease_file(f"{held_lease.run_directory}/heartbeat")["renewed"] > first, 30)
    assert not os.listdir(tmp_path)
