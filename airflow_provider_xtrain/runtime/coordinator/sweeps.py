"""The ledger of a sweep: it also records trials, and tells each what Tune has yet to hear from it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from ...run.entries import Checkpoint, Trial, TrialStatus, TrialUpdate
from ...run.heartbeat import read_heartbeat
from ...run.history import Row, read_lines, surviving
from ...run.values import Json, digest, merge
from .coordinator import Ledger
from .group import Group, Start


@dataclass(frozen=True)
class TrialStart:
    """What Tune knows of a trial as it starts it."""

    params: Json
    heard: int
    """The last iteration that the searcher and the scheduler were told of."""

    copies: tuple[str, str] | None = None
    """The other trial, and its checkpoint, that population-based training has told it to go on from."""

    @property
    def origin(self) -> str:
        return digest([self.copies, self.params])[:16]


@dataclass(frozen=True)
class Backlog:
    rows: list[Row]
    """Reports that are safe in storage. Those up to `heard` only fill in metrics that later ones leave out."""

    heard: int
    finished: bool


class SweepLedger(Ledger):
    def __init__(self, run_uri: str, attempt: int) -> None:
        super().__init__(run_uri, attempt)
        self._first_times: dict[int, float] = {}
        history = surviving(self._timed(read_lines(self._books.run)))
        self._reports = {trial: [row for row in rows if row.index] for trial, rows in history.items()}
        self._admissions: dict[str, TrialStart] = {}
        for trial in self._books.state.trials.values():
            self._metric.look_in(trial.metrics)

    async def seconds_spent(self) -> float:
        """How long trials have run, over all attempts."""

        def add_up() -> float:
            beats = {attempt: read_heartbeat(self._books.run.store, attempt) for attempt in self._first_times}
            return sum(max(beats[attempt].get("time", 0) - first, 0) for attempt, first in self._first_times.items())

        return await self._write(add_up)

    async def admit(self, trial: str, admission: TrialStart) -> None:
        self._admissions[trial] = admission
        known = self._books.state.trials.get(trial)
        if not known or known.status == "errored" or (known.status == "running" and known.params != admission.params):
            await self._record(trial, "running", admission.params)

    async def backlog(self, trial: str) -> Backlog:
        admission, rows = self._admissions[trial], self._reports.get(trial, [])
        if self._books.state.trials[trial].status == "finished":
            return Backlog(rows, admission.heard, finished=True)
        if self._must_copy(trial):
            return Backlog([], 0, finished=False)
        saved = own[-1].index if (own := self._books.state.kept(trial)) else 0
        return Backlog([row for row in rows if (row.index or 0) <= saved], admission.heard, finished=False)

    async def end(self, trial: str, error: str | None = None) -> None:
        """Record that a trial finished or failed. One that has finished stays so."""
        known = self._books.state.trials.get(trial)
        if known and known.status != "finished":
            await self._record(trial, "errored" if error else "finished", known.params, error=error)
            if not error and self._reports.get(trial):
                self._metric.require()

    async def reset(self, trial: str) -> None:
        """The trial is to start from zero."""
        self._reports.pop(trial, None)
        self._books.note({"resumed": None, "trial": trial, "time": time.time(), "attempt": self._books.attempt})
        await self._record(trial, "running", self._books.state.trials[trial].params, reset=True)

    async def hold(self, paths: set[str]) -> None:
        self._books.held = paths

    async def commit_state(self, state: Checkpoint) -> None:
        await self._commit(state)

    async def _record(
        self, trial: str, status: TrialStatus, params: Json, error: str | None = None, reset: bool = False
    ) -> None:
        rows = self._reports.get(trial, [])
        metrics: Json = {}
        for row in rows:
            metrics = merge(metrics, row.metrics)
        iterations = rows[-1].index if rows else 0
        entry = TrialUpdate(Trial(trial, status, params, metrics, iterations or 0, error), reset)
        await self._write(lambda: self._books.append(entry))

    def _must_copy(self, trial: str) -> bool:
        admission, own = self._admissions[trial], self._books.state.kept(trial)
        return admission.copies is not None and not (own and own[-1].origin == admission.origin)

    def _starts(self, group: Group) -> list[Start]:
        admission = self._admissions[group.trial]
        if admission.copies and self._must_copy(group.trial):
            group.origin = admission.origin
            source, path = admission.copies
            # If retention has dropped the chosen one, a newer one of the same trial serves as well.
            theirs = sorted(self._books.state.kept(source), key=lambda one: (one.path != path, -one.index))
            if theirs:
                return self._offer(theirs)
        return super()._starts(group)

    async def _begin(self, group: Group, start: Start | None) -> None:
        await super()._begin(group, start)
        own = group.checkpoint is not None and group.checkpoint.trial == group.trial
        rows = self._reports.get(group.trial, []) if own else []
        self._reports[group.trial] = [row for row in rows if (row.index or 0) <= group.index]

    def _note(self, group: Group, row: Row) -> None:
        super()._note(group, row)
        if row.index:
            self._reports[group.trial].append(row)

    def _timed(self, lines: Iterator[Json]) -> Iterator[Json]:
        for line in lines:
            self._first_times.setdefault(line["attempt"], line["time"])
            yield line
