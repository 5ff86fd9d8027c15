"""Asking Airflow for a task instance's state, from a task or from a trigger's thread."""

from contextlib import suppress


def task_state(dag_id: str, run_id: str, task_id: str, map_index: int, if_unknown: str | None = None) -> str | None:
    """None if Airflow does not answer, and `if_unknown` if it does not know the task instance."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    with suppress(Exception):
        states = RuntimeTaskInstance.get_task_states(dag_id, map_index, task_ids=[task_id], run_ids=[run_id])
        return next((state or "none" for state in states.get(run_id, {}).values()), if_unknown)
    return None
