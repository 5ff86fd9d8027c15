"""S3 and the servers that speak its protocol."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions as boto
from botocore.config import Config
from s3transfer.exceptions import RetriesExceededError  # type: ignore[import-untyped,unused-ignore]
from urllib3.exceptions import HTTPError

from ..errors import InputError, StorageError, XTrainError
from ..retry import retry
from .base import BLOCK, HashingStream, Source, Store, copy_stream

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")

CLIENT_CONFIG = Config(
    connect_timeout=10, read_timeout=60, max_pool_connections=32, retries={"mode": "standard", "total_max_attempts": 2}
)
_PART = 8 << 20
_ABSENT = ("NoSuchKey",)
"""The codes for a missing key. A bare 404 comes from a proxy whose S3 server is down, so it counts as an outage."""
_TRANSIENT_CODES = (
    "ConditionalRequestConflict",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "NoSuchUpload",
    "404",
)
_TRANSIENT_ERRORS = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.CredentialRetrievalError,
    RetriesExceededError,
    HTTPError,  # botocore lets a TLS error in mid-reply through as it is
)


class _OutageError(StorageError):
    """The same request may succeed later."""


@cache
def default_client() -> S3Client:
    return boto3.Session().client("s3", config=CLIENT_CONFIG)


class S3Store(Store):
    def __init__(self, uri: str, client: Callable[[], S3Client], outage_timeout: float) -> None:
        super().__init__(uri)
        self._bucket, _, self._root = uri.removeprefix("s3://").partition("/")
        self._client = client
        self._outage_timeout = outage_timeout

    def read(self, key: str) -> bytes | None:
        return self._request(lambda s3: s3.get_object(**self._at(key))["Body"].read(), unless=_ABSENT)

    def write(self, key: str, data: bytes) -> None:
        self._request(lambda s3: s3.put_object(**self._at(key), Body=data))

    def create(self, key: str, data: bytes) -> bool:
        taken = ("PreconditionFailed", "412")
        return self._request(lambda s3: s3.put_object(**self._at(key), Body=data, IfNoneMatch="*"), taken) is not None

    def names(self, folder: str = "", after: str = "") -> list[str]:
        prefix = self._prefix(folder)
        pages = self._list(Prefix=prefix, Delimiter="/", **({"StartAfter": prefix + after} if after else {}))
        paths = [item["Key"] for page in pages for item in page.get("Contents", [])]
        paths += [item["Prefix"] for page in pages for item in page.get("CommonPrefixes", [])]
        return sorted(name for name in {path[len(prefix) :].rstrip("/") for path in paths} if name > after)

    def files(self, folder: str = "") -> dict[str, int]:
        prefix = self._prefix(folder)
        items = (item for page in self._list(Prefix=prefix) for item in page.get("Contents", []))
        return {item["Key"][len(prefix) :]: item["Size"] for item in items if not item["Key"].endswith("/")}

    def delete(self, folder: str) -> None:
        for page in self._list(Prefix=self._prefix(folder)):
            if keys := [{"Key": item["Key"]} for item in page.get("Contents", [])]:
                self._delete(keys)

    def upload(self, key: str, source: Source, size: int) -> HashingStream:
        def send(s3: S3Client) -> HashingStream:
            with source() as stream:
                hashed: Any = HashingStream(stream)
                if size <= _PART:
                    s3.put_object(**self._at(key), Body=hashed.read())
                else:
                    s3.upload_fileobj(hashed, **self._at(key), Config=_transfer(size))
            return hashed  # type: ignore[no-any-return]

        hashed = self._request(send)
        assert hashed is not None
        return hashed

    def download(self, key: str, target: Source) -> HashingStream | None:
        def fetch(s3: S3Client) -> HashingStream:
            reply: Any = s3.get_object(**self._at(key))
            with closing(reply["Body"]) as body, target() as stream:
                if reply["ContentLength"] <= _PART:
                    return copy_stream(body, stream)
                body.close()  # parts in parallel are faster
                hashed: Any = HashingStream(stream)
                s3.download_fileobj(**self._at(key), Fileobj=hashed, Config=_transfer(0))
            return hashed  # type: ignore[no-any-return]

        return self._request(fetch, unless=_ABSENT)

    def _at(self, key: str) -> Any:
        return {"Bucket": self._bucket, "Key": self._prefix("") + key}

    def _prefix(self, folder: str) -> str:
        return "".join(f"{part}/" for part in (self._root, folder) if part)

    def _list(self, **query: Any) -> list[Any]:
        def pages(s3: S3Client) -> list[Any]:
            return list(s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, **query))

        return self._request(pages) or []

    def _delete(self, keys: Any) -> None:
        reply = self._request(lambda s3: s3.delete_objects(Bucket=self._bucket, Delete={"Objects": keys}))
        if refusals := reply and reply.get("Errors"):
            raise StorageError(f"S3 would not delete {refusals[0]['Key']}: {refusals[0]['Code']}.")

    def _request(self, send: Callable[[S3Client], T], unless: tuple[str, ...] = ()) -> T | None:
        """Send, retrying through an outage. None if S3 answers with one of the error codes in `unless`."""

        def send_once() -> T | None:
            try:
                return send(self._client())
            except (boto.ClientError, boto.BotoCoreError, RetriesExceededError, HTTPError) as error:
                if _code(error) in unless:
                    return None
                raise self._explain(error) from error
            except OSError as error:
                raise StorageError(f"A local file for {self.uri} failed: {error}") from error

        return retry(send_once, _OutageError, self._outage_timeout, is_long=True)

    def _explain(self, error: Exception) -> XTrainError:
        if _is_transient(error):
            return _OutageError(f"S3 did not answer for {self.uri}: {error}")
        code = _code(error)
        if code == "NoSuchBucket":
            return InputError(f"The bucket {self._bucket!r} does not exist. Create it, or correct `storage`.")
        if code in ("NotImplemented", "501"):
            return InputError(f"The server of {self.uri} lacks conditional writes (If-None-Match). Upgrade it.")
        refused = code in ("AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "403")
        if refused or isinstance(error, (boto.NoCredentialsError, boto.PartialCredentialsError)):
            return InputError(
                f"No access to {self.uri}: {error}. Airflow uses `aws_conn_id`. The cluster uses its own identity, "
                "unless forward_credentials=True. Training needs to get, put, list and delete there."
                " Looking at a run needs to get and list."
            )
        return StorageError(f"S3 refused a request for {self.uri}: {error}")


def _code(error: Exception) -> str | None:
    return error.response.get("Error", {}).get("Code") if isinstance(error, boto.ClientError) else None


def _is_transient(error: Exception) -> bool:
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status in (408, 429, 500, 502, 503, 504) or _code(error) in _TRANSIENT_CODES
    return isinstance(error, _TRANSIENT_ERRORS) and "CERTIFICATE_VERIFY_FAILED" not in str(error)


def _transfer(size: int) -> TransferConfig:
    """Parts large enough to stay under S3's 10,000, and few enough in flight to bound memory."""
    config = TransferConfig(multipart_chunksize=max(_PART, size // 9_000), max_concurrency=4, io_chunksize=BLOCK)
    config.max_in_memory_upload_chunks = 4
    return config
