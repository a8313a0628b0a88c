"""Files on an HTTP server.

This calls aiohttp directly, because fsspec's HTTP file system logs complete URLs and discards the response headers that
show whether a file has been replaced.
"""

import asyncio
import atexit
import errno
import os
import re
import string
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from http.client import responses as status_phrases
from typing import Any, override
from urllib.parse import quote, unquote_to_bytes

import aiohttp
import yarl
from fsspec import asyn

from wsinorm.errors import UnsupportedInputError, WsinormError
from wsinorm.io.clients.base import Client, FileInfo, Response, Validators, create_changed_error, format_range_header
from wsinorm.io.clients.retry import call_with_retry, is_permanent_status
from wsinorm.io.urls import Url

FIRST_CONTACT_TIMEOUT_SECONDS = 5.0
CONNECT_TIMEOUT_SECONDS = 30.0
#: The longest pause within a response. A slow response that keeps arriving has no timeout.
READ_TIMEOUT_SECONDS = 60.0
_DISCARD_CHUNK_BYTES = 1 << 20
_CONTENT_RANGE = re.compile(r"bytes[ =](?P<start>\d+)-\d+/(?:(?P<size>\d+)|\*)")

#: By process ID. A forked child must neither use nor close its parent's session, since they share its sockets.
_sessions: dict[int, aiohttp.ClientSession] = {}


class HttpClient(Client):
    """Reads files from an HTTP server with range requests."""

    @override
    def get_file_info(self, url: Url) -> FileInfo:
        validators, _ = _run_request(url, lambda: _probe_file(url))
        if validators.modified_time is None:
            return FileInfo(validators.size, True, validators.strong_etag)
        modified_time = int(validators.modified_time)
        return FileInfo(validators.size, True, validators.strong_etag or str(modified_time), modified_time)

    @override
    def get_validators(self, url: Url) -> Validators:
        validators, supports_ranges = _run_request(url, lambda: _probe_file(url))
        if validators.size is None or not supports_ranges:
            raise UnsupportedInputError(f"{url}: its server does not send parts of files. Download the slide first.")
        return validators

    @override
    def read_range(
        self, url: Url, start: int = 0, length: int | None = None, expected: Validators | None = None
    ) -> Response:
        return _run_request(url, lambda: _fetch_range(url, start, length, expected))


