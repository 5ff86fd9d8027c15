"""The coordinator's writes to storage: journal entries, the metric history, and deletions."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from ...checkpoint.deletion import delete_checkpoint
from ...checkpoint.protection import unprotect
from ...checkpoint.retention import to_drop
from ...run.arguments.spec import Spec
from ...run.errors import XTrainError
from ...run.history.chunks import Chunks
from ...run.journal.entries import SWEEP_STATE, Checkpoint, Commit, Entry, StageEntered
from ...run.journal.folder import Run
from ...run.journal.state import State
from ...run.logs import ignoring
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
        """In a Ray program, this becomes the current stage's spec."""
        self._trainer_specs: dict[str, Spec] = {}
        """The spec of each trainer inside a Tune function, by the id under which it trains."""
        self._held: set[str] = set()
        """Checkpoints that retention must leave for now, as another trial may copy them."""
        self._metrics = Chunks(run.store, attempt, "metrics")
        self._lines: list[bytes] = []
        self._writing = ThreadPoolExecutor(1, thread_name_prefix="xtrain-write")
        self._deleting = ThreadPoolExecutor(1, thread_name_prefix="xtrain-delete")

    @property
    def state(self) -> State:
        return self.run.journal.state

    async def in_order(self, work: Callable[[], T]) -> T:
        """Run blocking storage work on the one writing thread, after all that was submitted before."""
        return await asyncio.wrap_future(self._writing.submit(work))

    def spec_of(self, trial: str) -> Spec:
        return self._trainer_specs.get(trial, self.spec)

    async def enter_stage(self, entry: StageEntered) -> None:
        await self.append(entry)
        self.spec = self.state.claimed_spec
        self._trainer_specs = {}
        self._held = set()

    def add_trainer(self, trial: str, spec: Spec) -> None:
        self._trainer_specs[trial] = spec

    def hold(self, paths: set[str]) -> None:
        self._held = paths

    def add_line(self, line: Json) -> None:
        """Add to the metric history. It reaches storage with the next `flush`."""
        if self.state.stage:
            line = {**line, "stage": self.state.stage_id}
        self._lines.append(encode(line))

    def add_start(self, trial: str, resumed: str | None) -> None:
        """Note in the metric history that workers started, and from which checkpoint."""
        self.add_line({"resumed": resumed, "trial": trial, "time": time.time(), "attempt": self.attempt})

    def flush_later(self) -> None:
        _run_later(self._writing, self.flush)

    def flush(self) -> None:
        count = len(self._lines)  # more may be added meanwhile, on another thread
        if not count:
            return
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
        """The entry must only inform. If it cannot be written, neither can the next commit, which says why."""
        _run_later(self._writing, self._append, lambda _: entry)

    def release_source_later(self) -> None:
        """Stop protecting `resume_from_checkpoint`. If that fails, the next prune or deletion of its run does it."""
        source = self.task_spec.resume_from_checkpoint
        if source:
            _run_later(self._deleting, unprotect, source, replace(self.run.access, outage_timeout=0), self.run.uri)

    def write_commit(self, checkpoint: Checkpoint) -> list[str]:
        """Write the journal entry that makes an uploaded checkpoint exist. Returns the paths that retention dropped."""
        policy = self.spec_of(checkpoint.trial)
        if checkpoint.trial == SWEEP_STATE:
            policy = Spec("", keep_checkpoints=2)

        def make_entry(state: State) -> Commit:
            checkpoints = [*state.kept(checkpoint.trial), checkpoint]
            dropped = to_drop(checkpoints, policy, state.held | self._held)
            return Commit(checkpoint, dropped)

        dropped = self._append(make_entry).dropped
        log.debug("Committed %s. Retention drops %s", checkpoint.path, dropped or "nothing")
        return dropped

    def delete_later(self, paths: Sequence[str]) -> None:
        _run_later(self._deleting, self.delete, paths)

    def clean_up_later(self, include_own: bool) -> None:
        _run_later(self._deleting, self._clean_up, include_own)

    async def wait_for_deletions(self) -> None:
        await asyncio.wrap_future(self._deleting.submit(lambda: None))

    def _clean_up(self, include_own: bool) -> None:
        try:
            self.delete(self.leftovers(include_own))
        except XTrainError as error:
            log.warning("Could not list the checkpoints that were never committed: %s", error)

    def delete(self, paths: Sequence[str]) -> None:
        """A failure here costs only space, which a later clean-up frees."""
        try:
            for path in paths:
                log.debug("Deleting %s", path)
                delete_checkpoint(self.run, path)
        except XTrainError as error:
            log.warning("Could not delete an old checkpoint: %s", error)

    def leftovers(self, include_own: bool = False) -> list[str]:
        """Returns the checkpoint folders that the journal does not keep: earlier attempts', and maybe this one's."""
        last_attempt = self.attempt if include_own else self.attempt - 1
        found = self.run.checkpoint_folders(range(1, last_attempt + 1))
        state = self.run.journal.read()
        if not state.is_live(self.attempt):
            return []
        needed = state.stored_paths
        return [path for path in found if path not in needed]

    def _append(self, make_entry: Callable[[State], E]) -> E:
        self.flush()  # first, so that the metric history is never behind the journal
        entry = self.run.journal.append_as(self.attempt, make_entry)
        assert entry is not None
        return entry


def _run_later(thread: ThreadPoolExecutor, work: Callable[..., object], *arguments: object) -> None:
    """Nothing waits for the work, so its error is only logged."""

    def run() -> None:
        with ignoring(Exception):
            work(*arguments)

    thread.submit(run)
