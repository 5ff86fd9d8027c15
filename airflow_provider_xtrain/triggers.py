"""Waiting in the triggerer. Everything that can block runs on threads, never on its event loop."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from .run.errors import StorageError, XTrainError
from .run.values import Json, build

if TYPE_CHECKING:
    from .launch.watcher import Watcher

T = TypeVar("T")

# Our own, so that a slow cluster cannot starve other providers' triggers of the loop's threads.
_THREAD_COUNT = 8  # more only contend for the interpreter, with each other and with the loop
_THREADS = ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="xtrain")
_TURNS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
_RELEASE_PATIENCE = 20.0  # Airflow gives `on_kill` 30 s
_AIRFLOW_CALLS_ON_KILL = hasattr(BaseTrigger, "on_kill")  # from 3.3


async def in_thread(work: Callable[[], T]) -> T:
    """Through asgiref, which tells Airflow whose log a line belongs in, and lets the thread ask it for things."""
    # The queue is the loop's, not the pool's: handing hundreds of calls to busy threads in one turn would hold it up.
    async with _TURNS.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_THREAD_COUNT)):
        return await sync_to_async(work, thread_sensitive=False, executor=_THREADS)()


def task_state(dag_id: str, run_id: str, task_id: str, map_index: int) -> str | None:
    """From a task or a trigger's thread. None if Airflow does not know the task, or does not answer."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    with suppress(Exception):
        states = RuntimeTaskInstance.get_task_states(dag_id, map_index, task_ids=[task_id], run_ids=[run_id])
        return next(iter(states[run_id].values())) or "none"
    return None


async def _despite_outage(work: Callable[[], T], patience: float) -> T:
    give_up, pause = time.monotonic() + patience, 0.1
    while True:
        try:
            return await in_thread(work)
        except StorageError:
            if time.monotonic() >= give_up:
                raise
        await asyncio.sleep(pause)
        pause = min(pause * 2, 5)


class XTrainTrigger(BaseTrigger):
    """Watches an attempt, and wakes the task when it ends. The task reads the outcome from the journal.

    The event hands the trigger's arguments back, because `dag.test()` drops those given to `defer`.
    """

    def __init__(self, watch: Json, cluster: Json, aws_conn_id: str | None, **for_the_task: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kwargs: Json = {"watch": watch, "cluster": cluster, "aws_conn_id": aws_conn_id, **for_the_task}
        self._watcher: Watcher | None = None
        self._lock = threading.Lock()

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", self._kwargs

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            watcher = await _despite_outage(self._open, self._kwargs["watch"]["patience"])
            while not await in_thread(watcher.poll):
                await asyncio.sleep(watcher.pause)
        except asyncio.CancelledError:
            if not _AIRFLOW_CALLS_ON_KILL and await in_thread(self._task_has_moved_on):
                await self.on_kill()
            raise
        except XTrainError as error:
            yield TriggerEvent({"handover": self._kwargs, "trouble": str(error), "watched": self._watcher is not None})
        else:
            yield TriggerEvent({"handover": self._kwargs})

    async def on_kill(self) -> None:
        """Only lets go. Airflow also calls this late, or after a failover, so the job decides whether to stop."""
        await _despite_outage(lambda: self._open().mark.release(), _RELEASE_PATIENCE)

    def _task_has_moved_on(self) -> bool:
        """As against a triggerer that is shutting down, or has lost the trigger to another."""
        ti: Any = self.task_instance
        return bool(ti) and task_state(ti.dag_id, ti.run_id, ti.task_id, ti.map_index) not in ("deferred", None)

    def _open(self) -> Watcher:
        from .hooks import ClusterRef, access
        from .launch.watcher import Watch, Watcher
        from .run.folder import Run

        with self._lock:
            if self._watcher is None:
                watch = build(Watch, self._kwargs["watch"])
                # No patience here: the watcher waits out an outage between polls, without holding a thread.
                run = Run(watch.run_uri, access(self._kwargs["aws_conn_id"], patience=0))
                cluster = build(ClusterRef, self._kwargs["cluster"]).open()
                self._watcher = Watcher(watch, run, cluster, lambda line: self.log.info("%s", line))
            return self._watcher
