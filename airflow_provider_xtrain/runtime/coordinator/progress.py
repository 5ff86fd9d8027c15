"""Tells the watchdog how the workers are doing, and decides whether they are restarted."""

import logging
import time
from dataclasses import dataclass, replace

from ...run.arguments.resources import resource_demand
from ...run.decisions.result import record_failure
from ...run.failures.outcome import Outcome
from ...run.history.chunks import flush_interval
from ...run.history.time_spent import Activity
from ...run.journal.entries import NO_TRIAL
from ...run.journal.stage import parent_trial
from .group import GroupState, RankGroup
from .health import Health
from .messages import JobProgress, RankInfo, Silence, Transfer
from .metrics import Metrics
from .progress_log import ProgressLog
from .relay import Relay
from .rendezvous import Rendezvous
from .run_writer import RunWriter

log = logging.getLogger(__name__)

REPORT_WAIT_WARNING = 60.0


@dataclass
class Progress:
    _writer: RunWriter
    _rendezvous: Rendezvous
    _log: ProgressLog
    _relay: Relay
    _health: Health
    _metrics: Metrics

    def __post_init__(self) -> None:
        self._began = self._busy_at = self._flushed_at = time.monotonic()

    async def warn(self, line: str) -> None:
        """The log gets the line once, however many ranks send it."""
        self._log.add_once(f"WARNING: {line}")

    async def tell(self, line: str) -> None:
        self._log.add_once(line)

    async def transferring(self, caller: RankInfo, transfer: Transfer) -> None:
        group = self._rendezvous.group_of(caller)
        group.note_progress()
        line = group.transfers.update(caller.rank, transfer)
        if line:
            self._log.add(line, group.trial)

    async def was_not_training(self, caller: RankInfo, activity: Activity, seconds: float) -> None:
        self._rendezvous.time_account.was_not_training(caller.trial, activity, seconds)

    async def request_restart(self, trial: str, outcome: Outcome) -> bool:
        """Returns whether the failure policy allows a restart after this failure. If so, it is recorded."""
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
            self._log.add(f"The node {decision.bad_node['host']} is left out from now on: {decision.node_reason}.")
        if decision.action != "restart":
            return False
        if outcome.cause in ("user_error", "storage", "out_of_memory", "collective", "gpu_fault"):
            self._log.add(outcome.detail)
        whom = f"trial {trial}" if trial else "the workers"
        self._log.add(f"Restarting {whom}: {outcome.headline()} ({decision.reason}).")
        return True

    async def poll(self, draining_nodes: list[str], waits_for_resources: bool = False) -> JobProgress:
        """Answer the watchdog. This also flushes the metric history, and asks workers on draining nodes to save."""
        now = time.monotonic()
        groups = self._rendezvous.groups
        if now - self._flushed_at > flush_interval(now - self._began):
            self._flushed_at = now
            self._writer.flush_later()
        if self._rendezvous.placements:
            self._busy_at = now
        for group in groups.values():
            if draining_nodes and any(location.node in draining_nodes for location in group.locations):
                group.save_requests.ask("drain")
            self._warn_of_absent_ranks(group)
        waiting = None
        if self._rendezvous.scheduling_since is not None:
            waiting = now - max(self._rendezvous.scheduling_since, self._busy_at)
        with_gpus = [trial for trial, group in groups.items() if group.locations and group.locations[0].gpu_ids]
        return JobProgress(
            log_lines=self._log.take(),
            waiting=waiting,
            demand=resource_demand(self._writer.spec),
            silences=self._silences(now),
            step=self._metrics.step,
            is_training=any(group.state is not GroupState.JOINING for group in groups.values()),
            time_spent=self._rendezvous.time_account.read(waits_for_resources),
            controllers=dict(self._rendezvous.controllers),
            train_time=self._train_time(),
            learned_limit=self._health.learned_limit,
            trials_with_gpus=with_gpus,
        )

    def _warn_of_absent_ranks(self, group: RankGroup) -> None:
        for absent, waited in group.absent_ranks(REPORT_WAIT_WARNING):
            where = f"in trial {group.trial}, " if group.trial else ""
            self._log.add_once(
                f"WARNING: {where}other ranks have waited {waited:.0f} s in report() for ranks {absent[:20]}, which "
                "have not reported. Every rank must call it the same number of times.",
                subject=f"{group.id} {absent}",
            )

    def _silences(self, now: float) -> dict[str, Silence]:
        groups = self._rendezvous.groups
        placements = self._rendezvous.placements
        silences = {}
        for trial, since in placements.items():
            if trial not in groups:
                silences[trial] = Silence(now - since, now - since, has_joined=False)
        waiting_in_fit = set(map(parent_trial, (*placements, *self._rendezvous.controllers)))
        for trial, group in groups.items():
            has_stalled = group.failure is not None and group.failure.cause == "stall"
            if self._relay.is_waiting(group) or trial in waiting_in_fit:
                self._health.excuse(group)
            elif not group.all_have_returned and not has_stalled:
                silences[trial] = self._health.silence_of(group, now)
        return silences

    def _train_time(self) -> float | None:
        group = self._rendezvous.groups.get(NO_TRIAL)
        kept = self._writer.state.kept(NO_TRIAL)
        if group and group.state is not GroupState.JOINING and (kept or group.save_requests.are_polled):
            return group.train_time
        return kept[-1].seconds if kept else None
