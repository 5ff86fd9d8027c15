"""Asking Airflow for the state of a task instance or a DAG run, from a task or from a trigger's thread."""

import logging

from .run.logs import ignoring

log = logging.getLogger(__name__)


def task_state(dag_id: str, run_id: str, task_id: str, map_index: int, if_unknown: str | None = None) -> str | None:
    """The task instance's state: None if Airflow does not answer, and `if_unknown` if it does not know the instance."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    with ignoring(Exception):
        states = RuntimeTaskInstance.get_task_states(dag_id, map_index, task_ids=[task_id], run_ids=[run_id])
        return next((state or "none" for state in states.get(run_id, {}).values()), if_unknown)
    return None


def may_be_active(dag_id: str, run_id: str) -> bool:
    """Whether the DAG run is queued or running. True as well if Airflow does not answer."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    try:
        return RuntimeTaskInstance.get_dr_count(dag_id, run_ids=[run_id], states=["queued", "running"]) > 0
    except Exception as error:
        log.warning("Airflow did not say whether the DAG run %s has ended: %s", run_id, error)
        return True
