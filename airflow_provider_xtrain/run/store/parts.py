"""The threads and the memory that all transfers of a process share."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")

CONNECTIONS = 32
PART = 8 << 20
MEMORY = 40 * PART
"""The bytes that all parts may take. It exceeds what the connections hold, so a slow part does not leave them idle."""


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.threads = ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="xtrain-part")
        self._used = 0
        self._freed = threading.Condition()

    def reserve(self, size: int, block: bool) -> bool:
        """Returns whether the memory was reserved. A part larger than `MEMORY` gets it when no other part has any."""

        def fits() -> bool:
            return not self._used or self._used + size <= MEMORY

        with self._freed:
            if block:
                self._freed.wait_for(fits)
            elif not fits():
                return False
            self._used += size
            return True

    def release(self, size: int) -> None:
        with self._freed:
            self._used -= size
            self._freed.notify_all()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)  # a child has none of the threads


def in_parallel(work: Callable[[In], Out], items: Iterable[In], size: int) -> Generator[Out, None, None]:
    """Map in threads, with `size` bytes reserved for each item, from before it is taken until its result is used.

    Close the generator if you leave it early. Neither `work` nor `items` may start another transfer.
    """
    rest = iter(items)
    reserved = 0
    running: deque[Future[Out]] = deque()
    try:
        while True:
            # Waiting for memory while holding some could deadlock, so then the oldest result is handed over instead.
            has_result = running and running[0].done()
            if not has_result and _pool.reserve(size, block=not running):
                reserved += size
                try:
                    running.append(_pool.threads.submit(work, next(rest)))
                    continue
                except StopIteration:
                    reserved -= size
                    _pool.release(size)
            if not running:
                return
            yield running[0].result()
            running.popleft()
            reserved -= size
            _pool.release(size)
    finally:
        try:
            begun = [future for future in running if not future.cancel()]
            wait(begun)
        finally:
            _pool.release(reserved)
