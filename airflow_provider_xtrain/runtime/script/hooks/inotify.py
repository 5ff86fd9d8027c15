"""Tells with one system call whether a file was written, however many files the working folder has."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator

from ..folder.changes import walk
from ..folder.rules import FolderRules

_CLOSE_WRITE = 0x8
_MOVED_TO = 0x80
_CREATE = 0x100
_QUEUE_OVERFLOW = 0x4000
_IS_FOLDER = 0x40000000
_EVENT = struct.Struct("iIII")


class FolderWatcher:
    """Sees nothing without Linux's inotify, or past its limits. The worker therefore also scans now and then."""

    def __init__(self, rules: FolderRules) -> None:
        self._rules = rules
        self._libc = ctypes.CDLL(None)
        self._folders: dict[int, str] = {}
        self._descriptor = -1
        if sys.platform == "linux":
            self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            for root in rules.roots:
                self._watch_all_in(root)

    def may_have_saved(self) -> bool:
        """Whether a file that may be part of a save was written since the last call."""
        names = []
        for kind, folder, basename in self._events():
            name = os.path.join(folder, basename)
            if kind & _QUEUE_OVERFLOW:
                names += self._watch_all_in("")
            elif not basename or self._rules.is_excluded(name):
                continue
            elif kind & _IS_FOLDER:
                names += self._watch_all_in(name)
            else:
                names.append(name)
        return any(map(self._rules.may_be_save, names))

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _events(self) -> Iterator[tuple[int, str, str]]:
        """Yields the kind of each waiting event, its folder, and the name in that folder."""
        for data in iter(self._read, b""):
            offset = 0
            while offset < len(data):
                watch, kind, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                basename = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                yield kind, self._folders.get(watch, ""), basename

    def _read(self) -> bytes:
        try:
            return os.read(self._descriptor, 16384)
        except OSError:  # there is no event, which is the answer at nearly every step
            return b""

    def _watch_all_in(self, folder: str) -> list[str]:
        """Returns the names of the files that it already has."""
        self._watch(folder)
        files = []
        for name, entry in walk(self._rules, folder):
            if entry.is_dir(follow_symlinks=False):
                self._watch(name)
            else:
                files.append(name)
        return files

    def _watch(self, folder: str) -> None:
        path = os.fsencode(self._rules.path / folder)
        watch = self._libc.inotify_add_watch(self._descriptor, path, _CLOSE_WRITE | _MOVED_TO | _CREATE)
        self._folders[watch] = folder
