"""HTTP and S3 servers on loopback."""

import asyncio
import io
import os
import re
import threading
import uuid
from contextlib import contextmanager, suppress
from email.utils import formatdate
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import unquote, urlsplit

from aiohttp import web


@contextmanager
def serve_directory(directory, latency=0.0, ranges=True):
    """Serve `directory` over HTTP. Yield its `url`, with running totals of `requests` and `bytes`.

    Each response is delayed by `latency` seconds. Without `ranges`, the Range header is ignored. A file whose name
    starts with "private" requires the query ?key=secret.
    """
    state = SimpleNamespace(requests=0, bytes=0)

    async def handle_request(request):
        await asyncio.sleep(latency)
        path = Path(directory, request.match_info["name"])
        if path.name.startswith("private") and request.query.get("key") != "secret":
            raise web.HTTPForbidden
        if not path.is_file():
            raise web.HTTPNotFound
        state.requests += 1
        if request.method == "GET":
            byte_range = request.http_range if ranges else slice(None)
            state.bytes += len(range(path.stat().st_size)[byte_range])
        return web.FileResponse(path) if ranges else web.Response(body=path.read_bytes())

    application = web.Application()
    application.router.add_get("/{name:.*}", handle_request)
    runner = web.AppRunner(application, shutdown_timeout=0.1)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    host, port = runner.addresses[0]
    state.url = f"http://{host}:{port}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield state
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def send_response(request, status, body=b"", headers=None):
    request.send_response(status)
    for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
        request.send_header(name, str(value))
    request.end_headers()
    if request.command != "HEAD":
        request.wfile.write(body)


def send_content(request, content, headers=None, max_length=None):
    """Respond with the requested range of `content`, truncated to `max_length` bytes, or with all of it."""
    match = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))
    if match is None:
        return send_response(request, 200, content, headers)
    start = int(match[1]) if match[1] else max(len(content) - int(match[2]), 0)
    end = int(match[2]) + 1 if match[1] and match[2] else len(content)
    body = content[start:end][:max_length]
    if not body:
        return send_response(request, 416)
    content_range = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
    return send_response(request, 206, body, {"Content-Range": content_range} | (headers or {}))


def send_file(request, directory):
    path = Path(directory, unquote(urlsplit(request.path).path).lstrip("/"))
    if not path.is_file():
        return send_response(request, 404)
    return send_content(request, path.read_bytes(), {"Last-Modified": formatdate(path.stat().st_mtime, usegmt=True)})


@contextmanager
def serve_http(handle_request):
    """Yield the URL of a loopback server that passes each `BaseHTTPRequestHandler` to `handle_request`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                handle_request(self)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serve_s3():
    """Yield an S3 server's state: an empty `bucket`, a `file_system`, and `intercept`, which a test may replace.

    `intercept(environ, forward)` returns None to let a request through, or an HTTP status and an S3 error code to fail
    it. It may call `forward()` first, so that the request takes effect and only its response is lost.
    """
    import s3fs
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import WSGIRequestHandler, make_server

    backend = create_backend_app("s3")
    state = SimpleNamespace(bucket=f"bucket-{uuid.uuid4().hex}", intercept=lambda environ, forward: None)

    def dispatch_request(environ, start_response):
        environ["wsgi.input"] = io.BytesIO(environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0)))
        failure = state.intercept(environ, lambda: list(backend(environ, lambda *arguments: None)))
        if failure is None:
            return backend(environ, start_response)
        status, code = failure
        start_response(f"{status} Error", [("Content-Type", "application/xml")])
        # Like S3's own errors, it quotes the request.
        return [f"<Error><Code>{code}</Code><Message>{escape(environ['RAW_URI'])}</Message></Error>".encode()]

    class QuietHandler(WSGIRequestHandler):
        def log(self, *arguments):
            pass

    server = make_server("127.0.0.1", 0, dispatch_request, threaded=True, request_handler=QuietHandler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    environment |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "AWS_EC2_METADATA_DISABLED": "true"}
    environment |= {"AWS_MAX_ATTEMPTS": "1"}  # Disables botocore's own retries.
    with mock.patch.dict(os.environ, environment, clear=True):
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            state.file_system = s3fs.S3FileSystem(use_listings_cache=False)
            state.file_system.mkdir(state.bucket)
            yield state
        finally:
            server.shutdown()
            s3fs.S3FileSystem.clear_instance_cache()
