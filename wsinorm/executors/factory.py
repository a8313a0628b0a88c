"""Selecting the executor for a run: threads, a local Dask cluster, or the user's cluster."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress
from types import ModuleType
from typing import TYPE_CHECKING

from wsinorm._utils.geometry import ceil_div
from wsinorm.executors.base import Executor, ThreadExecutor, count_available_cores
from wsinorm.executors.options import ExecutorOptions
from wsinorm.io import storage
from wsinorm.io.file_types import IMAGE_SUFFIXES
from wsinorm.io.slide_ref import SlideRef

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

#: Smaller jobs do not amortize the start of a Dask cluster. The threshold is lower for a cohort than for one slide,
#: because worker processes also isolate the slides from each other.
MIN_CLUSTER_COHORT_PIXELS = 400_000_000
MIN_CLUSTER_SLIDE_PIXELS = 1_000_000_000
MAX_SMALL_JOB_INPUTS = 200
#: More threads than this in one process contend for the GIL.
MAX_THREADS_PER_PROCESS = 4
#: The typical compression of a scanner's file.
PIXELS_PER_FILE_BYTE = 4


def get_current_client() -> Client | None:
    """Return the user's Dask client, if there is one. Return None inside a task, where waiting could deadlock."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client, get_worker

    with suppress(ValueError):  # Raised outside a task.
        get_worker()
        return None
    try:
        return Client.current()
    except ValueError:
        return None


def create_executor(
    slides: Sequence[SlideRef], options: ExecutorOptions, task_modules: Sequence[ModuleType] = ()
) -> AbstractContextManager[Executor]:
    """Return a context manager that provides the executor for `slides`, and shuts down whatever it has started.

    `task_modules` define the tasks, and are preloaded by any worker process that is started.
    """
    client = get_current_client()
    core_count = options.workers or count_available_cores()
    has_images = any(slide.path.lower().endswith(IMAGE_SUFFIXES) for slide in slides)
    # A cohort needs processes even on few cores, so that a decoder's crash on one slide does not end the run.
    fits_one_process = len(slides) <= 1 and core_count <= MAX_THREADS_PER_PROCESS
    use_processes = options.processes and not fits_one_process
    requires_dask = options.scheduler or client or options.dashboard
    if not requires_dask and (not use_processes or _is_small_job(slides, has_images)):
        logger.debug("Running %d inputs on %d threads", len(slides), core_count)
        return closing(ThreadExecutor(core_count))

    from wsinorm.executors import dask_cluster

    if options.scheduler:
        return dask_cluster.connect_to_scheduler(options)
    if client:
        return dask_cluster.attach_client(client, options)
    if not use_processes:
        return dask_cluster.start_local_cluster(0, core_count, options)
    if has_images and len(slides) > MAX_SMALL_JOB_INPUTS:
        process_count = core_count
    else:
        process_count = ceil_div(core_count, MAX_THREADS_PER_PROCESS)
    return dask_cluster.start_local_cluster(process_count, ceil_div(core_count, process_count), options, task_modules)


def _is_small_job(slides: Sequence[SlideRef], has_images: bool) -> bool:
    if len(slides) > MAX_SMALL_JOB_INPUTS:
        return False
    if len(slides) > 1:
        return sum(_estimate_pixel_count(slide.path) for slide in slides) < MIN_CLUSTER_COHORT_PIXELS
    if has_images or not slides:
        return True
    try:
        return slides[0].open().info.bounds.area < MIN_CLUSTER_SLIDE_PIXELS
    except ValueError, OSError:  # The slide's own job reports the error.
        return True


def _estimate_pixel_count(path: str) -> int:
    """Estimate from the file size, because opening every input would also read those that are finished."""
    if storage.is_url(path) or os.path.isdir(path):
        return MIN_CLUSTER_COHORT_PIXELS
    try:
        return PIXELS_PER_FILE_BYTE * os.path.getsize(path)
    except ValueError, OSError:  # The slide's own job reports the error.
        return 0
