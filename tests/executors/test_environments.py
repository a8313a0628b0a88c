"""Shared nodes, CPU quotas, forks, adaptive clusters, and transient outages of an object store."""

import multiprocessing
import threading
import time

import numpy as np
import pytest
from distributed import Client, LocalCluster, Security
from distributed.comm import connect
from helpers.slides import create_tissue_image, read_output_levels, write_slide

import wsinorm
from wsinorm.color.lut_cache import CachedLUT
from wsinorm.engine import process_slide
from wsinorm.engine.prepare import OutputRenderer
from wsinorm.executors import dask_cluster
from wsinorm.executors.base import count_available_cores
from wsinorm.executors.options import ExecutorOptions


@pytest.mark.slow
@pytest.mark.parametrize("process_count", [0, 1])
def test_local_cluster_rejects_connections_without_its_key(process_count):
    with dask_cluster.start_local_cluster(process_count, 1, ExecutorOptions()) as executor:
        assert executor.run_task("sum", sum, [1, 2]) == 3
        client = executor.client
        other_credentials = Security.temporary().get_connection_args("client")
        for address in [client.scheduler.address, *client.nthreads()]:
            with pytest.raises((OSError, RuntimeError)):
                client.sync(connect, address.replace("tls:", "tcp:"), timeout=0.5)
            with pytest.raises((OSError, RuntimeError)):
                client.sync(connect, address, timeout=0.5, **other_credentials)


@pytest.mark.slow
def test_worker_process_preloads_the_engine_and_ignores_sigint():
    def describe_worker():
        import signal
        import sys

        return "wsinorm.engine.process_slide" in sys.modules, signal.getsignal(signal.SIGINT) == signal.SIG_IGN

    with dask_cluster.start_local_cluster(1, 1, ExecutorOptions(), [process_slide]) as executor:
        assert list(executor.client.run(describe_worker).values()) == [(True, True)]


def test_core_count_follows_the_cpu_quota(monkeypatch):
    monkeypatch.setattr("dask.system.CPU_COUNT", 1)
    assert count_available_cores() == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_while_another_thread_fills_the_lut_does_not_deadlock():
    entered = threading.Event()
    released = threading.Event()

    def invert_colors(colors):
        if not entered.is_set():
            entered.set()
            released.wait()
        return 255 - colors

    lut = CachedLUT(invert_colors)

    def check_lut():
        assert np.array_equal(lut(create_tissue_image()), 255 - create_tissue_image())

    thread = threading.Thread(target=check_lut)
    thread.start()
    entered.wait()
    child = multiprocessing.get_context("fork").Process(target=check_lut, daemon=True)
    child.start()
    released.set()
    thread.join()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.slow
def test_adaptive_cluster_scales_to_its_maximum(tmp_path, monkeypatch):
    max_worker_count = 12
    slide = write_slide(tmp_path / "a.tiff", create_tissue_image(1024, 800))
    render = OutputRenderer.render
    worker_counts = {0}

    def render_with_delay(*arguments):
        worker_counts.add(len(cluster.scheduler.workers))
        if max(worker_counts) < max_worker_count:
            time.sleep(0.1)
        return render(*arguments)

    monkeypatch.setattr(OutputRenderer, "render", render_with_delay)
    cluster = LocalCluster(
        n_workers=0,
        processes=False,
        threads_per_worker=1,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=max_worker_count, interval="200ms")
        wsinorm.normalize_slide(slide, tmp_path / "a.zarr", chunk_size=32)
    assert max(worker_counts) == max_worker_count


@pytest.mark.slow
def test_run_survives_transient_object_store_failures(s3, tmp_path, monkeypatch):
    import s3fs

    source_url = "s3://lab/outage/in.zarr"
    output_url = "s3://lab/outage/out.zarr"
    wsinorm.normalize_slide(write_slide(tmp_path / "a.tiff", create_tissue_image()), source_url)
    call_s3 = s3fs.S3FileSystem._call_s3
    requested_methods = []
    failed_methods = set()

    async def fail_intermittently(file_system, method, *arguments, **options):
        requested_methods.append(method)
        if requested_methods.count(method) % 20 in (4, 5):
            failed_methods.add(method)
            raise ConnectionError("the store is unavailable")
        return await call_s3(file_system, method, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "_call_s3", fail_intermittently)
        wsinorm.normalize_slide(source_url, output_url, chunk_size=128)
    assert {"put_object", "get_object"} <= failed_methods
    expected = wsinorm.normalize(wsinorm.normalize(create_tissue_image()))
    assert np.array_equal(read_output_levels(output_url)[0], expected)
