"""The state of one start of one trial's workers, and the barrier at which their calls are paired."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...run.errors import XTrainError
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row
from ...run.journal.entries import Checkpoint
from .messages import RankInfo, Report, StartingPoint, WorkerLocation
from .progress_log import TransferLog

T = TypeVar("T")


class UnevenReportsError(XTrainError):
    pass


class OtherRankFailedError(XTrainError):
    pass


@dataclass
class _Barrier:
    values: dict[int, Any] = field(default_factory=dict)
    since: float = field(default_factory=time.monotonic)
    answer: asyncio.Future[Any] = field(default_factory=asyncio.Future)


class RankGroup:
    def __init__(self, first: RankInfo) -> None:
        self.trial, self.id, self.world_size = first.trial, first.group_id, first.world_size
        self.locations: list[WorkerLocation] = []
        self.start: StartingPoint | None = None
        self.origin: str | None = None
        self.started = False
        """Whether all ranks have joined."""
        self.loaded: set[int] = set()
        """The ranks that have read what they need of `start`."""
        self.start_is_recorded = False
        self.report_count = 0
        """Includes the reports that led to the checkpoint that it started from."""
        self.clock_start = self.progressed_at = time.monotonic()
        self.saving_at = 0.0
        """When a rank last said that it was busy with a save."""
        self.transfers = TransferLog()
        self.has_reported = False
        self.last_row: Row | None = None
        self.last_loss_step = -1
        self.steps_not_finite: dict[str, list[int]] = {}
        """For each loss whose last value was NaN or infinite: the first steps of that stretch."""
        self.source = ""
        """The URI of `resume_from_checkpoint`, once these workers are known to have asked for it."""
        self.checkpoint: Checkpoint | None = None
        """The newest one that it started from or committed."""
        self.uploading: dict[int, Report] = {}
        self.to_relay: dict[int, Report] = {}
        self.waits_for_relay = False
        """It waits for Tune or a callback to take a report, which is not a stall."""
        self.takes_save_requests = False
        self.longest_step = 0.0
        self.save_requests: set[str] = set()
        """The reasons so far for which it was asked to save at once."""
        self.save_requested = asyncio.Event()
        self.scans_asked_for = 0
        """The number of the newest look at a script's working folder that a rank has asked for."""
        self.scan_asked_for = asyncio.Condition()
        self.files_left: set[str] = set()
        """Some of what the ranks that have returned wrote to their working folders."""
        self.failure: Outcome | None = None
        self._barriers: dict[object, _Barrier] = {}
        self._returned: set[int] = set()
        self._aborted: dict[object, XTrainError] = {}

    async def gather(
        self, key: object, rank: int, value: Any, combine: Callable[[list[Any]], Awaitable[T]], is_progress: bool = True
    ) -> T:
        """Wait for every rank's value under this key. `combine` runs once, and all get what it returns or raises."""
        if error := self._aborted.get(key):
            raise error
        barrier = self._barriers.setdefault(key, _Barrier())
        barrier.values[rank] = value
        if len(barrier.values) == self.world_size:
            del self._barriers[key]
            try:
                barrier.answer.set_result(await combine([barrier.values[one] for one in range(self.world_size)]))
            except Exception as error:
                barrier.answer.set_exception(error)
            if is_progress:
                self.progressed_at = time.monotonic()
        else:
            self._fail_barriers_of_returned_ranks()
        return await barrier.answer  # type: ignore[no-any-return]

    def absent_ranks(self, after: float) -> Iterator[tuple[list[int], float]]:
        """The ranks for which others have waited in `report()` for more than `after` seconds, and how long."""
        for key, barrier in self._barriers.items():
            if isinstance(key, tuple) and key[0] == "report" and (waited := time.monotonic() - barrier.since) > after:
                yield [rank for rank in range(self.world_size) if rank not in barrier.values], waited

    @property
    def step(self) -> int | None:
        """The last step that these workers have reported, or else that of the checkpoint that they started from."""
        latest = self.last_row or self.checkpoint
        return latest.step if latest else None

    @property
    def returned_ranks(self) -> set[int]:
        return set(self._returned)

    def note_progress(self) -> None:
        self.progressed_at = time.monotonic()

    def returned(self, rank: int) -> None:
        self._returned.add(rank)
        self._fail_barriers_of_returned_ranks()

    @property
    def returned_count(self) -> int:
        return len(self._returned)

    def cancel(self) -> None:
        for barrier in self._barriers.values():
            barrier.answer.set_exception(XTrainError("These workers were replaced."))
        self._barriers.clear()

    def abort(self, key: object, error: XTrainError) -> None:
        """Fail the ranks that wait under this key, and those that come later."""
        self._aborted[key] = error
        if barrier := self._barriers.pop(key, None):
            barrier.answer.set_exception(error)

    def request_save(self, reason: str) -> None:
        if reason not in self.save_requests:
            self.save_requests.add(reason)
            self.save_requested.set()

    def _fail_barriers_of_returned_ranks(self) -> None:
        """All but the barrier named "end", which ranks enter after their function has returned."""
        for key, barrier in list(self._barriers.items()):
            if key != "end" and (absent := self._returned.difference(barrier.values)):
                del self._barriers[key]
                barrier.answer.set_exception(
                    UnevenReportsError(
                        f"Rank {min(absent)} returned while others wait for it in report(). "
                        "Every rank must call ray.train.report() the same number of times."
                    )
                )
