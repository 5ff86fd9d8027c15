"""How the workers are doing: their metric history, their restarts, their silence, and the lines for the task's log."""

import time
from dataclasses import replace

from ...run.chunks import flush_interval
from ...run.entries import NO_TRIAL
from ...run.errors import DivergedError
from ...run.history import Row
from ...run.outcome import Outcome
from ...run.resources import resource_demand
from ...run.result import record_restart
from ...run.stage import parent_trial
from ...run.time_spent import Activity
from ...run.values import Json
from .divergence import Divergence
from .group import RankGroup
from .messages import JobProgress, RankInfo, Transfer, WorkerLocation
from .progress_log import ProgressLog, RankingMetric
from .rendezvous import Rendezvous
from .run_writer import RunWriter
from .verdicts import Verdicts

REPORT_WAIT_WARNING = 60.0


class Progress:
    def __init__(self, writer: RunWriter, rendezvous: Rendezvous, log: ProgressLog) -> None:
        self.log = log
        self.metric = RankingMetric(writer.spec.metric, self.log)
        self.divergence = Divergence(writer, self.log)
        self.verdicts = Verdicts(writer, self.log)
        self.trial_reports: dict[str, list[Row]] = {}
        """In a sweep, each trial's reports that were not lost."""
        self._writer = writer
        self._rendezvous = rendezvous
        self._step: int | None = None
        self._began = self._busy_at = self._flushed_at = time.monotonic()
        for checkpoint in writer.state.kept():
            self.metric.look_in(checkpoint.metrics)

    async def record_start(self, group: RankGroup) -> None:
        checkpoint = group.checkpoint
        self._writer.add_start(group.trial, checkpoint.path if checkpoint else None)
        self.divergence.workers_started(group)
        is_own = checkpoint is not None and checkpoint.trial == group.trial
        reports = self.trial_reports.get(group.trial, [])
        if group.trial:
            self.trial_reports[group.trial] = self.reports_up_to(group.trial, group.report_count if is_own else 0)
        elif checkpoint:
            self._step = checkpoint.step
        if checkpoint and is_own:
            await self.verdicts.begin(checkpoint, reports)

    def record_row(self, group: RankGroup, row: Row, for_result: Json | None = None) -> None:
        """`for_result` has the row's metrics, and maybe older ones. A script's result has the latest of each metric."""
        self._writer.add_row(row)
        earlier = group.last_row or group.checkpoint if self._writer.spec.script else None
        group.last_row = replace(row, metrics=(earlier.metrics if earlier else {}) | (for_result or row.metrics))
        self.metric.look_in(row.metrics)
        self.log.reported(row)
        self.divergence.look_at(group, row)
        self.verdicts.look_at(row)
        if not group.trial:
            self._step = row.step
        elif row.index:
            self.trial_reports[group.trial].append(row)

    def reports_up_to(self, trial: str, index: int) -> list[Row]:
        return [row for row in self.trial_reports.get(trial, []) if (row.index or 0) <= index]

    async def log_metrics(self, caller: RankInfo, lines: list[tuple[int, float, Json]]) -> None:
        """The step, time and metrics of each call of `Loop.log`."""
        group = self._rendezvous.group_of(caller)
        group.progressed_at = time.monotonic()
        for step, at, metrics in lines:
            self.record_row(group, Row(step, metrics, at, self._writer.attempt, group.trial))
        if self._writer.spec.script and not group.takes_save_requests:  # its next report may be far off
            self.divergence.require_none(group)

    async def divergence_at_early_end(self) -> Outcome | None:
        group = self._rendezvous.groups.get(NO_TRIAL)
        try:
            if group:
                await self.divergence.require_finite_ending(group)
        except DivergedError as error:
            return Outcome.of(error)
        return None

    async def warn(self, line: str) -> None:
        """Once, however many ranks say it."""
        self.log.warn_once(line, line)

    async def transferring(self, caller: RankInfo, transfer: Transfer) -> None:
        group = self._rendezvous.group_of(caller)
        group.progressed_at = time.monotonic()
        if transfer.saves:
            group.saving_at = group.progressed_at
        if line := group.transfers.update(caller.rank, transfer):
            self.log.add(line, group.trial)

    async def was_not_training(self, caller: RankInfo, activity: Activity, seconds: float) -> None:
        self._rendezvous.time_account.was_not_training(caller.trial, activity, seconds)

    async def request_restart(self, trial: str, outcome: Outcome) -> bool:
        """Whether `max_failures` allows a restart after this failure. If so, it is recorded."""
        writer = self._writer
        if parent_trial(trial) and trial not in self._rendezvous.controllers:  # its trial was stopped
            return False
        max_failures = writer.spec_of(trial).max_failures
        allowed = await writer.in_order(
            lambda: record_restart(writer.run, writer.attempt, outcome, max_failures, trial)
        )
        if allowed:
            if outcome.cause in ("user_error", "storage", "out_of_memory", "collective", "gpu_fault"):
                self.log.add(outcome.detail)
            why = "a fault of the infrastructure" if outcome.remedy == "restart" else "as max_failures allows"
            self.log.add(f"Restarting {f'trial {trial}' if trial else 'the workers'}: {outcome.headline()} ({why}).")
        return allowed

    async def poll(self, draining_nodes: list[str], waits_for_resources: bool = False) -> JobProgress:
        """For the watchdog. It also flushes the metric history, and asks workers on draining nodes to save."""
        now, groups, placements = time.monotonic(), self._rendezvous.groups, self._rendezvous.placements
        if now - self._flushed_at > flush_interval(now - self._began):
            self._flushed_at = now
            self._writer.flush_later()
        if placements:
            self._busy_at = now
        silences: dict[str, tuple[float, list[WorkerLocation]]] = {
            trial: (now - since, []) for trial, since in placements.items() if trial not in groups
        }
        for trial, group in groups.items():
            if any(location.node in draining_nodes for location in group.locations):
                group.request_save("drain")
            for absent, waited in group.absent_ranks(REPORT_WAIT_WARNING):
                self.log.warn_once(
                    f"{group.id} {absent}",
                    f"{f'in trial {trial}, ' if trial else ''}other ranks have waited {waited:.0f} s in report() for "
                    f"ranks {absent[:20]}, which have not reported. Every rank must call it the same number of times.",
                )
            is_busy = not group.waits_for_relay and group.returned_count < group.world_size
            if is_busy and not (group.failure and group.failure.cause == "stall"):
                silences[trial] = now - group.progressed_at, group.locations
        for trial in {*placements, *self._rendezvous.controllers}:
            parent = groups.get(parent_trial(trial) or trial)
            if parent and parent.trial != trial:  # its function waits in fit()
                parent.progressed_at = now
        since = self._rendezvous.scheduling_since
        return JobProgress(
            self.log.take(),
            None if since is None else now - max(since, self._busy_at),
            resource_demand(self._writer.spec),
            silences,
            self._step,
            any(one.started for one in groups.values()),
            self._rendezvous.time_account.read(waits_for_resources),
            dict(self._rendezvous.controllers),
            self._train_time(),
        )

    def _train_time(self) -> float | None:
        group, kept = self._rendezvous.groups.get(NO_TRIAL), self._writer.state.kept(NO_TRIAL)
        if group and group.started and (kept or group.takes_save_requests):
            return time.monotonic() - group.clock_start
        return kept[-1].seconds if kept else None
