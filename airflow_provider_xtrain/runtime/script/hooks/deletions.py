"""Tells the worker of a rename or a deletion just before it happens, by Python's audit events.

A script without a torch optimizer needs this. It never pauses at a step, so it could delete a save before its copy.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ....run.logs import ignoring
from ..commits.events import ScriptEvents
from ..commits.shared import SharedState
from ..folder.rules import FolderRules

_COMMANDS = ("os.system", "subprocess.Popen")
_EVENTS = frozenset(("os.remove", "shutil.rmtree", "os.rename", *_COMMANDS))


@contextmanager
def watching_deletions(rules: FolderRules, events: ScriptEvents, shared: SharedState) -> Iterator[None]:
    watcher = _Watcher(rules, events)
    pid = os.getpid()
    is_on = True

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and is_on and not shared.begun and os.getpid() == pid:
            watcher.handle(event, arguments)

    sys.addaudithook(on_event)  # Python cannot remove one
    try:
        yield
    finally:
        is_on = False


class _Watcher:
    def __init__(self, rules: FolderRules, events: ScriptEvents) -> None:
        self._rules = rules
        self._events = events
        self._being_deleted: str | None = None
        """The save whose files the script is deleting one by one."""

    def handle(self, event: str, arguments: tuple[Any, ...]) -> None:
        if threading.current_thread().name.startswith("xtrain"):  # without a cluster, the committer is in this process
            return
        if event in _COMMANDS:  # it may be `rm -r`
            self._events.before_deletion(None)
        elif any(isinstance(argument, int) and argument >= 0 for argument in arguments):
            pass  # the path starts at an open folder, as inside `rmtree`
        elif event == "os.rename":
            self._before_rename(os.fsdecode(arguments[0]), os.fsdecode(arguments[1]))
        else:
            self._before_deletion(os.fsdecode(arguments[0]))

    def _before_rename(self, source: str, target: str) -> None:
        name = self._rules.name_of(target)
        if name and self._rules.match_of(name) == name:
            with ignoring(OSError):
                status = os.lstat(source)
                self._events.before_rename(status.st_ino, status.st_mtime_ns)

    def _before_deletion(self, path: str) -> None:
        name = self._rules.name_of(path)
        match = name and self._rules.match_of(name)
        if not match or not os.path.lexists(path):
            return
        if name != match:  # a file inside the save may be a lock or a draft, so the save may not be over
            if match != self._being_deleted:
                self._being_deleted = match
                self._events.before_deletion(None)
            return
        self._being_deleted = None
        clears_a_failed_save = sys.exc_info()[1] is not None
        self._events.before_deletion(None if clears_a_failed_save else match)
