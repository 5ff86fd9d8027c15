"""An attempt's writes to its run: commits, retention, metrics. One thread uses it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from ...checkpoint.retention import to_drop
from ...run.chunks import Chunks
from ...run.entries import SWEEP_STATE, Checkpoint, Commit, Entry
from ...run.errors import XTrainError
from ...run.folder import Run, attempt_path
from ...run.history import Row
from ...run.state import State
from ...run.values import Json, encode

log = logging.getLogger(__name__)


class RunWriter:
    def __init__(self, run: Run, attempt: int) -> None:
        self.run = run
        self.attempt = attempt
        assert run.journal.state.spec is not None
        self.spec = run.journal.state.spec
        self.held: set[str] = set()
        """Checkpoints that retention must leave for now, as another trial may copy them."""
        self._metrics = Chunks(run.store, attempt, "metrics")
        self._lines: list[bytes] = []

    @property
    def state(self) -> State:
        return self.run.journal.state

    def note(self, line: Row | Json) -> None:
        """Add to the metric history. Safe from any thread."""
        self._lines.append(encode(line))

    def flush(self) -> None:
        if count := len(self._lines):
            self._metrics.append(b"\n".join(self._lines[:count]) + b"\n")
            del self._lines[:count]

    def append(self, entry: Entry) -> None:
        self.flush()  # first, so that the history never has a gap before what the journal says
        self.run.journal.append_as(self.attempt, lambda _: entry)

    def commit(self, checkpoint: Checkpoint) -> list[str]:
        """Make an uploaded checkpoint exist. Returns the folders that this commit dropped, for `delete`."""
        policy = replace(self.spec, metric=None, keep_checkpoints=2) if checkpoint.trial == SWEEP_STATE else self.spec

        def make_entry(state: State) -> Commit:
            dropped = to_drop([*state.kept(checkpoint.trial), checkpoint], policy, {*state.pins, *self.held})
            return Commit(checkpoint, dropped)

        self.flush()
        entry = self.run.journal.append_as(self.attempt, make_entry)
        assert entry is not None
        return entry.dropped

    def delete(self, paths: Sequence[str]) -> None:
        """A failure here costs only space, which the next sweep gets back."""
        try:
            for path in paths:
                self.run.store.delete(path)
        except XTrainError as error:
            log.warning("Could not delete an old checkpoint: %s", error)

    def strays(self, own: bool = False) -> list[str]:
        """Earlier attempts' folders that no commit keeps. This one's too with `own`, once nothing is uploading."""
        folders = (attempt_path(number, "checkpoints") for number in range(1, self.attempt + own))
        found = [f"{folder}/{name}" for folder in folders for name in self.run.store.names(folder)]
        state = self.run.journal.read()
        needed = {*state.pins, *state.damaged, *(one.path for some in state.checkpoints.values() for one in some)}
        return [path for path in found if path not in needed] if state.is_live(self.attempt) else []
