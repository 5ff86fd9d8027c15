"""Making boto3's S3 client with the same options on Airflow's side and on the cluster."""

from __future__ import annotations

import io
import json
import os
import tempfile
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config

from ..values import Json, build
from .parts import CONNECTIONS

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

OPTIONS_VARIABLE = "XTRAIN_S3_OPTIONS"
"""Gives a job the `S3Options` of the task's AWS connection, as JSON."""

_SMALL_BODY = 1 << 20

CLIENT_CONFIG = Config(
    connect_timeout=10,
    read_timeout=60,
    max_pool_connections=CONNECTIONS + 16,
    retries={"mode": "standard", "total_max_attempts": 2},
)


@dataclass(frozen=True)
class S3Options:
    verify: bool | str | None = None
    """The value for boto3's `verify`, or the text of a CA bundle, since a node may not have the file."""

    config: Json = field(default_factory=dict)
    """Arguments for botocore's `Config`."""

    encryption: Json = field(default_factory=dict)
    """Arguments for every request that creates an object, such as `ServerSideEncryption`."""

    def apply_to(self, client: S3Client) -> S3Client:
        client.meta.events.register("before-sign.s3.PutObject", _send_small_body_at_once)
        if self.encryption:
            for operation in ("PutObject", "CopyObject", "CreateMultipartUpload"):
                event = f"provide-client-params.s3.{operation}"
                client.meta.events.register(event, lambda params, **_: params.update(self.encryption))
        return client


def _send_small_body_at_once(request: Any, **_: Any) -> None:
    """Keep boto3 from asking the server before it sends a small body, which would double the upload's time."""
    if "X-Amz-Decoded-Content-Length" in request.headers:  # over HTTPS, boto3 wraps the body to append its checksum
        size = int(request.headers["X-Amz-Decoded-Content-Length"])
    elif isinstance(request.data, io.BytesIO):
        size = len(request.data.getvalue())
    else:
        return
    if size <= _SMALL_BODY:
        del request.headers["Expect"]


@cache
def default_client() -> S3Client:
    """A client with boto3's own chain of credentials. `cache_clear` makes the next call look for them again."""
    options = build(S3Options, json.loads(os.environ.get(OPTIONS_VARIABLE) or "{}"))
    verify = options.verify
    if isinstance(verify, str) and "-----BEGIN" in verify:
        verify = _as_file(verify)
    config = CLIENT_CONFIG.merge(Config(**options.config))
    client = boto3.Session().client("s3", verify=verify, config=config)
    return options.apply_to(client)


@cache
def _as_file(text: str) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="xtrain-ca-", suffix=".pem", delete=False) as file:
        file.write(text)
    return file.name
