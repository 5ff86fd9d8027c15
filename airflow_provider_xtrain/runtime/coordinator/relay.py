"""Passes the workers' reports to the process that calls `trainer.fit()`, for Tune and for the user's callbacks."""

import asyncio
from collections import defaultdict
from weakref import WeakSet

from .group import RankGroup
from .messages import Relayed, Report


class Relay:
    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Relayed]] = defaultdict(asyncio.Queue)
        self._waiting: WeakSet[RankGroup] = WeakSet()

    async def send(self, trial: str, event: Relayed) -> None:
        self._queues[trial].put_nowait(event)

    async def send_and_wait(self, group: RankGroup, report: Report) -> None:
        """Returns once the receiver has handled the report."""
        self._waiting.add(group)
        await self.send(group.trial, report)
        await self._queues[group.trial].join()
        self._waiting.discard(group)

    async def receive(self, trial: str, last_is_handled: bool) -> Relayed:
        if last_is_handled:
            self._queues[trial].task_done()
        return await self._queues[trial].get()

    def is_waiting(self, group: RankGroup) -> bool:
        return group in self._waiting

    def forget(self, trial: str) -> None:
        self._queues.pop(trial, None)
