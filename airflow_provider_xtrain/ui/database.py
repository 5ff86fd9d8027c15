"""What Airflow's database knows of a task instance."""

import json
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Any

from airflow.configuration import conf
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import Query
from sqlalchemy import select

from ..run.logs import ignoring
from .locate import Identity, Task

EARLIER_RUNS = 3


def read_task(
    dag_id: str, run_id: str, task_id: str, map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1
) -> Task | None:
    """The session is closed on return, so that slow storage holds no connection to the database."""
    identity = Identity(dag_id, run_id, task_id, map_index)
    with create_session(scoped=False) as session:
        instance = session.execute(select(TaskInstance.state).filter_by(**vars(identity))).first()
        pointer = session.scalar(select(XComModel.value).filter_by(key="xtrain_run", **vars(identity)))
        has_teams = pointer is not None and conf.getboolean("core", "multi_team", fallback=False)
        team = DagModel.get_team_name(dag_id, session=session) if has_teams else None
        rows = session.execute(_earlier_pointers(identity)).all()
    earlier = [Task(replace(identity, run_id=one), None, _decoded(value), team) for one, value in rows]
    return None if instance is None else Task(identity, instance.state, _decoded(pointer), team, earlier)


def _earlier_pointers(identity: Identity) -> Any:
    own = select(DagRun.run_after).filter_by(dag_id=identity.dag_id, run_id=identity.run_id).scalar_subquery()
    return (
        select(XComModel.run_id, XComModel.value)
        .filter_by(key="xtrain_run", dag_id=identity.dag_id, task_id=identity.task_id, map_index=identity.map_index)
        .join(DagRun, DagRun.id == XComModel.dag_run_id)
        .where(DagRun.run_after < own.correlate(None))
        .order_by(DagRun.run_after.desc())
        .limit(EARLIER_RUNS)
    )


def trainings_of(dag_id: str, run_id: str) -> list[Identity]:
    """The task instances of a DAG run that have published a run."""
    query = select(XComModel.task_id, XComModel.map_index).filter_by(key="xtrain_run", dag_id=dag_id, run_id=run_id)
    with create_session(scoped=False) as session:
        return [Identity(dag_id, run_id, *row) for row in session.execute(query)]


def _decoded(pointer: Any) -> Any:
    """Text is JSON that Airflow's public API stored, or an XCom back end's reference to where it put the value."""
    if isinstance(pointer, str):
        with ignoring(ValueError):
            pointer = json.loads(pointer)
    if isinstance(pointer, str):
        from airflow.sdk.execution_time.xcom import XCom

        with ignoring(Exception):
            return XCom.deserialize_value(SimpleNamespace(value=pointer))
    return pointer
