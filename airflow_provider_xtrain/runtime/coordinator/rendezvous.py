"""Which workers each trial has now, and the calls in which they wait for each other or for their controller."""

import asyncio
import time
from collections import defaultdict
from typing import TypeVar

from ...run.errors import XTrainError
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row
from ...run.journal.stage import parent_trial
from ...run.logs import ignoring
from .group import OtherRankFailedError, RankGroup
from .messages import RankInfo, Relayed, TrainController
from .time_account import TimeAccount

T = TypeVar("T")


class Rendezvous:
    def __init__(self) -> None:
        self.groups: dict[str, RankGroup] = {}
        self.placements: dict[str, float] = {}
        """For each trial that holds resources: since when."""
        self.scheduling_since: float | None = None
        """Since when the job has asked for workers. None while it imports, or a Ray program runs its own code."""
        self.time_account = TimeAccount()
        self.nodes: set[str] = set()
        """All on which workers have run."""
        self.controllers: dict[str, TrainController] = {}
        self._relayed: dict[str, asyncio.Queue[Relayed]] = defaultdict(asyncio.Queue)

    def join(self, caller: RankInfo) -> RankGroup:
        """The first rank of a new group replaces the trial's old one."""
        if caller.trial not in self.groups or self.groups[caller.trial].id != caller.group_id:
            self._remove(caller.trial)
            self.groups[caller.trial] = RankGroup(caller)
        return self.groups[caller.trial]

    def group_of(self, caller: RankInfo) -> RankGroup:
        group = self.groups.get(caller.trial)
        if group is None or group.id != caller.group_id:
            raise XTrainError("These workers were replaced.")
        return group

    async def barrier(self, caller: RankInfo, key: object) -> None:
        await self.group_of(caller).gather(key, caller.rank, None, lambda _: asyncio.sleep(0))

    async def all_gather(self, caller: RankInfo, key: object, value: T) -> list[T]:
        """Every rank's value. It does not count as progress, so a stall is still noticed while ranks poll with it."""

        async def combine(values: list[T]) -> list[T]:
            return values

        return await self.group_of(caller).gather(key, caller.rank, value, combine, is_progress=False)

    async def relay_report(self, caller: RankInfo, call: int) -> None:
        """Pass a report to `next_relayed`, and wait until Tune or the user's callbacks have handled it."""
        group = self.group_of(caller)

        async def relay(_: list[None]) -> None:
            group.waits_for_relay = True
            self._relayed[group.trial].put_nowait(group.to_relay.pop(call))
            await self._relayed[group.trial].join()
            group.waits_for_relay = False

        await group.gather(("relay", call), caller.rank, None, relay)

    async def relay(self, trial: str, event: Relayed) -> None:
        """Pass something to `next_relayed`, without waiting."""
        self._relayed[trial].put_nowait(event)

    async def next_relayed(self, trial: str, last_is_handled: bool) -> Relayed:
        if last_is_handled:
            self._relayed[trial].task_done()
        return await self._relayed[trial].get()

    async def wait_for_save_request(self, caller: RankInfo, timeout: float, longest_step: float) -> int:
        """How often the group was asked to save at once, because a node is being drained or the job is stopping."""
        group = self.group_of(caller)
        group.takes_save_requests, group.longest_step = True, longest_step
        with ignoring(asyncio.TimeoutError):
            await asyncio.wait_for(group.save_requested.wait(), timeout)
        group.save_requested.clear()
        return len(group.save_requests)

    async def ask_for_scan(self, caller: RankInfo, number: int) -> None:
        """Have all ranks look at their script's working folder. They number their looks from 1."""
        group = self.group_of(caller)
        async with group.scan_asked_for:
            group.scans_asked_for = max(group.scans_asked_for, number)
            group.scan_asked_for.notify_all()

    async def wait_for_scan(self, caller: RankInfo, number: int, timeout: float) -> bool:
        """Whether a rank has asked for that look in this time."""
        group = self.group_of(caller)

        async def asked_for() -> None:
            async with group.scan_asked_for:
                await group.scan_asked_for.wait_for(lambda: group.scans_asked_for >= number)

        with ignoring(asyncio.TimeoutError):
            await asyncio.wait_for(asked_for(), timeout)
        return group.scans_asked_for >= number

    async def record_failure(self, trial: str, outcome: Outcome, group_id: str | None = None) -> None:
        """Keep the group's first failure. A collective error gives way to any other, which is its likely cause."""
        group = self.groups.get(trial)
        if group and group_id in (None, group.id):
            earlier = group.failure
            if earlier is None or (earlier.cause == "collective" and outcome.cause != "collective"):
                group.failure = outcome
            group.abort("end", OtherRankFailedError(outcome.message))

    async def scheduling_began(self) -> None:
        """Imports and checks are over, and workers are being requested. `schedule_timeout` counts from here."""
        self.scheduling_since = time.monotonic()

    async def trainers_in(self, trial: str) -> list[str]:
        """The ids of the running trainers that this trial's function has started."""
        return [name for name in {*self.controllers, *self.placements} if parent_trial(name) == trial]

    async def record_placement(self, trial: str) -> None:
        """A trial does not wait for resources: its workers are starting, or Ray Train's controller is."""
        self.placements[trial] = time.monotonic()

    async def nodes_used(self) -> set[str]:
        return self.nodes

    async def record_controller(self, trial: str, controller: TrainController) -> None:
        """It has started, and now waits for the workers' resources."""
        self.controllers[trial] = controller
        self.placements.pop(trial, None)

    async def remove_controller(self, trial: str) -> TrainController | None:
        return self.controllers.pop(trial, None)

    async def remove_workers(self, trial: str) -> tuple[Outcome | None, Row | None]:
        """A trial's workers are gone, or about to be. Returns their first failure and their last row."""
        self.placements.pop(trial, None)
        group = self._remove(trial)
        return (group.failure, group.last_row) if group else (None, None)

    async def remove_trial(self, trial: str) -> tuple[Outcome | None, Row | None]:
        """As `remove_workers`, and nobody will take the reports that are still to be relayed."""
        self._relayed.pop(trial, None)
        return await self.remove_workers(trial)

    def _remove(self, trial: str) -> RankGroup | None:
        if group := self.groups.pop(trial, None):
            group.cancel()
            self.time_account.workers_ended(trial)
        return group
