"""How the workers are doing: their metric history, their restarts, their silence, and the lines for the task's log."""

import logging
import time
from dataclasses import replace

from ...run.arguments.resources import resource_demand
from ...run.decisions.result import record_failure
from ...run.errors import DivergedError
from ...run.failures.outcome import Outcome
from ...run.history.chunks import flush_interval
from ...run.history.rows import Row
from ...run.history.time_spent import Activity
from ...run.journal.entries import NO_TRIAL
from ...run.journal.stage import parent_trial
from ...run.values import Json
from .divergence import Divergence
from .group import RankGroup
from .health import Health
from .messages import JobProgress, RankInfo, Silence, Transfer
from .progress_log import ProgressLog, RankingMetric
from .rendezvous import Rendezvous
from .run_writer import RunWriter
from .verdicts import Verdicts

log = logging.getLogger(__name__)

REPORT_WAIT_WARNING = 60.0


class Progress:
    def __init__(self, writer: RunWriter, rendezvous: Rendezvous, progress_log: ProgressLog, health: Health) -> None:
        self.log = progress_log
        self._health = health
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

    async def tell(self, line: str) -> None:
        self.log.add_once(line)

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
        """Whether the failure policy allows a restart after this failure. If so, it is recorded."""
        if parent_trial(trial) and trial not in self._rendezvous.controllers:  # its trial was stopped
            return False
        writer = self._writer
        max_failures = writer.spec_of(trial).max_failures
        kept = writer.state.kept(trial)
        if outcome.step is None and kept:
            outcome = replace(outcome, step=kept[-1].step)
        decision = await writer.in_order(
            lambda: record_failure(writer.run, writer.attempt, outcome, max_failures, trial)
        )
        log.debug("After %s: %s", outcome.headline(), decision)
        if decision.bad_node:
            self.log.add(f"The node {decision.bad_node['host']} is left out from now on: {decision.node_reason}.")
        if decision.action != "restart":
            return False
        if outcome.cause in ("user_error", "storage", "out_of_memory", "collective", "gpu_fault"):
            self.log.add(outcome.detail)
        whom = f"trial {trial}" if trial else "the workers"
        self.log.add(f"Restarting {whom}: {outcome.headline()} ({decision.reason}).")
        return True

    async def poll(self, draining_nodes: list[str], waits_for_resources: bool = False) -> JobProgress:
        """Answer the watchdog. This also flushes the metric history, and asks workers on draining nodes to save."""
        now, groups = time.monotonic(), self._rendezvous.groups
        if now - self._flushed_at > flush_interval(now - self._began):
            self._flushed_at = now
            self._writer.flush_later()
        if self._rendezvous.placements:
            self._busy_at = now
        for group in groups.values():
            if draining_nodes and any(location.node in draining_nodes for location in group.locations):
                group.request_save("drain")
            self._warn_of_absent_ranks(group)
        since = self._rendezvous.scheduling_since
        return JobProgress(
            self.log.take(),
            None if since is None else now - max(since, self._busy_at),
            resource_demand(self._writer.spec),
            self._silences(now),
            self._step,
            any(group.started for group in groups.values()),
            self._rendezvous.time_account.read(waits_for_resources),
            dict(self._rendezvous.controllers),
            self._train_time(),
            self._health.learned_limit,
            [trial for trial, group in groups.items() if group.locations and group.locations[0].gpu_ids],
        )

    def _warn_of_absent_ranks(self, group: RankGroup) -> None:
        for absent, waited in group.absent_ranks(REPORT_WAIT_WARNING):
            where = f"in trial {group.trial}, " if group.trial else ""
            self.log.warn_once(
                f"{group.id} {absent}",
                f"{where}other ranks have waited {waited:.0f} s in report() for ranks {absent[:20]}, which have not "
                "reported. Every rank must call it the same number of times.",
            )

    def _silences(self, now: float) -> dict[str, Silence]:
        groups, placements = self._rendezvous.groups, self._rendezvous.placements
        starting = {trial: now - since for trial, since in placements.items() if trial not in groups}
        silences = {trial: Silence(seconds, seconds, has_joined=False) for trial, seconds in starting.items()}
        waiting_in_fit = set(map(parent_trial, (*placements, *self._rendezvous.controllers)))
        for trial, group in groups.items():
            if group.waits_for_relay or trial in waiting_in_fit:
                self._health.excuse(group)
            elif group.returned_count < group.world_size and not (group.failure and group.failure.cause == "stall"):
                silences[trial] = self._health.silence_of(group, now)
        return silences

    def _train_time(self) -> float | None:
        group, kept = self._rendezvous.groups.get(NO_TRIAL), self._writer.state.kept(NO_TRIAL)
        if group and group.started and (kept or group.takes_save_requests):
            return time.monotonic() - group.clock_start
        return kept[-1].seconds if kept else None
