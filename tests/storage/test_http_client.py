import base64
import gzip
import io
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import tifffile
import zarr
from helpers.web import send_content, send_file, send_response, serve_http

from wsinorm.errors import FileChangedError, ReadError
from wsinorm.executors.base import call_with_retry
from wsinorm.io import storage
from wsinorm.io.clients import retry
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.slide_ref import SlideRef

CONTENT = bytes(range(256)) * 4
PIXELS = np.random.default_rng(0).integers(0, 256, (256, 384, 3), np.uint8)
MONDAY = "Mon, 01 Jan 2024 00:00:00 GMT"
TUESDAY = "Tue, 02 Jan 2024 00:00:00 GMT"


def encode_tiff(pixels):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, tile=(64, 64))
    return file.getvalue()


def write_zarr(path, pixels, **options):
    multiscales = [{"axes": ["y", "x", "c"], "datasets": [{"path": "0"}]}]
    group = zarr.open_group(path, mode="w", attributes={"multiscales": multiscales})
    group.create_array("0", data=pixels, chunks=(64, 64, 3), **options)


def read_pixels(slide):
    return slide.read(slide.size.region).rgb


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("/a%281%29%2c~.svs?t=00%3a00&k=a%2Fb+c/%7E/", None),
        ("/x/../a//b.svs?a[]=1&flag", None),
        ("/a é 100%.svs?k=a b", "/a%20%C3%A9%20100%25.svs?k=a%20b"),
    ],
)
def test_request_target_is_sent_verbatim(target, expected):
    with serve_http(lambda request: send_response(request, 200, request.path.encode())) as url:
        assert storage.read_bytes(url + target).decode() == (expected or target)


def test_redirect_target_is_sent_verbatim_and_without_the_password():
    def echo_request(request):
        send_response(request, 200, f"{request.path} {request.headers['Authorization']}".encode())

    with serve_http(echo_request) as target_url:
        headers = {"Location": f"{target_url}/a%2c?k=%3a"}
        with serve_http(lambda request: send_response(request, 302, headers=headers)) as url:
            assert storage.read_bytes(url.replace("//", "//me:pass@")) == b"/a%2c?k=%3a None"


@pytest.mark.parametrize(("password", "expected"), [("p@s s:é€", None), ("a/b?c#d", None), ("a%40b%2525", "a@b%25")])
def test_password_is_sent_as_basic_authentication(password, expected):
    with serve_http(lambda request: send_response(request, 200, request.headers["Authorization"].encode())) as url:
        header = storage.read_bytes(url.replace("//", f"//me:{password}@") + "/a")
    assert base64.b64decode(header.removeprefix(b"Basic ")).decode() == f"me:{expected or password}"


@pytest.mark.parametrize(("no_proxy", "expected"), [("", b"proxy"), ("127.0.0.1", b"origin")])
def test_proxy_variables_are_honored(monkeypatch, no_proxy, expected):
    with (
        serve_http(lambda request: send_response(request, 200, b"origin")) as origin_url,
        serve_http(lambda request: send_response(request, 200, b"proxy")) as proxy_url,
    ):
        for name, value in {"HTTP_PROXY": proxy_url, "NO_PROXY": no_proxy}.items():
            monkeypatch.delenv(name.lower(), raising=False)
            monkeypatch.setenv(name, value)
        assert storage.read_bytes(f"{origin_url}/a") == expected


def send_compressed_if_allowed(request, content):
    if "gzip" in request.headers.get("Accept-Encoding", "gzip"):
        return send_content(request, gzip.compress(content), {"Content-Encoding": "gzip"})
    return send_content(request, content)


def refuse_head(request, content):
    return send_response(request, 403) if request.command == "HEAD" else send_content(request, content)


