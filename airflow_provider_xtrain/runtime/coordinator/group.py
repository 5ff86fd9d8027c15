"""The state of one start of one trial's workers, and the barriers at which their calls are paired."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from ...run.errors import XTrainError
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row
from ...run.journal.entries import Checkpoint
from .messages import RankInfo, StartingPoint, WorkerLocation
from .progress_log import TransferLog
from .requests import RequestCount, SaveRequests

log = logging.getLogger(__name__)
T = TypeVar("T")

AFTER_RETURN = "end"
"""The key of the one barrier that ranks enter after their function has returned."""


class UnevenReportsError(XTrainError):
    pass


class OtherRankFailedError(XTrainError):
    pass


class GroupState(Enum):
    JOINING = auto()
    """Some rank has not joined yet, or the checkpoint to start from is being chosen."""

    LOADING = auto()
    """The ranks know their checkpoint, and may still find it damaged. The history does not show their start yet."""

    TRAINING = auto()


@dataclass
class _Barrier:
    values: dict[int, Any] = field(default_factory=dict)
    since: float = field(default_factory=time.monotonic)
    answer: asyncio.Future[Any] = field(default_factory=asyncio.Future)


class RankGroup:
    """Any part of the coordinator may read these fields. Only the methods here, or a field's own, change them."""

    def __init__(self, first: RankInfo) -> None:
        self.trial = first.trial
        self.id = first.group_id
        self.world_size = first.world_size
        self.state = GroupState.JOINING
        self.locations: list[WorkerLocation] = []
        self.start: StartingPoint | None = None
        self.origin: str | None = None
        """The `origin` of the checkpoints that these workers commit."""
        self.checkpoint: Checkpoint | None = None
        """The newest checkpoint that these workers have started from or committed."""
        self.report_count = 0
        """The count includes the reports that led to the checkpoint that they started from."""
        self.last_row: Row | None = None
        self.progressed_at = time.monotonic()
        self.loaded_ranks: set[int] = set()
        self.returned_ranks: set[int] = set()
        self.files_left: set[str] = set()
        """Some of what the ranks that have returned wrote to their working folders."""
        self.failure: Outcome | None = None
        self.save_requests = SaveRequests()
        self.scan_requests = RequestCount()
        self.transfers = TransferLog()
        self._clock_start = time.monotonic()
        self._barriers: dict[object, _Barrier] = defaultdict(_Barrier)
        self._aborted: dict[object, XTrainError] = {}

    @property
    def step(self) -> int | None:
        """The last step that these workers have reported, or else that of the checkpoint that they started from."""
        latest = self.last_row or self.checkpoint
        return latest.step if latest else None

    @property
    def train_time(self) -> float:
        """Seconds of training, including those that led to the checkpoint that these workers started from."""
        return time.monotonic() - self._clock_start

    @property
    def warm_start_uri(self) -> str:
        """The URI of `resume_from_checkpoint` if these workers start from it, or ""."""
        if self.start is None or self.start.checkpoint:
            return ""
        return self.start.ref.uri

    @property
    def has_reported(self) -> bool:
        if self.start and self.start.checkpoint:
            return self.report_count > self.start.checkpoint.index
        return self.report_count > 0

    @property
    def all_have_loaded(self) -> bool:
        return len(self.loaded_ranks) == self.world_size

    @property
    def all_have_returned(self) -> bool:
        return len(self.returned_ranks) == self.world_size

    def note_locations(self, locations: list[WorkerLocation]) -> None:
        self.locations = locations

    def note_new_process(self, rank: int, location: WorkerLocation) -> None:
        self.locations[rank] = replace(self.locations[rank], pid=location.pid, stacks_file=location.stacks_file)

    def begin_loading(self, start: StartingPoint | None, origin: str | None) -> None:
        self.state = GroupState.LOADING
        self.start = start
        self.origin = origin
        self._clock_start = time.monotonic()
        if start and start.checkpoint:
            self.checkpoint = start.checkpoint
            self.report_count = start.checkpoint.index
            self._clock_start -= start.checkpoint.seconds

    def note_load(self, rank: int) -> None:
        self.loaded_ranks.add(rank)

    def begin_training(self) -> None:
        self.state = GroupState.TRAINING

    def count_report(self) -> int:
        """Returns the new report's position among the trial's reports."""
        self.report_count += 1
        return self.report_count

    def note_row(self, row: Row) -> None:
        self.last_row = row

    def note_commit(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def note_progress(self) -> None:
        self.progressed_at = time.monotonic()

    def note_return(self, rank: int, files_left: Sequence[str]) -> None:
        self.returned_ranks.add(rank)
        self.files_left.update(files_left)
        self._fail_barriers_of_returned_ranks()

    def note_failure(self, outcome: Outcome) -> None:
        """Keep the first failure. A collective error gives way to any other, which is its likely cause."""
        if self.failure is None or (self.failure.cause == "collective" and outcome.cause != "collective"):
            self.failure = outcome
        self.abort(AFTER_RETURN, OtherRankFailedError(outcome.message))

    async def gather(
        self, key: object, rank: int, value: Any, combine: Callable[[list[Any]], Awaitable[T]], is_progress: bool = True
    ) -> T:
        """Wait for every rank's value under this key. `combine` runs once, and all get what it returns or raises."""
        if key in self._aborted:
            raise self._aborted[key]
        barrier = self._barriers[key]
        barrier.values[rank] = value
        if len(barrier.values) == self.world_size:
            del self._barriers[key]
            values = [barrier.values[index] for index in range(self.world_size)]
            try:
                barrier.answer.set_result(await combine(values))
            except Exception as error:
                barrier.answer.set_exception(error)
            if is_progress:
                self.note_progress()
        else:
            self._fail_barriers_of_returned_ranks()
        return await barrier.answer  # type: ignore[no-any-return]

    def absent_ranks(self, after: float) -> Iterator[tuple[list[int], float]]:
        """Yields the ranks for which others have waited in `report()` for more than `after` seconds, and how long."""
        for key, barrier in self._barriers.items():
            waited = time.monotonic() - barrier.since
            if isinstance(key, tuple) and key[0] == "report" and waited > after:
                yield [rank for rank in range(self.world_size) if rank not in barrier.values], waited

    def cancel(self) -> None:
        for key in list(self._barriers):
            self._fail_barrier(key, XTrainError("These workers were replaced."))

    def abort(self, key: object, error: XTrainError) -> None:
        """Fail the ranks that wait under this key, and those that come later."""
        self._aborted[key] = error
        if key in self._barriers:
            self._fail_barrier(key, error)

    def _fail_barrier(self, key: object, error: XTrainError) -> None:
        log.debug("The ranks that wait at %r fail: %s", key, error)
        self._barriers.pop(key).answer.set_exception(error)

    def _fail_barriers_of_returned_ranks(self) -> None:
        for key in self._barriers.keys() - {AFTER_RETURN}:
            absent = self.returned_ranks.difference(self._barriers[key].values)
            if absent:
                message = (
                    f"Rank {min(absent)} returned while others wait for it in report(). "
                    "Every rank must call ray.train.report() the same number of times."
                )
                self._fail_barrier(key, UnevenReportsError(message))


class PerGroup(Generic[T]):
    """A part's own state for each group. It is made on first use, and freed with the group."""

    def __init__(self, make: Callable[[RankGroup], T]) -> None:
        self._make = make
        self._values: WeakKeyDictionary[RankGroup, T] = WeakKeyDictionary()

    def __getitem__(self, group: RankGroup) -> T:
        if group not in self._values:
            self._values[group] = self._make(group)
        return self._values[group]
