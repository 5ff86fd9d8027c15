"""What a script has written to its working folder since the last commit."""

from __future__ import annotations

import bisect
import hashlib
import logging
import os
import posixpath
import stat
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ....checkpoint.listing import Item, Listing
from ....run.logs import ignoring
from .rules import FolderRules, is_inside

log = logging.getLogger(__name__)

LARGEST_UNNAMED_LOG = 16 << 20
"""A larger file is not read to see whether it has only grown."""


class FileStatus(NamedTuple):
    mode: int
    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> FileStatus:
        return cls(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ino)


@dataclass
class Changes:
    """What a scan has found on one node, or on all together. A match is a path that `checkpoint_glob` matches."""

    written: dict[str, Item] = field(default_factory=dict)
    """New and changed items. A file that was only renamed still says where it is stored."""

    writers: dict[str, int] = field(default_factory=dict)
    """The rank whose node has each of them."""

    deleted: set[str] = field(default_factory=set)
    logs: set[str] = field(default_factory=set)
    """Files that are named as logs, have only grown, or have been open since training began."""

    early: set[str] = field(default_factory=set)
    """Files from before the first optimizer step, such as a data set that the script downloaded."""

    steps: dict[str, int] = field(default_factory=dict)
    """The optimizer step that came after each name was written, if the script has an optimizer."""

    open_files: set[str] = field(default_factory=set)
    """Files that a process has open for writing."""

    finished: set[str] = field(default_factory=set)
    """Matches that got their name by a rename, or that the script is about to delete."""

    identities: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The inode and the modification time of each match on one node. A rename changes neither."""

    matches_so_far: set[str] = field(default_factory=set)
    """All matches that the script has written to on one node since it started."""

    pointers: dict[str, str] = field(default_factory=dict)
    """Links and small files, such as `latest`, with the last part of the path that each holds."""

    parameters: int = 0
    """How many parameters the script trains at least. It is 0 if that is unknown."""

    signalled_at: int = 0
    """When a rank last handled a signal, in nanoseconds."""

    @classmethod
    def of_all(cls, parts: Sequence[Changes]) -> Changes:
        """Merge the changes of all nodes. If several have written the same name, the lowest rank's counts."""
        merged = cls()
        for part in reversed(parts):
            merged.written |= part.written
            merged.writers |= part.writers
            merged.steps |= part.steps
            merged.deleted |= part.deleted
            merged.logs = (merged.logs - part.written.keys()) | part.logs
            merged.early = (merged.early - part.written.keys()) | part.early
            merged.pointers |= part.pointers
            merged.signalled_at = max(merged.signalled_at, part.signalled_at)
        return merged

    def saved_names(self, rules: FolderRules) -> set[str]:
        """The written files and links that may be part of a save."""
        names = {name for name, item in self.written.items() if item.kind != "folder" and rules.may_be_save(name)}
        return names - self.logs - self.early

    def upload_again_what_is_not_in(self, listing: Listing) -> None:
        """Treat a renamed file as new, if retention may have deleted its stored bytes."""
        stored = {item.stored for item in listing.items.values()}
        for name, item in self.written.items():
            if item.stored not in stored:
                self.written[name] = replace(item, sha256="", stored="")


