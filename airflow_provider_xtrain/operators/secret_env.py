"""Reads the values of `secret_env` from Airflow's connections and Variables."""

import json
from collections.abc import Mapping

from airflow.providers.common.compat.sdk import AirflowNotFoundException
from airflow.sdk import BaseHook, Variable
from airflow.sdk.log import mask_secret

from ..run.errors import InputError, XTrainError, suggest
from ..run.values import Json

_FIELDS = ("password", "login", "host", "port", "schema")


def read_secrets(secret_env: Mapping[str, Json]) -> dict[str, str]:
    values = {}
    for name, source in secret_env.items():
        value = Variable.get(source["variable"], None) if "variable" in source else _from_connection(name, source)
        if value is None:
            raise _not_found(name, "Variable")
        if value == "":
            raise InputError(f"The secret for {name} in secret_env is empty.")
        values[name] = value if isinstance(value, str) else json.dumps(value)
        mask_secret(values[name])
    return values


def _from_connection(name: str, source: Json) -> object:
    try:
        connection = BaseHook.get_connection(source["conn_id"])
    except AirflowNotFoundException:
        raise _not_found(name, "connection") from None
    fields = {field: getattr(connection, field) for field in _FIELDS} | {"extra": connection.extra}
    fields |= {f"extra.{key}": value for key, value in connection.extra_dejson.items()}
    filled = {field: value for field, value in fields.items() if value not in (None, "")}
    field = source.get("field", "password")
    if field not in filled:
        raise InputError(
            f"secret_env[{name!r}]: the connection {source['conn_id']!r} has no {field!r}. Fill that in, or name "
            f"another with {{'conn_id': ..., 'field': ...}}. {suggest(field, filled)}"
        )
    return filled[field]


def _not_found(name: str, kind: str) -> XTrainError:
    """An error that allows a retry: to a task, a secrets back end that is down looks like one without the secret."""
    return XTrainError(
        f"The {kind} that secret_env[{name!r}] names was not found. Define it, or check the secrets back end. "
        f"secret_env takes the {kind}'s name, and never the secret itself."
    )
