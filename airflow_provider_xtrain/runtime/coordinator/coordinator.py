"""The meeting point of an attempt's workers: it pairs their reports and commits their checkpoints.

It runs as one Ray actor beside the driver, but is plain asyncio and imports no Ray.
"""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from ...checkpoint.reader import CheckpointRef
from ...run.chunks import flush_interval
from ...run.entries import Checkpoint, Damaged, Manifest
from ...run.errors import DamagedCheckpointError, InputError, StorageError, XTrainError
from ...run.folder import Run, attempt_path
from ...run.history import Row, step_of
from ...run.outcome import Outcome
from ...run.result import record_restart
from ...run.values import Json
from ..common.process import ACCESS
from .group import Group, RankInfo, Report, Start, WorkerLocation
from .progress_log import ProgressLog, RankingMetric
from .run_writer import RunWriter

T = TypeVar("T")


@dataclass(frozen=True)
class RankReport:
    """What one rank brings to a `report()`."""

    metrics: Json
    files: Mapping[str, object]
    """Its checkpoint's files, each with a value that differs if two ranks' files of that name do."""

    asked_for_checkpoint: bool


@dataclass(frozen=True)
class Status:
    news: list[str]
    waiting: float
    """Seconds since any worker held resources."""

    silences: dict[str, tuple[float, list[WorkerLocation]]]
    """Seconds since each running trial last made progress, and where its ranks are."""

    step: int | None


