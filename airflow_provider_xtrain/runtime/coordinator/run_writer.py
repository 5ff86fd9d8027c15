"""The coordinator's writes to storage: journal entries, the metric history, and deletions."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from ...checkpoint.deletion import delete_checkpoint
from ...checkpoint.protection import unprotect
from ...checkpoint.retention import to_drop
from ...run.arguments.spec import Spec
from ...run.errors import XTrainError
from ...run.history.chunks import Chunks
from ...run.history.rows import Row
from ...run.journal.entries import SWEEP_STATE, Checkpoint, Commit, Entry, StageEntered
from ...run.journal.folder import Run
from ...run.journal.state import State
from ...run.values import Json, encode

log = logging.getLogger(__name__)
T = TypeVar("T")
E = TypeVar("E", bound=Entry)


class RunWriter:
    def __init__(self, run: Run, attempt: int) -> None:
        self.run = run
        self.attempt = attempt
        assert run.journal.state.spec is not None
        self.task_spec = run.journal.state.spec
        self.spec = self.task_spec
        """In a Ray program, this becomes the current stage's."""
        self.trainer_specs: dict[str, Spec] = {}
        """For each trainer inside a Tune function, by the id under which it trains."""
        self.held: set[str] = set()
        """Checkpoints that retention must leave for now, as another trial may copy them."""
        self._metrics = Chunks(run.store, attempt, "metrics")
        self._lines: list[bytes] = []
        self._scores: dict[str, float] = {}
        self._writing = ThreadPoolExecutor(1, thread_name_prefix="xtrain-write")
        self._deleting = ThreadPoolExecutor(1, thread_name_prefix="xtrain-delete")

    @property
    def state(self) -> State:
        return self.run.journal.state

    async def in_order(self, work: Callable[[], T]) -> T:
        """Run blocking storage work on the one writing thread, after all that was submitted before."""
        return await asyncio.wrap_future(self._writing.submit(work))

    def spec_of(self, trial: str) -> Spec:
        return self.trainer_specs.get(trial, self.spec)

    async def enter_stage(self, entry: StageEntered) -> None:
        await self.append(entry)
        self.spec, self.trainer_specs, self.held = self.state.claimed_spec, {}, set()

    def add_line(self, line: Json) -> None:
        """Add to the metric history. It reaches storage with the next `flush`."""
        if self.state.stage:
            line = {**line, "stage": self.state.stage_id}
        self._lines.append(encode(line))

    def add_row(self, row: Row) -> None:
        self.add_line(vars(row))

    def add_start(self, trial: str, resumed: str | None) -> None:
        """Note in the metric history that workers started, and from which checkpoint."""
        self.add_line({"resumed": resumed, "trial": trial, "time": time.time(), "attempt": self.attempt})

    def flush_later(self) -> None:
        self._writing.submit(self.flush)

    def flush(self) -> None:
        if count := len(self._lines):
            try:
                self._metrics.append(b"\n".join(self._lines[:count]) + b"\n")
                del self._lines[:count]
            except XTrainError as error:
                if self.spec.sweep:  # a restored sweep replays its history, so there a gap would lose results
                    raise
                log.warning("Could not store metrics. They are kept for the next write: %s", error)

    async def append(self, entry: Entry) -> None:
        await self.in_order(lambda: self._append(lambda _: entry))

    def append_later(self, entry: Entry) -> None:
        """For an entry that only informs. If it cannot be written, neither can the next commit, which says why."""
        self._writing.submit(self._append, lambda _: entry)

    def release_source_later(self) -> None:
        """If this job may not write there, whoever next prunes or deletes the source's run does it."""
        if source := self.task_spec.resume_from_checkpoint:
            self._deleting.submit(unprotect, source, replace(self.run.access, outage_timeout=0), self.run.uri)

    def write_commit(self, checkpoint: Checkpoint) -> list[str]:
        """Write the journal entry that makes an uploaded checkpoint exist. Returns the paths that retention dropped."""
        policy = self.spec_of(checkpoint.trial)
        if checkpoint.trial == SWEEP_STATE:
            policy = Spec("", keep_checkpoints=2)

        def make_entry(state: State) -> Commit:
            dropped = to_drop([*state.kept(checkpoint.trial), checkpoint], policy, state.held | self.held, self._scores)
            return Commit(checkpoint, dropped)

        dropped = self._append(make_entry).dropped
        for path in dropped:
            self._scores.pop(path, None)
        return dropped

    def delete_later(self, paths: Sequence[str]) -> Future[None]:
        return self._deleting.submit(self.delete, paths)

    def clean_up_later(self, include_own: bool) -> Future[None]:
        return self._deleting.submit(self._clean_up, include_own)

    def _clean_up(self, include_own: bool) -> None:
        try:
            self.delete(self.leftovers(include_own))
        except XTrainError as error:
            log.warning("Could not look for checkpoints that were never committed: %s", error)

    def delete(self, paths: Sequence[str]) -> None:
        """A failure here costs only space, which a later clean-up frees."""
        try:
            for path in paths:
                delete_checkpoint(self.run, path)
        except XTrainError as error:
            log.warning("Could not delete an old checkpoint: %s", error)

    def leftovers(self, include_own: bool = False) -> list[str]:
        """Earlier attempts' checkpoint folders that the journal does not keep. Optionally this attempt's too."""
        found = self.run.checkpoint_folders(range(1, self.attempt + 1 if include_own else self.attempt))
        state = self.run.journal.read()
        needed = state.stored_paths
        return [path for path in found if path not in needed] if state.is_live(self.attempt) else []

    def _append(self, make_entry: Callable[[State], E]) -> E:
        self.flush()  # first, so that the metric history is never behind the journal
        entry = self.run.journal.append_as(self.attempt, make_entry)
        assert entry is not None
        return entry
