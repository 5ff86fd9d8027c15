"""Decides which match of `checkpoint_glob` is a complete checkpoint. docs/scripts.md explains the rules."""

import glob
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...run.errors import InputError
from ...run.spec import Spec
from .messages import Match, NodeMatches, RankInfo
from .progress import Progress
from .rendezvous import Rendezvous

_NAMES_A_RANK = re.compile(r"(?<![a-z])(rank|shard)[-_=]?\d", re.IGNORECASE)


@dataclass(frozen=True)
class Choice:
    commit: str | None = None
    passed_over: Sequence[str] = ()
    """Older matches. When saves come faster than uploads, only the newest is committed."""


class SaveRules:
    """For one start of the workers."""

    def __init__(self, spec: Spec, restored: str | None, warn: Callable[[str], None]) -> None:
        self._spec, self._warn = spec, warn
        self._pending: dict[str, dict[int, Match]] = {}
        """Each match's parts by rank, in the order in which the matches began."""
        self._used = {restored}
        """Names that have held an earlier checkpoint."""
        self._interrupted: set[str] = set()
        """Matches that a signal may have cut short. A handler that saves again proves nothing about them."""
        self._by_numbers: dict[tuple[str, ...], str] = {}
        self._writers: set[int] | None = None
        """The ranks whose nodes had a part of the last checkpoint."""

    def choose(self, answers: Sequence[NodeMatches], none_is_writing: bool, was_signalled: bool = False) -> Choice:
        """`none_is_writing`: before these listings, each rank had ended or was waiting in a hook after a save.

        `was_signalled`: a rank has handled a signal since the listings before these.
        """
        if not none_is_writing and any(answer.is_saving for answer in answers):
            return Choice()
        self._update(answers)
        if was_signalled:
            self._interrupted.update(self._pending)
        writers = self._writers or {rank for rank, answer in enumerate(answers) if answer.matches is not None}
        paths = list(self._pending)
        for place, path in reversed(list(enumerate(paths))):
            is_followed = any(self._has_ended_before(path, later) for later in paths[place + 1 :])
            if self._is_complete(path, none_is_writing or is_followed, writers):
                self._writers = set(self._pending[path])
                self._used.update(paths[: place + 1])
                self._pending = {later: self._pending[later] for later in paths[place + 1 :]}
                return Choice(path, paths[:place])
        return Choice()

    def _has_ended_before(self, path: str, later: str) -> bool:
        if path in self._used or later in self._used or path in self._interrupted:
            return False
        own, theirs = self._pending[path], self._pending[later]  # a name that began first may be overwritten now
        return all(own[rank].modified <= theirs[rank].modified for rank in own.keys() & theirs.keys())

    def _is_complete(self, path: str, is_over: bool, writers: set[int]) -> bool:
        parts = self._pending[path]
        if self._spec.checkpoint_marker:
            # In a folder that is used again, the marker and other nodes' files may be of different saves.
            is_fresh = path not in self._used and any(part.marker_is_newest for part in parts.values())
            return is_fresh or (is_over and any(part.has_marker for part in parts.values()))
        if is_over or any(part.next_has_begun for part in parts.values()):
            return True
        is_whole = parts.keys() >= writers or all(part.is_file for part in parts.values())
        return is_whole and all(part.is_renamed for part in parts.values())

    def _update(self, answers: Sequence[NodeMatches]) -> None:
        found: dict[str, dict[int, Match]] = {}
        for rank, answer in enumerate(answers):
            for match in answer.matches or ():
                found.setdefault(match.path, {})[rank] = match
        # By one node's clock for each. A file system's clock is coarse, so a tie goes by the numbers in the names.
        new = sorted(
            found.keys() - self._pending.keys(),
            key=lambda path: (next(iter(found[path].values())).modified, [*map(int, re.findall(r"\d+", path))], path),
        )
        if not any(answer.has_hooks for answer in answers):
            for path in new:
                self._refuse_a_part(path)
            for path, parts in found.items():
                self._warn_if_overwritten(path, parts)
        self._pending = {path: found[path] for path in (*self._pending, *new) if path in found}

    def _refuse_a_part(self, path: str) -> None:
        numbers = tuple(re.findall(r"\d+", self._varying_part(path)))
        other = self._by_numbers.setdefault(numbers, path) if numbers else path
        if other != path or _NAMES_A_RANK.search(self._varying_part(path)):
            names = path if other == path else f"{other} and {path}"
            raise InputError(
                f"checkpoint_glob matches {names}, so a match seems to be only a part of a save. Each must be a whole "
                "checkpoint: write all of a save's files to one folder and match that, or narrow the pattern."
            )

    def _varying_part(self, path: str) -> str:
        """Without the folders that the pattern names in full."""
        patterns = (self._spec.checkpoint_glob or "").split("/")
        return "/".join(name for name, pattern in zip(path.split("/"), patterns, strict=True) if name != pattern)

    def _warn_if_overwritten(self, path: str, parts: dict[int, Match]) -> None:
        rank, now = next(iter(parts.items()))
        before = self._pending.get(path, {}).get(rank, now)
        is_rewritten = (
            now.modified != before.modified and now.file_count == before.file_count and now.size <= before.size
        )
        has_one_name = not glob.has_magic(self._spec.checkpoint_glob or "") and not self._spec.checkpoint_marker
        if not now.is_renamed and (is_rewritten or has_one_name or path in self._used):
            fix = (
                f"Save to {path + '.tmp'!r} instead, and add one line after it: os.replace({path + '.tmp'!r}, {path!r})"
                if now.is_file
                else f"Give each save a folder of its own: folder = f'{path}-{{step}}'"
            )
            self._warn(
                f"{path} is written in place, so nothing shows when it is whole. It is committed only when the script "
                f"ends, and a failure before that loses it. {fix}"
            )


class ScriptSaves:
    def __init__(self, spec: Spec, rendezvous: Rendezvous, progress: Progress) -> None:
        self._spec, self._rendezvous, self._log = spec, rendezvous, progress.log
        self._rules: dict[str, SaveRules] = {}

    async def choose(
        self, caller: RankInfo, own: NodeMatches, none_is_writing: bool, restored: str | None, was_signalled: bool
    ) -> Choice:
        """Waits for every rank's listing."""

        async def combine(given: list[tuple[NodeMatches, bool]]) -> Choice:
            if caller.group_id not in self._rules:
                rules = SaveRules(self._spec, restored, lambda line: self._log.warn_once("in place", line))
                self._rules = {caller.group_id: rules}
            answers, signalled = zip(*given, strict=True)
            return self._rules[caller.group_id].choose(answers, none_is_writing, any(signalled))

        group = self._rendezvous.group_of(caller)
        return await group.gather("matches", caller.rank, (own, was_signalled), combine, is_progress=False)
