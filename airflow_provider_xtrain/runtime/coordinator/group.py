"""One start of one trial's workers, and the barrier at which its ranks meet."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...checkpoint.reader import CheckpointRef
from ...run.entries import Checkpoint
from ...run.errors import XTrainError
from ...run.history import Row
from ...run.outcome import Outcome
from ...run.values import Json

T = TypeVar("T")


@dataclass(frozen=True)
class RankInfo:
    """Who is calling."""

    trial: str
    token: str
    """The same for all ranks of one start, and new at each restart."""

    rank: int = 0
    size: int = 1


@dataclass(frozen=True)
class WorkerLocation:
    """Where a rank runs, so that it can be examined and killed."""

    node: str
    pid: int
    stacks_file: str


@dataclass(frozen=True)
class Start:
    """A checkpoint to start from, if every node finds it sound."""

    stored: CheckpointRef
    checkpoint: Checkpoint | None = None
    """None for a warm start from outside the run."""


@dataclass(frozen=True)
class Report:
    """One call of `report()`, by all ranks."""

    row: Row
    metrics_by_rank: list[Json]
    owners: dict[str, int]
    """Which rank uploads each file of the checkpoint."""


class UnevenReportsError(XTrainError):
    pass


@dataclass
class _Meeting:
    values: dict[int, Any] = field(default_factory=dict)
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)


class Group:
    def __init__(self, seat: RankInfo) -> None:
        self.trial, self.token, self.size = seat.trial, seat.token, seat.size
        self.places: list[WorkerLocation] = []
        self.starts: list[Start] = []
        """Those not yet found damaged, the preferred first."""
        self.damaged: list[Start] = []
        self.origin: str | None = None
        self.index = 0
        self.clock_zero = self.progressed = time.monotonic()
        self.last: Row | None = None
        self.began = False
        self.reported = False
        self.checkpoint: Checkpoint | None = None
        """The newest one that it started from or committed."""
        self.in_flight: dict[int, Report] = {}
        self.parked = False
        """It waits for Tune or a callback, which is no stall."""
        self.listens = False
        self.notices: set[str] = set()
        """The reasons so far for which a checkpoint was wanted at once."""
        self.noticed = asyncio.Event()
        self.failure: Outcome | None = None
        self._meetings: dict[object, _Meeting] = {}
        self._returned: set[int] = set()

    async def meet(self, key: object, rank: int, value: Any, conclude: Callable[[list[Any]], Awaitable[T]]) -> T:
        """Wait for every rank's value. `conclude` runs once, and all get what it returns or raises."""
        meeting = self._meetings.setdefault(key, _Meeting())
        meeting.values[rank] = value
        if len(meeting.values) == self.size:
            del self._meetings[key]
            try:
                meeting.outcome.set_result(await conclude([meeting.values[one] for one in range(self.size)]))
            except Exception as error:
                meeting.outcome.set_exception(error)
            self.progressed = time.monotonic()
        else:
            self._fail_hopeless_meetings()
        return await meeting.outcome  # type: ignore[no-any-return]

    def returned(self, rank: int) -> None:
        self._returned.add(rank)
        self._fail_hopeless_meetings()

    def disband(self) -> None:
        for meeting in self._meetings.values():
            meeting.outcome.set_exception(XTrainError("These workers were replaced."))
        self._meetings.clear()

    def notify(self, reason: str) -> None:
        if reason not in self.notices:
            self.notices.add(reason)
            self.noticed.set()

    def _fail_hopeless_meetings(self) -> None:
        for key, meeting in list(self._meetings.items()):
            if key != "end" and (absent := self._returned - set(meeting.values)):
                del self._meetings[key]
                meeting.outcome.set_exception(
                    UnevenReportsError(
                        f"Rank {min(absent)} returned while others wait for it in report(). "
                        "Every rank must call ray.train.report() the same number of times."
                    )
                )
