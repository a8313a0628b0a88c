"""The `Executor` interface that the engine is written against, with its inline and thread pool implementations."""

import logging
import os
import queue
import sys
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, override

from wsinorm.errors import FileChangedError, ReadError, format_error

logger = logging.getLogger(__name__)

#: The number of partial results that one task of a tree reduction merges.
MERGE_FAN_IN = 8
POLL_INTERVAL_SECONDS = 0.25
#: A scheduler's overhead is per task, so on a busy cluster a task takes one more item per this many slots.
SLOTS_PER_BATCH_ITEM = 32
MAX_BATCH_SIZE = 16

#: What `Executor.submit` returns: a `concurrent.futures.Future`, a `distributed.Future`, or the result itself.
type TaskHandle = Any


class RunAborted(BaseException):
    """The whole run is ending. This is not an `Exception`, so that it is never recorded as one slide's failure."""


def count_available_cores() -> int:
    """Return the number of cores that this process may use, given its CPU affinity and cgroup quota."""
    if hasattr(os, "sched_getaffinity") and "dask" not in sys.modules and not _has_cpu_quota():
        return len(os.sched_getaffinity(0))  # Importing Dask would cost a small job a fifth of its time.
    from dask.system import CPU_COUNT

    return CPU_COUNT


def _has_cpu_quota() -> bool:
    """Return whether cgroup v2 or v1 limits the CPU time. Without a limit, their files hold "max" or "-1"."""
    try:
        cgroup = Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2]
        quota_paths = [Path(f"/sys/fs/cgroup/.{cgroup}/cpu.max"), Path("/sys/fs/cgroup/cpu/cpu.cfs_quota_us")]
        return any(path.exists() and path.read_text()[:1].isdigit() for path in quota_paths)
    except OSError:
        return False


