"""Every row of metrics passes through here: from a worker, to the history, the task's log and the checks on it."""

from dataclasses import replace

from ...run.errors import DivergedError
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row
from ...run.journal.entries import NO_TRIAL
from ...run.values import Json
from .divergence import Divergence
from .group import RankGroup
from .progress_log import ProgressLog
from .ranking_metric import RankingMetric
from .rendezvous import Rendezvous
from .run_writer import RunWriter
from .sweeps import Sweeps
from .verdicts import Verdicts


class Metrics:
    def __init__(self, writer: RunWriter, rendezvous: Rendezvous, log: ProgressLog) -> None:
        self._writer = writer
        self._rendezvous = rendezvous
        self._log = log
        self.ranking_metric = RankingMetric(writer, log)
        self.sweeps = Sweeps(writer, self.ranking_metric, rendezvous.time_account)
        self.divergence = Divergence(writer, log)
        self.verdicts = Verdicts(writer, log)
        self.step: int | None = None
        """The latest step of a training that is not a sweep."""

    def record_lines(self, group: RankGroup, lines: list[tuple[int, float, Json]]) -> None:
        for step, logged_at, metrics in lines:
            self._record(group, Row(step, metrics, logged_at, self._writer.attempt, group.trial), metrics)
        if self._writer.spec.script and not group.save_requests.are_polled:  # its next report may be far off
            self.divergence.require_none(group)

    def record_report(self, group: RankGroup, row: Row, for_result: Json) -> None:
        """`for_result` has the row's metrics, and maybe older ones. Raises if `on_nan` ends the training."""
        self._record(group, row, for_result)
        if group.trial:
            self.sweeps.note_report(row)
        self.divergence.require_none(group)

    def note_commit(self, row: Row) -> None:
        self._log.committed(row)
        self.ranking_metric.warn_if_missing()

    async def record_start(self, group: RankGroup) -> None:
        """Note in the history that workers have started. The rows after their checkpoint count as lost."""
        checkpoint = group.checkpoint
        self._writer.add_start(group.trial, checkpoint.path if checkpoint else None)
        self.divergence.workers_started(group)
        if checkpoint and not group.trial:
            self.step = checkpoint.step
        earlier, lost = self.sweeps.roll_back(group.trial, checkpoint)
        if checkpoint and checkpoint.trial == group.trial:
            await self.verdicts.begin(checkpoint, earlier, lost)

    async def training_ended(self, group: RankGroup) -> None:
        self.verdicts.end(group.trial)
        await self.divergence.training_ended(group)

    async def divergence_at_early_end(self) -> Outcome | None:
        group = self._rendezvous.groups.get(NO_TRIAL)
        if group is None:
            return None
        try:
            await self.divergence.require_finite_ending(group)
        except DivergedError as error:
            return Outcome.of(error)
        return None

    def _record(self, group: RankGroup, row: Row, for_result: Json) -> None:
        self._writer.add_line(vars(row))
        earlier = group.last_row or group.checkpoint
        if self._writer.spec.script and earlier:  # a script's result has the latest value of each metric
            for_result = earlier.metrics | for_result
        group.note_row(replace(row, metrics=for_result))
        self.ranking_metric.note(row.metrics)
        self._log.reported(row)
        self.divergence.check(group, row)
        self.verdicts.check(row)
        if not group.trial:
            self.step = row.step
