"""S3 and the servers that speak its protocol."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from botocore import exceptions as boto
from urllib3.exceptions import HTTPError

from ..errors import CredentialsError, InputError, StorageError, XTrainError
from ..failures.causes import classify
from ..logs import ignoring
from ..retry import retry
from .base import Source, Store
from .parts import PART, in_parallel

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_PARTS = 9_000  # S3 takes 10,000
_COPY_PART = 64 << 20
_ABSENT = ("NoSuchKey",)
"""The codes for a missing key. A bare 404 comes from a proxy whose S3 server is down, so it counts as an outage."""

_DENIED = re.compile(r"AccessDenied\w*|InvalidAccessKeyId|SignatureDoesNotMatch|403")
_PERMISSIONS = {
    "GetObject": "GetObject",
    "HeadObject": "GetObject",
    "ListObjectsV2": "ListBucket",
    "DeleteObjects": "DeleteObject",
}
"""The IAM action that an operation needs, where that is not PutObject."""


class _OutageError(StorageError):
    """The same request may succeed later."""


class _NoCredentialsError(CredentialsError, _OutageError):
    """The credentials may come back, as when a metadata service is busy or a file of keys is being replaced."""


class _UploadLostError(StorageError):
    """The server no longer knows a multipart upload, so the file must start again."""


class S3Store(Store):
    def __init__(
        self, uri: str, client: Callable[[], S3Client], outage_timeout: float, renew_client: Callable[[], None]
    ) -> None:
        super().__init__(uri)
        self._bucket, _, self._root = uri.removeprefix("s3://").partition("/")
        self._client = client
        self._renew_client = renew_client
        self._outage_timeout = outage_timeout

    def read(self, key: str) -> bytes | None:
        return self._request(lambda s3: s3.get_object(**self._at(key))["Body"].read(), unless=_ABSENT)

    def write(self, key: str, data: bytes) -> None:
        self._request(lambda s3: s3.put_object(**self._at(key), Body=data))

    def create(self, key: str, data: bytes) -> bool:
        taken = ("PreconditionFailed", "412")
        reply = self._request(lambda s3: s3.put_object(**self._at(key), Body=data, IfNoneMatch="*"), unless=taken)
        return reply is not None

    def names(self, folder: str = "", after: str = "") -> list[str]:
        if after and self._bucket.endswith("--x-s3"):
            raise InputError(
                f"{self._bucket} is an S3 Express directory bucket, which cannot list its keys in order. "
                "Use a general purpose bucket for `storage`."
            )
        prefix = self._prefix(folder)
        query = {"Prefix": prefix, "Delimiter": "/"}
        if after:
            query["StartAfter"] = prefix + after
        paths = []
        for page in self._list(**query):
            paths += [item["Key"] for item in page.get("Contents", [])]
            paths += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
        names = {path[len(prefix) :].rstrip("/") for path in paths}
        return sorted(name for name in names if name > after)

    def files(self, folder: str = "") -> dict[str, int]:
        prefix = self._prefix(folder)
        items = self._objects(prefix)
        return {item["Key"][len(prefix) :]: item["Size"] for item in items if not item["Key"].endswith("/")}

    def versions(self) -> dict[str, tuple[int, str]]:
        prefix = self._prefix("")
        versions = {}
        for item in self._objects(self._root):
            is_inside = item["Key"].startswith(prefix) and not item["Key"].endswith("/")
            if is_inside or item["Key"] == self._root:
                versions[item["Key"][len(prefix) :]] = item["Size"], item["ETag"]
        if len(versions) > 1:
            versions.pop("", None)  # some tools mark a folder with an object of its name
        return versions

    def delete(self, folder: str) -> None:
        for page in self._list(Prefix=self._prefix(folder)):
            keys = [{"Key": item["Key"]} for item in page.get("Contents", [])]
            if keys:
                self._delete(keys)

    def delete_file(self, key: str) -> None:
        self._delete([{"Key": self._prefix("") + key}])

    def upload(self, key: str, source: Source, size: int) -> None:
        part_size = max(PART, size // _MOST_PARTS)

        def send_part(s3: S3Client, part: Any, data: bytes) -> str:
            return s3.upload_part(**part, Body=data)["ETag"]

        def send() -> None:
            try:
                with source() as stream:
                    if size <= PART:  # it goes through the pool too, which bounds the memory of many small files
                        list(in_parallel(lambda whole: self.write(key, whole.read()), [stream], size))
                    else:
                        parts = iter(partial(stream.read, part_size), b"")
                        self._multipart(key, send_part, parts, part_size)
            except OSError as error:
                raise StorageError(f"A local file for {self.uri} failed: {error}") from error

        retry(send, _UploadLostError, self._outage_timeout, is_long=True)

    def read_range(self, key: str, start: int, stop: int) -> tuple[bytes, int] | None:
        def read(s3: S3Client) -> tuple[bytes, int]:
            try:
                reply = s3.get_object(**self._at(key), Range=f"bytes={start}-{max(stop - 1, start)}")
            except boto.ClientError as error:
                if _code(error) not in ("InvalidRange", "416"):
                    raise
                return b"", s3.head_object(**self._at(key))["ContentLength"]  # the file ends before `start`
            data = reply["Body"].read()
            whole_size = reply.get("ContentRange", "").rpartition("/")[2]
            return data[: stop - start], int(whole_size or len(data))

        return self._request(read, unless=_ABSENT)

    def copy(self, source: str, key: str, size: int) -> None:
        self._copy_object(self._at(source), key, size)

    def copy_from(self, uri: str, key: str, size: int, modified: float) -> bool:
        bucket, _, source_key = uri.removeprefix("s3://").partition("/")
        source: Any = {"Bucket": bucket, "Key": source_key}
        try:
            # The URI does not say on which server the file is, and this one may have another of the same name.
            found = self._request(lambda s3: s3.head_object(**source), unless=("404", *_ABSENT))
            if not found or found["ContentLength"] != size or abs(found["LastModified"].timestamp() - modified) > 1:
                return False
            self._copy_object(source, key, size)
        except _OutageError:
            raise
        except XTrainError as error:  # for example, this identity may not read the other bucket
            log.debug("The server cannot copy %s: %s", uri, error)
            return False
        return True

    def keeps_old_versions(self) -> bool:
        """Whether the bucket is versioned, so that a deletion frees no space. It needs no extra permission."""
        reply = self._request(lambda s3: s3.put_object(**self._at(".versioning"), Body=b""))
        return bool(reply and reply.get("VersionId", "null") != "null")

    def _copy_object(self, source: Any, key: str, size: int) -> None:
        part_size = max(_COPY_PART, size // _MOST_PARTS)

        def copy_part(s3: S3Client, part: Any, start: int) -> str:
            wanted = f"bytes={start}-{min(start + part_size, size) - 1}"
            return s3.upload_part_copy(**part, CopySource=source, CopySourceRange=wanted)["CopyPartResult"]["ETag"]

        if size <= part_size:
            self._request(lambda s3: s3.copy_object(**self._at(key), CopySource=source))
        else:
            self._multipart(key, copy_part, range(0, size, part_size), 0)

    def _multipart(self, key: str, send: Callable[[S3Client, Any, T], str], parts: Iterable[T], size: int) -> None:
        """Write a file in parts. `send` returns a part's ETag. Each part is retried alone through an outage."""
        created: Any = self._request(lambda s3: s3.create_multipart_upload(**self._at(key)))
        upload = {**self._at(key), "UploadId": created["UploadId"]}

        def send_part(numbered: tuple[int, T]) -> Any:
            number, content = numbered
            tag = self._request(lambda s3: send(s3, {**upload, "PartNumber": number}, content))
            return {"PartNumber": number, "ETag": tag}

        try:
            sent = list(in_parallel(send_part, enumerate(parts, 1), size))
            self._request(lambda s3: s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent}))
        except BaseException:
            with ignoring(Exception):
                self._client().abort_multipart_upload(**upload)
            raise

    def _at(self, key: str) -> Any:
        return {"Bucket": self._bucket, "Key": self._prefix("") + key}

    def _prefix(self, folder: str) -> str:
        return "".join(f"{part}/" for part in (self._root, folder) if part)

    def _list(self, **query: Any) -> list[Any]:
        def pages(s3: S3Client) -> list[Any]:
            return list(s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, **query))

        return self._request(pages) or []

    def _objects(self, prefix: str) -> list[Any]:
        return [item for page in self._list(Prefix=prefix) for item in page.get("Contents", [])]

    def _delete(self, keys: Any) -> None:
        reply = self._request(lambda s3: s3.delete_objects(Bucket=self._bucket, Delete={"Objects": keys}))
        refusals = reply and reply.get("Errors")
        if refusals:
            raise StorageError(f"S3 would not delete {refusals[0]['Key']}: {refusals[0]['Code']}.")

    def _request(self, send: Callable[[S3Client], T], unless: tuple[str, ...] = ()) -> T | None:
        """Send, retrying through an outage. None if S3 answers with one of the error codes in `unless`."""

        def send_once() -> T | None:
            try:
                return send(self._client())
            except (boto.ClientError, boto.BotoCoreError, HTTPError) as error:
                if _code(error) in unless:
                    return None
                explained = self._explain(error)
                if isinstance(explained, CredentialsError):
                    self._renew_client()
                raise explained from error

        return retry(send_once, _OutageError, self._outage_timeout, is_long=True)

    def _explain(self, error: Exception) -> XTrainError:
        code = _code(error)
        verdict = classify(error)
        whose = "Airflow uses `aws_conn_id`. The cluster uses its own identity, unless forward_credentials=True."
        # botocore lets urllib3's errors through when they come in the middle of a reply.
        if verdict.cause == "storage" or code == "404" or isinstance(error, HTTPError):
            return _OutageError(f"S3 did not answer for {self.uri}: {error}")
        if verdict.cause == "credentials" and code:
            # Keys in this process's environment can never be renewed, so waiting for that is no use.
            kind = CredentialsError if os.environ.get("AWS_SESSION_TOKEN") else _NoCredentialsError
            return kind(f"The AWS credentials for {self.uri} have expired: {error}")
        if verdict.cause == "credentials":
            return _NoCredentialsError(f"No access to {self.uri}: {error}. {whose}")
        if code == "NoSuchUpload":
            return _UploadLostError(f"S3 lost an upload to {self.uri}: {error}")
        if code == "NoSuchBucket":
            return InputError(f"The bucket {self._bucket!r} does not exist. Create it, or correct `storage`.")
        if code in ("NotImplemented", "501"):
            return InputError(f"The server of {self.uri} lacks conditional writes (If-None-Match). Upgrade it.")
        if _DENIED.fullmatch(code or "") or isinstance(error, boto.PartialCredentialsError):
            action = _PERMISSIONS.get(getattr(error, "operation_name", ""), "PutObject")
            needs = f" That request needs the permission s3:{action}." if code in ("AccessDenied", "403") else ""
            return InputError(f"No access to {self.uri}: {error}.{needs} {whose}")
        return StorageError(f"S3 refused a request for {self.uri}: {error}")


def _code(error: Exception) -> str | None:
    if isinstance(error, boto.ClientError):
        return error.response.get("Error", {}).get("Code")
    return None
