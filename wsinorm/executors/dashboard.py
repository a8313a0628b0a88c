"""The client's side of the dashboard page: installing it on a scheduler, and sending it progress snapshots."""

import json
import logging
import uuid
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from distributed import Client

from wsinorm._utils.html import render_template
from wsinorm.errors import format_error
from wsinorm.executors import dashboard_routes, dask_internals

logger = logging.getLogger(__name__)

MAX_TEXT_LENGTH = 500
#: The seconds that a run's last snapshot gets to arrive, because the client closes right after it.
FINAL_FLUSH_TIMEOUT = 1.0
FINAL_STATES = ("finished", "stopped")
WILDCARD_HOSTS = ("0.0.0.0", "::")


class DashboardPage:
    """One run's connection to the page at `url`."""

    def __init__(self, client: Client, url: str) -> None:
        self.url = url
        self._client = client
        self._run_id = uuid.uuid4().hex
        self._last_request: Future[None] | None = None

    def publish(self, snapshot: dict[str, Any]) -> None:
        """Send `snapshot`, or drop it if the previous one is still in flight. Only a final snapshot blocks."""
        is_final = snapshot["state"] in FINAL_STATES
        if is_final:
            self._wait_for_last_request(FINAL_FLUSH_TIMEOUT / 2)
        self._try_send(snapshot)
        if is_final:
            self._wait_for_last_request(FINAL_FLUSH_TIMEOUT / 2)

    def _wait_for_last_request(self, timeout_seconds: float) -> None:
        if self._last_request is not None:
            wait([self._last_request], timeout_seconds)

    def _try_send(self, snapshot: dict[str, Any]) -> None:
        is_sending = self._last_request is not None and not self._last_request.done()
        if is_sending or self._client.status != "running":
            return
        slides = [{key: _truncate_text(value) for key, value in slide.items()} for slide in snapshot["slides"]]
        arguments = {"run": self._run_id, "snapshot": json.dumps(snapshot | {"slides": slides})}
        # This uses a dedicated handler, because run_on_scheduler logs each call and log_event retains a thousand.
        # The request's result is never read: a lost snapshot must not affect the run.
        with suppress(RuntimeError, AttributeError):  # The client has just been closed, along with its event loop.
            self._last_request = dask_internals.call_rpc_handler(
                self._client, dashboard_routes.RPC_HANDLER_NAME, arguments
            )


def install_page(client: Client) -> DashboardPage | None:
    """Add the page to the scheduler's dashboard. Return None if it has no dashboard, or rejects the request."""
    page_html = render_template("wsinorm.executors", "dashboard.html")
    try:
        bound_address = client.run_on_scheduler(dashboard_routes.register_routes, page_html)
    except (ValueError, TypeError, OSError, RuntimeError, ImportError, AttributeError) as error:
        logger.debug("The run continues without the dashboard page: %s", format_error(error))
        return None
    if bound_address is None:
        return None
    # Dask's link has the scheduler's host, which is wrong for a dashboard that is bound to one other address.
    host, port = bound_address
    status_url = client.dashboard_link if host in WILDCARD_HOSTS else dask_internals.format_dashboard_url(host, port)
    return DashboardPage(client, urljoin(status_url, dashboard_routes.PAGE_NAME))


def _truncate_text(value: object) -> object:
    if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:
        return value[: MAX_TEXT_LENGTH - 1] + "…"
    return value
