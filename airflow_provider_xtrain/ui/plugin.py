"""Registers the tabs and a listener. Every Airflow process imports this module, so it imports the rest only on use."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from airflow.listeners import hookimpl
from airflow.providers.common.compat.sdk import AirflowPlugin

_BACKGROUND = ThreadPoolExecutor(1, thread_name_prefix="xtrain-listener")  # so that slow storage delays no scheduler


class LazyApp:
    """An ASGI application that imports the real one at its first request."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from .app import app

        await app(scope, receive, send)


class ReleaseListener:
    """Lets a job stop when the API server or the scheduler ends its task, also if no try or trigger is watching."""

    @hookimpl
    def on_task_instance_failed(self, task_instance: Any) -> None:
        self._release_task(task_instance)

    @hookimpl
    def on_task_instance_success(self, task_instance: Any) -> None:
        self._release_task(task_instance)

    @hookimpl
    def on_dag_run_failed(self, dag_run: Any, msg: str) -> None:
        if msg != "task_failure":  # that is the scheduler's reason once every task has ended
            self._release(dag_run.dag_id, dag_run.run_id, None)

    @hookimpl
    def on_dag_run_success(self, dag_run: Any, msg: str) -> None:
        if msg != "success":
            self._release(dag_run.dag_id, dag_run.run_id, None)

    def _release_task(self, ti: Any) -> None:
        is_database_row = hasattr(ti, "__table__")  # otherwise this is the task's own process, which decides by itself
        if is_database_row and ti.state in ("failed", "success"):
            self._release(ti.dag_id, ti.run_id, (ti.task_id, ti.map_index))

    def _release(self, dag_id: str, run_id: str, task: tuple[str, int] | None) -> None:
        def release() -> None:
            from .releasing import release_jobs

            release_jobs(dag_id, run_id, task)

        _BACKGROUND.submit(release)


class TrainingTabPlugin(AirflowPlugin):
    name = "xtrain"
    listeners = [ReleaseListener()]  # noqa: RUF012
    fastapi_apps = [{"name": "xtrain", "app": LazyApp(), "url_prefix": "/xtrain"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Training",
            "destination": "task_instance",
            "url_route": "training",
            # Relative, so that it follows the <base> of an Airflow that is served under a path.
            "href": "xtrain/?dag_id={DAG_ID}&run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
        },
        {
            "name": "Training runs",
            "destination": "dag",
            "url_route": "training-runs",
            "href": "xtrain/runs.html?dag_id={DAG_ID}",
        },
    ]
