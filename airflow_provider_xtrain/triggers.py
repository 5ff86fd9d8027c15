"""Waiting in the triggerer. Everything that can block runs on threads, never on its event loop."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from .run.errors import StorageError, XTrainError
from .run.logs import ignoring
from .run.retry import retry_async
from .run.values import Json
from .task_states import task_state

if TYPE_CHECKING:
    from .launch.watcher import Watcher

T = TypeVar("T")

# A pool of our own, so that a slow cluster cannot use up the threads that other providers' triggers need.
_THREAD_COUNT = 8  # more threads only compete with the event loop for the GIL
_THREADS = ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="xtrain")
_SEMAPHORES: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
_ON_KILL_THREADS = ThreadPoolExecutor(4, thread_name_prefix="xtrain-on-kill")  # so that it waits behind no poll
_RELEASE_TIMEOUT = 20.0
_FOLLOW_TIMEOUT = 60.0  # a released job has 20 s until it stops, and most last saves are short
_SHORTEST_DEFERRAL = 10.0

_AIRFLOW_CALLS_ON_KILL = hasattr(BaseTrigger, "on_kill")  # from 3.3


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` on a thread. With asgiref, the thread logs to the right task and can call Airflow's API."""
    # Calls wait on a semaphore, because submitting hundreds to a busy pool at once would block the event loop.
    semaphore = _SEMAPHORES.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_THREAD_COUNT))
    async with semaphore:
        return await sync_to_async(work, thread_sensitive=False, executor=_THREADS)()


async def wait_for_the_scheduler(trigger: BaseTrigger, began: float) -> None:
    """Call this before firing, so that the scheduler first learns that the process which deferred has exited.

    If it learns that only after it has queued the task again, it fails the task.
    """
    if trigger.task_instance:  # under dag.test() there is none, and no scheduler
        await asyncio.sleep(began + _SHORTEST_DEFERRAL - time.monotonic())


class XTrainTrigger(BaseTrigger):
    """Watches an attempt, and wakes the task when it ends. The task reads the outcome from the journal.

    The event hands the trigger's arguments back, because `dag.test()` drops those given to `defer`. Airflow stores
    this class's path, its arguments and the event, so they may not change between releases.
    """

    def __init__(self, watch: Json, cluster: Json, aws_conn_id: str | None, **for_the_operator: Any) -> None:
        """The operator also needs `first_mark`, the number of its try's first lease, and `job_page`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._kwargs: Json = {"watch": watch, "cluster": cluster, "aws_conn_id": aws_conn_id, **for_the_operator}
        self._watcher: Watcher | None = None
        self._following: asyncio.Future[None] | None = None
        self._lock = threading.Lock()

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", self._kwargs

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = time.monotonic()
        event: Json = {"handover": self._kwargs}
        try:
            watcher = await retry_async(partial(in_thread, self._open), StorageError, self._kwargs["watch"]["patience"])
            while not await in_thread(watcher.poll):
                await asyncio.sleep(watcher.pause)
        except asyncio.CancelledError:
            if not _AIRFLOW_CALLS_ON_KILL and await in_thread(self._task_is_no_longer_deferred):
                await self.on_kill()
            raise
        except XTrainError as error:
            event |= {"trouble": str(error), "watched": self._watcher is not None}
        await wait_for_the_scheduler(self, began)
        yield TriggerEvent(event)

    async def on_kill(self) -> None:
        """Release the lease, and leave it to the job to stop. Airflow also calls this late, or after a failover."""
        release = sync_to_async(lambda: self._open().release(), thread_sensitive=False, executor=_ON_KILL_THREADS)
        released = asyncio.ensure_future(retry_async(release, StorageError, _RELEASE_TIMEOUT))
        self._following = asyncio.ensure_future(self._show_last_lines(released))
        await asyncio.shield(released)

    async def cleanup(self) -> None:
        """Keeps the task's log open for the job's last lines. Airflow cancels a killed trigger again every second."""
        while self._following and not self._following.done():
            with ignoring(asyncio.CancelledError):
                await asyncio.wait([self._following])

    async def _show_last_lines(self, released: Awaitable[None]) -> None:
        give_up = time.monotonic() + _FOLLOW_TIMEOUT
        with ignoring(XTrainError):
            await released
            while time.monotonic() < give_up and not await in_thread(self._open().follow_released_job):
                await asyncio.sleep(1)

    def _task_is_no_longer_deferred(self) -> bool:
        """Whether the task has moved on. It has not if the triggerer is only shutting down, or was replaced."""
        ti: Any = self.task_instance
        if not ti:
            return False
        return task_state(ti.dag_id, ti.run_id, ti.task_id, ti.map_index) not in ("deferred", None)

    def _open(self) -> Watcher:
        from .hooks import access, stored_cluster
        from .launch.clusters.nonblocking import NonBlockingFinder
        from .launch.watcher import Watch, Watcher
        from .run.journal.folder import Run
        from .stats import TaskStats

        with self._lock:
            if self._watcher is None:
                watch = Watch.from_json(self._kwargs["watch"])
                # The watcher waits out an outage between polls. Waiting inside a request would hold a thread.
                run = Run(watch.run_uri, access(self._kwargs["aws_conn_id"], outage_timeout=0))
                reference = stored_cluster(self._kwargs["cluster"])
                cluster = reference.open()
                find = NonBlockingFinder(cluster, reference).find
                metrics = TaskStats.of(self.task_instance)
                self._watcher = Watcher(watch, run, cluster, partial(self.log.info, "%s"), metrics=metrics, find=find)
            return self._watcher
