"""Answers the Training tab from a few runs that are kept in memory."""

import threading
from collections.abc import Callable, Sequence

from cachetools import LRUCache

from ..run.errors import StorageError
from ..run.values import Json
from .locate import Identity, RunLocation, Task, in_default_storage, pointed_at
from .overview import overview
from .reader import RunReader
from .source import describe_source

MAX_RUNS = 32
_MAX_LOCATIONS = 2000
_MAX_WAIT = 5.0


class Viewer:
    """A viewer is safe to share between threads."""

    def __init__(self) -> None:
        self._locations: LRUCache[Identity, RunLocation] = LRUCache(_MAX_LOCATIONS)
        self._readers: LRUCache[RunLocation, RunReader] = LRUCache(MAX_RUNS)
        self._lock = threading.Lock()

    def locate(self, task: Task) -> RunLocation | None:
        """Where the task's run is. The answer is remembered, because Airflow deletes the XCom between tries."""
        location = pointed_at(task)
        with self._lock:
            if location:
                self._locations[task.identity] = location
            location = self._locations.get(task.identity)
        return location or in_default_storage(task.identity)

    def view(self, task: Task, trials: Sequence[str] | None = None, stage: int | None = None) -> Json | None:
        """The `overview` of the task's run, or None if it has none."""
        reader = self._reader_of(task)
        if reader is None:
            return None
        if not reader.lock.acquire(timeout=_MAX_WAIT):
            raise StorageError(f"{reader.run.uri} is slow to answer.")
        try:
            reader.refresh()
            if reader.run.journal.state.deleted:
                return None
            return overview(reader, task.state, trials, stage)
        finally:
            reader.lock.release()

    def source(self, task: Task, may_read_dag: Callable[[str], bool]) -> Json | None:
        """The checkpoint that the task's run started from, if any."""
        reader = self._reader_of(task)
        if reader is None:
            return None
        return describe_source(reader.run, task.identity, may_read_dag)

    def _reader_of(self, task: Task) -> RunReader | None:
        location = self.locate(task)
        if location is None:
            return None
        with self._lock:
            reader = self._readers.get(location)
        if reader and reader.run_is_unchanged():
            return reader
        run = location.open()
        if not run.exists():
            return None
        reader = RunReader(run)
        with self._lock:
            self._readers[location] = reader
        return reader
