"""A secret is planted in every argument and column that takes a URL. No output, log or file may contain it."""

import base64
import logging
import os
import re
import signal
import subprocess
import traceback
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlencode, urlsplit

import pytest
from helpers.slides import create_tissue_image, run_cli, start_cli, write_slide
from helpers.web import send_file, send_response, serve_http, serve_s3

import wsinorm
from wsinorm import cli
from wsinorm.io.clients import http, retry

pytestmark = pytest.mark.slow

SECRET = "hunter" + "2"  # In two parts, since tracebacks quote source lines.
PASSWORD = f"{SECRET}a/ {SECRET}b?#{SECRET}c"
QUERY = f"sig={SECRET}d {SECRET}e&key={SECRET}f"
FAILURES = ["missing", "denied", "unavailable", "disconnected", "malformed", "redirect loop"]

#: "@name" stands for the URL of that file, with the secrets.
READ_COMMANDS = [
    "normalize|@a b.tiff|-o|out|--json",
    "normalize|@a.zarr|-o|out.svs",
    "normalize|@a b.tiff|-o|out|--dry-run",
    "normalize|local.tiff|-o|out|--reference|@a b.tiff",
    "normalize|local.tiff|-o|out|--reference=@profile.json|--source|@profile.json",
    "normalize|--manifest|@manifest.csv|-o|out",
    "normalize|--manifest|path.csv|-o|out",
    "normalize|--manifest|wsinorm_reference.csv|-o|out",
    "normalize|--manifest|wsinorm_source.csv|-o|out",
    "separate|@a b.tiff|-o|out",
    "fit|@a b.tiff|-o|profile.json",
    "inspect|@a b.tiff|-o|out",
    "info|@a b.tiff",
    "info|@a.zarr|--json",
    "info|@profile.json",
    "verify|@a.zarr",
]
OTHER_COMMANDS = [
    "normalize|--manifest|wsinorm_control.csv|-o|out",
    "normalize|local.tiff|-o|out|--control|@a b.tiff",
    "normalize|local.tiff|-o|out|--model|@profile.json",
    "normalize|local.tiff|-o|out|--profiles|@qc",
    "normalize|local.tiff|-o|out|--scheduler|@",
    "normalize|local.tiff|-o|out|--workers=@a",
    "normalize|local.tiff|-o|out|--format|@a",
    "normalize|local.tiff|-o@out",
    "normalize|local.tiff|--unknown=@a|-o|out",
    "inspect|local.tiff|-o|@out",
    "report|@a.zarr|-o|report.html",
    "train|@a b.tiff|--reference|local.tiff|-o|out.model|--steps|1|--width|4|--batch|1",
    "train|local.tiff|--reference|@missing.tiff|-o|out.model|--steps|1",
    "train|local.tiff|--distil|--network|@profile.json|-o|out.model",
    "classify|train|@a b.tiff|@masks|-o|out.model",
    "classify|apply|@a b.tiff|--model|@profile.json|-o|out",
    "evaluate|@a b.tiff|-o|out|--methods|reinhard",
    "evaluate|local.tiff|-o|out|--methods|reinhard|--reference|@a b.tiff",
    "evaluate|local.tiff|-o|out|--methods|reinhard|--groups|@manifest.csv",
    "demo|@a b.tiff|-o|out",
    "@a",
]


@pytest.fixture(scope="module")
def served_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    slide = write_slide(directory / "a b.tiff", create_tissue_image())
    wsinorm.normalize_slide(slide, directory / "a.zarr")
    wsinorm.fit(slide).save(directory / "profile.json")
    return directory


