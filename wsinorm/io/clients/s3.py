"""Files in S3, with the conditional reads and the resumable uploads that fsspec's interface lacks."""

import errno
import uuid
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, override

from fsspec import asyn

from wsinorm.errors import InvalidArgumentError
from wsinorm.io.clients import object_store
from wsinorm.io.clients.base import Response, Validators, create_changed_error, format_range_header
from wsinorm.io.urls import Url

#: The metadata key that identifies which upload wrote an object.
UPLOAD_TOKEN_KEY = "wsinorm-upload"


class S3Client(object_store.ObjectStoreClient):
    """Calls the S3 API through s3fs."""

    @override
    def run_request[Result](self, url: Url, request: Callable[[Any, str], Result]) -> Result:
        if url.userinfo:
            raise InvalidArgumentError(
                f"{url}: an S3 URL takes no password. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return super().run_request(url, request)

    @override
    def get_validators(self, url: Url) -> Validators:
        return _parse_validators(self._call_api(url, "head_object"))

    @override
    def read_range(
        self, url: Url, start: int = 0, length: int | None = None, expected: Validators | None = None
    ) -> Response:
        parameters = format_range_header(start, length)
        if expected and expected.strong_etag:
            parameters["IfMatch"] = expected.strong_etag

        async def fetch_object(file_system: Any, path: str) -> Response:
            response = await file_system._call_s3("get_object", **_get_object_address(file_system, path), **parameters)
            try:
                validators = _parse_validators(response)
                # Some S3-compatible stores ignore If-Match.
                if expected and expected.conflicts_with(validators):
                    raise create_changed_error(url)
                data = await response["Body"].read()
            finally:
                response["Body"].close()
            if not response.get("ContentRange"):  # The response holds the whole object.
                data = data[start:]
            return Response(data[:length], validators)

        def read_object(file_system: Any, path: str) -> Response:
            try:
                return asyn.sync(file_system.loop, fetch_object, file_system, path)
            except OSError as error:
                status = _get_http_status(error)
                if expected and status in (404, 412):
                    raise create_changed_error(url) from None
                if status == 416:
                    return Response(b"", expected or Validators(None))
                raise

        return self.run_request(url, read_object)

    @override
    def create_file(self, url: Url, data: bytes) -> None:
        def create_object(file_system: Any, path: str) -> None:
            try:
                file_system.pipe_file(path, data, mode="create")
            except OSError as error:
                # s3fs raises FileExistsError only if the response has AWS's `Condition` field.
                if _get_http_status(error) == 412:
                    raise FileExistsError(str(url)) from error
                raise

        self.run_request(url, create_object)

    @override
    def upload_file(self, url: Url, generate_chunks: Callable[[], Iterable[Buffer]]) -> None:
        """Upload the chunks as one object. Each request is retried alone, so an outage repeats at most one part."""
        token = uuid.uuid4().hex
        upload_id = self._call_api(url, "create_multipart_upload", Metadata={UPLOAD_TOKEN_KEY: token})["UploadId"]
        try:
            parts = []
            for number, data in enumerate(_split_into_parts(generate_chunks()), start=1):
                response = self._call_api(url, "upload_part", UploadId=upload_id, PartNumber=number, Body=data)
                checksums = {key: response[key] for key in ("ETag", "ChecksumSHA256") if key in response}
                parts.append({"PartNumber": number} | checksums)
            try:
                self._call_api(url, "complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts})
            except FileNotFoundError:
                # If the response to a successful attempt was lost, the retry finds no such upload.
                if self._call_api(url, "head_object")["Metadata"].get(UPLOAD_TOKEN_KEY) != token:
                    raise
        except BaseException:
            self._abort_upload(url, upload_id)
            raise

    def _abort_upload(self, url: Url, upload_id: str) -> None:
        """Try once, so that an interrupt or a failure does not wait for another retry timeout."""
        with suppress(Exception):  # No backend error during cleanup may mask the original one.
            file_system, path = object_store.open_file_system(url)
            file_system.call_s3("abort_multipart_upload", **_get_object_address(file_system, path), UploadId=upload_id)

    def _call_api(self, url: Url, method: str, **parameters: Any) -> dict[str, Any]:
        def call_method(file_system: Any, path: str) -> dict[str, Any]:
            return file_system.call_s3(method, **_get_object_address(file_system, path), **parameters)

        return self.run_request(url, call_method)


def _get_object_address(file_system: Any, path: str) -> dict[str, str]:
    bucket, key, version_id = file_system.split_path(path)
    if not key:
        raise FileNotFoundError(errno.ENOENT, "this is a bucket, not a file", f"s3://{bucket}")
    address = {"Bucket": bucket, "Key": key}
    return address | {"VersionId": version_id} if version_id else address


def _get_http_status(error: OSError) -> int | None:
    """Return the status of the botocore error from which s3fs made `error`."""
    response = getattr(error.__cause__, "response", None) or {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode")


def _parse_validators(response: dict[str, Any]) -> Validators:
    content_range = response.get("ContentRange")
    size = int(content_range.rpartition("/")[2]) if content_range else response.get("ContentLength")
    modified = response.get("LastModified")
    return Validators(size, response.get("ETag"), modified.timestamp() if modified else None)


def _split_into_parts(chunks: Iterable[Buffer]) -> Iterator[bytes]:
    """Regroup `chunks` into parts of one size, as some stores require. The last part may be shorter."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += memoryview(chunk)
        while len(buffer) > object_store.UPLOAD_PART_BYTES:
            yield bytes(memoryview(buffer)[: object_store.UPLOAD_PART_BYTES])
            del buffer[: object_store.UPLOAD_PART_BYTES]
    yield bytes(buffer)
