"""How much a process and its descendants compute, read and write, as Linux tells in /proc."""

import os
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ...run.logs import ignoring

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_BUSY_CPU_SHARE = 0.1
"""Ray's own threads take a few percent of a CPU in a worker that does nothing."""

_BUSY_BYTES_PER_SECOND = 20_000


@dataclass(frozen=True)
class Usage:
    time: float
    cpu_seconds: float = 0
    transferred_bytes: int = 0
    """The bytes read from files and written to them. Linux does not count what a socket receives."""

    memory_bytes: int = 0
    """The resident memory, which grows during a download into memory."""

    def is_busy_since(self, earlier: "Usage") -> bool:
        seconds = self.time - earlier.time
        moved = max(self.transferred_bytes - earlier.transferred_bytes, self.memory_bytes - earlier.memory_bytes)
        computed = self.cpu_seconds - earlier.cpu_seconds
        return computed > _BUSY_CPU_SHARE * seconds or moved > _BUSY_BYTES_PER_SECOND * max(seconds, 30)


def usage_of(pids: list[int]) -> Usage:
    cpu_seconds = 0.0
    transferred = 0
    memory = 0
    for pid in pids:
        with ignoring(OSError):  # it has ended
            fields = stat_fields(f"/proc/{pid}")
            cpu_seconds += sum(map(int, fields[11:15])) / _TICKS_PER_SECOND  # with the children that it has waited for
            memory += int(fields[21]) * _PAGE_BYTES
            counters = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
            transferred += int(counters["rchar"]) + int(counters["wchar"])
    return Usage(time.monotonic(), cpu_seconds, transferred, memory)


def cpu_seconds_of_thread(native_id: int | None) -> float:
    with ignoring(OSError):
        fields = stat_fields(f"/proc/self/task/{native_id}")
        return sum(map(int, fields[11:13])) / _TICKS_PER_SECOND
    return 0.0


def descendants_of(pid: int) -> list[int]:
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with ignoring(OSError):
            parent = int(stat_fields(folder)[1])
            children[parent].append(int(folder.name))
    found = list(children[pid])
    for child in found:  # the list grows while it is read
        found += children[child]
    return found


def stat_fields(folder: str | Path) -> list[str]:
    """The fields of a process's `stat` file after the command's name, which may hold spaces."""
    return Path(folder, "stat").read_text().rpartition(")")[2].split()
