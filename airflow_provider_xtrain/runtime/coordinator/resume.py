"""Chooses the checkpoint that workers start from: the newest one that no rank has found damaged.

Ranks verify only what they read, when they read it. If one finds damage, the workers are started again.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass

from ...checkpoint.ref import CheckpointRef
from ...run.errors import DamagedCheckpointError, InputError
from ...run.journal.entries import Damaged
from ..common.process import ACCESS
from .group import GroupState, RankGroup
from .messages import RankInfo, StartingPoint, WorkerLocation
from .metrics import Metrics
from .progress_log import ProgressLog
from .rendezvous import Rendezvous
from .run_writer import RunWriter

log = logging.getLogger(__name__)


@dataclass
class Resume:
    _writer: RunWriter
    _rendezvous: Rendezvous
    _log: ProgressLog
    _metrics: Metrics

    def __post_init__(self) -> None:
        self._damage: dict[str, dict[str, str]] = defaultdict(dict)
        """What is wrong with each trial's checkpoints, by URI. The journal gets it once an older one is used."""
        self._falling_back: set[str] = set()

    async def join(self, caller: RankInfo, location: WorkerLocation) -> StartingPoint | None:
        """Wait for all ranks. Returns the checkpoint to start from, or None to train from nothing."""
        group = self._rendezvous.join(caller, location.node)
        if location.cold_start:
            self._log.add_once(f"A worker started without the fork server: {location.cold_start}.")

        async def combine(locations: list[WorkerLocation]) -> StartingPoint | None:
            group.note_locations(locations)
            self._falling_back.discard(group.trial)
            start, origin = await self._writer.in_order(lambda: self._choose(group.trial))
            group.begin_loading(start, origin)
            self._rendezvous.time_account.workers_started(group.trial, sum(location.gpus for location in locations))
            if not group.checkpoint:
                await self.record_start(group)
            return start

        return await group.gather("join", caller.rank, location, combine)

    async def move(self, caller: RankInfo, location: WorkerLocation) -> StartingPoint | None:
        """A rank that has joined goes on in another process. Returns what `join` did."""
        group = self._rendezvous.group_of(caller)
        group.note_new_process(caller.rank, location)
        return group.start

    async def record_load(self, caller: RankInfo) -> None:
        """This rank has read and verified all that it needs."""
        group = self._rendezvous.group_of(caller)
        group.note_load(caller.rank)
        if group.all_have_loaded:
            await self.record_start(group)

    async def record_damage(self, caller: RankInfo, problem: str) -> DamagedCheckpointError:
        """Returns the error with which this rank fails."""
        group = self._rendezvous.group_of(caller)
        assert group.start is not None
        self._note_damage(group.trial, group.start, problem)
        others, _ = self._candidates(group.trial)
        if not others:
            return self._none_left(group.trial)
        self._falling_back.add(group.trial)
        return DamagedCheckpointError(problem)

    async def falls_back(self, trial: str) -> bool:
        """Returns whether its workers failed on a damaged checkpoint and have another. That is not a restart."""
        is_due = trial in self._falling_back
        self._falling_back.discard(trial)
        return is_due

    async def record_start(self, group: RankGroup) -> None:
        """Call this once all ranks have loaded the checkpoint, or have gone on without doing so."""
        is_damaged = group.start is not None and group.start.ref.uri in self._damage[group.trial]
        if group.state is not GroupState.LOADING or is_damaged:
            return
        group.begin_training()
        if group.checkpoint and group.loaded_ranks:
            self._log.add(f"Loaded and verified the checkpoint of step {group.checkpoint.step}.", group.trial)
        elif group.warm_start_uri:
            self._log.add(f"Starting warm from {group.warm_start_uri}", group.trial)
        await self._metrics.record_start(group)
        problems = self._damage.pop(group.trial, {})
        kept = self._writer.state.kept()
        damaged = [checkpoint for checkpoint in kept if self._writer.run.uri_of(checkpoint.path) in problems]
        if damaged:
            paths = [checkpoint.path for checkpoint in reversed(damaged)]
            await self._writer.append(Damaged(damaged[0].trial, paths))

    def note_report_without_load(self, group: RankGroup, saves: bool) -> None:
        """Code has reported without having asked for its checkpoint. Raises if it saves in place of a warm start."""
        if group.start and group.start.checkpoint:
            self._metrics.verdicts.note_unloaded_checkpoint(group.trial)
        elif saves and self._starts_from_task_source(group):
            fix = "Set warm_start_args" if self._writer.spec.script else "Call get_checkpoint() before training"
            raise InputError(
                "The task has resume_from_checkpoint, but its code saved a checkpoint without having loaded that one. "
                f"{fix}, or leave the argument out."
            )

    def check_return(self, group: RankGroup) -> None:
        """Notice a function that took a warm start for a resume, and so had nothing left to train."""
        if self._starts_from_task_source(group) and group.last_row is None and not self._writer.spec.script:
            raise InputError(
                "The function started from resume_from_checkpoint and returned without reporting anything. It "
                "probably took the upstream's epoch count for its own. When os.environ['XTRAIN_START'] is 'warm', "
                "load the weights only."
            )

    def _starts_from_task_source(self, group: RankGroup) -> bool:
        """A Ray program's stage may have a `resume_from_checkpoint` of its own, which does not count."""
        return group.warm_start_uri == self._writer.task_spec.resume_from_checkpoint

    def _choose(self, trial: str) -> tuple[StartingPoint | None, str | None]:
        """Returns the first candidate whose files are listed with the right sizes, and the origin."""
        candidates, origin = self._candidates(trial)
        for start in candidates:
            try:
                start.ref.check_names()
                start.ref.check_sizes(ACCESS)
            except DamagedCheckpointError as error:
                self._note_damage(trial, start, str(error))
            else:
                log.debug("Starting %s from %s, of %d candidates", trial or "training", start.ref.uri, len(candidates))
                return start, origin
        if self._damage[trial]:
            raise self._none_left(trial)
        log.debug("Starting %s from zero, as it has no checkpoint", trial or "training")
        return None, origin

    def _candidates(self, trial: str) -> tuple[list[StartingPoint], str | None]:
        """Returns the undamaged starting points, the preferred first, and the `origin` of checkpoints that follow.

        They are the checkpoints of a trial that this one must copy, else its own, else `resume_from_checkpoint`.
        """
        checkpoints = self._writer.state.kept(trial)[::-1]
        origin = checkpoints[0].origin if checkpoints else None
        origin_of_copy, to_copy = self._metrics.sweeps.checkpoints_to_copy(trial)
        if to_copy or not checkpoints:
            origin = origin_of_copy
            checkpoints = to_copy
        damaged = self._damage[trial]
        source = self._writer.spec.resume_from_checkpoint
        if not checkpoints and source and source not in damaged:
            return [StartingPoint(CheckpointRef.find(source, ACCESS))], origin
        run = self._writer.run
        starts = [StartingPoint(CheckpointRef.of(run, checkpoint), checkpoint) for checkpoint in checkpoints]
        return [start for start in starts if start.ref.uri not in damaged], origin

    def _note_damage(self, trial: str, start: StartingPoint, problem: str) -> None:
        if start.ref.uri not in self._damage[trial]:
            self._damage[trial][start.ref.uri] = problem
            self._log.add(f"A checkpoint is damaged: {problem}", trial)

    def _none_left(self, trial: str) -> DamagedCheckpointError:
        problems = list(self._damage[trial].values())
        return DamagedCheckpointError(
            f"No valid checkpoint is left ({len(problems)} tried): {problems[-1]} Training will not start from zero by "
            "itself. Restore the files, or trigger a new DAG run to start over."
        )
