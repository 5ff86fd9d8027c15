"""A growing stream kept as numbered files, so that a reader fetches only what is new."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ..journal.folder import attempt_path
from ..pacing import pace
from ..store import Store

_READERS = 32


def flush_interval(seconds_running: float) -> float:
    """Seconds between chunks. Short at first, when someone may be watching, and longer later to leave fewer files."""
    return pace(min(max(1.0, seconds_running / 120), 5.0), 45.0, seconds_running)


class Chunks:
    """One attempt's `log` or `metrics`. A stream has one writer at a time."""

    def __init__(self, store: Store, attempt: int, name: str) -> None:
        self._store = store
        self._folder = attempt_path(attempt, name)
        self._suffix = "txt" if name == "log" else "jsonl"
        self._written: int | None = None

    def append(self, data: bytes) -> None:
        if self._written is None:
            self._written = self.count()
        self._store.write(self._key(self._written + 1), data)
        self._written += 1

    def read(self, number: int) -> bytes | None:
        return self._store.read(self._key(number))

    def after(self, last_read: int) -> Iterator[tuple[int, bytes]]:
        for number in itertools.count(last_read + 1):
            data = self.read(number)
            if data is None:
                return
            yield number, data

    def read_all(self) -> Iterator[bytes]:
        """Yields all chunks in order. It makes many requests at once."""
        with ThreadPoolExecutor(_READERS, thread_name_prefix="xtrain-read") as pool:
            count = self.count()
            for first in range(1, count + 1, 1000):
                batch = range(first, min(first + 1000, count + 1))
                yield from filter(None, pool.map(self.read, batch))

    def count(self, at_least: int = 0) -> int:
        """Counts the chunks, in a number of requests that grows with the logarithm of the answer."""
        found = at_least
        stride = 1
        while self.read(found + stride) is not None:
            found += stride
            stride *= 2
        while stride > 1:
            stride //= 2
            if self.read(found + stride) is not None:
                found += stride
        return found

    def _key(self, number: int) -> str:
        return f"{self._folder}/{number:06d}.{self._suffix}"
