"""Reads stuck workers' Python stacks. It uses a signal, which works even while C code holds the GIL."""

import faulthandler
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from ...run.failures.outcome import without_shipped_folder
from ...run.logs import ignoring
from ..common.usage import descendants_of, usage_of
from ..coordinator.messages import WorkerLocation

_SIGNAL = signal.SIGUSR2
_NOT_THE_USERS = (
    "/threading.py",
    "/thread.py",
    "/queue.py",
    "/selectors.py",
    "/asyncio/",
    "/multiprocessing/connection.py",
    "/contextlib.py",
    "<no Python frame>",
    "<frozen ",
    "/ray/",
    f"/{__name__.partition('.')[0]}/runtime/",
)


@dataclass(frozen=True)
class RankStack:
    text: str
    """The text is empty if the rank did not answer."""

    is_busy: bool = False


def dump_stacks_on_signal(path: Path) -> str:
    faulthandler.register(_SIGNAL, path.open("w"), all_threads=True)
    return str(path)


def read_stacks(locations: list[WorkerLocation]) -> list[RankStack]:
    """The stacks of these ranks, which must be on this node."""
    families = [[location.pid, *descendants_of(location.pid)] for location in locations]
    before = list(map(usage_of, families))
    sizes = []
    for location in locations:
        sizes.append(len(_read(location)))
        with ignoring(OSError):
            os.kill(location.pid, _SIGNAL)
    time.sleep(1)
    stacks = []
    for location, size, family, earlier in zip(locations, sizes, families, before, strict=True):
        text = _users_threads(_read(location)[size:].decode(errors="replace"))
        stacks.append(RankStack(text, usage_of(family).is_busy_since(earlier)))
    return stacks


def kill_ranks(locations: list[WorkerLocation]) -> None:
    for location in locations:
        with ignoring(OSError):
            os.kill(location.pid, signal.SIGKILL)


def _read(location: WorkerLocation) -> bytes:
    with ignoring(OSError):
        return Path(location.stacks_file).read_bytes()
    return b""


def _users_threads(dump: str) -> str:
    """The user's frames, innermost first. Threads' ids are left out, so that ranks at one place have one text."""
    threads = set()
    for thread in dump.strip().split("\n\n"):
        frames = [frame for frame in thread.splitlines()[1:] if not any(part in frame for part in _NOT_THE_USERS)]
        threads.add(without_shipped_folder("\n".join(frames)))
    if dump.strip() and threads == {""}:
        return "  It runs none of the user's code."
    return "\n\n".join(sorted(filter(None, threads), key=len, reverse=True))
