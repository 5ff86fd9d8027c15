"""Rank 0's calls between two reports: it sends the metrics that were logged, and learns of requests to save."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ...run.values import plain_metrics
from ..coordinator.commits import Commits
from ..coordinator.messages import RankInfo
from ..coordinator.rendezvous import Rendezvous
from .context import AttemptContext


class Poller:
    def __init__(self, context: AttemptContext, rank_info: RankInfo, on_error: Callable[[Exception], None]) -> None:
        self.save_requests = 0
        """How often the workers were asked to save at once: for a node that is being drained, and for a stop."""
        self.longest_step = 0.0
        """Seconds between two moments at which the workers could have saved. A stop allows for them."""
        self._call = context.coordinator.call
        self._rank_info = rank_info
        self._on_error = on_error
        self._lines: deque[tuple[int, float, Mapping[str, Any]]] = deque()
        self._sending = threading.Lock()
        self._is_closed = False

    def note_step(self, seconds: float) -> None:
        self.longest_step = max(self.longest_step, seconds)

    def add_line(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._lines.append((step, time.time(), metrics))

    def send_lines(self) -> None:
        with self._sending:  # lines must reach the coordinator before the report that follows them
            taken = [self._lines.popleft() for _ in range(len(self._lines))]
            if taken:
                lines = [(step, logged_at, plain_metrics(metrics)) for step, logged_at, metrics in taken]
                self._call(Commits.log_metrics, self._rank_info, lines)

    def start(self) -> None:
        """Poll on a thread. From now on, a stop waits for these workers to save."""
        threading.Thread(target=self._poll, daemon=True, name="xtrain-poll").start()

    def close(self) -> None:
        self._is_closed = True

    def _poll(self) -> None:
        try:
            while not self._is_closed:
                seen = self.save_requests
                self.save_requests = self._call(Rendezvous.wait_for_save, self._rank_info, seen, 1.0, self.longest_step)
                self.send_lines()
        except Exception as error:
            self._on_error(error)