@pytest.fixture
def server(served_directory, tmp_path, monkeypatch, caplog):
    """A server that requires both secrets, and that fails as `failure` says after `failure_index` requests."""
    state = SimpleNamespace(failure=None, failure_index=0, request_count=0)
    authorization = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()

    def handle_request(request):
        state.request_count += 1
        failure = state.failure if state.request_count > state.failure_index else None
        if request.headers["Authorization"] != authorization or not unquote(request.path).endswith(f"?{QUERY}"):
            failure = "denied"
        if failure is None:
            send_file(request, served_directory)
        elif failure == "malformed":
            request.wfile.write(f"{request.path}\r\n\r\n".encode())
        elif failure == "redirect loop":
            send_response(request, 302, headers={"Location": request.path})
        elif failure != "disconnected":
            request.send_error({"missing": 404, "denied": 403, "unavailable": 503}[failure], request.path)

    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(http, "FIRST_CONTACT_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setenv("WSINORM_TRACEBACK", "1")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", os.environ.get("OPENBLAS_NUM_THREADS", "1"))
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "numba")
    caplog.set_level(logging.DEBUG)
    previous_handler = signal.getsignal(signal.SIGTERM)
    with serve_http(handle_request) as url:
        state.address = url.removeprefix("http://")
        state.get_url = lambda name: url.replace("//", f"//me:{PASSWORD}@") + f"/{name}?{QUERY}"
        write_slide("local.tiff", create_tissue_image(seed=1))
        slide_url = state.get_url("a b.tiff")
        for path in (Path("path.csv"), served_directory / "manifest.csv"):
            path.write_text(f"path\n{slide_url}\n")
        for column in ("wsinorm_reference", "wsinorm_source", "wsinorm_control"):
            Path(f"{column}.csv").write_text(f"path,{column}\nlocal.tiff,{slide_url}\n")
        state.input_paths = set(tmp_path.iterdir())
        yield state
    signal.signal(signal.SIGTERM, previous_handler)


def run_command(server, command):
    """Return the exit status, and print any traceback as the interpreter would."""
    arguments = []
    for argument in command.split("|"):
        prefix, separator, name = argument.partition("@")
        arguments.append(prefix + server.get_url(name) if separator else argument)
    try:
        return cli.main(arguments)
    except SystemExit as error:
        return error.code
    except Exception:
        traceback.print_exc()
        return 1


@pytest.fixture
def assert_no_secret(server, tmp_path, capfd, caplog):
    def check_outputs():
        assert SECRET not in "".join(capfd.readouterr())
        assert [line for line in caplog.text.splitlines() if SECRET in line] == []
        for path in set(tmp_path.rglob("*")) - server.input_paths:
            assert SECRET not in path.name
            assert path.is_dir() or SECRET.encode() not in path.read_bytes(), path

    return check_outputs


@pytest.mark.parametrize("command", READ_COMMANDS)
def test_command_uses_the_secrets_and_reveals_none(server, assert_no_secret, command):
    for server.failure in FAILURES:
        assert run_command(server, command) != 0
        assert_no_secret()
    server.failure = None
    assert run_command(server, command) == 0
    assert_no_secret()


@pytest.mark.parametrize("command", OTHER_COMMANDS)
def test_refused_command_reveals_no_secret(server, assert_no_secret, command):
    server.failure = "denied"
    assert run_command(server, command) != 0
    assert_no_secret()
    server.failure = None
    run_command(server, command)
    assert_no_secret()


@pytest.mark.parametrize("name", ["a b.tiff", "a.zarr"])
def test_failure_after_opening_reveals_no_secret(server, assert_no_secret, name):
    server.failure = "unavailable"
    for server.failure_index in range(1, 4):
        server.request_count = 0
        assert run_command(server, f"normalize|@{name}|-o|out") == 1
        assert_no_secret()


@pytest.mark.parametrize("failure", [None, "missing", "malformed"])
def test_python_api_reveals_no_secret(server, assert_no_secret, failure):
    server.failure = failure
    slide_url = server.get_url("a b.tiff")
    profile_url = server.get_url("profile.json")
    calls = [
        lambda: wsinorm.fit(slide_url),
        lambda: wsinorm.open(slide_url),
        lambda: wsinorm.Profile.load(profile_url),
        lambda: wsinorm.normalize_slide(slide_url, "a.zarr", profile_url),
        lambda: wsinorm.normalize_cohort([slide_url], "out"),
        lambda: wsinorm.normalize_cohort([], "other", manifest=server.get_url("manifest.csv")),
        lambda: wsinorm.verify(server.get_url("a.zarr")),
    ]
    for call in calls:
        try:
            print(repr(call()))
        except wsinorm.WsinormError, OSError:
            assert failure, traceback.format_exc()
            traceback.print_exc()
        assert_no_secret()
    for options in ({"scheduler": slide_url}, {"scheduler": f"me:{SECRET}@{server.address}"}):
        with pytest.raises(wsinorm.WsinormError, match="cannot have a query or a password") as raised:
            wsinorm.normalize_slide("local.tiff", "b.zarr", **options)
        traceback.print_exception(raised.value)
    assert_no_secret()


