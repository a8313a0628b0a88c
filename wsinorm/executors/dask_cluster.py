"""The Dask executor, on a local cluster that wsinorm starts or on the user's cluster."""

import io
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, override

import cloudpickle
import dask
from distributed import Client, Future, KilledWorker, LocalCluster, Security

from wsinorm.errors import ClusterError, InvalidArgumentError, Message, Parameter
from wsinorm.executors import dask_internals, worker_setup
from wsinorm.executors.base import Executor, RunAborted, call_with_retry
from wsinorm.executors.options import ExecutorOptions
from wsinorm.executors.task import run_task
from wsinorm.io.urls import Url
from wsinorm.version import __version__

if TYPE_CHECKING:
    from wsinorm.executors.dashboard import DashboardPage

logger = logging.getLogger(__name__)

LOOPBACK_HOST = "127.0.0.1"
MAX_PORT = 65535
CONNECT_TIMEOUT_SECONDS = 10
RESULT_POLL_SECONDS = 5
SLOT_COUNT_TTL_SECONDS = 1
NO_WORKERS_WARNING_SECONDS = 1
#: Once a cluster has had workers, the run waits at least this long for replacements.
REPLACEMENT_TIMEOUT_SECONDS = 600
#: These precede a slide's blocks. They run first, so that the next slide is ready when the current one ends.
HIGH_PRIORITY_TASKS = ("overview", "survey", "survey-merge", "fit", "probe", "pyramid")
#: An adaptive cluster scales with its queue, so the user's cluster is given at least this many tasks.
MIN_ADAPTIVE_QUEUE_LENGTH = 2000


class DaskExecutor(Executor):
    """Runs tasks through a Dask client.

    Parameters
    ----------
    client : distributed.Client
        A connected client. The caller closes it.
    worker_timeout_seconds : float
        How long to wait for the first worker.
    may_scale : bool
        Whether the cluster may be adaptive, and so needs a long queue.
    """

    def __init__(self, client: Client, worker_timeout_seconds: float, may_scale: bool = False) -> None:
        super().__init__()
        self.client = client
        self._worker_timeout_seconds = worker_timeout_seconds
        self._may_scale = may_scale
        self._dashboard_page: DashboardPage | None = None
        self._slot_count = 0
        self._slot_count_time = 0.0
        self._slot_count_lock = threading.Lock()
        self._last_worker_seen_time = time.monotonic()
        self._has_warned_no_workers = False

    @property
    @override
    def slot_count(self) -> int:
        with self._slot_count_lock:
            is_stale = time.monotonic() - self._slot_count_time > SLOT_COUNT_TTL_SECONDS
            if is_stale and self.client.status == "running":
                with suppress(OSError):
                    self._slot_count = sum(self.client.nthreads().values())
                self._slot_count_time = time.monotonic()
        return self._slot_count

    @property
    @override
    def max_tasks_in_flight(self) -> int:
        if self._may_scale:
            return max(8 * self.slot_count, MIN_ADAPTIVE_QUEUE_LENGTH)
        return super().max_tasks_in_flight

    @property
    @override
    def max_concurrent_slides(self) -> int:
        if self._may_scale:
            return 2 * self.slot_count + 4
        return super().max_concurrent_slides

    def install_dashboard(self) -> None:
        """Add the wsinorm page to the scheduler's dashboard, if it has one, and log the page's URL."""
        from wsinorm.executors import dashboard

        self._dashboard_page = dashboard.install_page(self.client)
        if self._dashboard_page is not None:
            logger.info("Dashboard: %s", self._dashboard_page.url)

    @override
    def publish_progress(self, snapshot: dict[str, Any]) -> None:
        if self._dashboard_page is not None:
            self._dashboard_page.publish(snapshot)

    @override
    def submit(
        self, name: str, function: Callable[..., object], *arguments: object, inputs: Sequence[Future] = ()
    ) -> Future:
        pickled_call = io.BytesIO(cloudpickle.dumps((call_with_retry, (function, *arguments))))
        key = f"{name}-{uuid.uuid4().hex}"
        priority = 1 if name in HIGH_PRIORITY_TASKS else 0
        return self.client.submit(run_task, __version__, pickled_call, *inputs, key=key, priority=priority, pure=False)

    @override
    def raise_if_aborted(self) -> None:
        super().raise_if_aborted()
        if self.client.status != "running":
            raise RunAborted("the connection to the scheduler was lost. Run the job again; finished blocks are kept.")
        now = time.monotonic()
        address = self.client.scheduler.address
        if self.slot_count:
            self._last_worker_seen_time = now
            self._worker_timeout_seconds = max(self._worker_timeout_seconds, REPLACEMENT_TIMEOUT_SECONDS)
            self._has_warned_no_workers = False
            return
        seconds_without_workers = now - self._last_worker_seen_time
        if seconds_without_workers > self._worker_timeout_seconds:
            raise RunAborted(
                Message(t"{address}: this scheduler has no workers. Start some, or increase {Parameter('wait')}.")
            )
        if seconds_without_workers > NO_WORKERS_WARNING_SECONDS and not self._has_warned_no_workers:
            self._has_warned_no_workers = True
            logger.warning(
                "%s: this scheduler has no workers; waiting up to %g s for one", address, self._worker_timeout_seconds
            )

    @override
    def _get_result(self, task: Future) -> Any:
        while True:
            try:
                return task.result(timeout=RESULT_POLL_SECONDS)
            except KilledWorker as error:
                raise ClusterError(
                    "workers crashed repeatedly on this input. It may be damaged, or they may be out of memory."
                ) from error
            except CancelledError:
                raise RunAborted("the scheduler canceled the run's tasks. Run the job again to resume it.") from None
            except TimeoutError:
                if task.status == "error":  # The task itself raised TimeoutError.
                    raise
                self.raise_if_aborted()  # The worker that held the result has died, and Dask is recomputing it.

    @override
    def _cancel_tasks(self, tasks: list[Future]) -> None:
        if tasks and self.client.status == "running":
            with suppress(OSError):
                self.client.cancel(tasks)


