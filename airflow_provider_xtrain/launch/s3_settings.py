"""S3's endpoint, region and keys, as environment variables for a job."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import boto3

from ..run.errors import InputError
from ..run.store.s3 import default_client

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


@dataclass(frozen=True)
class S3Settings:
    session: boto3.Session
    client: S3Client

    @staticmethod
    @cache
    def from_environment() -> S3Settings:
        return S3Settings(boto3.Session(), default_client())

    def endpoint_variables(self) -> dict[str, str]:
        """The endpoint and the region, as variables that boto3 and pyarrow both read."""
        variables = {}
        endpoint = self.client.meta.endpoint_url
        host = urlsplit(endpoint).hostname or ""
        if not (host.startswith("s3") and ".amazonaws.com" in host):
            variables["AWS_ENDPOINT_URL_S3"] = endpoint
        if region := self.session.region_name:
            variables |= {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}
        return variables

    def keys(self) -> dict[str, str]:
        if (credentials := self.session.get_credentials()) is None:
            raise InputError("forward_credentials=True, but there are no AWS credentials to forward. Set aws_conn_id.")
        keys = credentials.get_frozen_credentials()
        if "${" in (keys.secret_key or ""):
            raise InputError("Ray cannot pass on a secret key that holds '${'. Give the cluster its own identity.")
        return {
            "AWS_ACCESS_KEY_ID": keys.access_key or "",
            "AWS_SECRET_ACCESS_KEY": keys.secret_key or "",
            "AWS_SESSION_TOKEN": keys.token or "",
        }
