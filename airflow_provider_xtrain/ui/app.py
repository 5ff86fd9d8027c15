"""The tab's page, which holds no data, and the endpoint from which it gets some."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from ..run.errors import XTrainError
from .database import read_task
from .locate import Task
from .viewer import Viewer

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}

PERMISSIONS = [
    requires_access_dag("GET", DagAccessEntity.TASK_INSTANCE),
    requires_access_dag("GET", DagAccessEntity.TASK_LOGS),  # the tab shows tracebacks
]

app = FastAPI(openapi_url=None)
_viewer = Viewer()


@app.middleware("http")
async def add_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


@app.get("/api/dags/{dag_id}/training", dependencies=[Depends(permission) for permission in PERMISSIONS])
def training(
    task: Annotated[Task | None, Depends(read_task)],
    trial: Annotated[list[str] | None, Query()] = None,
    stage: int | None = None,
) -> Response:
    if task is None:
        raise HTTPException(404, "Airflow has no such task instance.")
    try:
        return JSONResponse(_viewer.view(task, trial, stage))
    except XTrainError as error:
        raise HTTPException(503, str(error)) from None


app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
