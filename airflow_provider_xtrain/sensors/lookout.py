"""Polling a run for a sensor. Airflow stores the trigger's class path and arguments, so this module cannot move."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from ..run.errors import InputError, StorageError
from ..run.folder import Run
from ..run.values import Json, build
from ..task_states import task_state
from ..triggers import in_thread
from .conditions import CheckpointCondition, find_in_run


class RunPoller:
    def __init__(self, query: Json) -> None:
        self.uri: str = query["uri"]
        self._query = query
        self._run: Run | None = None

    def poll(self) -> Json | None:
        from ..hooks import access

        # Asked before the journal is read, so that a task that is over has its result there.
        status = self._query["task"] and task_state(*self._query["task"])
        with suppress(StorageError):  # the next poll tries again, until the sensor's timeout
            if self._run is None or not self._run.journal.state.attempts:
                self._run = Run.find(self.uri, access(self._query["aws_conn_id"], outage_timeout=0))
            while (state := self._run.journal.read()).closed and (self._run.uri != self.uri or state.result is None):
                self._run = self._run.successor()
            return find_in_run(
                self._run, self._query["wanted"] and build(CheckpointCondition, self._query["wanted"]), status
            )
        return None


class XTrainSensorTrigger(BaseTrigger):
    def __init__(self, query: Json, poke_interval: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._query = query
        self._poke_interval = poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"query": self._query, "poke_interval": self._poke_interval}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        poller, found = RunPoller(self._query), None
        with suppress(InputError):
            while (found := await in_thread(poller.poll)) is None:
                await asyncio.sleep(self._poke_interval)
        yield TriggerEvent({"found": found})
