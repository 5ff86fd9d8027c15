"""The matches of `checkpoint_glob` in one working folder, and hard links that keep them when the script deletes them.

All ranks' processes on the node share this state. It is a file, which is read and written under a lock.
"""

import fcntl
import glob
import os
import pickle
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ..coordinator.messages import Match

Signature = dict[str, tuple[int, int]]
"""Each file's size and time, by its path inside a match. For a match that is a file, that path is "."."""

_TEMPORARY = re.compile(r"^te?mp[-_.]|[-_.](te?mp|part|partial|incomplete)$", re.IGNORECASE)
_RECENT = 3
"""A poll looks at only so many of the matches that are done with, to see if they are written again."""


@dataclass
class Held:
    """A match as it was at one moment."""

    links: Path
    signature: Signature
    renamed_from: str | None = None


@dataclass
class _State:
    held: dict[str, Held] = field(default_factory=dict)
    done: dict[str, Signature] = field(default_factory=dict)
    """Those that were committed, passed over or restored, oldest first."""


@dataclass(frozen=True)
class Matches:
    folder: Path
    pattern: str
    marker: str | None
    scratch: Path
    """On the same disk as `folder`."""

    def match_at(self, path: str) -> str | None:
        """The match that this absolute path is, or is inside."""
        patterns = self.pattern.split("/")
        names = PurePosixPath(os.path.relpath(path, self.folder)).parts[: len(patterns)]
        fits = len(names) == len(patterns) and all(map(_fits, names, patterns))
        return "/".join(names) if fits and not _is_temporary(names[-1], patterns[-1]) else None

    def on_disk(self) -> list[str]:
        found = (self.folder / path for path in glob.glob(self.pattern, root_dir=self.folder))
        return [match for path in found if not path.is_symlink() and (match := self.match_at(str(path)))]

    def pending(self, look_at_all: bool) -> list[Match]:
        with self._state() as state:
            present = set(self.on_disk())
            state.done = {path: signature for path, signature in state.done.items() if path in present}
            paths = (present - set(() if look_at_all else list(state.done)[:-_RECENT])) | state.held.keys()
            return [match for path in paths if (match := self._describe(state, path))]

    def hold(self, inside: str) -> None:
        """Call this before something at or below this absolute path is deleted."""
        with self._state() as state:
            for path in self.on_disk():
                is_affected = (self.folder / path).is_relative_to(inside) or self.match_at(inside) == path
                if is_affected and path not in state.done:
                    self._hold(state, path)

    def before_rename(self, source: str, path: str) -> None:
        """`source` is about to become the match `path`."""
        with self._state() as state:
            old_path, signature = self.match_at(source), signature_of(Path(source))
            if old_path and state.done.get(old_path) == signature:  # older checkpoints are being renumbered
                state.done[path] = signature
                return
            for replaced in {path, old_path or path} & state.held.keys():
                remove(state.held.pop(replaced).links)
            state.held[path] = self._link(Path(source), renamed_from=source)

    def take(self, path: str) -> Held | None:
        """This node's part of a complete match. The caller removes the links."""
        with self._state() as state:
            self._hold(state, path)
            state.done.pop(path, None)
            if held := state.held.pop(path, None):
                state.done[path] = held.signature
            return held

    def pass_over(self, paths: Sequence[str]) -> None:
        with self._state() as state:
            for path in paths:
                state.done[path] = signature_of(self.folder / path)
                if held := state.held.pop(path, None):
                    remove(held.links)

    def _describe(self, state: _State, path: str) -> Match | None:
        live = signature = signature_of(self.folder / path)
        if (held := state.held.get(path)) and _is_outdated(held, live):
            remove(state.held.pop(path).links)
            held = None
        if held:
            signature = held.signature
        elif path in state.done and all(live.get(name, old) == old for name, old in state.done[path].items()):
            return None  # files that were only added or deleted do not make a new checkpoint
        if not signature:
            return None
        modified = max(time for _, time in signature.values())
        renamed_from = held and held.renamed_from
        return Match(
            path,
            modified,
            size=sum(size for size, _ in signature.values()),
            file_count=len(signature),
            is_file="." in signature,
            is_renamed=bool(renamed_from),
            next_has_begun=bool(renamed_from and live == signature and self._is_in_use_again(renamed_from, path)),
            has_marker=self.marker in signature,
            marker_is_newest=signature.get(self.marker or "", (0, None))[1] == modified,
        )

    def _is_in_use_again(self, source: str, path: str) -> bool:
        """Whether a temporary name exists again, with any number in place of those that the match has."""
        numbers, (parent, name) = set(re.findall(r"\d+", os.path.basename(path))), os.path.split(source)
        pattern = re.sub(r"\d+", lambda found: "[0-9]*" if found[0] in numbers else found[0], glob.escape(name))
        return any(not self.match_at(f"{parent}/{one}") for one in glob.glob(pattern, root_dir=parent))

    def _hold(self, state: _State, path: str) -> None:
        live, held = signature_of(self.folder / path), state.held.get(path)
        if live and (held is None or _is_outdated(held, live)):
            state.held[path] = self._link(self.folder / path)
            if held:
                remove(held.links)

    def _link(self, source: Path, renamed_from: str | None = None) -> Held:
        links = self.scratch / uuid.uuid4().hex
        for parent, _, _ in os.walk(source, followlinks=True):
            (links / os.path.relpath(parent, source)).mkdir(exist_ok=True)
        for name in signature_of(source):
            with suppress(FileNotFoundError):  # a temporary file of another rank
                try:
                    os.link((source / name).resolve(), links / name)
                except OSError:  # it is on another disk
                    shutil.copy2(source / name, links / name)
        return Held(links, signature_of(links), renamed_from)

    @contextmanager
    def _state(self) -> Iterator[_State]:
        file = self.scratch / "state"
        with (self.scratch / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                before = file.read_bytes() if file.exists() else pickle.dumps(_State())
                yield (state := pickle.loads(before))
                if (after := pickle.dumps(state)) != before:
                    file.with_suffix(".new").write_bytes(after)
                    file.with_suffix(".new").replace(file)
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not unlock it if the script has forked meanwhile


def signature_of(path: Path) -> Signature:
    inside = (Path(parent, name) for parent, _, names in os.walk(path, followlinks=True) for name in names)
    signature = {}
    for file in [path] if path.is_file() else inside:
        with suppress(FileNotFoundError):
            about = file.stat()
            signature[file.relative_to(path).as_posix()] = about.st_size, about.st_mtime_ns
    return signature


def _is_outdated(held: Held, live: Signature) -> bool:
    """Whether the script has written to the match since. If it has only deleted, the links have the whole of it."""
    if held.renamed_from:  # until the rename has happened, the name may still hold the previous checkpoint
        return live.items() > held.signature.items()
    return not live.items() <= held.signature.items()


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))


def _is_temporary(name: str, pattern: str) -> bool:
    return bool(_TEMPORARY.search(name) and not _TEMPORARY.search(pattern))


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
