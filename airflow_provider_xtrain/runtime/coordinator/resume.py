"""Chooses the checkpoint that workers start from: the newest one that no rank has found damaged.

Ranks verify only what they read, when they read it. If one finds damage, the workers are started again.
"""

import time
from collections import defaultdict
from dataclasses import replace

from ...checkpoint.ref import CheckpointRef
from ...run.errors import DamagedCheckpointError, InputError
from ...run.journal.entries import Damaged
from ..common.process import ACCESS
from .group import RankGroup
from .messages import RankInfo, StartingPoint, WorkerLocation
from .progress import Progress
from .rendezvous import Rendezvous
from .run_writer import RunWriter
from .sweeps import Sweeps


class Resume:
    def __init__(self, writer: RunWriter, rendezvous: Rendezvous, progress: Progress, sweeps: Sweeps | None) -> None:
        self._writer = writer
        self._rendezvous = rendezvous
        self._progress = progress
        self._sweeps = sweeps
        self._damage: dict[str, dict[str, str]] = defaultdict(dict)
        """For each trial, what is wrong with each checkpoint, by URI. The journal gets it once an older one is used."""
        self._falling_back: set[str] = set()

    async def join(self, caller: RankInfo, location: WorkerLocation) -> StartingPoint | None:
        """Wait for all ranks. Returns the checkpoint to start from, or None to train from nothing."""
        group = self._rendezvous.join(caller)
        self._rendezvous.nodes.add(location.node)
        if reason := location.cold_start:
            self._progress.log.add_once(f"A worker started without the fork server: {reason}.")

        async def combine(locations: list[WorkerLocation]) -> StartingPoint | None:
            group.locations = locations
            self._falling_back.discard(group.trial)
            await self._writer.in_order(lambda: self._choose(group))
            group.started = True
            self._rendezvous.time_account.workers_started(group.trial, sum(location.gpus for location in locations))
            group.checkpoint = checkpoint = group.start.checkpoint if group.start else None
            group.clock_start = time.monotonic() - (checkpoint.seconds if checkpoint else 0)
            group.report_count = checkpoint.index if checkpoint else 0
            if not checkpoint:
                await self.record_start(group)
            return group.start

        return await group.gather("join", caller.rank, location, combine)

    async def move(self, caller: RankInfo, location: WorkerLocation) -> StartingPoint | None:
        """As `join`, for a rank that has joined and goes on in another process."""
        group = self._rendezvous.group_of(caller)
        joined = group.locations[caller.rank]
        group.locations[caller.rank] = replace(joined, pid=location.pid, stacks_file=location.stacks_file)
        return group.start

    async def record_load(self, caller: RankInfo) -> None:
        """This rank has read and verified all that it needs."""
        group = self._rendezvous.group_of(caller)
        group.loaded.add(caller.rank)
        if len(group.loaded) == group.world_size:
            await self.record_start(group)

    async def record_damage(self, caller: RankInfo, problem: str) -> DamagedCheckpointError:
        """Returns the error with which this rank fails."""
        group = self._rendezvous.group_of(caller)
        assert group.start is not None
        self._note_damage(group.trial, group.start, problem)
        if not self._undamaged(group):
            return self._none_left(group.trial)
        self._falling_back.add(group.trial)
        return DamagedCheckpointError(problem)

    async def falls_back(self, trial: str) -> bool:
        """Whether its workers failed on a damaged checkpoint, and can start from another. That is not a restart."""
        is_due = trial in self._falling_back
        self._falling_back.discard(trial)
        return is_due

    async def record_start(self, group: RankGroup) -> None:
        """Once all ranks have loaded the checkpoint, or have gone on without doing so."""
        if group.start_is_recorded or (group.start and group.start.ref.uri in self._damage[group.trial]):
            return
        group.start_is_recorded = True
        if group.checkpoint and group.loaded:
            self._progress.log.add(f"Loaded and verified the checkpoint of step {group.checkpoint.step}.", group.trial)
        elif group.start and not group.checkpoint:
            self._progress.log.add(f"Starting warm from {group.start.ref.uri}", group.trial)
        await self._progress.record_start(group)
        found = self._damage.pop(group.trial, {})
        if damaged := [one for one in self._writer.state.kept() if self._writer.run.uri_of(one.path) in found]:
            await self._writer.append(Damaged(damaged[0].trial, [one.path for one in reversed(damaged)]))

    def check_report(self, group: RankGroup, has_asked_for_checkpoint: bool, saves: bool) -> None:
        """Notices code that reports without having loaded what it was to start from."""
        if group.start and has_asked_for_checkpoint:
            group.source = "" if group.start.checkpoint else group.start.ref.uri
        elif group.start and group.start.checkpoint:
            self._progress.verdicts.note_unloaded_checkpoint(group.trial)
        elif group.start and saves and group.start.ref.uri == self._writer.task_spec.resume_from_checkpoint:
            fix = "Set warm_start_args" if self._writer.spec.script else "Call get_checkpoint() before training"
            raise InputError(
                "The task has resume_from_checkpoint, but its code saved a checkpoint without having loaded that one. "
                f"{fix}, or leave the argument out."
            )

    def _choose(self, group: RankGroup) -> None:
        for start in self._undamaged(group):
            try:
                start.ref.check_names()
                start.ref.check_sizes(ACCESS)
            except DamagedCheckpointError as error:
                self._note_damage(group.trial, start, str(error))
            else:
                group.start = start
                return
        if self._damage[group.trial]:
            raise self._none_left(group.trial)

    def _undamaged(self, group: RankGroup) -> list[StartingPoint]:
        """Those of a trial that it must copy, else its own, else `resume_from_checkpoint`. The preferred is first."""
        group.origin, checkpoints = self._sweeps.checkpoints_to_copy(group.trial) if self._sweeps else (None, [])
        if not checkpoints and (checkpoints := self._writer.state.kept(group.trial)[::-1]):
            group.origin = checkpoints[0].origin
        damaged, warm = self._damage[group.trial], self._writer.spec.resume_from_checkpoint
        if not checkpoints and warm:
            return [] if warm in damaged else [StartingPoint(CheckpointRef.find(warm, ACCESS))]
        starts = (StartingPoint(CheckpointRef.of(self._writer.run, one), one) for one in checkpoints)
        return [start for start in starts if start.ref.uri not in damaged]

    def _note_damage(self, trial: str, start: StartingPoint, problem: str) -> None:
        if start.ref.uri not in self._damage[trial]:
            self._damage[trial][start.ref.uri] = problem
            self._progress.log.add(f"A checkpoint is damaged: {problem}", trial)

    def _none_left(self, trial: str) -> DamagedCheckpointError:
        problems = list(self._damage[trial].values())
        return DamagedCheckpointError(
            f"No valid checkpoint is left ({len(problems)} tried): {problems[-1]} Training will not start from zero by "
            "itself. Restore the files, or trigger a new DAG run to start over."
        )