def test_dask_log_of_a_failed_task_reveals_no_secret(server, assert_no_secret, caplog):
    from distributed import Client, LocalCluster

    from wsinorm.executors.dask_cluster import DaskExecutor

    server.failure = "denied"
    settings = {
        "processes": False,
        "n_workers": 1,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**settings) as cluster, Client(cluster, set_as_default=False) as client:
        executor = DaskExecutor(client, 10)
        with pytest.raises(PermissionError):
            executor.run_task(
                "read", wsinorm.io.storage.read_bytes, wsinorm.io.storage.normalize_path(server.get_url("a"))
            )
        logs = str(client.get_worker_logs())
    assert "Compute Failed" in logs
    assert SECRET not in logs
    assert_no_secret()


@pytest.mark.parametrize("failure", [None, (403, "AccessDenied"), (500, "InternalError")])
def test_s3_secrets_are_not_revealed(server, assert_no_secret, caplog, failure):
    with serve_s3() as store:
        store.file_system.put("local.tiff", f"{store.bucket}/a.tiff")
        store.intercept = lambda environ, forward: failure
        for url in (
            f"s3://{store.bucket}/a.tiff?versionId={SECRET}+/{SECRET}",
            f"s3://{store.bucket}/a.tiff?signature={SECRET}",
            f"s3://key:{SECRET}/{SECRET}@{store.bucket}/a.tiff",
        ):
            server.get_url = lambda name, url=url: url
            for command in ("normalize|@|-o|out", "info|@", "fit|local.tiff|-o|@", "normalize|local.tiff|-o|@"):
                assert run_command(server, command) == 1
                assert_no_secret()
    assert "versionId=***" in caplog.text


def test_uncaught_traceback_reveals_no_secret(server):
    server.failure = "denied"
    result = run_cli("fit", server.get_url("a b.tiff"), "-o", "profile.json", "--traceback")
    assert "Traceback" in result.stderr
    assert "403 Forbidden" in result.stderr
    assert SECRET not in result.stdout + result.stderr


def fetch_from_viewer(viewer_url, route, **parameters):
    """Return the status and the body of the response to a request with the viewer's token."""
    address = urlsplit(viewer_url)
    with closing(HTTPConnection(address.hostname, address.port, timeout=120)) as connection:
        connection.request("GET", f"/{route}?{address.query}&{urlencode(parameters)}")
        response = connection.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize("failure", [None, "missing", "denied"])
def test_viewer_reveals_no_secret(server, assert_no_secret, failure):
    server.failure = failure
    slide_url = server.get_url("a b.tiff")
    with start_cli("view", slide_url, "--no-browser", "-v", stdout=subprocess.PIPE) as process:
        try:
            viewer_url = process.stdout.readline().strip()
            assert viewer_url.startswith("http://127.0.0.1:"), process.stderr.read()
            page_status, page = fetch_from_viewer(viewer_url, "")
            slide_name = re.search(rb"a b[\w.]*", page)[0].decode()
            slide_status, slide_info = fetch_from_viewer(viewer_url, "slide", slide=slide_name)
            _, fit_info = fetch_from_viewer(viewer_url, "fit", slide=slide_name, reference="default", method="rfcc")
        finally:
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=120)
    assert page_status == 200
    assert slide_status == (422 if failure else 200)
    assert SECRET.encode() not in page + slide_info + fit_info
    assert SECRET not in viewer_url + stdout + stderr
    assert_no_secret()
