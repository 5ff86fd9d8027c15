"""Tells the coordinator which of rank 0's time was not training."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...run.history.time_spent import Activity
from ..coordinator.messages import RankInfo
from ..coordinator.progress import Progress
from .context import AttemptContext


class Stopwatch:
    def __init__(self, context: AttemptContext, rank_info: RankInfo) -> None:
        self._context = context
        self._rank_info = rank_info
        self._measuring = threading.Lock()
        self.start()

    def start(self) -> None:
        """All ranks have joined. The coordinator takes what follows for training, unless it is told otherwise."""
        self._began, self._counted = time.monotonic(), 0.0

    def count_the_rest_as(self, activity: Activity) -> None:
        """All the time since `start` that has not been counted."""
        self.count(activity, time.monotonic() - self._began - self._counted)

    @contextmanager
    def measure(self, activity: Activity) -> Iterator[None]:
        """Does nothing while another measurement runs, in this thread or another."""
        if not self._measuring.acquire(blocking=False):
            yield
            return
        try:
            began = time.monotonic()
            yield
            self.count(activity, time.monotonic() - began)
        finally:
            self._measuring.release()

    def count(self, activity: Activity, seconds: float) -> None:
        if self._rank_info.rank == 0:
            self._counted += seconds
            self._context.coordinator.call(Progress.was_not_training, self._rank_info, activity, seconds)
