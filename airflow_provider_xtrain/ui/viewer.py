"""Answers the page from a few runs kept in memory."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from cachetools import LRUCache

from ..run.errors import StorageError, XTrainError
from ..run.values import Json
from .earlier import earlier_run
from .locate import Identity, RunLocation, Task, in_default_storage, pointed_at
from .overview import overview
from .reader import READING_TIME, RunReader

MAX_RUNS = 32
_MAX_LOCATIONS = 2000
_MAX_WAIT = 5.0


class Viewer:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._locations: LRUCache[Identity, RunLocation] = LRUCache(_MAX_LOCATIONS)
        self._readers: LRUCache[RunLocation, RunReader] = LRUCache(MAX_RUNS)
        self._lock = threading.Lock()

    def view(self, task: Task, trials: Sequence[str] | None = None, stage: int | None = None) -> Json:
        """`run` is None for a task that has none. `trials` are those of a sweep whose curves are wanted."""
        location = pointed_at(task)
        with self._lock:  # remembered, because Airflow deletes the XCom between tries
            if location := location or self._locations.get(task.identity):
                self._locations[task.identity] = location
        location = location or in_default_storage(task.identity)
        return {"task_state": task.state, "run": location and self._read(location, task, trials, stage)}

    def _read(self, location: RunLocation, task: Task, trials: Sequence[str] | None, stage: int | None) -> Json | None:
        with self._refreshed(location, READING_TIME) as reader:
            if reader is None:
                return None
            shown = overview(reader, task.state, trials, stage)
            comparable = task.earlier if shown["trials"] is None and shown["axis"] != "report" else ()
            return {**shown, "earlier": [found for one in comparable if (found := self._earlier(one, reader))]}

    def _earlier(self, task: Task, later: RunReader) -> Json | None:
        """One that is deleted or cannot be read is left out."""
        with suppress(XTrainError):
            if location := pointed_at(task):
                with self._refreshed(location, READING_TIME / 4) as reader:
                    return earlier_run(reader, task.identity.run_id, later) if reader else None
        return None

    @contextmanager
    def _refreshed(self, location: RunLocation, seconds: float) -> Iterator[RunReader | None]:
        """The run's reader, locked. None if there is no such run."""
        with self._lock:
            reader = self._readers.get(location)
        if reader is None or not reader.run_is_unchanged():
            if not (run := location.open()).exists():
                yield None
                return
            reader = RunReader(run)
            with self._lock:
                self._readers[location] = reader
        if not reader.lock.acquire(timeout=_MAX_WAIT):
            raise StorageError(f"{location.run_uri} is slow to answer.")
        try:
            reader.refresh(seconds)
            yield None if reader.run.journal.state.deleted else reader
        finally:
            reader.lock.release()
