"""Every use of Dask that its documentation does not cover. tests/executors/test_dask_internals.py guards them.

The scheduler imports this module, so it must import nothing heavy.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from tornado.web import RequestHandler

if TYPE_CHECKING:
    from distributed import Client, Scheduler, Security


def connect_client(
    address: str | None, scheduler_file: str | None, security: Security | None, timeout_seconds: float
) -> Client:
    """Return a client that is connected to `address`, or to the address in `scheduler_file`.

    If a plain `Client(...)` fails to connect, its finalizer waits 20 s to close the connection, and then prints a
    traceback. Marking it as closed prevents that, and requires a reference to it before `__init__` has returned.
    """
    from distributed import Client

    client = Client.__new__(Client)
    try:
        Client.__init__(
            client,
            address=address,
            scheduler_file=scheduler_file,
            security=security,
            timeout=timeout_seconds,
            set_as_default=False,
        )
    except BaseException:
        client.status = "closed"
        raise
    return client


def register_rpc_handler(scheduler: Scheduler, name: str, handler: Callable[..., None]) -> None:
    """Make `handler` callable through `call_rpc_handler`."""
    scheduler.handlers[name] = handler


def has_rpc_handler(scheduler: Scheduler, name: str) -> bool:
    """Return whether a handler is registered under `name`."""
    return name in scheduler.handlers


def call_rpc_handler(client: Client, name: str, arguments: dict[str, str]) -> Future[None]:
    """Call a scheduler's handler without blocking. A failure of the call is stored in the returned future.

    Raise RuntimeError or AttributeError if the client's event loop has been closed.
    """

    async def send_request() -> None:
        await getattr(client.scheduler, name)(**arguments)

    tornado_loop: Any = client.loop
    event_loop = tornado_loop.asyncio_loop
    return asyncio.run_coroutine_threadsafe(send_request(), event_loop)


def get_dashboard_prefix(scheduler: Scheduler) -> str | None:
    """Return the URL prefix of the scheduler's Bokeh application, or None if it serves no dashboard."""
    for application in scheduler.http_application.applications:
        if hasattr(application, "app_paths"):
            return str(application.prefix)
    return None


def add_http_route(
    scheduler: Scheduler, pattern: str, handler_class: type[RequestHandler], handler_arguments: dict[str, object]
) -> None:
    """Add a Tornado route to the scheduler's running HTTP server."""
    scheduler.http_application.add_handlers(".*", [(pattern, handler_class, handler_arguments)])


def get_http_address(scheduler: Scheduler) -> tuple[str, int]:
    """Return the host and the port to which the scheduler's HTTP server is bound."""
    return scheduler.http_server.address, scheduler.http_server.port


def format_dashboard_url(host: str, port: int) -> str:
    """Return the URL of Dask's status page, according to the setting `distributed.dashboard.link`."""
    from distributed.utils import format_dashboard_link

    is_ipv6 = ":" in host
    return str(format_dashboard_link(f"[{host}]" if is_ipv6 else host, port))
