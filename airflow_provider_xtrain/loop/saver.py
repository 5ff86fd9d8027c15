"""When `Loop` saves, and the files of each save. They go to the run, to a plain process's folder, or nowhere."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

from ..checkpoint.writer import LazyFiles
from ..run.errors import InputError
from ..runtime.worker.session import WorkerSession
from .contents import contents_of
from .folder import CheckpointFolder
from .objects import Objects
from .position import FILE, TrainingPosition
from .ranks import Ranks
from .snapshot import Snapshot, file_of


def is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def check_intervals(every_steps: Any, every_seconds: Any) -> None:
    if every_steps is not None and not (is_number(every_steps, Integral) and every_steps > 0):
        raise InputError(f"every_steps must be a whole number above 0, or None, not {every_steps!r}.")
    if every_seconds is not None and not (is_number(every_seconds, Real) and every_seconds > 0):
        raise InputError(f"every_seconds must be a number above 0, or None, not {every_seconds!r}.")


class Saver:
    def __init__(
        self,
        session: WorkerSession | None,
        folder: CheckpointFolder | None,
        objects: Objects,
        position: TrainingPosition,
        ranks: Ranks,
        every_steps: int | None,
        every_seconds: float | None,
    ) -> None:
        self.every_steps = every_steps
        self.every_seconds = every_seconds
        self._session = session
        self._folder = folder
        self._objects = objects
        self._position = position
        self._ranks = ranks
        self._snapshots: dict[str, Snapshot] = {}
        self._requests_served = 0
        self._was_time = False
        self._could_save_at = time.monotonic()
        self._saved_step = position.step
        self._saved_at = time.monotonic()

    @property
    def has_interval(self) -> bool:
        return bool(self.every_steps or self.every_seconds)

    @property
    def saves_each_epoch(self) -> bool:
        """It does without an interval, and if retention or a sweep ranks checkpoints by their metrics."""
        session = self._session
        if session and (session.rank_info.trial or session.context.spec.metric):
            return True
        return not self.has_interval

    def announce(self) -> None:
        """Send rank 0's decision before each step, so that `is_due` after the step need not wait for it."""
        self._ranks.announce(self._is_time)

    def is_due(self) -> bool:
        """Whether to save. Every rank gets the same answer. Once true, it stays so until the save."""
        if self._session and not self._objects.accumulating:
            self._session.poller.note_step(time.monotonic() - self._could_save_at)
            self._could_save_at = time.monotonic()
        self._was_time |= self._ranks.decision(self._is_time)
        if self._was_time:
            return True
        if not self.every_steps:
            return False
        return self._position.step // self.every_steps > self._saved_step // self.every_steps

    def save(self, metrics: Mapping[str, Any], stream: Any, older: Sequence[str]) -> None:
        """`older` names the metrics that are from earlier steps."""
        if self._session:
            self._requests_served = self._session.poller.save_requests
            self._session.save(metrics, partial(self._snapshot, stream, self._objects.differing()), older)
        elif self._folder:
            self._folder.save(self._snapshot(stream, self._objects.differing()))
        self._saved_step = self._position.step
        self._saved_at = time.monotonic()
        self._was_time = False

    def wait(self) -> None:
        """Wait until all that was saved is committed."""
        if self._session:
            with self._session.stopwatch.measure("saving"):
                self._session.wait()

    def _is_time(self) -> bool:
        """Whether the clock or the coordinator asks for a save. Only rank 0's answer counts."""
        session = self._session
        if session and session.poller.save_requests > self._requests_served:
            return True
        if not self.every_seconds or time.monotonic() - self._saved_at < self.every_seconds:
            return False
        return not (session and session.is_uploading)

    def _snapshot(self, stream: Any, differing: set[str]) -> LazyFiles:
        """This reuses the buffers of the last save, so call it only after that one's upload."""
        contents = contents_of(self._objects, self._ranks, stream, differing)
        self._snapshots = {name: self._snapshots.get(name) or Snapshot() for name in contents}
        files: dict[str, Any] = {name: self._snapshots[name].take(content).file for name, content in contents.items()}
        if self._ranks.rank == 0:
            files[FILE] = partial(file_of, [memoryview(self._position.encode())])
        return files
