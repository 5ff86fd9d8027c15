"""Turns an Airflow AWS connection into an S3 client, and into the S3 settings that a job is given."""

import logging
import threading
import time
from typing import Any

from airflow.providers.common.compat.sdk import AirflowNotFoundException
from airflow.sdk import BaseHook
from airflow.sdk.log import mask_secret

from .launch.s3_settings import S3Settings
from .run.errors import ConnectionNotFoundError, InputError
from .run.store import Access
from .run.store.s3_client import CLIENT_CONFIG, S3Options

log = logging.getLogger(__name__)

_CONNECTION_LIFE = 600.0
_CONFIG_FOR_JOBS = ("s3", "signature_version", "request_checksum_calculation", "response_checksum_validation")
_ENCRYPTION = ("ServerSideEncryption", "SSEKMSKeyId", "SSEKMSEncryptionContext", "BucketKeyEnabled")

_known: dict[tuple[str, str | None], S3Settings] = {}
_read_at: dict[tuple[str, str | None], float] = {}
_known_lock = threading.Lock()


def s3_access(conn_id: str | None, outage_timeout: float, team: str | None = None) -> Access:
    """Access to S3 through a connection. Only outside a task or a trigger does Airflow need to be told the `team`."""
    if not conn_id:
        return Access(outage_timeout=outage_timeout)

    return Access(lambda: s3_settings(conn_id, team).client, outage_timeout, lambda: _expire(conn_id, team))


def _expire(conn_id: str, team: str | None) -> None:
    """Have the next `s3_settings` read the connection again."""
    with _known_lock:
        _read_at.pop((conn_id, team), None)


def s3_settings(conn_id: str | None, team: str | None = None) -> S3Settings:
    """A connection's settings. The process shares them, and reads them again now and then, as keys may be rotated."""
    if not conn_id:
        return S3Settings.from_environment()
    with _known_lock:
        settings = _known.get((conn_id, team))
        read_at = _read_at.get((conn_id, team))
        if settings is None or read_at is None or time.monotonic() - read_at > _CONNECTION_LIFE:
            try:
                settings = _read_connection(conn_id, team)
            except Exception as error:
                if settings is None:
                    raise
                # The secrets back end may just be down. The error's text could quote the connection.
                log.debug("The connection %r keeps its old settings after a %s.", conn_id, type(error).__name__)
            _known[conn_id, team] = settings
            _read_at[conn_id, team] = time.monotonic()
        return settings


def storage_variables(conn_id: str | None, forward_credentials: bool) -> dict[str, str]:
    settings = s3_settings(conn_id)
    keys = settings.keys() if forward_credentials else {}
    for secret in keys.values():
        mask_secret(secret)
    return {**settings.endpoint_variables(), **keys}


def _read_connection(conn_id: str, team: str | None) -> S3Settings:
    try:
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
    except ImportError:
        raise InputError("aws_conn_id needs Airflow's Amazon provider: install the extra [amazon].") from None
    connection = _look_up(conn_id, team)

    class Hook(AwsBaseHook):
        @classmethod
        def get_connection(cls, conn_id: str) -> Any:  # if its own look-up failed, it would take other credentials
            return connection

    hook: Any = Hook(aws_conn_id=conn_id, client_type="s3")
    given = connection.extra_dejson.get("config_kwargs") or {}
    service = hook.conn_config.get_service_config("s3")
    options = S3Options(
        hook.verify,
        {name: value for name, value in given.items() if name in _CONFIG_FOR_JOBS and value != "unsigned"},
        {name: value for name, value in (service | service.get("extra_args", {})).items() if name in _ENCRYPTION},
    )
    session = hook.get_session()
    endpoint = hook.conn_config.get_service_endpoint_url("s3")
    client = session.client("s3", endpoint_url=endpoint, verify=hook.verify, config=CLIENT_CONFIG.merge(hook.config))
    return S3Settings(session, options.apply_to(client), options)


def _look_up(conn_id: str, team: str | None) -> Any:
    try:
        if team is None:
            return BaseHook.get_connection(conn_id)
        from airflow.models import Connection

        return Connection.get_connection_from_secrets(conn_id, team_name=team)
    except AirflowNotFoundException:
        raise ConnectionNotFoundError(conn_id, "Add it, or set aws_conn_id=None.") from None
