"""Tells the coordinator how a rank's long transfer is going, so that it is logged and is not taken for a stall."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...checkpoint.transfer import OnBytes
from ...run.logs import ignoring
from ..coordinator.messages import RankInfo, Transfer
from ..coordinator.progress import Progress
from .context import AttemptContext

TICK = 2.0
SILENCE_LIMIT = 300.0
"""A transfer that has moved nothing for this long no longer counts as progress."""


@contextmanager
def metered(context: AttemptContext, rank_info: RankInfo, label: str, total: int, saves: bool) -> Iterator[OnBytes]:
    """Yields the function to call with each piece's size. `label` begins the line in the log."""
    began = moved_at = time.monotonic()
    done, lock, ended = 0, threading.Lock(), threading.Event()

    def count(size: int) -> None:
        nonlocal done, moved_at
        with lock:
            done, moved_at = min(done + size, total), time.monotonic()

    def send(is_over: bool) -> None:
        transfer = Transfer(label, done, total, time.monotonic() - began, saves, is_over)
        context.coordinator.call(Progress.transferring, rank_info, transfer)

    def tick() -> None:
        with ignoring(Exception):  # if the coordinator is gone, the next call that matters says so
            while not ended.wait(TICK):
                if time.monotonic() - moved_at < SILENCE_LIMIT:
                    send(is_over=False)
            if time.monotonic() - began >= TICK:
                send(is_over=True)

    threading.Thread(target=tick, daemon=True, name="xtrain-meter").start()
    try:
        yield count
    finally:
        ended.set()
