"""S3's endpoint, region and keys, as environment variables for a job."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import boto3

from ..run.errors import CredentialsError, InputError
from ..run.store.s3_client import OPTIONS_VARIABLE, S3Options, default_client

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = logging.getLogger(__name__)
_MAX_BUNDLE_BYTES = 30_000


@dataclass(frozen=True)
class S3Settings:
    session: boto3.Session
    client: S3Client
    options: S3Options = field(default_factory=S3Options)

    @staticmethod
    def from_environment() -> S3Settings:
        return S3Settings(boto3.Session(), default_client())

    def endpoint_variables(self) -> dict[str, str]:
        """The endpoint and the region, which boto3 and pyarrow both read, and our own options."""
        variables = {}
        endpoint = self.client.meta.endpoint_url
        host = urlsplit(endpoint).hostname or ""
        if not (host.startswith("s3") and ".amazonaws.com" in host):
            variables["AWS_ENDPOINT_URL_S3"] = endpoint
        region = self.session.region_name
        if region:
            variables |= {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}
        if self.options != S3Options():
            variables[OPTIONS_VARIABLE] = json.dumps({**vars(self.options), "verify": _portable(self.options.verify)})
        return variables

    def keys(self) -> dict[str, str]:
        credentials = self.session.get_credentials()
        if credentials is None:
            raise CredentialsError(
                "forward_credentials=True, but there are no AWS credentials to forward. Set aws_conn_id."
            )
        keys = credentials.get_frozen_credentials()
        if "${" in (keys.secret_key or ""):
            raise InputError("Ray cannot pass on a secret key that holds '${'. Give the cluster its own identity.")
        if keys.token:
            log.warning(
                "The forwarded AWS keys are temporary, and a job cannot renew them. When they expire the attempt "
                "fails, and a retry resumes with new ones. For long trainings, give the cluster its own identity."
            )
        return {
            "AWS_ACCESS_KEY_ID": keys.access_key or "",
            "AWS_SECRET_ACCESS_KEY": keys.secret_key or "",
            "AWS_SESSION_TOKEN": keys.token or "",
        }


def _portable(verify: bool | str | None) -> bool | str | None:
    """A CA bundle is sent as text. One that is too large for a variable must be at the same path on the nodes."""
    if isinstance(verify, str) and os.path.isfile(verify) and os.path.getsize(verify) <= _MAX_BUNDLE_BYTES:
        return Path(verify).read_text()
    return verify
