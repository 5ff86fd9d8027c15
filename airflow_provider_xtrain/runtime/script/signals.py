"""Whether a script was sent a signal that it handled. It may then exit with 0 in the middle of a save."""

import os
import signal
from pathlib import Path

_ASK_TO_END = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def signals_file_of(scratch: Path, rank: int) -> Path:
    return scratch / f"signals-{rank}"


def record_signals(file: Path) -> int:
    """Has Python append the number of each handled signal to the file. Returns the file's descriptor."""
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK)
    signal.set_wakeup_fd(descriptor)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    return descriptor


def recorded_signal(file: Path) -> int | None:
    return next(iter(_recorded(file)), None)


def time_of_last_signal(scratch: Path) -> int:
    """When any rank on this node last handled a signal, in nanoseconds. It is 0 if none has."""
    return max((file.stat().st_mtime_ns for file in scratch.glob("signals-*") if _recorded(file)), default=0)


def _recorded(file: Path) -> list[int]:
    if not file.exists():
        return []
    return [number for number in file.read_bytes() if number in _ASK_TO_END]