def send_short_range(request, content):
    send_content(request, content, max_length=len(content) // 7)


def ignore_all_but_first_range(request, content):
    if request.headers["Range"] != "bytes=0-0":
        del request.headers["Range"]
    send_content(request, content)


def send_weak_etag(request, content):
    if "If-Match" in request.headers:
        return send_response(request, 412)
    return send_content(request, content, {"ETag": 'W/"1"'})


@pytest.mark.parametrize(
    "respond",
    [
        send_content,
        send_compressed_if_allowed,
        refuse_head,
        send_short_range,
        ignore_all_but_first_range,
        send_weak_etag,
    ],
)
def test_server_variants_give_exact_bytes(respond):
    with serve_http(partial(respond, content=CONTENT)) as url:
        assert storage.get_file_info(url) == (1024, True, None, None)
        for start, length in [(0, None), (5, 700), (5, 0), (1000, 100), (2000, 1), (300, None), (-400, None), (-9, 4)]:
            assert storage.read_bytes(url, start, length) == CONTENT[start:][:length]
    with serve_http(partial(respond, content=encode_tiff(PIXELS))) as url:
        assert np.array_equal(read_pixels(open_slide(f"{url}/a.tif")), PIXELS)


def test_truncated_response_is_retried():
    failures = [partial(send_response, status=200, body=b"abc", headers={"Content-Length": 1024})]
    with serve_http(lambda request: failures.pop()(request) if failures else send_content(request, CONTENT)) as url:
        assert storage.read_bytes(url) == CONTENT
    assert not failures


@pytest.mark.parametrize(
    ("old_headers", "new_headers", "checks_if_match"),
    [
        ({"ETag": '"1"'}, {"ETag": '"2"'}, True),
        ({"ETag": '"1"'}, {"ETag": '"2"'}, False),
        ({"ETag": 'W/"1"'}, {"ETag": 'W/"2"'}, False),
        ({"Last-Modified": MONDAY}, {"Last-Modified": TUESDAY}, False),
    ],
)
def test_replaced_file_raises_and_is_not_retried(old_headers, new_headers, checks_if_match):
    versions = [(encode_tiff(PIXELS), old_headers)]

    def handle_request(request):
        content, headers = versions[-1]
        if checks_if_match and request.headers["Range"] != "bytes=0-0":
            # The response has no validator, so only the condition can reveal the change.
            is_match = request.headers["If-Match"] == headers["ETag"]
            return send_content(request, content) if is_match else send_response(request, 412)
        return send_content(request, content, headers)

    with serve_http(handle_request) as url:
        slides = [open_slide(f"{url}/a.tif")]
        versions.append((encode_tiff(255 - PIXELS), new_headers))

        def read_or_reopen():
            return read_pixels(slides.pop() if slides else open_slide(f"{url}/a.tif"))

        with pytest.raises(FileChangedError, match="changed while it was being read"):
            call_with_retry(read_or_reopen)
        assert np.array_equal(read_or_reopen(), 255 - PIXELS)


@pytest.mark.parametrize("status", [403, 412])
def test_failure_at_any_request_is_not_reported_as_damage(status):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for step in (1, 2):
            writer.write(PIXELS[::step, ::step], tile=(64, 64), subfiletype=step - 1, metadata=None)
    requests = []
    failing_index = None

    def handle_request(request):
        requests.append(request)
        if len(requests) - 1 == failing_index:
            return send_response(request, status)
        return send_content(request, file.getvalue(), {"ETag": '"1"'})

    with serve_http(handle_request) as url:
        read_pixels(open_slide(f"{url}/a.tif"))
        request_count = len(requests)
        assert 3 < request_count < 10  # There are 24 tiles.
        for failing_index in range(1, request_count):  # noqa: B007
            requests.clear()
            with pytest.raises(ReadError, match="403 Forbidden" if status == 403 else "changed while"):
                read_pixels(open_slide(f"{url}/a.tif"))


@pytest.mark.parametrize("options", [{}, {"shards": (128, 128, 3)}])
def test_signed_zarr_is_read_until_it_is_replaced(tmp_path, options):
    write_zarr(tmp_path / "a.zarr", PIXELS, **options)
    for path in tmp_path.rglob("*"):
        os.utime(path, (1e9, 1e9))

    def handle_request(request):
        return send_file(request, tmp_path) if request.path.endswith("?sig=a%2Fb") else send_response(request, 403)

    with serve_http(handle_request) as url:
        slide = open_slide(f"{url}/a.zarr?sig=a%2Fb")
        assert np.array_equal(read_pixels(slide), PIXELS)
        write_zarr(tmp_path / "a.zarr", 255 - PIXELS, **options)
        with pytest.raises(FileChangedError):
            read_pixels(slide)


def test_identical_upload_of_a_zarr_gets_a_new_handle(tmp_path):
    write_zarr(tmp_path / "a.zarr", PIXELS)
    headers = {"ETag": '"1"'}

    def handle_request(request):
        path = tmp_path / request.path.lstrip("/")
        return send_content(request, path.read_bytes(), headers) if path.is_file() else send_response(request, 404)

    with serve_http(handle_request) as url:
        for date in (MONDAY, TUESDAY):
            headers["Last-Modified"] = date
            assert np.array_equal(read_pixels(SlideRef.from_path(f"{url}/a.zarr").open()), PIXELS)


def test_deleted_zarr_is_not_read_as_empty(tmp_path, monkeypatch):
    monkeypatch.setattr("wsinorm.io.readers.zarr_store.MISSING_CHUNK_CHECK_SECONDS", 0)
    write_zarr(tmp_path / "a.zarr", PIXELS)
    with serve_http(partial(send_file, directory=tmp_path)) as url:
        slide = open_slide(f"{url}/a.zarr")
        shutil.rmtree(tmp_path / "a.zarr")
        with pytest.raises(FileChangedError):
            read_pixels(slide)


def test_bioformats2raw_series_are_found_without_a_listing(tmp_path):
    zarr.open_group(tmp_path / "a.zarr", mode="w", attributes={"bioformats2raw.layout": 3})
    write_zarr(tmp_path / "a.zarr/0", PIXELS)
    write_zarr(tmp_path / "a.zarr/1", 255 - PIXELS)
    with serve_http(partial(send_file, directory=tmp_path)) as url:
        assert np.array_equal(read_pixels(open_slide(f"{url}/a.zarr", scene=2)), 255 - PIXELS)


def test_failing_request_times_out_while_others_succeed(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 1.0)
    start_time = time.monotonic()

    def handle_request(request):
        if request.path == "/good" or time.monotonic() - start_time > 20:
            return send_response(request, 200)
        storage.read_bytes(f"{url}/good")
        return send_response(request, 503)

    with serve_http(handle_request) as url, pytest.raises(OSError, match="503"):
        storage.read_bytes(f"{url}/bad")
    assert time.monotonic() - start_time >= 1


def test_web_server_refuses_writes():
    with serve_http(partial(send_response, status=200)) as url, pytest.raises(OSError, match="cannot be written"):
        storage.write_bytes(f"{url}/a.json", b"{}")


def test_local_paths_import_no_client_library(tmp_path):
    (tmp_path / "a.tif").write_bytes(encode_tiff(PIXELS))
    code = "import sys, wsinorm.cli; wsinorm.cli.main(['info', 'a.tif']); print({'aiohttp', 'fsspec'} & {*sys.modules})"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "384 x 256" in output
    assert output.endswith("set()\n")
