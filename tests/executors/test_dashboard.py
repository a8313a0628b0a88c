"""The wsinorm page on a scheduler's dashboard."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import repeat
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import pytest
import tifffile
from distributed import Client, Event, LocalCluster
from helpers.browser import page  # noqa: F401
from helpers.slides import create_tissue_image, start_cli, wait_until, write_slide
from playwright.sync_api import expect

import wsinorm
from wsinorm.engine.eta import EtaEstimator
from wsinorm.engine.job import SlideJob
from wsinorm.engine.options import Options
from wsinorm.engine.progress import CohortProgress
from wsinorm.engine.result import Outcome
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.executors.dashboard import install_page
from wsinorm.executors.dashboard_routes import MAX_RUN_COUNT

# ruff: noqa: F811

MARKUP = "<img src=x onerror=document.title='run'> & \"a\""
STALE_STATE = re.compile("^stopped or disconnected")
expect.set_options(timeout=60_000)


@contextmanager
def start_cluster(worker_count=0, **scheduler_options):
    cluster = LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        processes=False,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs=scheduler_options,
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


def fetch_text(url):
    with urlopen(url, timeout=60) as response:
        return response.read().decode()


def create_final_snapshot(slide_name, error_message=None):
    progress = CohortProgress("normalize", 1, show_bar=False)
    job = SlideJob(Normalizer.create_identity(), None, "in", "out", "zarr", slide_name)
    progress.finish_job(job, Outcome("in", "out", "failed" if error_message else "done", error_message))
    return progress.get_snapshot()


@pytest.mark.slow
def test_page_shows_the_progress_of_a_running_cohort(page, tmp_path):
    invalid_slide = tmp_path / f"{MARKUP}.svs"
    invalid_slide.write_text("not a slide")
    valid_slide = write_slide(tmp_path / "good.tiff", np.tile(create_tissue_image(), (3, 2, 1)))
    with start_cluster(worker_count=1) as client, ThreadPoolExecutor() as thread_pool:
        task_prefixes = client.cluster.scheduler.task_prefixes
        resume_event = Event("resume", client)
        run = thread_pool.submit(
            wsinorm.normalize_cohort,
            [invalid_slide, valid_slide],
            tmp_path / "out",
            chunk_size=32,
            scheduler=client.scheduler.address,
        )
        try:
            # Block the only worker partway through the blocks, so that the page's state is stable.
            wait_until(lambda: "normalize" in task_prefixes and task_prefixes["normalize"].state_counts["memory"] > 20)
            blocking_task = client.submit(lambda: Event("resume").wait(), priority=100)
            page.goto(client.dashboard_link.replace("status", "wsinorm"))
            running_row = page.locator("tr[data-stage=normalize]")
            expect(running_row.locator(".name")).to_have_text("good.zarr")
            expect(running_row.locator(".percent")).to_have_text(re.compile(r"^[1-9]\d?%$"))
            expect(running_row.locator(".rate")).to_have_text(re.compile(r"^\d+\.?\d*$"))
            expect(running_row.locator(".remaining")).to_have_text(re.compile(r"^0:\d\d:\d\d$"))
            failed_row = page.locator("tr[data-stage=failed]")
            expect(failed_row.locator(".name")).to_have_text(f"{MARKUP}.zarr")
            expect(failed_row.locator(".cause")).to_contain_text(f"{MARKUP}.svs: this is not a slide")
            expect(page.locator(".state")).to_have_text("running")
        finally:
            resume_event.set()
        assert blocking_task.result()
        assert [outcome.status for outcome in run.result()] == ["failed", "done"]
        expect(page.locator(".state")).to_have_text("finished")
        expect(page.locator("tr[data-stage=done] .percent")).to_have_text("100%")
        assert page.locator("dd").all_text_contents()[:3] == ["1", "0", "1"]
        assert {"overview", "survey", "fit", "normalize", "pyramid"} <= set(task_prefixes)
    assert page.locator("img").count() == 0
    assert not page.errors


@pytest.mark.slow
def test_local_run_serves_the_dask_pages_and_the_wsinorm_page(page, tmp_path):
    # With such small chunks, the run outlasts the test.
    slide = write_slide(tmp_path / "a.tiff", np.tile(create_tissue_image(), (12, 8, 1)), compression=None)
    with start_cli("normalize", slide, "-o", tmp_path / "a.zarr", "--chunk-size", 16, "--dashboard", 0) as process:
        try:
            [url] = re.findall(r"^Dashboard: (http://127\.0\.0\.1:\d+/wsinorm)$", process.stderr.readline())
            page.goto(url.replace("wsinorm", "status"))
            page.wait_for_function(
                """() => [...(window.Bokeh?.documents[0]?.all_models ?? [])]
                    .some((model) => [...(model.data?.name ?? [])].includes("normalize"))""",
                timeout=60_000,
            )
            page.goto(url)
            expect(page.locator("tr[data-stage=normalize] .name")).to_have_text("a.zarr")
        finally:
            process.kill()
            process.communicate()
    expect(page.locator("#offline")).to_be_visible()
    expect(page.locator(".state")).to_have_text(STALE_STATE)
    allowed_prefixes = (url.removesuffix("wsinorm"), "data:")
    assert all(requested_url.startswith(allowed_prefixes) for requested_url in page.requested)


@pytest.mark.slow
def test_page_lists_several_runs_and_marks_a_stale_one(page):
    with start_cluster() as client:
        stale_run = install_page(client)
        finished_run = install_page(client)
        finished_run.publish(create_final_snapshot("b" * 200, "c" * 200))
        stale_run.publish(CohortProgress("separate", 3, False, MARKUP).get_snapshot())
        page.goto(stale_run.url)
        expect(page.locator(".task")).to_have_text(["separate, 3 slides", "normalize, 1 slide"])
        expect(page.locator(".output").first).to_have_text(MARKUP)
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        expect(page.locator(".state")).to_have_text([STALE_STATE, "finished"])


@pytest.mark.slow
def test_run_without_workers_is_shown_as_waiting_and_then_stopped(page, tmp_path):
    slide = write_slide(tmp_path / "a.tiff", create_tissue_image())
    with start_cluster() as client, ThreadPoolExecutor() as thread_pool:
        page.goto(install_page(client).url)
        run = thread_pool.submit(
            wsinorm.normalize_slide, slide, tmp_path / "a.zarr", scheduler=client.scheduler.address, wait=6
        )
        expect(page.locator(".state")).to_have_text("waiting for workers")
        assert "no workers" in str(run.exception())
        expect(page.locator(".state")).to_have_text("stopped")


def test_remaining_time_weights_slides_by_pixel_count(tmp_path, monkeypatch):
    """Nine small slides take a second each, and the last has a hundred times their pixels."""
    clock = SimpleNamespace(seconds=0.0)
    fake_time = SimpleNamespace(monotonic=lambda: clock.seconds, thread_time=lambda: 0)
    monkeypatch.setattr("wsinorm.engine.eta.time", fake_time)
    jobs = []
    for index, size in enumerate([20480] * 9 + [204800]):
        path = str(tmp_path / f"{index}.svs")
        dummy_tiles = repeat(b"x", (size // 4096) ** 2)
        tifffile.imwrite(path, dummy_tiles, shape=(size, size, 3), dtype="u1", tile=(4096, 4096), compression="zlib")
        jobs.append(SlideJob(Normalizer.create_identity(), Options(), path, f"{index}.zarr", "zarr", f"{index}.zarr"))
    estimator = EtaEstimator(jobs)
    estimator.measure_next_inputs()
    for job in jobs[:9]:
        clock.seconds += 1
        estimator.record_outcome(job, Outcome(job.input, job.output, "done"))
        done_fraction, remaining_seconds = estimator.estimate_progress({})
    assert done_fraction == pytest.approx(9 / 109, rel=0.25)
    assert remaining_seconds == pytest.approx(100, rel=0.25)


@pytest.mark.slow
def test_scheduler_bounds_the_number_and_the_size_of_snapshots():
    with start_cluster() as client:
        for index in range(MAX_RUN_COUNT + 5):
            run = install_page(client)
            run.publish(create_final_snapshot(f"{index}\udcff", "x" * 100_000))
        wait_until(lambda: f'"{index}\\udcff"' in fetch_text(f"{run.url}.json"))
        snapshots_json = fetch_text(f"{run.url}.json")
    assert len(json.loads(snapshots_json)) == MAX_RUN_COUNT
    assert len(snapshots_json) < 1000 * MAX_RUN_COUNT


def test_page_is_served_with_and_without_the_dashboard_prefix():
    with start_cluster(http_prefix="/lab/dask") as client:
        url = install_page(client).url
        assert fetch_text(f"{url}.json") == "[]"
        assert fetch_text(url.replace("/wsinorm", "/lab/dask/wsinorm.json")) == "[]"


def test_scheduler_without_a_dashboard_gets_no_page():
    with start_cluster(dashboard=False) as client:
        assert install_page(client) is None
        with pytest.raises(HTTPError, match="404"):
            fetch_text(f"http://127.0.0.1:{client.cluster.scheduler.http_server.port}/wsinorm.json")


def test_scheduler_that_blocks_run_function_gets_no_page():
    with start_cluster(blocked_handlers=["run_function"]) as client:
        assert install_page(client) is None


def test_publish_ignores_a_blocked_handler_and_a_closed_client():
    with start_cluster(blocked_handlers=["wsinorm_progress"]) as client:
        run = install_page(client)
        run.publish(create_final_snapshot("a"))
        assert fetch_text(f"{run.url}.json") == "[]"
    run.publish(create_final_snapshot("a"))


def test_dashboard_routes_import_nothing_heavy():
    code = "import sys, wsinorm.executors.dashboard_routes; print({'numpy', 'numba', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
