"""The viewer's web server. It listens on loopback, and serves only requests that have its token."""

import asyncio
import json
import logging
import secrets
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import simplejpeg
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, HTTPError, RequestHandler, URLSpec

from wsinorm._utils.html import render_template
from wsinorm.color.lab import PURE_WHITE
from wsinorm.engine.auto_stains import get_fitted_stain_set
from wsinorm.errors import InvalidArgumentError, MissingDependencyError, Parameter, format_error, to_cli_text
from wsinorm.executors.base import count_available_cores
from wsinorm.methods import BUILTIN_REFERENCE_NAMES, METHODS
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.qc.issues import find_issues
from wsinorm.qc.view import tiles
from wsinorm.qc.view.catalog import SLIDE_REFERENCE_PREFIX, USER_REFERENCE_KEY, SlideCatalog

logger = logging.getLogger(__name__)

LOOPBACK_HOST = "127.0.0.1"
TILE_JPEG_QUALITY = 95
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src 'self' data:; connect-src 'self'; style-src 'unsafe-inline'; script-src 'self'"
)

#: A request's query parameters.
type Query = Mapping[str, str]


class Response(NamedTuple):
    """The content of an HTTP response."""

    content_type: str
    body: bytes


def _create_text_response(media_type: str, text: str) -> Response:
    return Response(f"{media_type}; charset=utf-8", text.encode(errors="backslashreplace"))


def _create_json_response(document: Mapping[str, object]) -> Response:
    return _create_text_response("application/json", json.dumps(document))


def find_bokeh_bundles() -> list[Path]:
    """Return the paths of the BokehJS bundles, without importing Bokeh, which takes longer than the first tile.

    This is the only dependency on Bokeh's undocumented file layout. tests/qc/test_view.py guards it.
    """
    spec = find_spec("bokeh")
    if spec is None or spec.origin is None:
        raise MissingDependencyError("the viewer needs Bokeh. Run: pip install bokeh")
    directory = Path(spec.origin).parent / "server/static/js"
    return [directory / "bokeh.min.js", directory / "bokeh-api.min.js"]


class Viewer:
    """The viewer's endpoints. Each takes a request's query, and runs in `thread_pool`."""

    def __init__(self, catalog: SlideCatalog) -> None:
        self.catalog = catalog
        self.token = secrets.token_urlsafe(24)
        #: A single-use substitute for the token, for the browser's command line, which other users can read.
        self.ticket: str | None = secrets.token_urlsafe(24)
        self.thread_pool = ThreadPoolExecutor(count_available_cores() + 2, "wsinorm-view")

    def fit_first_slide(self) -> None:
        """Fill the cache for the first slide, while the browser starts."""
        first_name = next(iter(self.catalog.entries))
        self.describe_fit({"slide": first_name, "reference": self.catalog.reference, "method": self.catalog.method})

    def render_page(self, query: Query) -> Response:
        """Return the HTML page."""
        html = render_template(
            "wsinorm.qc.html",
            "view.html",
            catalog=self.catalog,
            methods=METHODS,
            builtin_references=BUILTIN_REFERENCE_NAMES,
            user_reference_key=USER_REFERENCE_KEY,
            slide_reference_prefix=SLIDE_REFERENCE_PREFIX,
            token=self.token,
        )
        return _create_text_response("text/html", html)

    def render_script(self, query: Query) -> Response:
        """Return BokehJS and the page's own script as one file."""
        scripts = [path.read_text("utf-8") for path in find_bokeh_bundles()]
        scripts.append(render_template("wsinorm.qc.html", "view.js"))
        return _create_text_response("text/javascript", "\n;".join(scripts))

    def describe_slide(self, query: Query) -> Response:
        """Return the geometry and the output names of the query's `slide`."""
        name = query["slide"]
        info = self.catalog.get_source(name).open().info
        description = {
            "size": info.size,
            "mpp": info.mpp[0] if info.mpp else None,
            "max_zoom": tiles.compute_max_zoom(info.size),
            "outputs": list(self.catalog.get_entry(name).outputs),
        }
        return _create_json_response(description)

    def describe_fit(self, query: Query) -> Response:
        """Fit the query's `slide` for its `reference` and `method`, and return its QC issues and stain set."""
        normalizer = self.catalog.get_normalizer(query["slide"], query["reference"], query["method"])
        issues = find_issues(normalizer.compute_diagnostics())
        sentences = [issue.message[0].upper() + issue.message[1:] for issue in issues]
        recognized = get_fitted_stain_set(normalizer.profile) if normalizer.recognizes_stains else None
        return _create_json_response({"issues": sentences, "recognized": recognized})

    def render_tile(self, query: Query) -> Response:
        """Return the tile of the query's `slide` at zoom `z`, column `x` and row `y`, as a JPEG.

        By default it shows the source. `output` selects a written output, `reference` and `method` normalize the
        tile, and `survey` names a method whose fit is drawn as an overlay.
        """
        catalog = self.catalog
        name = query["slide"]
        source = catalog.get_source(name)
        source_size = source.open().size
        region, downsample = tiles.locate_tile(source_size, int(query["z"]), int(query["x"]), int(query["y"]))
        slide = catalog.get_output(name, query["output"]) if "output" in query else source
        pixels = tiles.read_tile(catalog, slide, source_size, downsample, region)
        if "method" in query:
            normalizer = catalog.get_normalizer(name, query["reference"], query["method"])
            rgb = normalizer(pixels)
        else:
            rgb = pixels.composite_over(PURE_WHITE)
        if query.get("survey") not in (None, IDENTITY_METHOD):
            fit_settings = catalog.get_fit_settings(name, query["survey"])
            _, masks = catalog.get_thumbnail_and_masks(source)
            rgb = tiles.draw_fit_overlay(rgb, masks, downsample, region, fit_settings)
        jpeg = simplejpeg.encode_jpeg(np.ascontiguousarray(rgb), TILE_JPEG_QUALITY, colorsubsampling="444")
        return Response("image/jpeg", jpeg)


