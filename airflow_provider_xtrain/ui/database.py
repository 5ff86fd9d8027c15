"""What Airflow's database knows of task instances."""

from typing import Annotated

from airflow.configuration import conf
from airflow.models.dag import DagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import Query
from sqlalchemy import and_, select

from .locate import Identity, Task

MAX_LISTED_RUNS = 1000
_POINTER = "xtrain_run"

# Each function closes its session before it returns, so that slow storage holds no connection to the database.


def read_task(
    dag_id: str, run_id: str, task_id: str, map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1
) -> Task | None:
    identity = Identity(dag_id, run_id, task_id, map_index)
    with create_session(scoped=False) as session:
        instance = session.execute(select(TaskInstance.state).filter_by(**vars(identity))).first()
        pointer = session.scalar(select(XComModel.value).filter_by(key=_POINTER, **vars(identity)))
    if instance is None:
        return None
    return Task(identity, instance.state, pointer, team_of(dag_id))


def read_trainings(dag_id: str) -> list[Task]:
    """The DAG's newest task instances that have published a run."""
    keys = ("dag_id", "run_id", "task_id", "map_index")
    is_same_task = and_(*(getattr(TaskInstance, key) == getattr(XComModel, key) for key in keys))
    query = (
        select(XComModel.run_id, XComModel.task_id, XComModel.map_index, XComModel.value, TaskInstance.state)
        .where(XComModel.key == _POINTER, XComModel.dag_id == dag_id)
        .join(TaskInstance, is_same_task)
        .order_by(XComModel.timestamp.desc())
        .limit(MAX_LISTED_RUNS)
    )
    with create_session(scoped=False) as session:
        rows = session.execute(query).all()
    team = team_of(dag_id)
    return [Task(Identity(dag_id, row.run_id, row.task_id, row.map_index), row.state, row.value, team) for row in rows]


def trainings_of(dag_id: str, run_id: str) -> list[Identity]:
    """The task instances of a DAG run that have published a run."""
    query = select(XComModel.task_id, XComModel.map_index).filter_by(key=_POINTER, dag_id=dag_id, run_id=run_id)
    with create_session(scoped=False) as session:
        return [Identity(dag_id, run_id, *row) for row in session.execute(query)]


def team_of(dag_id: str) -> str | None:
    if not conf.getboolean("core", "multi_team", fallback=False):
        return None
    with create_session(scoped=False) as session:
        team: str | None = DagModel.get_team_name(dag_id, session=session)
    return team
