"""The rows of a DAG's table of runs. Each takes several reads of the storage, so they are kept in memory."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from cachetools import LRUCache

from ..lifecycle.summary import in_brief
from ..run.errors import XTrainError
from ..run.values import Json, flatten
from .cells import cell, settings_of
from .locate import Identity, Task, pointed_at
from .reader import READING_TIME
from .wording import TASK_IS_OVER

_MAX_ROWS = 5000
_READERS = 16
_LIVE_FOR = 5.0
"""Seconds for which the row of a run that is going on is used."""
_SETTLED_FOR = 300.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Reading:
    task: Task
    """The task as it was then. A new state or pointer makes the row out of date."""

    row: Json | None
    good_until: float


class RunList:
    """A list is safe to share between threads."""

    def __init__(self) -> None:
        self._readings: LRUCache[Identity, _Reading] = LRUCache(_MAX_ROWS)
        self._lock = threading.Lock()

    def view(self, tasks: Sequence[Task], seconds: float = READING_TIME) -> Json:
        """Reads for about `seconds`, the most overdue rows first. `unread` counts the tasks that have no row yet."""
        give_up = time.monotonic() + seconds
        due = [task for task in tasks if self._good_until(task) < time.monotonic()]
        due.sort(key=self._good_until)
        with ThreadPoolExecutor(_READERS, thread_name_prefix="xtrain-runs") as pool:
            for first in range(0, len(due), _READERS):
                list(pool.map(self._read, due[first : first + _READERS]))
                if time.monotonic() >= give_up:
                    break
        with self._lock:
            readings = [self._readings.get(task.identity) for task in tasks]
        return {
            "runs": [reading.row for reading in readings if reading and reading.row],
            "unread": readings.count(None),
        }

    def _good_until(self, task: Task) -> float:
        with self._lock:
            reading = self._readings.get(task.identity)
        if reading is None or reading.task != task:
            return -math.inf
        return reading.good_until

    def _read(self, task: Task) -> None:
        try:
            row = _row(task)
        except XTrainError as error:
            log.debug("The run of %s cannot be read.", task.identity, exc_info=True)
            row = {**vars(task.identity), "status": "unreadable", "error": cell(str(error)), "settings": {}}
        has_ended = row is None or row["status"] in ("finished", "failed", "stopped")
        lifetime = _SETTLED_FOR if has_ended and task.state in TASK_IS_OVER else _LIVE_FOR
        with self._lock:
            self._readings[task.identity] = _Reading(task, row, time.monotonic() + lifetime)


def _row(task: Task) -> Json | None:
    location = pointed_at(task)
    if location is None:
        return None
    run = location.open()
    if not run.exists():
        return None
    brief = in_brief(run)
    metric = run.journal.state.claimed_spec.metric
    best_metrics = flatten(brief["best_metrics"] or brief["metrics"])
    return {
        **vars(task.identity),
        **{name: brief[name] for name in ("status", "started", "attempt_count", "seconds", "gpu_hours")},
        "metric": metric,
        "best": cell(best_metrics.get(metric or "")),
        "settings": settings_of(run.journal.state),
    }
