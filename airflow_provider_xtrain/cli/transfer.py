"""`CheckpointRef.download`, with a progress bar."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, cast

from ..run.store import Access, Source, Store
from ..run.store.base import HashingStream
from . import output


@contextmanager
def metered(access: Access, label: str, total: int) -> Iterator[Access]:
    """An access for `CheckpointRef.download` that moves a bar, and that Ctrl-C stops in the middle of a file."""
    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    def count(size: int) -> None:
        if interrupted.is_set():
            raise InterruptedError
        bar.advance(task, size)

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with output.progress(in_bytes=True) as bar:
            task = bar.add_task(label, total=total)
            yield cast(Access, _MeteredAccess(access, count))
    finally:
        signal.signal(signal.SIGINT, before)


@dataclass(frozen=True)
class _MeteredAccess:
    access: Access
    count: Callable[[int], None]

    def open(self, uri: str) -> _MeteredStore:
        return _MeteredStore(self.access.open(uri), self.count)


@dataclass(frozen=True)
class _MeteredStore:
    store: Store
    count: Callable[[int], None]

    def download(self, key: str, target: Source) -> HashingStream | None:
        return self.store.download(key, lambda: cast(IO[bytes], _MeteredFile(target(), self.count)))


@dataclass(frozen=True)
class _MeteredFile:
    file: IO[bytes]
    count: Callable[[int], None]

    def write(self, data: Any) -> int:
        self.count(len(data))
        return self.file.write(data)

    def __enter__(self) -> _MeteredFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()