class _EndpointHandler(RequestHandler):
    """Authenticates a request, and runs one of the viewer's endpoints for it."""

    def initialize(self, viewer: Viewer, endpoint: Callable[[Query], Response]) -> None:
        self._viewer = viewer
        self._endpoint = endpoint

    @override
    def set_default_headers(self) -> None:
        self.set_header("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        self.set_header("Referrer-Policy", "no-referrer")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-store")  # Keeps tissue images out of the browser's disk cache.

    @override
    async def get(self) -> None:
        if self._has_secret("ticket", self._viewer.ticket):
            self._viewer.ticket = None
            self.redirect(f"./?token={self._viewer.token}")
            return
        if not self._has_secret("token", self._viewer.token):
            raise HTTPError(HTTPStatus.FORBIDDEN, reason="Use the complete URL that wsinorm view printed")

        query = {name: self.get_argument(name, strip=False) for name in self.request.arguments}
        try:
            response = await asyncio.get_running_loop().run_in_executor(self._viewer.thread_pool, self._endpoint, query)
        except Exception as error:  # One slide's failure is shown on the page, and the others remain viewable.
            message = str(error) if type(error) is LookupError else to_cli_text(format_error(error))
            logger.debug("The request for %s failed: %s", self.request.path, message)
            self.set_status(
                HTTPStatus.NOT_FOUND if isinstance(error, LookupError) else HTTPStatus.UNPROCESSABLE_CONTENT
            )
            response = _create_json_response({"error": message})
        self.set_header("Content-Type", response.content_type)
        self.write(response.body)

    def _has_secret(self, parameter: str, secret: str | None) -> bool:
        if not secret:
            return False
        return secrets.compare_digest(self.get_argument(parameter, "").encode(), secret.encode())


def _create_application(viewer: Viewer) -> Application:
    endpoint_by_path = {
        "/": viewer.render_page,
        "/script": viewer.render_script,
        "/slide": viewer.describe_slide,
        "/fit": viewer.describe_fit,
        "/tile": viewer.render_tile,
    }
    # The access log is disabled, because every URL contains the token.
    return Application(
        [
            URLSpec(path, _EndpointHandler, {"viewer": viewer, "endpoint": endpoint})
            for path, endpoint in endpoint_by_path.items()
        ],
        log_function=lambda handler: None,
    )


async def serve_viewer(viewer: Viewer, port: int, on_listening: Callable[[str], None]) -> None:
    """Serve `viewer` until SIGTERM or cancellation. `on_listening` receives the base URL, without the token."""
    # A handler that raises inside the event loop can lose its exception, or leave a task that never finishes. The
    # loop's own handler also installs a wakeup descriptor, so that a signal to any thread, SIGINT too, wakes the loop.
    stop_event = asyncio.Event()
    with suppress(NotImplementedError):  # On Windows.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop_event.set)
    try:
        sockets = bind_sockets(port, LOOPBACK_HOST)
    except (OSError, OverflowError) as error:
        raise InvalidArgumentError(
            t"{Parameter('port', port)}: {format_error(error)}. Choose another port, or 0 for any free port."
        ) from error
    server = HTTPServer(_create_application(viewer))
    server.add_sockets(sockets)
    _, bound_port = sockets[0].getsockname()
    on_listening(f"http://{LOOPBACK_HOST}:{bound_port}/")
    try:
        await stop_event.wait()
    finally:
        server.stop()
        viewer.thread_pool.shutdown(wait=False, cancel_futures=True)
