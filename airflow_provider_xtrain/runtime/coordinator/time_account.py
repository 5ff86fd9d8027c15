"""Adds up where the job's time goes. Time that it does not count is the job's start, or a restart."""

import time
from collections import defaultdict
from collections.abc import Callable

from ...run.history.time_spent import Activity, TimeSpent


class TimeAccount:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._counted_until = clock()
        self._seconds: dict[str, float] = defaultdict(float)
        self._running: dict[str, float] = {}
        """How many GPUs each running trial has."""
        self._trained: dict[str, float] = {}
        """For each trial that has not ended: its share of the training time since its workers last started."""
        self._saved: dict[str, float] = {}
        """The value of `_trained` at its newest committed checkpoint."""

    def workers_started(self, trial: str, gpus: float = 0) -> None:
        self._advance()
        lost = self._unsaved(trial)
        self._seconds["training"] -= lost
        self._seconds["redone"] += lost
        self._running[trial] = gpus
        self._trained[trial] = self._saved[trial] = 0.0

    def workers_ended(self, trial: str) -> None:
        self._advance()
        self._running.pop(trial, None)

    def trial_ended(self, trial: str) -> None:
        self.workers_ended(trial)
        self._trained.pop(trial, None)

    def was_not_training(self, trial: str, activity: Activity, seconds: float) -> None:
        if trial in self._running:
            self._advance()
            share = min(seconds / len(self._running), self._trained[trial])
            self._trained[trial] -= share
            self._seconds["training"] -= share
            self._seconds[activity] += share

    def trained(self, trial: str) -> float:
        """Take this at a report, and pass it to `committed`."""
        self._advance()
        return self._trained.get(trial, 0.0)

    def committed(self, trial: str, trained: float) -> None:
        self._saved[trial] = trained

    def read(self, waits_for_resources: bool) -> TimeSpent:
        """`waits_for_resources` holds for the time since the last call."""
        self._advance(waits_for_resources)
        return TimeSpent(**self._seconds, unsaved=sum(map(self._unsaved, self._trained)))

    def _unsaved(self, trial: str) -> float:
        return max(self._trained.get(trial, 0.0) - self._saved.get(trial, 0.0), 0.0)

    def _advance(self, is_waiting: bool = False) -> None:
        now = self._clock()
        passed, self._counted_until = now - self._counted_until, now
        if self._running or is_waiting:
            self._seconds["training" if self._running else "waiting"] += passed
        self._seconds["gpu_seconds"] += passed * sum(self._running.values())
        for trial in self._running:
            self._trained[trial] += passed / len(self._running)
