"""The scheduler's side of the dashboard page. It imports only what a scheduler has already loaded."""

import re
import time
from typing import TYPE_CHECKING, NamedTuple, override

from tornado.web import RequestHandler

from wsinorm.executors import dask_internals

if TYPE_CHECKING:
    from distributed import Scheduler

PAGE_NAME = "wsinorm"
RPC_HANDLER_NAME = "wsinorm_progress"
#: Beyond this many runs, the least recently updated one is evicted.
MAX_RUN_COUNT = 64


class _ReceivedSnapshot(NamedTuple):
    received_time: float
    #: Forwarded to the browser without parsing.
    snapshot_json: str


class SnapshotStore:
    """The latest progress snapshot of each run, in the order in which the runs started."""

    def __init__(self) -> None:
        self._snapshots: dict[str, _ReceivedSnapshot] = {}

    def update(self, run: str, snapshot: str) -> None:
        """Store the JSON text `snapshot` under the ID `run`. Clients pass both by keyword."""
        self._snapshots[run] = _ReceivedSnapshot(time.monotonic(), snapshot)
        if len(self._snapshots) > MAX_RUN_COUNT:
            oldest_run = min(self._snapshots, key=lambda run_id: self._snapshots[run_id].received_time)
            del self._snapshots[oldest_run]

    def to_json(self) -> str:
        """Return a JSON array of the snapshots, each with its age in seconds."""
        now = time.monotonic()
        entries = [
            f'{{"silent_seconds": {now - received_time:.1f}, "run": {snapshot_json}}}'
            for received_time, snapshot_json in self._snapshots.values()
        ]
        return f"[{', '.join(entries)}]"


class _DashboardHandler(RequestHandler):
    def initialize(self, page_html: str, store: SnapshotStore) -> None:
        self._page_html = page_html
        self._store = store

    @override
    def get(self, json_suffix: str | None) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("X-Content-Type-Options", "nosniff")
        if json_suffix:
            self.set_header("Content-Type", "application/json")
            self.write(self._store.to_json())
        else:
            self.write(self._page_html)


# The annotation is quoted because Dask evaluates this signature to find `dask_scheduler`.
def register_routes(page_html: str, dask_scheduler: "Scheduler") -> tuple[str, int] | None:  # noqa: UP037
    """Serve the page beside Dask's dashboard, and return its host and port. Dask passes `dask_scheduler`.

    If the scheduler has no dashboard, return None and serve nothing, so that no slide name is exposed.
    """
    prefix = dask_internals.get_dashboard_prefix(dask_scheduler)
    if prefix is None:
        return None
    if not dask_internals.has_rpc_handler(dask_scheduler, RPC_HANDLER_NAME):
        store = SnapshotStore()
        # The prefix is optional, because Dask's dashboard link omits it unless the user has configured the link.
        pattern = rf"(?:{re.escape(prefix)})?/{PAGE_NAME}(\.json)?"
        handler_arguments = {"page_html": page_html, "store": store}
        dask_internals.add_http_route(dask_scheduler, pattern, _DashboardHandler, handler_arguments)
        dask_internals.register_rpc_handler(dask_scheduler, RPC_HANDLER_NAME, store.update)
    return dask_internals.get_http_address(dask_scheduler)