def _run_request[Result](url: Url, create_coroutine: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
    """Run the coroutine on fsspec's event loop, with retries. aiohttp's errors are replaced by `OSError`s."""

    def attempt_request() -> Result:
        try:
            return asyncio.run_coroutine_threadsafe(create_coroutine(), asyn.get_loop()).result()
        except WsinormError:
            raise
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            replacement = _convert_error(url, error)
        # Outside the handler, so that the original error, which quotes the complete URL, is not chained.
        raise replacement

    return call_with_retry(url, attempt_request, FIRST_CONTACT_TIMEOUT_SECONDS)


def _convert_error(url: Url, error: Exception) -> OSError:
    """Describe `error` without its own message, which can contain the query or a proxy's password."""
    if isinstance(error, aiohttp.TooManyRedirects):
        return OSError(errno.EINVAL, "too many redirects", str(url))
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return _create_status_error(url, error.status, " from the proxy")
    if isinstance(error, aiohttp.ClientSSLError):
        return OSError(errno.EINVAL, f"TLS error: {error.os_error}", str(url))
    if isinstance(error, aiohttp.ClientConnectorError):
        return OSError(errno.EIO, f"cannot connect to {error.host}:{error.port}: {error.strerror}", str(url))
    if isinstance(error, ValueError):
        return OSError(errno.EINVAL, f"invalid URL, redirect or proxy: {type(error).__name__}", str(url))
    return OSError(errno.EIO, f"request failed: {type(error).__name__}", str(url))


def _create_status_error(url: Url, status: int, suffix: str = "") -> OSError:
    if status in (404, 410):
        error_number = errno.ENOENT
    elif status in (401, 403, 407):
        error_number = errno.EACCES
    elif status < 400 or is_permanent_status(status):
        error_number = errno.EINVAL
    else:
        error_number = errno.EIO
    # Not the server's own reason phrase, which may repeat the request.
    return OSError(error_number, f"{status} {status_phrases.get(status, 'HTTP error')}{suffix}", str(url))


def _get_session() -> aiohttp.ClientSession:
    """Return this process's session. Call it only on the event loop."""
    process_id = os.getpid()
    if process_id not in _sessions:
        _sessions[process_id] = aiohttp.ClientSession(
            # A range of a compressed representation is not a range of the file.
            headers={"Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS),
            trust_env=True,
            requote_redirect_url=False,
        )
    return _sessions[process_id]


@atexit.register
def _close_session() -> None:
    session = _sessions.pop(os.getpid(), None)
    if session is not None:
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(session.close(), asyn.get_loop()).result(timeout=1)


def _encode_url(url: Url) -> yarl.URL:
    """Escape only what cannot be sent as it is. A signature covers the exact bytes of the path and the query."""
    authority, _, path = url.partition("://")[2].partition("/")
    origin = yarl.URL(f"{url.scheme}://{authority}")
    path = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", path)
    encoded_url = yarl.URL.build(
        scheme=url.scheme,
        authority=origin.raw_authority,
        path="/" + quote(path, safe="%/:@!$&'()*+,;=[]", errors="surrogateescape"),
        query_string=quote(url.query, safe=string.punctuation, errors="surrogateescape"),
        encoded=True,
    )
    if not url.userinfo:
        return encoded_url
    # aiohttp encodes credentials as Latin-1, so this makes it send their UTF-8 bytes.
    user, _, password = url.userinfo.partition(":")
    encoded_url = encoded_url.with_user(unquote_to_bytes(user).decode("latin-1"))
    return encoded_url.with_password(unquote_to_bytes(password).decode("latin-1"))


@asynccontextmanager
async def _open_response(
    url: Url, headers: dict[str, str], expected: Validators | None = None, method: str = "GET"
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Yield a response with status 200, 206 or 416, whose body has not been read."""
    if expected and expected.strong_etag:
        headers = headers | {"If-Match": expected.strong_etag}
    async with _get_session().request(method, _encode_url(url), headers=headers) as response:
        if expected and response.status in (404, 410, 412):
            raise create_changed_error(url)
        if response.status not in (200, 206, 416):
            raise _create_status_error(url, response.status)
        if response.status == 206 and _is_compressed(response):
            raise OSError(errno.EINVAL, "the server compresses ranges despite Accept-Encoding: identity", str(url))
        # Some servers ignore If-Match, and others have no strong ETag.
        if expected and expected.conflicts_with(_parse_validators(url, response)):
            raise create_changed_error(url)
        yield response


def _is_compressed(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "").lower() not in ("", "identity")


def _parse_content_range(url: Url, response: aiohttp.ClientResponse) -> tuple[int, int | None]:
    """Return the offset of a 206 response's body, and the size of the whole file."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if match is None:
        raise OSError(errno.EINVAL, "the server sent status 206 without a valid Content-Range", str(url))
    return int(match["start"]), int(match["size"]) if match["size"] else None


def _parse_validators(url: Url, response: aiohttp.ClientResponse) -> Validators:
    if response.status == 416:
        return Validators(None)  # Its headers describe the error page.
    if response.status == 206:
        _, size = _parse_content_range(url, response)
    else:
        size = None if _is_compressed(response) else response.content_length
    modified_time = None
    with suppress(ValueError):
        modified_time = parsedate_to_datetime(response.headers.get("Last-Modified", "")).timestamp()
    return Validators(size, response.headers.get("ETag"), modified_time)


async def _probe_file(url: Url) -> tuple[Validators, bool]:
    """Return the file's validators, and whether its server supports ranges.

    This requests one byte, since a URL that is signed for GET refuses HEAD.
    """
    async with _open_response(url, {"Range": "bytes=0-0"}) as response:
        validators = _parse_validators(url, response)
        if response.status == 416:
            return Validators(0), True
        if response.status == 200:
            return validators, False
        await response.read()  # The connection can then be reused.
    if validators.size is None:
        async with _open_response(url, {}, method="HEAD") as response:
            validators = validators._replace(size=response.content_length)
    return validators, True


async def _fetch_range(url: Url, start: int, length: int | None, expected: Validators | None) -> Response:
    """Fetch a range, with further requests if the server sends only its first part."""
    parts: list[bytes] = []
    while True:
        async with _open_response(url, format_range_header(start, length), expected) as response:
            validators = _parse_validators(url, response)
            if response.status == 416:
                if expected and expected.size is not None and 0 <= start < expected.size:
                    raise create_changed_error(url)
                return Response(b"".join(parts), expected or validators)
            if response.status == 200:
                parts.append(await _slice_full_response(response, start, length))
                return Response(b"".join(parts), validators)
            body_offset, _ = _parse_content_range(url, response)
            body = await response.read()
        if start < 0:
            start = body_offset if validators.size is None else max(validators.size + start, 0)
        part = body[start - body_offset :][:length]
        if body_offset > start or (not part and length != 0):
            raise OSError(errno.EIO, f"the server sent a range that lacks the requested offset {start}", str(url))
        parts.append(part)
        start += len(part)
        if length is not None:
            length -= len(part)
        is_at_end = length is None if validators.size is None else start >= validators.size
        if length == 0 or is_at_end:
            return Response(b"".join(parts), validators)
        expected = expected or validators


async def _slice_full_response(response: aiohttp.ClientResponse, start: int, length: int | None) -> bytes:
    """Return a range of a response that holds the whole file, without keeping the bytes before or after it."""
    if start < 0 or (start == 0 and length is None):
        body = await response.read()
        return body[start:][:length]
    remaining_bytes = start
    while remaining_bytes and not response.content.at_eof():
        discarded = await response.content.read(min(remaining_bytes, _DISCARD_CHUNK_BYTES))
        remaining_bytes -= len(discarded)
    if length is None:
        return await response.content.read()
    try:
        return await response.content.readexactly(length)
    except asyncio.IncompleteReadError as error:
        return error.partial
