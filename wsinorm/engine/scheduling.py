"""The loop that runs a cohort's jobs concurrently, for writing and for inspecting."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from wsinorm.engine import process_slide
from wsinorm.engine.job import Job
from wsinorm.engine.progress import CohortProgress
from wsinorm.errors import ClusterError, Message
from wsinorm.executors.base import POLL_INTERVAL_SECONDS, Executor, RunAborted
from wsinorm.executors.factory import create_executor
from wsinorm.io.slide_ref import SlideRef

MAX_CONCURRENT_SLIDES = 128


@contextmanager
def start_executor(
    jobs: Sequence[Job], slides: Sequence[SlideRef], progress: CohortProgress, has_equal_weights: bool = False
) -> Iterator[Executor]:
    """Create an executor that suits `slides`, and report the progress of `jobs` until the block exits.

    `has_equal_weights` means that a job's duration does not depend on its slide's size. If the executor aborts the
    run, its message is raised as a ClusterError.
    """
    try:
        with (
            create_executor(slides, jobs[0].options, task_modules=[process_slide]) as executor,
            progress.monitor_jobs(executor, jobs, has_equal_weights),
        ):
            yield executor
    except RunAborted as error:
        raise ClusterError(Message(*error.args)) from None


def run_jobs[Item, Result](
    jobs: Iterable[Item],
    run_job: Callable[[Item], Result],
    on_result: Callable[[Item, Result], None],
    executor: Executor,
    max_concurrency: int | None = None,
) -> None:
    """Call `run_job` for each of `jobs` on a coordinator thread, which submits tasks to `executor` and waits.

    Parameters
    ----------
    jobs
        Jobs, or batches of them.
    run_job
        Returns a result for a failed job too. An exception from it ends the whole run.
    on_result
        Called on the calling thread as each job ends.
    executor
        It is aborted on return, which stops the coordinator threads that are still waiting.
    max_concurrency
        The number of coordinator threads. By default it follows the executor's current size.
    """
    pending = deque(jobs)
    running: dict[Future[Result], Item] = {}
    with ThreadPoolExecutor(MAX_CONCURRENT_SLIDES, "wsinorm-slide") as coordinators:
        try:
            while pending or running:
                limit = min(max_concurrency or executor.max_concurrent_slides, MAX_CONCURRENT_SLIDES)
                while pending and len(running) < limit:
                    job = pending.popleft()
                    running[coordinators.submit(run_job, job)] = job
                for future in wait(running, POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
                    on_result(running.pop(future), future.result())
        finally:
            executor.abort_event.set()
