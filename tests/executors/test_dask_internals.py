"""The undocumented parts of Dask that wsinorm uses. A failure here means that a Dask release has changed one."""

import socket
from urllib.request import urlopen

import pytest
from distributed import Client, LocalCluster
from tornado.web import RequestHandler

from wsinorm.executors import dask_internals


class GreetingHandler(RequestHandler):
    def initialize(self, greeting):
        self.greeting = greeting

    def get(self):
        self.write(self.greeting)


@pytest.fixture
def cluster():
    with LocalCluster(
        n_workers=0,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"http_prefix": "/lab"},
    ) as local_cluster:
        yield local_cluster


def test_rpc_handler_receives_keyword_arguments(cluster):
    received = []

    def record_text(text):
        received.append(text)

    assert not dask_internals.has_rpc_handler(cluster.scheduler, "record_text")
    dask_internals.register_rpc_handler(cluster.scheduler, "record_text", record_text)
    assert dask_internals.has_rpc_handler(cluster.scheduler, "record_text")
    with dask_internals.connect_client(cluster.scheduler_address, None, None, 30) as client:
        dask_internals.call_rpc_handler(client, "record_text", {"text": "a"}).result(30)
    assert received == ["a"]


def test_added_route_is_served_at_the_dashboard_address(cluster):
    assert dask_internals.get_dashboard_prefix(cluster.scheduler) == "/lab"
    dask_internals.add_http_route(cluster.scheduler, "/greeting", GreetingHandler, {"greeting": "hello"})
    host, port = dask_internals.get_http_address(cluster.scheduler)
    assert host == "127.0.0.1"
    with urlopen(f"http://{host}:{port}/greeting", timeout=60) as response:
        assert response.read() == b"hello"


@pytest.mark.parametrize(
    ("host", "expected_url"), [("127.0.0.1", "http://127.0.0.1:8787/status"), ("::1", "http://[::1]:8787/status")]
)
def test_dashboard_url_has_the_host_and_the_port(host, expected_url):
    assert dask_internals.format_dashboard_url(host, 8787) == expected_url


def test_client_that_fails_to_connect_is_marked_closed(monkeypatch):
    clients = []
    initialize = Client.__init__

    def record_client(client, **options):
        clients.append(client)
        initialize(client, **options)

    monkeypatch.setattr(Client, "__init__", record_client)
    with socket.socket() as unused_socket:  # Bound but not listening, so connections are refused.
        unused_socket.bind(("127.0.0.1", 0))
        _, port = unused_socket.getsockname()
        with pytest.raises(OSError, match="Timed out"):
            dask_internals.connect_client(f"tcp://127.0.0.1:{port}", None, None, 0.2)
    [client] = clients
    assert client.status == "closed"
    client.close()
