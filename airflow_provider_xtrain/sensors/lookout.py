"""Polling a run for a sensor. Airflow stores the trigger's class path and arguments, so this module cannot move."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from ..run.errors import InputError, StorageError
from ..run.journal.folder import Run
from ..run.logs import ignoring
from ..run.values import Json, build
from ..task_states import task_state
from ..triggers import in_thread, wait_for_the_scheduler
from .conditions import CheckpointCondition, find_in_run


class RunPoller:
    def __init__(self, query: Json) -> None:
        self.uri: str = query["uri"]
        self._query = query
        self._run: Run | None = None

    def poll(self) -> Json | None:
        # Asked before the journal is read, so that a task that is over has its result there.
        status = self._query["task"] and task_state(*self._query["task"])
        wanted = self._query["wanted"] and build(CheckpointCondition, self._query["wanted"])
        with ignoring(StorageError):  # the next poll tries again, until the sensor's timeout
            return find_in_run(self._current_generation(), wanted, status)
        return None

    def _current_generation(self) -> Run:
        """The newest generation, unless the sensor names one that has a result."""
        from ..hooks import access

        if self._run is None or not self._run.journal.state.attempts:
            self._run = Run.find(self.uri, access(self._query["aws_conn_id"], outage_timeout=0))
        while self._run.journal.read().closed:
            if self._run.uri == self.uri and self._run.journal.state.result is not None:
                break
            self._run = self._run.successor()
        return self._run


class XTrainSensorTrigger(BaseTrigger):
    def __init__(self, query: Json, poke_interval: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._query = query
        self._poke_interval = poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"query": self._query, "poke_interval": self._poke_interval}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = time.monotonic()
        poller = RunPoller(self._query)
        found = None
        with ignoring(InputError):
            found = await in_thread(poller.poll)
            while found is None:
                await asyncio.sleep(self._poke_interval)
                found = await in_thread(poller.poll)
        await wait_for_the_scheduler(self, began)
        yield TriggerEvent({"found": found})
