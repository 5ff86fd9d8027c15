"""Reading a stuck worker's Python stacks. It uses a signal, which works even while C code holds the GIL."""

import faulthandler
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_SIGNAL = signal.SIGUSR2
_IDLE = ("threading.py", "thread.py", "queue.py", "selectors.py", "<no Python frame>")


def dump_stacks_on_signal(path: Path) -> str:
    faulthandler.register(_SIGNAL, path.open("w"), all_threads=True)
    return str(path)


def read_stacks(pid: int, stacks_file: str, kill: bool) -> str:
    """The stacks of a process on this node, without its idle threads."""
    text = ""
    with suppress(OSError):
        before = os.path.getsize(stacks_file)
        os.kill(pid, _SIGNAL)
        time.sleep(0.5)
        text = Path(stacks_file).read_bytes()[before:].decode(errors="replace")
    if kill:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    threads = [thread for thread in text.strip().split("\n\n") if not _is_idle(thread)]
    return "\n\n".join(threads) or "It did not answer: it is paused or gone."


def _is_idle(thread: str) -> bool:
    frames = thread.splitlines()[1:]
    return all(any(name in frame for name in _IDLE) or "/ray/" in frame for frame in frames)