@contextmanager
def attach_client(client: Client, options: ExecutorOptions) -> Iterator[DaskExecutor]:
    """Provide an executor on the user's cluster. Raise `ClusterError` unless it has this version of wsinorm."""
    _check_cluster_versions(client)
    executor = DaskExecutor(client, options.wait, may_scale=True)
    executor.install_dashboard()
    yield executor


def _check_cluster_versions(client: Client) -> None:
    # A nested function is pickled by value, so it also runs where wsinorm is not installed.
    def get_installed_version() -> str | None:
        try:
            import wsinorm
        except ModuleNotFoundError:
            return None
        return wsinorm.__version__

    version_by_node = {"the scheduler": client.run_on_scheduler(get_installed_version)}
    for address, version in client.run(get_installed_version, on_error="ignore").items():
        version_by_node[f"the worker {address}"] = version
    for node, version in version_by_node.items():
        if version != __version__:
            installed = f"wsinorm {version}, not {__version__}" if version else "no wsinorm"
            raise ClusterError(f"{node} has {installed}. Install the same version everywhere.")


@contextmanager
def connect_to_scheduler(options: ExecutorOptions) -> Iterator[DaskExecutor]:
    """Provide an executor on `options.scheduler`, which is an address or a scheduler file."""
    scheduler = os.fspath(options.scheduler or "")
    is_file = os.path.isfile(scheduler)
    if not is_file:
        _check_scheduler_address(scheduler)
    logger.debug("Connecting to the scheduler %s", scheduler)
    try:
        client = dask_internals.connect_client(
            address=None if is_file else scheduler,
            scheduler_file=scheduler if is_file else None,
            security=_create_security(options),
            timeout_seconds=CONNECT_TIMEOUT_SECONDS,
        )
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = error.__cause__ or error
        raise ClusterError(
            f"{scheduler}: the scheduler cannot be reached ({cause}). Check its address and TLS."
        ) from error
    with client, attach_client(client, options) as executor:
        yield executor


