"""Answers the page from a few runs kept in memory."""

import threading
from collections.abc import Sequence

from cachetools import LRUCache

from ..run.errors import StorageError
from ..run.values import Json
from .locate import Identity, RunLocation, Task, in_default_storage, pointed_at
from .overview import overview
from .reader import RunReader

MAX_RUNS = 16
_MAX_LOCATIONS = 2000
_MAX_WAIT = 5.0


class Viewer:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._locations: LRUCache[Identity, RunLocation] = LRUCache(_MAX_LOCATIONS)
        self._readers: LRUCache[RunLocation, RunReader] = LRUCache(MAX_RUNS)
        self._lock = threading.Lock()

    def view(self, task: Task, trials: Sequence[str] | None = None) -> Json:
        """`run` is None for a task that has none. `trials` are those of a sweep whose curves are wanted."""
        location = pointed_at(task)
        with self._lock:  # remembered, because Airflow deletes the XCom between tries
            if location := location or self._locations.get(task.identity):
                self._locations[task.identity] = location
        location = location or in_default_storage(task.identity)
        return {"task_state": task.state, "run": location and self._read(location, task.state, trials)}

    def _read(self, location: RunLocation, task_state: str | None, trials: Sequence[str] | None) -> Json | None:
        with self._lock:
            reader = self._readers.get(location)
        if reader is None or not reader.run_is_unchanged():
            if not (run := location.open()).exists():
                return None
            reader = RunReader(run)
            with self._lock:
                self._readers[location] = reader
        if not reader.lock.acquire(timeout=_MAX_WAIT):
            raise StorageError(f"{location.run_uri} is slow to answer.")
        try:
            reader.refresh()
            return overview(reader, task_state, trials)
        finally:
            reader.lock.release()
