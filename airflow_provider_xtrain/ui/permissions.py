"""Who may use the endpoints. Airflow leaves a plugin's endpoints open to anyone unless they depend on these."""

from typing import Literal
from urllib.parse import urlsplit

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.configuration import conf
from fastapi import HTTPException, Request

from .database import team_of

may_read_tasks = requires_access_dag("GET", DagAccessEntity.TASK_INSTANCE)
may_read_logs = requires_access_dag("GET", DagAccessEntity.TASK_LOGS)
may_edit_tasks = requires_access_dag("PUT", DagAccessEntity.TASK_INSTANCE)


class Rights:
    """Answers what the request's user may do, for the parts of a page that depend on it."""

    def __init__(self, user: GetUserDep) -> None:
        self._user = user

    def may_edit(self, dag_id: str) -> bool:
        return self._is_authorized("PUT", DagAccessEntity.TASK_INSTANCE, dag_id)

    def may_read(self, dag_id: str) -> bool:
        entities = DagAccessEntity.TASK_INSTANCE, DagAccessEntity.TASK_LOGS
        return all(self._is_authorized("GET", entity, dag_id) for entity in entities)

    def _is_authorized(self, method: Literal["GET", "PUT"], entity: DagAccessEntity, dag_id: str) -> bool:
        details = DagDetails(id=dag_id, team_name=team_of(dag_id))
        manager = get_auth_manager()
        return manager.is_authorized_dag(method=method, access_entity=entity, details=details, user=self._user)


def comes_from_airflow(request: Request) -> None:
    """Refuse a POST that another site's page makes a browser send with the user's cookie.

    Browsers say where a request comes from in `Sec-Fetch-Site`, or on plain HTTP only in `Origin`. A request with
    neither is not a browser's.
    """
    site = request.headers.get("sec-fetch-site")
    origin = request.headers.get("origin")
    if site is not None:
        is_own = site == "same-origin"
    elif origin is not None:
        own_hosts = {request.headers.get("host"), urlsplit(conf.get("api", "base_url", fallback="")).netloc} - {""}
        is_own = urlsplit(origin).netloc in own_hosts
    else:
        is_own = True
    if not is_own:
        raise HTTPException(403, "This request came from another site.")
