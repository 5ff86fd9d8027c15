"""The coordinator's lines for the task's log: progress, commits and warnings."""

import time

from ...checkpoint.disk import describe_size
from ...run.errors import InputError, suggest
from ...run.history.rows import Row
from ...run.journal.entries import NO_TRIAL
from ...run.values import Json, describe, flatten
from .messages import Transfer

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

    def add_once(self, line: str) -> None:
        if line not in self._warned:
            self._warned.add(line)
            self.add(line)

    def reported(self, row: Row) -> None:
        if not row.checkpoint and time.monotonic() - self._shown_at > PROGRESS_EVERY:
            self._show("Step", row)

    def committed(self, row: Row) -> None:
        self._show("Committed the checkpoint of step", row)

    def _show(self, words: str, row: Row) -> None:
        if not row.trial:  # a sweep prints a table of its trials instead
            self._shown_at = time.monotonic()
            self.add(f"{words} {row.step}: {describe(row.metrics)}")


class TransferLog:
    """Adds up the ranks' parts of each transfer."""

    def __init__(self) -> None:
        self._parts: dict[str, dict[int, Transfer]] = {}
        self._shown_at: dict[str, float] = {}

    def update(self, rank: int, transfer: Transfer) -> str | None:
        """A line for the log, if one is due."""
        label = transfer.label
        parts = self._parts.setdefault(label, {})
        parts[rank] = transfer
        if transfer.is_over and all(part.is_over for part in parts.values()):
            del self._parts[label]
            self._shown_at.pop(label, None)
            return None
        now = time.monotonic()
        if now - self._shown_at.setdefault(label, now - transfer.seconds) < PROGRESS_EVERY:
            return None
        # A rank that has moved nothing may be waiting for a file that another rank on its node fetches.
        if not (moving := [part for part in parts.values() if part.done]):
            return None
        self._shown_at[label] = now
        done, total = sum(part.done for part in moving), sum(part.total for part in moving)
        rate = done / max(part.seconds for part in moving)
        return f"{label}: {describe_size(done)} of {describe_size(total)}, at {describe_size(rate)}/s."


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
