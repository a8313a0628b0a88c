import io
import time
from contextlib import suppress

import fsspec
import numpy as np
import pytest
import tifffile
from fsspec.implementations.memory import MemoryFileSystem
from helpers.slides import create_tissue_image, write_slide
from helpers.web import serve_s3

import wsinorm
from wsinorm.errors import FileChangedError, LeaseHeldError, ReadError
from wsinorm.io import storage
from wsinorm.io.clients import object_store, retry
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.writers.lease import hold_lease

PIXELS = np.random.default_rng(0).integers(0, 256, (256, 384, 3), np.uint8)
INTERNAL_ERROR = (500, "InternalError")


@pytest.fixture
def store():
    with serve_s3() as state:
        yield state


def upload_tiff(store, pixels):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, tile=(64, 64))
    return store.file_system.pipe_file(f"{store.bucket}/a.tif", file.getvalue())


def read_pixels(slide):
    return slide.read(slide.size.region).rgb


@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_ranges_give_exact_bytes(store, scheme):
    url = f"{scheme}://{store.bucket}/a"
    content = bytes(range(256))
    storage.write_bytes(url, content)
    for start, length in [(0, None), (5, 70), (5, 0), (250, 100), (300, 1), (30, None), (-40, None), (-900, 4)]:
        assert storage.read_bytes(url, start, length) == content[start:][:length]


@pytest.mark.parametrize("ignores_if_match", [False, True])
def test_replaced_object_raises(store, ignores_if_match):
    etag = upload_tiff(store, PIXELS)["ETag"]
    slide = open_slide(f"s3://{store.bucket}/a.tif")
    upload_tiff(store, 255 - PIXELS)
    conditions = set()

    def record_condition(environ, forward):
        conditions.add(environ.pop("HTTP_IF_MATCH") if ignores_if_match else environ["HTTP_IF_MATCH"])

    store.intercept = record_condition
    with pytest.raises(FileChangedError):
        read_pixels(slide)
    assert conditions == {etag}


def test_version_id_selects_the_version(store):
    store.file_system.make_bucket_versioned(store.bucket)
    version_id = upload_tiff(store, PIXELS)["VersionId"]
    upload_tiff(store, 255 - PIXELS)
    assert np.array_equal(read_pixels(open_slide(f"s3://{store.bucket}/a.tif?versionId={version_id}")), PIXELS)


@pytest.mark.slow
@pytest.mark.parametrize("marker", ["?uploads", "partNumber=2", "partNumber=3", "POST ?uploadId", "lost response"])
def test_each_step_of_a_multipart_upload_is_retried(store, monkeypatch, marker):
    monkeypatch.setattr(object_store, "UPLOAD_PART_BYTES", 5 << 20)
    url = f"s3://{store.bucket}/a"
    chunks = [bytes([value]) * (3 << 20) for value in range(4)]
    storage.write_bytes(url, b"old")
    failures = [INTERNAL_ERROR] * 2
    first_part_requests = []

    def fail_request(environ, forward):
        if "partNumber=1" in environ["RAW_URI"]:
            first_part_requests.append(environ["RAW_URI"])
        if marker == "lost response" and environ["REQUEST_METHOD"] == "POST" and "uploadId" in environ["RAW_URI"]:
            failures.pop()
            if failures:
                forward()
            return INTERNAL_ERROR if failures else (404, "NoSuchUpload")
        request = f"{environ['REQUEST_METHOD']} ?{environ['QUERY_STRING']}"
        return failures.pop() if failures and marker in request else None

    store.intercept = fail_request
    storage.upload_file(url, lambda: chunks)
    assert not failures
    assert len(first_part_requests) == 1
    assert storage.read_bytes(url) == b"".join(chunks)


@pytest.mark.parametrize("failure", [INTERNAL_ERROR, (404, "NoSuchUpload")])
def test_failed_upload_is_aborted_and_keeps_the_old_object(store, monkeypatch, failure):
    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 0.5)
    url = f"s3://{store.bucket}/a"
    storage.write_bytes(url, b"old")

    def fail_completion(environ, forward):
        return failure if environ["REQUEST_METHOD"] == "POST" and "uploadId" in environ["RAW_URI"] else None

    store.intercept = fail_completion
    with pytest.raises(OSError, match="uploadId"):
        storage.upload_file(url, lambda: [b"new"])
    assert storage.read_bytes(url) == b"old"
    assert not store.file_system.list_multipart_uploads(store.bucket)


def test_412_without_condition_field_means_that_the_lease_is_held(store):
    store.intercept = lambda environ, forward: (412, "PreconditionFailed") if "HTTP_IF_NONE_MATCH" in environ else None
    with pytest.raises(LeaseHeldError), hold_lease(f"s3://{store.bucket}/a.zarr"):
        pass


@pytest.mark.slow
def test_store_that_stayed_down_fails_at_once_until_it_responds(store, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 1.0)
    url = f"s3://{store.bucket}/a"
    storage.write_bytes(url, b"a")
    failures = [INTERNAL_ERROR] * 100
    store.intercept = lambda environ, forward: failures.pop() if failures else None
    start_time = time.monotonic()
    with pytest.raises(OSError):
        storage.read_bytes(url)
    assert time.monotonic() - start_time >= 1
    failures[:] = [INTERNAL_ERROR]
    with pytest.raises(OSError):
        storage.read_bytes(url)
    assert storage.read_bytes(url) == b"a"
    failures[:] = [INTERNAL_ERROR]
    assert storage.read_bytes(url) == b"a"


@pytest.mark.slow
def test_verify_does_not_report_a_failed_request_as_damage(store, tmp_path):
    url = f"s3://{store.bucket}/a.tiff"
    wsinorm.normalize_slide(write_slide(tmp_path / "a.tiff", create_tissue_image()), url)
    requests = []
    failing_index = None

    def deny_one_request(environ, forward):
        requests.append(environ)
        return (403, "AccessDenied") if len(requests) - 1 == failing_index else None

    store.intercept = deny_one_request
    assert wsinorm.verify(url, workers=1).fault is None
    for failing_index in range(len(requests)):  # noqa: B007
        requests.clear()
        # A task is retried once, so verification may also succeed.
        with suppress(ReadError, PermissionError):
            assert wsinorm.verify(url, workers=1).fault is None


class GcsHttpError(Exception):
    """Has the attribute of gcsfs.retry.HttpError."""

    code = 401


@pytest.mark.parametrize("error", [OSError("Forbidden: b/bucket/o/a\nno access"), GcsHttpError()])
def test_gcsfs_denial_is_not_retried(monkeypatch, error):
    storage.write_bytes("memory://denied/a", b"a")
    errors = [error]

    def read_file(*arguments):
        if errors:
            raise errors.pop()
        return b"a"

    monkeypatch.setattr(MemoryFileSystem, "cat_file", read_file)
    with pytest.raises(PermissionError):
        storage.read_bytes("memory://denied/a")


def test_upload_to_another_store_restarts_after_an_outage():
    url = "memory://restarted/a"
    storage.write_bytes(url, b"old")
    errors = [ConnectionResetError()]

    def generate_chunks():
        yield b"first "
        if errors:
            raise errors.pop()
        yield b"second"

    storage.upload_file(url, generate_chunks)
    assert fsspec.filesystem("memory").cat_file(url) == b"first second"
