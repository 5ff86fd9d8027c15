"""The pages, which hold no data, and the endpoints that they call. A request names a task instance, never a URI."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from airflow.api_fastapi.logging.decorators import action_logging
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles

from ..lifecycle.reopening import undo_rewind
from ..run.errors import InputError, XTrainError
from ..run.journal.folder import Run
from . import actions
from .archive import Archive
from .database import MAX_LISTED_RUNS, read_task, read_trainings
from .locate import Task
from .permissions import Rights, comes_from_airflow, may_edit_tasks, may_read_logs, may_read_tasks
from .run_list import RunList
from .viewer import Viewer

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}
_TRAINING = "/api/dags/{dag_id}/training"
_READING = [Depends(may_read_tasks), Depends(may_read_logs)]  # the tab shows tracebacks
_ACTION_OUTAGE_TIMEOUT = 10.0

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

app = FastAPI(openapi_url=None)
_viewer = Viewer()
_run_list = RunList()


@app.middleware("http")
async def add_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


@app.exception_handler(XTrainError)
def explain(request: Request, error: XTrainError) -> Response:
    status = 409 if isinstance(error, InputError) else 503
    return JSONResponse({"detail": str(error)}, status)


def _existing_task(task: Annotated[Task | None, Depends(read_task)]) -> Task:
    if task is None:
        raise HTTPException(404, "Airflow has no such task instance.")
    return task


NamedTask = Annotated[Task, Depends(_existing_task)]
UsersRights = Annotated[Rights, Depends(Rights)]


def _run_of(task: NamedTask) -> Run:
    location = _viewer.locate(task)
    run = location.open(_ACTION_OUTAGE_TIMEOUT) if location else None
    if run is None or not run.exists():
        raise HTTPException(404, "This task has no training.")
    return run


TasksRun = Annotated[Run, Depends(_run_of)]


@app.get(_TRAINING, dependencies=_READING)
def training(
    task: NamedTask, rights: UsersRights, trial: Annotated[list[str] | None, Query()] = None, stage: int | None = None
) -> Response:
    run = _viewer.view(task, trial, stage)
    return JSONResponse({"task_state": task.state, "may_edit": rights.may_edit(task.identity.dag_id), "run": run})


@app.get(f"{_TRAINING}/source", dependencies=_READING)
def source(task: NamedTask, rights: UsersRights) -> Response:
    return JSONResponse({"source": _viewer.source(task, rights.may_read)})


@app.get("/api/dags/{dag_id}/trainings", dependencies=_READING)
def trainings(tasks: Annotated[list[Task], Depends(read_trainings)]) -> Response:
    return JSONResponse({**_run_list.view(tasks), "has_older": len(tasks) >= MAX_LISTED_RUNS})


def _action(name: str, permission: Callable[..., None] = may_edit_tasks) -> Callable[[Endpoint], Endpoint]:
    """Declare an endpoint that acts. Airflow's audit log gets each permitted request, with its query."""
    guards = [comes_from_airflow, permission, action_logging(f"xtrain_{name}")]
    return app.post(f"{_TRAINING}/{name}", dependencies=[Depends(guard) for guard in guards])


@_action("stop")
def stop(run: TasksRun) -> None:
    actions.stop(run)


@_action("finish")
def finish(run: TasksRun) -> None:
    actions.finish(run)


@_action("rewind")
def rewind(run: TasksRun, checkpoint: str, stage: int | None = None) -> None:
    actions.rewind(run, checkpoint, stage)


@_action("undo_rewind")
def undo(run: TasksRun, stage: int | None = None) -> None:
    undo_rewind(run, stage)


@_action("protect")
def protect(run: TasksRun, checkpoint: str) -> None:
    actions.protect(run, checkpoint)


@_action("unprotect")
def unprotect(run: TasksRun, checkpoint: str) -> None:
    actions.unprotect(run, checkpoint)


@_action("download", may_read_tasks)
def download(run: TasksRun, checkpoint: str) -> Response:
    archive = Archive(run, actions.find_checkpoint(run, checkpoint))
    headers = {
        "Content-Disposition": f'attachment; filename="{quote(archive.name)}.tar"',
        "Content-Length": str(archive.size),
        "Content-Encoding": "identity",  # or Airflow would spend a core on compressing weights
    }
    return StreamingResponse(archive, headers=headers, media_type="application/x-tar")


app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
