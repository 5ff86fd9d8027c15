"""What Airflow's database knows of a task instance."""

import json
from contextlib import suppress
from typing import Annotated

from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import Query
from sqlalchemy import select

from .locate import Identity, Task


def read_task(
    dag_id: str, run_id: str, task_id: str, map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1
) -> Task | None:
    """The session is closed on return, so that slow storage holds no connection to the database."""
    identity = Identity(dag_id, run_id, task_id, map_index)
    with create_session(scoped=False) as session:
        instance = session.execute(select(TaskInstance.state).filter_by(**vars(identity))).first()
        pointer = session.scalar(select(XComModel.value).filter_by(key="xtrain_run", **vars(identity)))
    if isinstance(pointer, str):  # Airflow's public API and some XCom back ends store JSON as text
        with suppress(ValueError):
            pointer = json.loads(pointer)
    return None if instance is None else Task(identity, instance.state, pointer)
