"""The coordinator's lines for the task's log: progress, commits and warnings."""

import time

from ...run.entries import NO_TRIAL
from ...run.errors import InputError, suggest
from ...run.history import Row
from ...run.values import Json, describe, flatten

PROGRESS_EVERY = 10.0


class ProgressLog:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._warned: set[str] = set()
        self._shown_at = 0.0

    def take(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines

    def add(self, line: str, trial: str = NO_TRIAL) -> None:
        self._lines.append(f"Trial {trial}: {line}" if trial else line)

    def warn_once(self, subject: str, line: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self.add(f"WARNING: {line}")

    def reported(self, row: Row) -> None:
        if not row.checkpoint and time.monotonic() - self._shown_at > PROGRESS_EVERY:
            self._show("Step", row)

    def committed(self, row: Row) -> None:
        self._show("Committed the checkpoint of step", row)

    def _show(self, words: str, row: Row) -> None:
        if not row.trial:  # a sweep prints a table of its trials instead
            self._shown_at = time.monotonic()
            self.add(f"{words} {row.step}: {describe(row.metrics)}")


class RankingMetric:
    """Whether the task's `metric` has been reported."""

    def __init__(self, name: str | None, log: ProgressLog) -> None:
        self._missing = name
        self._others: set[str] = set()
        self._log = log

    def look_in(self, metrics: Json) -> None:
        if self._missing:
            self._others.update(flatten(metrics))
            self._missing = None if self._missing in self._others else self._missing

    def warn_if_missing(self) -> None:
        """Only a warning, as a metric may be computed only now and then."""
        if name := self._missing:
            advice = f"If it never is, this fails at the end. {suggest(name, self._others)}"
            self._log.warn_once(name, f"the metric {name!r} has not been reported yet. {advice}")

    def require(self) -> None:
        if name := self._missing:
            raise InputError(f"The metric {name!r} was never reported. {suggest(name, self._others)}")
