"""Keeps each rank's latest status, to detect hangs and stragglers and to record system metrics."""

import time

from ...run.decisions.failure_policy import nodes_to_avoid
from ...run.failures.outcome import Outcome
from ...run.journal.entries import GapSeen, StragglerFound
from ...run.values import Json, plain
from ..common.hang_floor import hang_floor, straggler_period
from .group import PerGroup, RankGroup
from .messages import RankInfo, RankStatus, RanksView, Silence
from .progress_log import ProgressLog
from .rendezvous import Rendezvous
from .run_writer import RunWriter
from .stragglers import StragglerSearch

GAP_FACTOR = 5
"""The learned limit is this many times the longest gap that the run has come back from."""


class _GroupHealth:
    def __init__(self, group: RankGroup) -> None:
        self.stragglers = StragglerSearch(group.world_size, straggler_period(), time.monotonic())
        self.statuses: dict[int, tuple[float, RankStatus]] = {}
        """Each rank's latest status, with the time at which it came."""
        self.worked_at = 0.0
        self.active_at: float | None = None
        """The last sign of progress or work, as of the last poll."""
        self.recorded: tuple[float, int] | None = None
        """The time and rank 0's optimizer steps at the last line of system metrics."""
        self.gpus: Json = {}


class Health:
    def __init__(self, writer: RunWriter, rendezvous: Rendezvous, log: ProgressLog) -> None:
        self._writer = writer
        self._rendezvous = rendezvous
        self._log = log
        self._health = PerGroup(_GroupHealth)
        self._longest_gap = writer.state.longest_gap
        self._began = time.monotonic()

    @property
    def learned_limit(self) -> float:
        return max(hang_floor(), GAP_FACTOR * self._longest_gap)

    async def record_status(self, caller: RankInfo, status: RankStatus) -> None:
        group = self._rendezvous.group_of(caller)
        now = time.monotonic()
        if group.failure:  # what the ranks did before it is what explains it
            return
        health = self._health[group]
        health.statuses[caller.rank] = now, status
        if status.has_stepped:
            group.note_progress()
        if status.is_working:
            health.worked_at = now
        if status.has_stepped and group.world_size > 1:
            self._look_for_straggler(group, caller.rank, status, now)
        if caller.rank == 0:
            self._record_system_metrics(group, status, now)

    async def record_work(self, trial: str) -> None:
        """A rank that sends no status, as its native code holds the GIL, was found computing."""
        if trial in self._rendezvous.groups:
            self._health[self._rendezvous.groups[trial]].worked_at = time.monotonic()

    async def record_gpus(self, trial: str, metrics: Json) -> None:
        if trial in self._rendezvous.groups:
            self._health[self._rendezvous.groups[trial]].gpus = metrics

    async def view(self, trial: str) -> RanksView | None:
        group = self._rendezvous.groups.get(trial)
        now = time.monotonic()
        if group is None or not group.locations:
            return None
        statuses = self._health[group].statuses
        current = {rank for rank, (at, _) in statuses.items() if now - at < hang_floor() / 2}
        waiting = {rank for rank, (_, status) in statuses.items() if status.is_waiting}
        return RanksView(group.id, group.locations, waiting, current, group.returned_ranks, now - group.progressed_at)

    async def record_hang(self, trial: str, view: RanksView, outcome: Outcome) -> bool:
        """False if the workers have gone on, or were replaced, since the view was taken."""
        group = self._rendezvous.groups.get(trial)
        if group is None or group.id != view.group_id or time.monotonic() - group.progressed_at < view.silence:
            return False
        await self._rendezvous.record_failure(trial, outcome)
        return True

    async def nodes_to_avoid(self) -> set[str]:
        return nodes_to_avoid(self._writer.state)

    def silence_of(self, group: RankGroup, now: float) -> Silence:
        """Call this at each poll, as it also learns how long this run's healthy gaps are."""
        health = self._health[group]
        active_at = max(group.progressed_at, health.worked_at)
        if health.active_at is not None:
            self._learn(active_at - health.active_at)
        health.active_at = active_at
        return Silence(now - group.progressed_at, now - active_at, has_joined=bool(group.locations))

    def excuse(self, group: RankGroup) -> None:
        """The group waits for something that is not its own work, which is no gap to learn from."""
        group.note_progress()
        self._health[group].active_at = None

    def _learn(self, gap: float) -> None:
        if GAP_FACTOR * gap > 1.1 * self.learned_limit:
            self._longest_gap = gap
            self._writer.append_later(GapSeen(round(gap, 1)))

    def _look_for_straggler(self, group: RankGroup, rank: int, status: RankStatus, now: float) -> None:
        straggler = self._health[group].stragglers.add(rank, status.waiting_shares, now)
        if straggler is None:
            return
        node = group.locations[straggler.rank].described_node
        entry = StragglerFound(group.trial, straggler.rank, node, group.step, straggler.share, straggler.seconds)
        self._writer.append_later(entry)
        self._log.add(
            f"WARNING: rank {straggler.rank} on {node['host']} is a straggler. The other ranks wait for it in most "
            f"steps, which takes {straggler.share:.0%} of their time ({straggler.seconds:.0f} s so far).",
            group.trial,
        )

    def _record_system_metrics(self, group: RankGroup, status: RankStatus, now: float) -> None:
        health = self._health[group]
        if health.recorded is None:
            health.recorded = now, status.steps
        recorded_at, recorded_steps = health.recorded
        if now - recorded_at < min(max(1.0, (now - self._began) / 30), 60.0):
            return
        health.recorded = now, status.steps
        metrics = health.gpus
        health.gpus = {}
        if status.steps:
            metrics["steps_per_second"] = round((status.steps - recorded_steps) / (now - recorded_at), 3)
        if status.learning_rate is not None:
            metrics["learning_rate"] = plain(status.learning_rate)
        if metrics:
            line = {"trial": group.trial, "step": group.step, "time": time.time(), "attempt": self._writer.attempt}
            self._writer.add_line({"system": metrics, **line})