def _check_scheduler_address(address: str) -> None:
    url = Url(address if "://" in address else f"tcp://{address}")
    if url.has_secret or "?" in url or "@" in url:  # Dask uses neither a query nor a password, and would print both.
        printable_address = url.partition("?")[0].rpartition("@")[2]
        raise InvalidArgumentError(
            f"{printable_address}: a scheduler's address cannot have a query or a password. Authenticate with TLS."
        )
    if ":" not in address:
        raise InvalidArgumentError(
            t"{Parameter('scheduler')} must be an address (HOST:PORT) or a scheduler file, got {address!r}."
        )


def _create_security(options: ExecutorOptions) -> Security | None:
    """Return None if `options` has no TLS files, so that Dask's own configuration applies."""
    field_names = ("tls_ca_file", "tls_client_cert", "tls_client_key")
    tls_files = {name: path for name, path in zip(field_names, options.tls, strict=True) if path}
    return Security(require_encryption=True, **tls_files) if tls_files else None


@contextmanager
def start_local_cluster(
    process_count: int, threads_per_worker: int, options: ExecutorOptions, task_modules: Sequence[ModuleType] = ()
) -> Iterator[DaskExecutor]:
    """Provide an executor on a new local cluster. If `process_count` is 0, its one worker runs in this process.

    The cluster listens on loopback only. Other users of the machine can reach that too, so every connection requires
    a TLS key that is generated for this run. Worker processes import `task_modules` in parallel as they start, so that
    none delays its first task.
    """
    has_dashboard = bool(options.dashboard)
    use_processes = process_count > 0
    dashboard_address = _resolve_dashboard_address(options.dashboard)
    logger.debug("Starting a Dask cluster of %d processes with %d threads each", process_count, threads_per_worker)
    with (
        dask.config.set(_build_dask_config(use_processes, has_dashboard)),
        LocalCluster(
            n_workers=max(process_count, 1),
            threads_per_worker=threads_per_worker,
            processes=use_processes,
            memory_limit=0,
            host=LOOPBACK_HOST,
            protocol="tls",
            security=Security.temporary(),
            # A scheduler serves HTTP even without a dashboard, and with no address would do so on every interface.
            dashboard_address=dashboard_address,
            scheduler_kwargs={"dashboard": has_dashboard},
            worker_dashboard_address=None,
            silence_logs=logging.CRITICAL,
            preload=[module.__name__ for module in (worker_setup, *task_modules)] if use_processes else [],
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        executor = DaskExecutor(client, options.wait)
        if has_dashboard:
            executor.install_dashboard()
        yield executor


def _build_dask_config(use_processes: bool, has_dashboard: bool) -> dict[str, object]:
    config: dict[str, object] = {
        "distributed.worker.profile.enabled": has_dashboard,
        "distributed.admin.system-monitor.gil.enabled": False,
        "distributed.admin.tick.interval": "500ms",  # At Dask's 20 ms, an idle cluster uses a twentieth of a core.
        "distributed.worker.http.routes": [],
    }
    if use_processes:
        # Dask makes glibc return every freed buffer to the kernel. The resulting page faults cost a third of the time.
        malloc_thresholds = {"MALLOC_TRIM_THRESHOLD_": 64 << 20, "MALLOC_MMAP_THRESHOLD_": 32 << 20}
        environment_key = "distributed.nanny.pre-spawn-environ"
        config[environment_key] = dask.config.get(environment_key) | malloc_thresholds
    if not has_dashboard:
        config["distributed.scheduler.http.routes"] = []
        config["distributed.admin.system-monitor.interval"] = "5s"
    return config


def _resolve_dashboard_address(dashboard: str | int | None) -> str:
    """Return the option `dashboard` as HOST:PORT, after checking that the address can be bound."""
    host, _, port = str(dashboard or 0).rpartition(":")
    host = host or LOOPBACK_HOST
    if not port.isdecimal() or int(port) > MAX_PORT:
        raise InvalidArgumentError(t"{Parameter('dashboard')} must be PORT or HOST:PORT, got {dashboard!r}.")
    try:
        socket.create_server((host, int(port))).close()
    except OSError as error:
        raise InvalidArgumentError(
            t"{Parameter('dashboard', dashboard)}: {error.strerror}. Choose another port, or 0 for any free port."
        ) from error
    return f"{host}:{port}"
