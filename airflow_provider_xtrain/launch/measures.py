"""What a watcher tells a metrics system about a run: its restarts, its last commit, and what its time was spent on."""

import time
from collections.abc import Callable
from typing import Protocol

from ..run.failures.causes import Cause
from ..run.history.time_spent import TimeSpent, time_spent_of, total_of
from ..run.journal.folder import Run, attempt_path
from ..run.journal.state import Attempt, State
from ..run.leases.heartbeat import read_heartbeat

GAUGES_EVERY = 30.0


class MetricsSink(Protocol):
    def count(self, name: str, cause: Cause) -> None:
        """Add one to a counter."""

    def gauge(self, name: str, value: float) -> None:
        """Set a gauge."""


class RunMeasures:
    """Sends the metrics of a run while one of its attempts is watched."""

    def __init__(self, run: Run, attempt: int, sink: MetricsSink, clock: Callable[[], float]) -> None:
        self._run = run
        self._attempt = attempt
        self._sink = sink
        self._clock = clock
        self._next_gauges = clock()
        self._counted: set[str] = set()
        """The files of the events that some watcher is known to have counted."""
        self._time_spent: dict[int, TimeSpent | None] = {}

    def send(self) -> None:
        """Send what is due. The caller has just read the journal."""
        state = self._run.journal.state
        attempts = state.attempts[: self._attempt]
        for attempt in attempts[-2:]:  # the one before may have ended while nobody watched
            self._count_events(attempt)
        if attempts[-1].outcome or self._clock() >= self._next_gauges:
            self._next_gauges = self._clock() + GAUGES_EVERY
            self._sink.gauge("seconds_since_commit", round(_seconds_since_commit(state), 1))
            self._send_time_spent(attempts)

    def _count_events(self, attempt: Attempt) -> None:
        for number, restart in enumerate(attempt.restarts, start=1):
            if self._is_first_to_count(attempt, f"restart-{number}"):
                self._sink.count("restarts", restart.cause)
        outcome = attempt.outcome
        if outcome and outcome.cause not in ("finished", "stopped") and self._is_first_to_count(attempt, "outcome"):
            self._sink.count("failed_attempts", outcome.cause)

    def _is_first_to_count(self, attempt: Attempt, event: str) -> bool:
        """Only the watcher that creates an event's file counts it, even if several watch at the same time."""
        key = attempt_path(attempt.number, f"counted/{event}")
        if key in self._counted:
            return False
        is_first = self._run.store.is_first_to_create(key)
        self._counted.add(key)
        return is_first

    def _send_time_spent(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            if attempt.number == self._attempt or attempt.number not in self._time_spent:
                heartbeat = read_heartbeat(self._run.store, attempt.number)
                self._time_spent[attempt.number] = time_spent_of(attempt, heartbeat)
        recorded = [spent for spent in self._time_spent.values() if spent]
        if recorded:
            total = total_of(recorded)
            self._sink.gauge("useful_share", round(total.useful_share, 3))
            self._sink.gauge("gpu_hours", round(total.gpu_seconds / 3600, 4))


def _seconds_since_commit(state: State) -> float:
    """The time since the last commit, or else since the run began. A finished run has 0, so that an alert ends."""
    if state.result is not None:
        return 0.0
    commits = [attempt.advanced_at for attempt in state.attempts if attempt.advanced_at]
    since = max(commits, default=state.attempts[0].started)
    return max(time.time() - since, 0.0)
