"""From a task instance to its run. Anyone who may write an XCom can forge the pointer, so it is checked."""

import json
import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from .. import hooks
from ..run.arguments.location import clean_uri, task_uri
from ..run.errors import InputError, XTrainError
from ..run.journal.folder import Run
from ..run.logs import ignoring

OUTAGE_TIMEOUT = 0.0
"""The page asks again in a moment, and a request that waits holds one of the API server's threads."""


@dataclass(frozen=True)
class Identity:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1


@dataclass(frozen=True)
class Task:
    identity: Identity
    state: str | None
    pointer: Any
    """The XCom `xtrain_run` as the database has it. Each new try and each clear deletes it."""

    team: str | None = None
    """The team that owns the DAG, whose connections the task used."""


@dataclass(frozen=True)
class RunLocation:
    run_uri: str
    aws_conn_id: str | None = None
    team: str | None = None

    def open(self, outage_timeout: float = OUTAGE_TIMEOUT) -> Run:
        return Run(self.run_uri, hooks.access(self.aws_conn_id, outage_timeout, self.team))


def pointed_at(task: Task) -> RunLocation | None:
    """The location that the task published, if it is a generation in this task instance's own folder."""
    pointer = decoded(task.pointer)
    if not isinstance(pointer, dict):
        return None
    uri = pointer.get("run_uri")
    conn_id = pointer.get("aws_conn_id")
    if not isinstance(uri, str) or not isinstance(conn_id, str | None):
        return None
    own_folder = re.escape(task_uri("", **vars(task.identity)))
    if not re.fullmatch(rf"[^\0]+{own_folder}/gen-[0-9]+", uri):
        return None
    if ".." in uri.split("/") or clean_uri(uri, "The run's URI") != uri:
        return None
    if not uri.startswith(("/", "s3://")) and not uri.startswith(f"{_default_storage()}/"):
        # An fsspec URL can name any host and any protocol, which an XCom must not choose for the API server.
        raise InputError(
            "This tab reads S3, folders, and whatever `storage` in the [xtrain] section of Airflow's configuration "
            "names. This run is elsewhere: set that option to its storage, or use `xtrain show`."
        )
    return RunLocation(uri, conn_id, task.team)


def decoded(pointer: Any) -> Any:
    """An XCom's value. Text is JSON that Airflow's public API stored, or an XCom back end's reference to the value."""
    if not isinstance(pointer, str):
        return pointer
    with ignoring(ValueError):
        pointer = json.loads(pointer)
    if not isinstance(pointer, str):
        return pointer
    from airflow.sdk.execution_time.xcom import XCom

    with ignoring(Exception):  # a back end may raise anything
        return XCom.deserialize_value(SimpleNamespace(value=pointer))
    return None


def in_default_storage(identity: Identity) -> RunLocation | None:
    """Where the run would be, for a task without the XCom. Most such tasks do not train, so errors are ignored."""
    with ignoring(XTrainError):
        folder = task_uri(_default_storage(), **vars(identity))
        run = Run.newest(folder, hooks.access(None, OUTAGE_TIMEOUT))
        return RunLocation(run.uri)
    return None


def _default_storage() -> str:
    return hooks.choose_storage(None, embedded=True)
