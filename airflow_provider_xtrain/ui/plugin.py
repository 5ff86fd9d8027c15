"""Registers the tab. Every Airflow process imports this module, and only the API server needs the rest."""

from typing import Any

from airflow.providers.common.compat.sdk import AirflowPlugin


class LazyApp:
    """An ASGI application that imports the real one at its first request."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from .app import app

        await app(scope, receive, send)


class TrainingTabPlugin(AirflowPlugin):
    name = "xtrain"
    fastapi_apps = [{"name": "xtrain", "app": LazyApp(), "url_prefix": "/xtrain"}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Training",
            "destination": "task_instance",
            "url_route": "training",
            # Relative, so that it follows the <base> of an Airflow that is served under a path.
            "href": "xtrain/?dag_id={DAG_ID}&run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
        }
    ]
