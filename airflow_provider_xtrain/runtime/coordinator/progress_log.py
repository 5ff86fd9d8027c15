"""The coordinator's lines for the task's log: progress, commits and warnings."""

import time
from dataclasses import dataclass, field

from ...checkpoint.disk import describe_size
from ...run.history.rows import Row
from ...run.journal.entries import NO_TRIAL
from ...run.values import describe
from .messages import Transfer

PROGRESS_EVERY = 10.0


class ProgressLog:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._subjects: set[str] = set()
        self._shown_at = 0.0

    def take(self) -> list[str]:
        lines = self._lines
        self._lines = []
        return lines

    def add(self, line: str, trial: str = NO_TRIAL) -> None:
        if trial:
            line = f"Trial {trial}: {line}"
        self._lines.append(line)

    def add_once(self, line: str, subject: str = "") -> None:
        """Lines with the same `subject` count as one, whatever their words."""
        subject = subject or line
        if subject not in self._subjects:
            self._subjects.add(subject)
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


@dataclass
class _Parts:
    """The ranks' parts of one transfer."""

    shown_at: float
    unfinished: set[int] = field(default_factory=set)
    moving: dict[int, Transfer] = field(default_factory=dict)
    """The parts that have moved bytes. Other ranks may be waiting for a file that a rank on their node fetches."""


class TransferLog:
    """Adds up the ranks' parts of each transfer."""

    def __init__(self) -> None:
        self.saving_at = 0.0
        """When a rank last said that it was busy with a save."""
        self._parts: dict[str, _Parts] = {}

    def update(self, rank: int, transfer: Transfer) -> str | None:
        """Returns a line for the log, if one is due."""
        now = time.monotonic()
        if transfer.saves:
            self.saving_at = now
        parts = self._parts.setdefault(transfer.label, _Parts(shown_at=now - transfer.seconds))
        if transfer.done:
            parts.moving[rank] = transfer
        if transfer.is_over:
            parts.unfinished.discard(rank)
        else:
            parts.unfinished.add(rank)
        if not parts.unfinished:
            del self._parts[transfer.label]
            return None
        if now - parts.shown_at < PROGRESS_EVERY or not parts.moving:
            return None
        parts.shown_at = now
        done = sum(part.done for part in parts.moving.values())
        total = sum(part.total for part in parts.moving.values())
        rate = done / max(part.seconds for part in parts.moving.values())
        return f"{transfer.label}: {describe_size(done)} of {describe_size(total)}, at {describe_size(rate)}/s."
