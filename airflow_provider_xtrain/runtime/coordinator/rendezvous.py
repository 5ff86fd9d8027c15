"""Which workers each trial has now, and the calls in which they wait for each other or for a request."""

import asyncio
import time
from typing import TypeVar

from ...run.errors import XTrainError
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row
from ...run.journal.stage import parent_trial
from .group import RankGroup
from .messages import RankInfo, TrainController
from .relay import Relay
from .time_account import TimeAccount

T = TypeVar("T")


class Rendezvous:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self.groups: dict[str, RankGroup] = {}
        self.placements: dict[str, float] = {}
        """Maps each trial that holds resources to the time at which it got them."""
        self.scheduling_since: float | None = None
        """Since when the job has asked for workers. None while it imports, or a Ray program runs its own code."""
        self.time_account = TimeAccount()
        self._nodes_used: set[str] = set()
        self.controllers: dict[str, TrainController] = {}

    def join(self, caller: RankInfo, node: str) -> RankGroup:
        """The first rank of a new group replaces the trial's old one."""
        self._nodes_used.add(node)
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
        """Wait for all ranks. Raises if one has failed at this step, or has returned without coming."""
        await self.group_of(caller).gather(key, caller.rank, None, lambda _: asyncio.sleep(0))

    async def all_gather(self, caller: RankInfo, key: object, value: T) -> list[T]:
        """Returns every rank's value. This is not progress, so a stall is still noticed while ranks poll with it."""

        async def combine(values: list[T]) -> list[T]:
            return values

        return await self.group_of(caller).gather(key, caller.rank, value, combine, is_progress=False)

    async def wait_for_save(self, caller: RankInfo, seen: int, timeout: float, longest_step: float) -> int:
        """Returns how often the group was asked to save. The caller already knows of `seen` requests."""
        return await self.group_of(caller).save_requests.poll(seen, timeout, longest_step)

    async def ask_for_scan(self, caller: RankInfo, number: int) -> None:
        """Have all ranks scan their script's working folder. They number their scans from 1."""
        self.group_of(caller).scan_requests.raise_to(number)

    async def wait_for_scan(self, caller: RankInfo, number: int, timeout: float) -> bool:
        """Returns whether a rank has asked for that scan before the timeout."""
        newest = await self.group_of(caller).scan_requests.poll(number - 1, timeout)
        return newest >= number

    async def record_failure(self, trial: str, outcome: Outcome, group_id: str | None = None) -> None:
        group = self.groups.get(trial)
        if group and group_id in (None, group.id):
            group.note_failure(outcome)

    async def scheduling_began(self) -> None:
        """Imports and checks are over, and workers are being requested. `schedule_timeout` counts from here."""
        self.scheduling_since = time.monotonic()

    def scheduling_ended(self) -> None:
        self.scheduling_since = None

    async def trainers_in(self, trial: str) -> list[str]:
        """Returns the ids of the running trainers that this trial's function has started."""
        return [name for name in {*self.controllers, *self.placements} if parent_trial(name) == trial]

    async def record_placement(self, trial: str) -> None:
        """A trial does not wait for resources: its workers are starting, or Ray Train's controller is."""
        self.placements[trial] = time.monotonic()

    async def nodes_used(self) -> set[str]:
        return self._nodes_used

    async def record_controller(self, trial: str, controller: TrainController) -> None:
        """Ray Train's controller has started, and now waits for the workers' resources."""
        self.controllers[trial] = controller
        self.placements.pop(trial, None)

    async def remove_controller(self, trial: str) -> TrainController | None:
        return self.controllers.pop(trial, None)

    async def remove_workers(self, trial: str) -> tuple[Outcome | None, Row | None]:
        """A trial's workers are gone, or about to be. Returns their first failure and their last row."""
        self.placements.pop(trial, None)
        group = self._remove(trial)
        if group is None:
            return None, None
        return group.failure, group.last_row

    async def remove_trial(self, trial: str) -> tuple[Outcome | None, Row | None]:
        """Remove the trial's workers, and drop the reports that are still to be relayed."""
        self._relay.forget(trial)
        return await self.remove_workers(trial)

    def _remove(self, trial: str) -> RankGroup | None:
        group = self.groups.pop(trial, None)
        if group:
            group.cancel()
            self.time_account.workers_ended(trial)
        return group
