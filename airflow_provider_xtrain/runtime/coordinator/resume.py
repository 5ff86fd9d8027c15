"""Has all ranks agree on the checkpoint to start from: the newest one that every node verifies."""

import time

from ...checkpoint.reader import CheckpointRef
from ...run.entries import Damaged
from ...run.errors import DamagedCheckpointError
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

    async def join(self, caller: RankInfo, location: WorkerLocation) -> StartingPoint | None:
        """Wait for all ranks. Returns the first checkpoint to verify, or None to train from nothing."""
        group = self._rendezvous.join(caller)

        async def combine(locations: list[WorkerLocation]) -> StartingPoint | None:
            group.locations = locations
            group.candidates = await self._writer.in_order(lambda: self._candidates(group))
            if not group.candidates:
                await self._start(group, None)
            return next(iter(group.candidates), None)

        return await group.gather("join", caller.rank, location, combine)

    async def agree_on_checkpoint(self, caller: RankInfo, uri: str, problem: str | None) -> StartingPoint:
        """Return this checkpoint if every rank verified it, otherwise the next older one."""
        group = self._rendezvous.group_of(caller)

        async def combine(problems: list[str | None]) -> StartingPoint:
            if not (problem := next(filter(None, problems), None)):
                await self._start(group, group.candidates[0])
                return group.candidates[0]
            self._progress.log.add(f"A checkpoint is damaged: {problem}", group.trial)
            group.damaged.append(group.candidates.pop(0))
            if not group.candidates:
                raise DamagedCheckpointError(
                    f"No valid checkpoint is left ({len(group.damaged)} tried): {problem} Training will not start "
                    "from zero by itself. Restore the files, or trigger a new DAG run to start over."
                )
            return group.candidates[0]

        return await group.gather(uri, caller.rank, problem, combine)

    def _candidates(self, group: RankGroup) -> list[StartingPoint]:
        """Those of a trial that it must copy, else its own, else `resume_from_checkpoint`."""
        group.origin, checkpoints = self._sweeps.checkpoints_to_copy(group.trial) if self._sweeps else (None, [])
        if not checkpoints and (checkpoints := self._writer.state.kept(group.trial)[::-1]):
            group.origin = checkpoints[0].origin
        if not checkpoints and (warm := self._writer.spec.resume_from_checkpoint):
            return [StartingPoint(CheckpointRef.find(warm, ACCESS))]
        return [StartingPoint(CheckpointRef.of(self._writer.run, one), one) for one in checkpoints]

    async def _start(self, group: RankGroup, start: StartingPoint | None) -> None:
        if damaged := [one.checkpoint for one in group.damaged if one.checkpoint]:
            await self._writer.append(Damaged(damaged[0].trial, [one.path for one in damaged]))
        group.started = True
        group.checkpoint = checkpoint = start.checkpoint if start else None
        group.clock_start = time.monotonic() - (checkpoint.seconds if checkpoint else 0)
        if checkpoint:
            group.report_count = checkpoint.index
            self._progress.log.add(f"Loaded and verified the checkpoint of step {checkpoint.step}.", group.trial)
        elif start:
            self._progress.log.add(f"Starting warm from {start.ref.uri}", group.trial)
        self._progress.record_start(group)