def call_with_retry[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function`, and retry once after an I/O error.

    Network file systems have transient failures, and every task is idempotent.
    """
    try:
        return function(*arguments)
    except FileChangedError:
        raise
    except (ReadError, OSError) as error:
        logger.debug("Retrying a task after: %s", format_error(error))
        return function(*arguments)


def _map_batch[Result](
    function: Callable[..., Result], shared_arguments: Sequence[object], batch: Sequence[object]
) -> list[Result]:
    return [function(*shared_arguments, item) for item in batch]


class Executor(ABC):
    """Runs tasks, and bounds how many are in flight. The threads of several slides may share one executor.

    Every method that submits tasks takes a `name`, which labels them on the dashboard.
    """

    def __init__(self) -> None:
        #: Once set, every thread that is waiting for a task raises `RunAborted`.
        self.abort_event = threading.Event()
        self._in_flight: set[TaskHandle] = set()

    @property
    @abstractmethod
    def slot_count(self) -> int:
        """The number of tasks that can run concurrently."""

    @property
    def idle_slot_count(self) -> int:
        """The number of slots without a task."""
        return max(self.slot_count - len(self._in_flight), 0)

    @property
    def max_tasks_in_flight(self) -> int:
        """The limit on the unfinished tasks of all slides together, which bounds the scheduler's load."""
        return 2 * self.slot_count + 1

    @property
    def max_concurrent_slides(self) -> int:
        """The number of slides that should be in progress at a time."""
        return self.slot_count + 1

    @abstractmethod
    def submit(
        self, name: str, function: Callable[..., object], *arguments: object, inputs: Sequence[TaskHandle] = ()
    ) -> TaskHandle:
        """Schedule a call of `function` with `arguments`, followed by the results of the tasks in `inputs`."""

    def raise_if_aborted(self) -> None:
        """Raise `RunAborted` if the tasks in flight will not finish. This is polled while waiting for them."""
        if self.abort_event.is_set():
            raise RunAborted

    def publish_progress(self, snapshot: dict[str, Any]) -> None:  # noqa: B027
        """Show the run's progress on the dashboard, if there is one."""

    def run_task[Result](
        self, name: str, function: Callable[..., Result], *arguments: object, inputs: Sequence[TaskHandle] = ()
    ) -> Result:
        """Submit one task, as `submit` does, and wait for its result."""

        def submit_task(_: None) -> TaskHandle:
            return self.submit(name, function, *arguments, inputs=inputs)

        [(_, task)] = self._iter_completed([None], submit_task)
        return self._get_result(task)

    def map_unordered[Item, Result](
        self, name: str, function: Callable[..., Result], shared_arguments: Sequence[object], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each item with `function(*shared_arguments, item)`, in order of completion."""

        def submit_batch(batch: list[Item]) -> TaskHandle:
            return self.submit(name, _map_batch, function, shared_arguments, batch)

        items = list(items)
        batch_size = self._choose_batch_size(len(items))
        batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
        for batch, task in self._iter_completed(batches, submit_batch):
            yield from zip(batch, self._get_result(task), strict=True)

    def map_reduce[Result](
        self,
        name: str,
        function: Callable[..., Result],
        shared_arguments: Sequence[object],
        items: Iterable[object],
        merge: Callable[..., Result],
    ) -> list[TaskHandle]:
        """Map `function` over `items`, and reduce the results on the workers, in a tree of `merge(*results)` tasks.

        Return the tasks that remain unmerged, fewer than `MERGE_FAN_IN` per tree level. Pass them as the `inputs` of
        a final task.
        """

        def submit_item(item: object) -> TaskHandle:
            return self.submit(name, function, *shared_arguments, item)

        unmerged_by_level: defaultdict[int, list[TaskHandle]] = defaultdict(list)
        for _, task in self._iter_completed(items, submit_item):
            level = 0
            unmerged_by_level[level].append(task)
            while len(unmerged_by_level[level]) == MERGE_FAN_IN:
                merge_task = self.submit(f"{name}-merge", merge, inputs=unmerged_by_level.pop(level))
                level += 1
                unmerged_by_level[level].append(merge_task)
        return [task for level in sorted(unmerged_by_level) for task in unmerged_by_level[level]]

    def _choose_batch_size(self, item_count: int) -> int:
        slot_count = self.slot_count
        batch_size = min(slot_count // SLOTS_PER_BATCH_ITEM + 1, MAX_BATCH_SIZE)
        if self.idle_slot_count:  # Using every worker matters more than the scheduler's overhead.
            batch_size = min(batch_size, item_count // max(slot_count, 1) + 1)
        return batch_size

    def _iter_completed[Item](
        self, items: Iterable[Item], submit_item: Callable[[Item], TaskHandle]
    ) -> Iterator[tuple[Item, TaskHandle]]:
        """Submit a task per item, and yield each pair as it completes. Cancel the rest if iteration ends early."""
        unsubmitted = deque(items)
        item_by_task: dict[TaskHandle, Item] = {}
        completed: queue.SimpleQueue[TaskHandle] = queue.SimpleQueue()
        try:
            while unsubmitted or item_by_task:
                self.raise_if_aborted()
                # Each caller may always have one task in flight, so that no slide starves.
                while unsubmitted and (not item_by_task or len(self._in_flight) < self.max_tasks_in_flight):
                    item = unsubmitted.popleft()
                    task = submit_item(item)
                    item_by_task[task] = item
                    self._in_flight.add(task)
                    task.add_done_callback(completed.put)
                try:
                    task = completed.get(timeout=POLL_INTERVAL_SECONDS)
                except queue.Empty:
                    continue
                self._in_flight.discard(task)
                yield item_by_task.pop(task), task
        finally:
            self._in_flight.difference_update(item_by_task)
            self._cancel_tasks(list(item_by_task))

    def _get_result(self, task: TaskHandle) -> Any:
        return task.result()

    def _cancel_tasks(self, tasks: list[TaskHandle]) -> None:
        for task in tasks:
            if not task.cancel():
                task.exception()  # Wait for the running task, so that nothing is written after its slide has failed.


class InlineExecutor(Executor):
    """Runs tasks in the calling thread, for work that is already inside a task or is too small for one.

    Its task handles are the results themselves.
    """

    slot_count = 1

    @override
    def submit(
        self, name: str, function: Callable[..., object], *arguments: object, inputs: Sequence[TaskHandle] = ()
    ) -> TaskHandle:
        return function(*arguments, *inputs)

    @override
    def _iter_completed[Item](
        self, items: Iterable[Item], submit_item: Callable[[Item], TaskHandle]
    ) -> Iterator[tuple[Item, TaskHandle]]:
        for item in items:
            yield item, submit_item(item)

    @override
    def _get_result(self, task: TaskHandle) -> Any:
        return task


INLINE_EXECUTOR = InlineExecutor()


class ThreadExecutor(Executor):
    """Runs tasks in a thread pool, for jobs that take less time than starting a cluster."""

    def __init__(self, thread_count: int | None = None) -> None:
        super().__init__()
        self._thread_count = thread_count or count_available_cores()
        self._pool = ThreadPoolExecutor(self._thread_count, "wsinorm")

    @property
    @override
    def slot_count(self) -> int:
        return self._thread_count

    @override
    def submit(
        self, name: str, function: Callable[..., object], *arguments: object, inputs: Sequence[TaskHandle] = ()
    ) -> Future[object]:
        def execute_task() -> object:
            # The inputs were submitted first, and the pool's queue is FIFO, so waiting for them cannot deadlock.
            input_results = [task.result() for task in inputs]
            return call_with_retry(function, *arguments, *input_results)

        return self._pool.submit(execute_task)

    def close(self) -> None:
        """Cancel the queued tasks, and wait for the running ones."""
        self._pool.shutdown(cancel_futures=True)
