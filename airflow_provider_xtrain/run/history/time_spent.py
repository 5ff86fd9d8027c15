"""Where an attempt's time went. The job writes it into its heartbeat."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from ..journal.state import Attempt
from ..values import Json, build

Activity = Literal["starting", "loading", "saving"]
"""What a worker does besides training."""

_LABELS = {"saving": "stalled by saves"}


@dataclass(frozen=True)
class TimeSpent:
    """Seconds by activity. Trials that run at the same time share each second."""

    waiting: float = 0
    starting: float = 0
    loading: float = 0
    training: float = 0
    saving: float = 0
    redone: float = 0
    unsaved: float = 0
    """The part of `training` that no checkpoint holds yet."""

    gpu_seconds: float = 0
    """The time for which workers ran, times their GPUs. It is not one of `parts`."""

    @property
    def parts(self) -> dict[str, float]:
        return {
            name: round(seconds, 1) for name, seconds in vars(self).items() if name not in ("unsaved", "gpu_seconds")
        }

    @property
    def total(self) -> float:
        return float(sum(vars(self).values()) - self.unsaved - self.gpu_seconds)

    @property
    def useful_share(self) -> float:
        return self.training / self.total if self.total else 0.0

    def interrupted(self) -> TimeSpent:
        return replace(self, training=self.training - self.unsaved, redone=self.redone + self.unsaved, unsaved=0)

    def describe(self) -> str:
        parts = (f"{_LABELS.get(name, name)} {seconds:,.1f} s" for name, seconds in self.parts.items() if seconds)
        return f"{self.useful_share:.0%} useful: {', '.join(parts)}"

    def to_json(self) -> Json:
        return {**self.parts, "useful_share": round(self.useful_share, 3)}


def total_of(times: Iterable[TimeSpent]) -> TimeSpent:
    by_field = zip(*(vars(spent).values() for spent in times), strict=True)
    return TimeSpent(*map(sum, by_field))


def time_spent_of(attempt: Attempt, heartbeat: Json) -> TimeSpent | None:
    """An attempt's time up to its last heartbeat. None if its job never started, or its release did not record it."""
    if "time_spent" not in heartbeat:
        return None
    spent = build(TimeSpent, heartbeat["time_spent"])
    if attempt.outcome and attempt.outcome.cause != "finished":
        return spent.interrupted()
    return spent