class NodeFolder:
    """One node's working folder. Only one of the ranks that share it has this object."""

    def __init__(self, rules: FolderRules, rank: int, given: dict[str, FileStatus], listed: Collection[str]) -> None:
        """`given` is what the script starts with: its code, its inputs, and the `listed` names that were restored."""
        self._rules = rules
        self._rank = rank
        self._committed = given
        self._not_the_scripts = given.keys() - listed
        self._on_disk = dict(given)
        self._matches_so_far: set[str] = set()
        self._step_times: list[int] = []
        self._steps: list[int] = []

    def note_step(self, step: int, time_on_disk: int) -> None:
        """Record the time of the first optimizer step, or of one that follows a save."""
        self._steps.append(step)
        self._step_times.append(time_on_disk)

    def find_changes(self, listing: Listing) -> Changes:
        self._on_disk = scan(self._rules)
        changes = Changes(deleted=self._committed.keys() - self._on_disk.keys())
        names_by_inode = {status.inode: name for name, status in self._committed.items()}
        for name, status in self._on_disk.items():
            if status == self._committed.get(name):
                continue
            with ignoring(FileNotFoundError):  # it was deleted just now
                committed_name = names_by_inode.get(status.inode, "")
                changes.written[name] = self._item(name, status, listing.items.get(committed_name))
                changes.writers[name] = self._rank
                if self._rules.is_log(name) or self._has_only_grown(name, status, listing.items.get(name)):
                    changes.logs.add(name)
                if self._step_times and status.modified < self._step_times[0]:
                    changes.early.add(name)
                if self._step_times:
                    changes.steps[name] = self._step_after(status.modified)
                if self._rules.match_of(name) == name:
                    changes.identities[name] = status.inode, status.modified
        self._matches_so_far.update(changes.identities)
        changes.matches_so_far = set(self._matches_so_far)
        return changes

    def pointers(self, changes: Changes) -> dict[str, str]:
        """The value for `Changes.pointers`."""
        pointers = {}
        for name, item in changes.written.items():
            if item.kind == "link":
                pointers[name] = posixpath.basename(item.target.rstrip("/"))
            elif item.kind == "file" and item.size < 1024:
                with ignoring(OSError):
                    text = (self._rules.path / name).read_text(errors="replace")
                    pointers[name] = posixpath.basename(text.strip().rstrip("/"))
        return pointers

    def is_unchanged(self, name: str) -> bool:
        """Whether a file is as the last scan found it."""
        return status_of(self._rules, name) == self._on_disk.get(name)

    def mark_committed(self, written: Collection[str], deleted: Collection[str]) -> None:
        for name in deleted:
            self._committed.pop(name, None)
        for name in self._on_disk.keys() & written:
            self._committed[name] = self._on_disk[name]

    def forget_all_but(self, listing: Listing) -> None:
        """Make saves that retention has dropped count as new again, if the script still has them."""
        self.mark_committed((), deleted=self._committed.keys() - self._not_the_scripts - listing.items.keys())

    def mark_restored(self, names: Collection[str]) -> None:
        for name in names:
            status = status_of(self._rules, name)
            if status:
                self._committed[name] = status

    def delete_as_other_nodes_did(self, deleted: set[str]) -> None:
        """Delete as a shared disk would have. Else a node would keep its part of every save that rank 0 has deleted."""
        names = [name for name in self._committed.keys() - self._not_the_scripts if is_inside(name, deleted)]
        for name in sorted(names, reverse=True):  # a folder comes after what is in it
            with ignoring(OSError):
                if stat.S_ISDIR(self._committed[name].mode):
                    os.rmdir(self._rules.path / name)
                elif status_of(self._rules, name) == self._committed[name]:
                    os.unlink(self._rules.path / name)
            if status_of(self._rules, name) is None:
                del self._committed[name]

    def names_written(self) -> list[str]:
        """The files that the script had made at the last scan."""
        names = self._on_disk.keys() - self._not_the_scripts
        return [name for name in names if not stat.S_ISDIR(self._on_disk[name].mode)]

    def _step_after(self, time_on_disk: int) -> int:
        index = bisect.bisect_left(self._step_times, time_on_disk)
        if index == len(self._step_times):
            return sys.maxsize
        return self._steps[index]

    def _item(self, name: str, status: FileStatus, same_inode: Item | None) -> Item:
        if stat.S_ISDIR(status.mode):
            return Item("folder", status.modified)
        if stat.S_ISLNK(status.mode):
            return Item("link", status.modified, target=os.readlink(self._rules.path / name))
        item = Item("file", status.modified, status.size, stat.S_IMODE(status.mode))
        if same_inode and (same_inode.size, same_inode.modified) == (item.size, item.modified):
            return replace(item, sha256=same_inode.sha256, stored=same_inode.stored)
        return item

    def _has_only_grown(self, name: str, status: FileStatus, committed: Item | None) -> bool:
        if committed is None or not stat.S_ISREG(status.mode):
            return False
        if not 0 < committed.size < min(status.size, LARGEST_UNNAMED_LOG):
            return False
        with open(self._rules.path / name, "rb") as file:
            return hashlib.sha256(file.read(committed.size)).hexdigest() == committed.sha256


def status_of(rules: FolderRules, name: str) -> FileStatus | None:
    """The status of a file, a link or a folder. None if it does not exist."""
    try:
        return FileStatus.of(os.lstat(rules.path / name))
    except (FileNotFoundError, NotADirectoryError):
        return None


def scan(rules: FolderRules) -> dict[str, FileStatus]:
    """Every file, link and folder that is not excluded. Links are not followed."""
    found = {}
    for root in rules.roots:
        for name, entry in walk(rules, root):
            with ignoring(FileNotFoundError):
                status = FileStatus.of(entry.stat(follow_symlinks=False))
                if stat.S_IFMT(status.mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                    found[name] = status
    return found


def walk(rules: FolderRules, folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """The name and the entry of all below a folder that is not excluded. A folder comes before its contents."""
    try:
        entries = list(os.scandir(rules.path / folder))
    except (FileNotFoundError, NotADirectoryError) as error:
        log.debug("The scan leaves out a folder that is gone: %s", error)
        return
    prefix = f"{folder}/" if folder else ""
    for entry in entries:
        name = prefix + entry.name
        if not rules.is_excluded(name):
            yield name, entry
            if entry.is_dir(follow_symlinks=False):
                yield from walk(rules, name)
