"""Answers the page from a few runs kept in memory."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, TypeVar

from ..run.errors import StorageError
from ..run.values import Json
from .locate import Identity, RunLocation, Task, in_default_storage, pointed_at
from .overview import overview
from .reader import RunReader

K = TypeVar("K")
V = TypeVar("V")

MOST_RUNS = 16
_MOST_PLACES = 2000
_LONGEST_WAIT = 5.0


class Viewer:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._places: _Recent[Identity, RunLocation] = _Recent(_MOST_PLACES)
        self._followers: _Recent[RunLocation, RunReader] = _Recent(MOST_RUNS)

    def view(self, task: Task, trials: Sequence[str] | None = None) -> Json:
        """`run` is None for a task that has none. `trials` are those of a sweep whose curves are wanted."""
        if place := pointed_at(task):
            self._places.put(task.identity, place)
        place = place or self._places.get(task.identity) or in_default_storage(task.identity)
        return {"task_state": task.state, "run": place and self._read(place, trials)}

    def _read(self, place: RunLocation, trials: Sequence[str] | None) -> Json | None:
        follower = self._followers.get(place)
        if follower is None or not follower.run_is_unchanged():
            if not (run := place.open()).exists():
                return None
            self._followers.put(place, follower := RunReader(run))
        if not follower.lock.acquire(timeout=_LONGEST_WAIT):
            raise StorageError(f"{place.run_uri} is slow to answer.")
        try:
            follower.refresh()
            return overview(follower, trials)
        finally:
            follower.lock.release()


class _Recent(Generic[K, V]):
    """Forgets what was used longest ago."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._items: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: K, value: V) -> None:
        with self._lock:
            self._items[key] = value
            self._items.move_to_end(key)
            if len(self._items) > self._most:
                self._items.popitem(last=False)
