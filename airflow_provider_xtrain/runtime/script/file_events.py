"""In the script's process: notices a rename or a deletion just before it happens, through Python's audit events.

A poll would miss a checkpoint that is deleted as soon as the next is written, or find it half deleted.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .matches import Matches

_EVENTS = frozenset(("os.remove", "shutil.rmtree", "os.rename", "os.system", "subprocess.Popen"))


@contextmanager
def watching_files(matches: Matches) -> Iterator[None]:
    is_on, inside = True, threading.local()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and is_on and not getattr(inside, "hook", False):
            inside.hook = True
            try:
                _handle(matches, event, arguments)
            finally:
                inside.hook = False

    sys.addaudithook(on_event)  # Python cannot remove one
    try:
        yield
    finally:
        is_on = False


def _handle(matches: Matches, event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("os.system", "subprocess.Popen"):  # it may be `rm -r`
        return matches.hold(str(matches.folder))
    if any(isinstance(one, int) and one >= 0 for one in arguments):  # relative to a folder, as inside `rmtree`
        return None
    source, *others = (_absolute(one) for one in arguments[: 2 if event == "os.rename" else 1])
    match = matches.match_at(source)
    is_the_match = match is not None and source == str(matches.folder / match)
    if others and (target := matches.match_at(others[0])) and others[0] == str(matches.folder / target):
        if os.path.exists(source) and not os.path.islink(source):
            matches.before_rename(source, target)
    elif match and is_the_match and sys.exc_info()[1] is not None:  # the script clears away a save that failed
        matches.pass_over([match])
    elif (
        is_the_match
        or (not others and match and not _is_empty(source))
        or (not match and _may_hold_one(matches, source))
    ):
        matches.hold(source)
    return None


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _is_empty(path: str) -> bool:
    """Such as a lock, or a flag that says "incomplete". Deleting it may be a part of the save."""
    with suppress(OSError):
        return os.path.getsize(path) == 0
    return True


def _may_hold_one(matches: Matches, path: str) -> bool:
    return Path(path).is_relative_to(matches.folder) and os.path.isdir(path)