class Ledger:
    def __init__(self, run_uri: str, attempt: int) -> None:
        self._books = RunWriter(Run(run_uri, ACCESS), attempt)
        self._spec = self._books.spec
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="xtrain-books")
        self._janitor = ThreadPoolExecutor(1, thread_name_prefix="xtrain-janitor")
        # Not this attempt's own: the job does not wait for us to start, and may have uploaded Tune's state already.
        self._janitor.submit(self._books.delete, self._books.strays())
        self._groups: dict[str, Group] = {}
        self._placed: dict[str, tuple[float, Any]] = {}
        self._mail: dict[str, asyncio.Queue[Report]] = defaultdict(asyncio.Queue)
        self._news = ProgressLog()
        self._metric = RankingMetric(self._spec.metric, self._news)
        self._step: int | None = None
        self._began = self._busy_at = self._flushed_at = time.monotonic()
        for checkpoint in self._books.state.kept():
            self._metric.look_in(checkpoint.metrics)

    # For workers, in the order they call.

    async def join(self, seat: RankInfo, place: WorkerLocation) -> Start | None:
        """The first checkpoint to try, or None to train from nothing."""
        if seat.trial not in self._groups or self._groups[seat.trial].token != seat.token:
            self._dismiss(seat.trial)
            self._groups[seat.trial] = Group(seat)
        group = self._group(seat)

        async def conclude(places: list[WorkerLocation]) -> Start | None:
            group.places = places
            group.starts = await self._write(lambda: self._starts(group))
            if not group.starts:
                await self._begin(group, None)
            return next(iter(group.starts), None)

        return await group.meet("join", seat.rank, place, conclude)

    async def checked(self, seat: RankInfo, uri: str, problem: str | None) -> Start:
        """The same start if every rank found it sound, else the next to try."""
        group = self._group(seat)

        async def conclude(problems: list[str | None]) -> Start:
            if not (problem := next(filter(None, problems), None)):
                await self._begin(group, group.starts[0])
                return group.starts[0]
            self._news.tell(f"A checkpoint is damaged: {problem}", group.trial)
            group.damaged.append(group.starts.pop(0))
            if not group.starts:
                raise DamagedCheckpointError(
                    f"No sound checkpoint is left ({len(group.damaged)} tried): {problem} Training will not start "
                    "from zero in silence. Restore the files, or trigger a new DAG run to start over."
                )
            return group.starts[0]

        return await group.meet(uri, seat.rank, problem, conclude)

    async def log(self, seat: RankInfo, lines: list[tuple[int, float, Json]]) -> None:
        group = self._group(seat)
        group.progressed = time.monotonic()
        for step, at, metrics in lines:
            self._note(group, Row(step, metrics, at, self._books.attempt, group.trial))

    async def report(self, seat: RankInfo, call: int, offer: RankReport) -> Report:
        group = self._group(seat)

        async def conclude(offers: list[RankReport]) -> Report:
            group.index += 1
            owners = self._share_out(offers)
            name = "-".join(filter(None, (group.trial, f"{group.index:06d}", uuid.uuid4().hex[:6])))
            row = Row(
                step_of(offers[0].metrics, group.index),
                offers[0].metrics,
                time.time(),
                self._books.attempt,
                group.trial,
                group.index,
                round(time.monotonic() - group.clock_zero, 3),
                attempt_path(self._books.attempt, f"checkpoints/{name}") if owners else None,
            )
            if group.checkpoint and not group.reported and not any(one.asked_for_checkpoint for one in offers):
                self._news.tell(
                    f"WARNING: there is a checkpoint of step {group.checkpoint.step}, but the function reported "
                    "without calling get_checkpoint(). It has STARTED OVER. Load the checkpoint when it begins.",
                    group.trial,
                )
            group.reported = True
            self._note(group, row)
            report = Report(row, [one.metrics for one in offers], owners)
            if owners:
                group.in_flight[call] = report
            return report

        return await group.meet(("report", call), seat.rank, offer, conclude)

    async def barrier(self, seat: RankInfo, key: object) -> None:
        await self._group(seat).meet(key, seat.rank, None, lambda _: asyncio.sleep(0))

    async def uploaded(self, seat: RankInfo, call: int, files: Manifest | str) -> Checkpoint:
        """Commit, once every rank has sent its checksums. A rank whose upload failed sends the reason."""
        group = self._group(seat)

        async def conclude(parts: list[Any]) -> Checkpoint:
            row = group.in_flight[call].row
            assert row.checkpoint is not None
            assert row.index is not None
            try:
                if failure := next((part for part in parts if isinstance(part, str)), None):
                    raise StorageError(f"The checkpoint of step {row.step} could not be saved. {failure}")
                manifest = {name: about for part in parts for name, about in part.items()}
                checkpoint = Checkpoint(
                    row.checkpoint, manifest, row.metrics, row.step, row.index, row.seconds, row.trial, group.origin
                )
                await self._commit(checkpoint)
            finally:
                del group.in_flight[call]
            group.checkpoint = checkpoint
            self._news.committed(row)
            self._metric.doubt()
            return checkpoint

        return await group.meet(("uploaded", call), seat.rank, files, conclude)

    async def hand_over(self, seat: RankInfo, call: int, report: Report) -> None:
        """Pass a report to `take`, and wait until it has been dealt with."""
        group = self._group(seat)

        async def conclude(_: list[None]) -> None:
            group.parked = True
            self._mail[group.trial].put_nowait(report)
            await self._mail[group.trial].join()
            group.parked = False

        await group.meet(("hand over", call), seat.rank, None, conclude)

    async def listen(self, seat: RankInfo, timeout: float) -> int:
        """How often a checkpoint was wanted at once, because a node is going away or the job is stopping."""
        group = self._group(seat)
        group.listens = True
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(group.noticed.wait(), timeout)
        group.noticed.clear()
        return len(group.notices)

    async def kept(self, seat: RankInfo) -> list[Checkpoint]:
        return self._books.state.kept(seat.trial)

    async def returned(self, seat: RankInfo) -> None:
        group = self._group(seat)
        group.returned(seat.rank)
        if group.starts and group.starts[0].checkpoint is None and group.last is None:
            raise InputError(
                "The function started from resume_from_checkpoint and returned without reporting anything. It "
                "probably took the upstream's epoch count for its own. When os.environ['XTRAIN_START'] is 'warm', "
                "load the weights only."
            )
        if group.reported:
            self._metric.require()

    async def failed(self, trial: str, outcome: Outcome, token: str | None = None) -> None:
        """The first failure is the cause, and later ones are its effects."""
        group = self._groups.get(trial)
        if group and token in (None, group.token) and group.failure is None:
            group.failure = outcome

    # For those who run workers.

    async def placed(self, trial: str, reservation: Any = None) -> None:
        """A trial has its resources, and its workers are starting."""
        self._placed[trial] = time.monotonic(), reservation

    async def take(self, trial: str, done_with_last: bool) -> Report:
        if done_with_last:
            self._mail[trial].task_done()
        return await self._mail[trial].get()

    async def dismiss(self, trial: str) -> tuple[Outcome | None, Row | None]:
        """A trial's workers are gone, or about to be. Returns their first failure and their last row."""
        self._placed.pop(trial, None)
        group = self._dismiss(trial)
        return (group.failure, group.last) if group else (None, None)

    async def vacate(self, trial: str) -> None:
        """Nobody takes this trial's reports any more."""
        self._mail.pop(trial, None)
        await self.dismiss(trial)

    async def reservation(self, trial: str) -> Any:
        return self._placed.get(trial, (0, None))[1]

    async def restart(self, trial: str, outcome: Outcome) -> bool:
        allowed = await self._write(lambda: record_restart(self._books.run, self._books.attempt, outcome, trial))
        if allowed:
            if outcome.cause in ("user_error", "storage", "out_of_memory"):
                self._news.tell(outcome.detail)
            self._news.tell(f"Restarting {f'trial {trial}' if trial else 'the workers'}: {outcome.headline()}.")
        return allowed

    # For the job's watchdog.

    async def status(self, draining_nodes: list[str]) -> Status:
        now = time.monotonic()
        if now - self._flushed_at > flush_interval(now - self._began):
            self._flushed_at = now
            self._writer.submit(self._books.flush)
        if self._placed:
            self._busy_at = now
        silences: dict[str, tuple[float, list[WorkerLocation]]] = {
            trial: (now - since, []) for trial, (since, _) in self._placed.items() if trial not in self._groups
        }
        for trial, group in self._groups.items():
            if any(place.node in draining_nodes for place in group.places):
                group.notify("drain")
            if not group.parked and not (group.failure and group.failure.cause == "stall"):
                silences[trial] = now - group.progressed, group.places
        return Status(self._news.take(), now - self._busy_at, silences, self._step)

    async def wind_down(self, grace: float) -> None:
        """Let checkpoints in flight commit, and give each `Loop` the chance of a last one."""
        owed = [
            (group, group.index + 1 if group.listens else _newest_in_flight(group)) for group in self._groups.values()
        ]
        for group, _ in owed:
            group.notify("stop")
        give_up = time.monotonic() + grace
        while time.monotonic() < give_up and any(self._owes(group, index) for group, index in owed):
            await asyncio.sleep(0.05)

    async def close(self, sweep: bool) -> None:
        await self._write(self._books.flush)
        strays = await self._write(lambda: self._books.strays(own=True)) if sweep else []
        await asyncio.wrap_future(self._janitor.submit(self._books.delete, strays))

    def _owes(self, group: Group, index: int) -> bool:
        return self._groups.get(group.trial) is group and (group.checkpoint.index if group.checkpoint else 0) < index

    def _group(self, seat: RankInfo) -> Group:
        group = self._groups.get(seat.trial)
        if group is None or group.token != seat.token:
            raise XTrainError("These workers were replaced.")
        return group

    def _dismiss(self, trial: str) -> Group | None:
        if group := self._groups.pop(trial, None):
            group.disband()
        return group

    async def _write(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._writer.submit(work))

    async def _commit(self, checkpoint: Checkpoint) -> None:
        dropped = await self._write(lambda: self._books.commit(checkpoint))
        # What another trial is still copying is left for the sweep at the end.
        starting = (start for group in self._groups.values() if not group.began for start in group.starts)
        in_use = {start.checkpoint.path for start in starting if start.checkpoint}
        self._janitor.submit(self._books.delete, [path for path in dropped if path not in in_use])

    def _starts(self, group: Group) -> list[Start]:
        """The run's own progress always wins over `resume_from_checkpoint`."""
        if own := self._books.state.kept(group.trial):
            group.origin = own[-1].origin
            return self._offer(own[::-1])
        if self._spec.resume_from_checkpoint:
            return [Start(CheckpointRef.find(self._spec.resume_from_checkpoint, ACCESS))]
        return []

    def _offer(self, checkpoints: list[Checkpoint]) -> list[Start]:
        return [Start(CheckpointRef(self._books.run.uri_of(one.path), one.files), one) for one in checkpoints]

    async def _begin(self, group: Group, start: Start | None) -> None:
        if damaged := [one.checkpoint for one in group.damaged if one.checkpoint]:
            entry = Damaged(damaged[0].trial, [one.path for one in damaged])
            await self._write(lambda: self._books.append(entry))
        group.began = True
        group.checkpoint = checkpoint = start.checkpoint if start else None
        group.clock_zero = time.monotonic() - (checkpoint.seconds if checkpoint else 0)
        if checkpoint:
            group.index = checkpoint.index
            self._step = None if group.trial else checkpoint.step
            self._news.tell(f"Loaded and verified the checkpoint of step {checkpoint.step}.", group.trial)
        elif start:
            self._news.tell(f"Starting warm from {start.stored.uri}", group.trial)
        resumed = checkpoint.path if checkpoint else None
        self._books.note(
            {"resumed": resumed, "trial": group.trial, "time": time.time(), "attempt": self._books.attempt}
        )

    def _note(self, group: Group, row: Row) -> None:
        self._books.note(row)
        group.last = row
        self._metric.look_in(row.metrics)
        self._news.reported(row)
        self._step = None if group.trial else row.step

    def _share_out(self, offers: list[RankReport]) -> dict[str, int]:
        """Ranks often save the same file. The lowest rank's is kept, so that each has one checksum."""
        owners: dict[str, int] = {}
        for rank, offer in enumerate(offers):
            for name, sample in offer.files.items():
                owner = owners.setdefault(name, rank)
                if sample != offers[owner].files[name]:
                    self._news.warn_once(
                        name,
                        f"ranks {owner} and {rank} both saved {name}, with different content. Only rank {owner}'s "
                        "is kept. Put the rank in the name of each shard.",
                    )
        return owners


def _newest_in_flight(group: Group) -> int:
    return max((report.row.index or 0 for report in group.in_flight.values()), default=0)
