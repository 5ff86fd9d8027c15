"""Reads from /proc whether a script's processes are still writing a save. Without /proc, they never seem to be."""

import logging
import os
import re
import time
from pathlib import Path

from ....run.logs import ignoring
from ...common.usage import stat_fields
from ..folder.changes import LARGEST_UNNAMED_LOG, status_of
from ..folder.rules import FolderRules

log = logging.getLogger(__name__)

LONGEST_BACKGROUND_WAIT = 60.0
"""Seconds for which a thread, a child process or a small open file can put off a save's commit."""


class ScriptWriters:
    def __init__(self, rules: FolderRules) -> None:
        self.pid = os.getpid()
        """The script's process."""
        self._rules = rules
        self._lasting_files: set[str] = set()
        self._lasting_children: set[int] = set()
        self._open_since: dict[str, float] = {}

    def training_began(self) -> None:
        """Take what is open or running now, such as a log or a data loader's worker, to be no part of a save."""
        self._lasting_files = self.open_files()
        self.ignore_running_children()

    def ignore_running_children(self) -> None:
        self._lasting_children = self._children()

    def open_files(self) -> set[str]:
        """The names of the files in the working folder that are open for writing."""
        names = set()
        for pid in (self.pid, *self._children()):
            with ignoring(OSError):  # it has ended
                for descriptor in os.scandir(f"/proc/{pid}/fd"):
                    name = self._name_if_written(descriptor)
                    if name:
                        names.add(name)
        return names

    def open_logs(self, open_files: set[str]) -> set[str]:
        """Returns the open files that count as logs: those open since training began, and small ones long open."""
        now = time.monotonic()
        self._open_since = {name: self._open_since.get(name, now) for name in open_files}
        for name, since in self._open_since.items():
            status = status_of(self._rules, name)
            if now - since > LONGEST_BACKGROUND_WAIT and status and status.size < LARGEST_UNNAMED_LOG:
                self._lasting_files.add(name)
        self._lasting_files &= open_files
        return {name for name in self._lasting_files if self._rules.match_of(name) is None}

    def has_writing_child(self) -> bool:
        """Whether a new child has written to disk. A data loader's new workers after each save have not."""
        return any(map(_has_written_to_disk, self._children() - self._lasting_children))

    def has_child_after_exit(self) -> bool:
        """Whether the script has left a new child or an open save. A child that has not written yet may be about to."""
        if self.pid == os.getpid():  # without a cluster, the script was only a part of this process
            return False
        return bool(self._children() - self._lasting_children) or self.has_save_open()

    def has_save_open(self) -> bool:
        return any(map(self._rules.may_be_save, self.open_files() - self._lasting_files))

    def _name_if_written(self, descriptor: os.DirEntry[str]) -> str | None:
        with ignoring(OSError):  # it was closed just now
            path = os.readlink(descriptor.path)
            is_writable = descriptor.stat(follow_symlinks=False).st_mode & 0o200  # the link's mode tells how it is open
            if is_writable and os.path.isabs(path):
                return self._rules.name_of(path)
        return None

    def _children(self) -> set[int]:
        """The script's live descendants, and the processes of its group whose parent has ended."""
        if not os.path.isdir("/proc"):
            return set()
        children_of: dict[int, list[int]] = {}
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with ignoring(OSError, ValueError):
                state, parent, group = stat_fields(f"/proc/{pid}")[:3]
                if state != "Z" and pid != self.pid:
                    owner = self.pid if int(group) == self.pid else int(parent)
                    children_of.setdefault(owner, []).append(pid)
        descendants = list(children_of.get(self.pid, []))
        for pid in descendants:  # the list grows meanwhile
            descendants.extend(children_of.get(pid, []))
        return set(descendants)


def _has_written_to_disk(pid: int) -> bool:
    """Whether the process has written to a file. Pipes, sockets and shared memory do not count."""
    try:
        counters = Path(f"/proc/{pid}/io").read_text()
    except OSError as error:
        log.debug("Cannot tell whether process %d has written: %s", pid, error)
        return False
    return re.search(r"^write_bytes: [1-9]", counters, re.MULTILINE) is not None
