"""A progress bar for downloads."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..checkpoint.transfer import OnBytes
from . import output


@contextmanager
def download_progress(label: str, total: int) -> Iterator[OnBytes]:
    """A callback for `CheckpointRef.download`. It moves the bar, and after Ctrl-C ends the transfer in mid-file."""
    interrupted = threading.Event()  # KeyboardInterrupt reaches only the main thread, and others do the transfer

    def interrupt(*_: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    def count(size: int) -> None:
        if interrupted.is_set():
            raise InterruptedError
        bar.advance(task, size)

    previous_handler = signal.signal(signal.SIGINT, interrupt)
    try:
        with output.progress(in_bytes=True) as bar:
            task = bar.add_task(label, total=total)
            yield count
    finally:
        signal.signal(signal.SIGINT, previous_handler)
