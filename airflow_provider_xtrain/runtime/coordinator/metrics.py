"""Every row of metrics passes through here: from a worker, to the history, the task's log and the checks on it."""

from collections.abc import Iterable
from dataclasses import replace

from ...run.errors import DivergedError, InputError, suggest
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row, surviving
from ...run.journal.entries import NO_TRIAL
from ...run.values import Json, flatten
from .divergence import Divergence
from .group import RankGroup
from .messages import RankInfo
from .progress_log import ProgressLog
from .rendezvous import Rendezvous
from .run_writer import RunWriter
from .verdicts import Verdicts


class Metrics:
    def __init__(self, writer: RunWriter, rendezvous: Rendezvous, log: ProgressLog) -> None:
        self._writer = writer
        self._rendezvous = rendezvous
        self._log = log
        self.ranking_metric = RankingMetric(writer.spec.metric, log)
        self.divergence = Divergence(writer, log)
        self.verdicts = Verdicts(writer, log)
        self.step: int | None = None
        """The latest step of a training that is not a sweep."""
        self._trial_reports: dict[str, list[Row]] = {}
        """Each trial's reports that were not lost."""
        for checkpoint in writer.state.kept():
            self.ranking_metric.note(checkpoint.metrics)

    async def log_metrics(self, caller: RankInfo, lines: list[tuple[int, float, Json]]) -> None:
        """`lines` has the step, time and metrics of each call of `Loop.log`, or of a script's logger."""
        group = self._rendezvous.group_of(caller)
        group.note_progress()
        for step, logged_at, metrics in lines:
            self._record(group, Row(step, metrics, logged_at, self._writer.attempt, group.trial), metrics)
        if self._writer.spec.script and not group.save_requests.are_polled:  # its next report may be far off
            self.divergence.require_none(group)

    def record_report(self, group: RankGroup, row: Row, for_result: Json) -> None:
        """`for_result` has the row's metrics, and maybe older ones. Raises if `on_nan` ends the training."""
        self._record(group, row, for_result)
        if group.trial:
            self._trial_reports.setdefault(group.trial, []).append(row)
        self.divergence.require_none(group)

    def note_commit(self, row: Row) -> None:
        self._log.committed(row)
        self.ranking_metric.warn_if_missing()

    async def record_start(self, group: RankGroup) -> None:
        """Note in the history that workers have started. The rows after their checkpoint count as lost."""
        checkpoint = group.checkpoint
        self._writer.add_start(group.trial, checkpoint.path if checkpoint else None)
        self.divergence.workers_started(group)
        is_own = checkpoint is not None and checkpoint.trial == group.trial
        reports_with_lost = self.reports(group.trial)
        if group.trial and is_own:
            self._trial_reports[group.trial] = self.reports_up_to(group.trial, group.report_count)
        elif group.trial:
            self._trial_reports[group.trial] = []
        elif checkpoint:
            self.step = checkpoint.step
        if checkpoint and is_own:
            await self.verdicts.begin(checkpoint, reports_with_lost)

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

    def restore_trials(self, history: Iterable[Json]) -> None:
        """Take up the reports of a sweep's earlier attempts."""
        for trial, rows in surviving(history).items():
            self._trial_reports[trial] = [row for row in rows if row.index]
        for record in self._writer.state.trials.values():
            self.ranking_metric.note(record.metrics)

    def reset_trial(self, trial: str) -> None:
        self._trial_reports.pop(trial, None)
        self._writer.add_start(trial, None)

    @property
    def has_trial_reports(self) -> bool:
        return any(self._trial_reports.values())

    def reports(self, trial: str) -> list[Row]:
        return self._trial_reports.get(trial, [])

    def reports_up_to(self, trial: str, index: int) -> list[Row]:
        return [row for row in self.reports(trial) if (row.index or 0) <= index]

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


class RankingMetric:
    """Notices if the task's `metric` is never reported."""

    def __init__(self, name: str | None, log: ProgressLog) -> None:
        self._missing = name
        self._reported: set[str] = set()
        self._log = log

    def note(self, metrics: Json) -> None:
        if self._missing:
            self._reported.update(flatten(metrics))
        if self._missing in self._reported:
            self._missing = None

    def warn_if_missing(self) -> None:
        """It only warns, as a metric may be computed only now and then."""
        name = self._missing
        if name:
            advice = f"If it never is, this fails at the end. {suggest(name, self._reported)}"
            self._log.add_once(f"WARNING: the metric {name!r} has not been reported yet. {advice}", subject=name)

    def require(self) -> None:
        name = self._missing
        if name:
            raise InputError(f"The metric {name!r} was never reported. {suggest(name, self._reported)}")
