"""Runs on a Dask cluster that the user has started."""

import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from distributed import Client, LocalCluster, Security
from helpers.slides import create_tissue_image, read_output_levels, run_cli, write_slide

import wsinorm
from wsinorm.errors import ClusterError, InvalidArgumentError, WsinormError

CLUSTER_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}


@pytest.fixture
def slide(tmp_path):
    return write_slide(tmp_path / "in.tiff", create_tissue_image())


@pytest.mark.slow
def test_tls_scheduler_file_requires_the_certificates(tmp_path, slide):
    security = Security.temporary()
    certificate_path = tmp_path / "cert.pem"
    key_path = tmp_path / "key.pem"
    scheduler_file = tmp_path / "scheduler.json"
    certificate_path.write_text(security.tls_client_cert)
    key_path.write_text(security.tls_client_key)
    arguments = ["normalize", slide, "-o", tmp_path / "a.zarr", "--scheduler", scheduler_file]
    tls_arguments = ["--tls-ca-file", certificate_path, "--tls-cert", certificate_path, "--tls-key", key_path]

    cluster = LocalCluster(n_workers=1, processes=False, protocol="tls", security=security, **CLUSTER_OPTIONS)
    with cluster, Client(cluster) as client:
        client.write_scheduler_file(str(scheduler_file))
        result = run_cli(*arguments)
        assert result.returncode == 1
        [error_line] = result.stderr.splitlines()
        assert "TLS" in error_line

        result = run_cli(*arguments, *tls_arguments)
        assert result.returncode == 0, result.stderr
        assert "normalize" in cluster.scheduler.task_prefixes
    assert np.array_equal(read_output_levels(tmp_path / "a.zarr")[0], wsinorm.normalize(create_tissue_image()))


def test_scheduler_without_a_port_is_an_invalid_argument(tmp_path, slide):
    with pytest.raises(InvalidArgumentError, match="HOST:PORT") as raised:
        wsinorm.normalize_slide(slide, tmp_path / "a.zarr", scheduler=str(tmp_path / "missing.json"))
    assert raised.value.parameter == "scheduler"


def test_cluster_without_workers_fails_and_writes_nothing(tmp_path, slide):
    with LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as cluster, pytest.raises(WsinormError, match="has no workers"):
        wsinorm.normalize_slide(slide, tmp_path / "a.zarr", scheduler=cluster.scheduler_address, wait=0.5)
    assert os.listdir(tmp_path) == ["in.tiff"]


@pytest.mark.slow
def test_worker_with_another_version_is_rejected(tmp_path, slide):
    def set_old_version():
        wsinorm.__version__ = "0.0.1"

    with Client(n_workers=1, **CLUSTER_OPTIONS) as client:
        client.run(set_old_version)
        with pytest.raises(ClusterError, match=r"the worker tcp://.* has wsinorm 0\.0\.1"):
            wsinorm.normalize_slide(slide, tmp_path / "a.zarr")


@contextmanager
def start_worker(working_directory, scheduler_address):
    working_directory.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler_address, "--no-nanny", "--no-dashboard"]
    command += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=working_directory, stderr=subprocess.DEVNULL) as worker:
        try:
            yield
        finally:
            worker.kill()


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs Linux")
def test_path_that_a_worker_cannot_access_is_reported(tmp_path, slide, monkeypatch):
    """/proc/self/cwd resolves differently in the worker, which simulates a file system that is not shared."""
    monkeypatch.chdir(tmp_path)
    cases = [
        ("/proc/self/cwd/in.tiff", tmp_path / "a.zarr", "cannot see this file"),
        ("/proc/self/cwd/in.tiff", tmp_path / "a.png", "cannot see this file"),
        (slide, "/proc/self/cwd/a.zarr", "not mounted there"),
        (slide, "/proc/self/cwd/a.png", "not shared"),
    ]
    with (
        LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as cluster,
        start_worker(tmp_path / "worker", cluster.scheduler_address),
    ):
        for input_path, output_path, expected_message in cases:
            with pytest.raises(WsinormError, match=expected_message):
                wsinorm.normalize_slide(input_path, output_path, scheduler=cluster.scheduler_address, wait=100)
