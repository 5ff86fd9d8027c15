"""Beside each rank's script: polls with the other ranks for a complete match of `checkpoint_glob`, and commits it."""

import os
import re
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ...checkpoint.writer import empty_folders, files_in, total_size
from ...run.values import Json
from ..coordinator.messages import Match, NodeMatches
from ..coordinator.progress import Progress
from ..coordinator.rendezvous import Rendezvous
from ..coordinator.script_saves import ScriptSaves
from ..worker.session import WorkerSession
from ..worker.staging import stage
from .folder import record_origin
from .matches import Held, Matches, remove, signature_of
from .signals import count_signals

POLL_EVERY = 0.5
ScriptState = Literal["running", "saved", "ended", "failed"]
"""`saved`: it waits in a framework's hook, after a save. `ended`: by itself, with exit code 0."""


class Committer:
    def __init__(self, session: WorkerSession, matches: Matches, is_looking: bool, restored: str | None) -> None:
        self._session, self._matches, self._is_looking, self._restored = session, matches, is_looking, restored
        self._call = session.context.coordinator.call
        self._state: ScriptState = "running"
        self._changed = threading.Condition()
        self._metrics: Json = {}
        self._is_saving = self._has_hooks = self._is_over = False
        self._signals = 0

    def hooks_installed(self) -> None:
        self._has_hooks = True

    def save_began(self) -> None:
        self._is_saving = True

    def save_ended(self, metrics: Json) -> None:
        """Returns once the files are copied, so the script may then overwrite them."""
        with self._session.stopwatch.measure("saving"), self._changed:
            self._state, self._metrics = "saved", metrics
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._state != "saved" or self._is_over)

    def script_ended(self, by_itself: bool) -> None:
        with self._changed:
            self._state = "ended" if by_itself else "failed"
            self._changed.notify_all()

    def run(self) -> None:
        """Until all ranks' scripts have ended, or one has failed. What was complete by then is still committed."""
        try:
            while self._poll():
                with self._changed:
                    self._changed.wait_for(lambda: self._state != "running", POLL_EVERY)
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()

    def _poll(self) -> bool:
        rank_info = self._session.rank_info
        states = set(self._call(Rendezvous.all_gather, rank_info, "states", self._state))
        none_is_writing = states <= {"saved", "ended"}
        found = self._matches.pending(look_at_all=none_is_writing) if self._is_looking else None
        own = NodeMatches(found, self._is_saving, self._has_hooks)
        earlier, self._signals = self._signals, count_signals(self._session.scratch)  # only after the listing
        choice = self._call(
            ScriptSaves.choose, rank_info, own, none_is_writing, self._restored, self._signals > earlier
        )
        if choice.commit:
            if self._is_looking:
                self._matches.pass_over(choice.passed_over)
            self._commit(choice.commit, self._metrics if none_is_writing and "saved" in states else {}, found or ())
        with self._changed:
            if none_is_writing and self._state == "saved":
                self._state, self._is_saving = "running", False
                self._changed.notify_all()
        return "failed" not in states and states != {"ended"}

    def _commit(self, path: str, metrics: Json, listed: Sequence[Match]) -> None:
        session, copy = self._session, self._matches.scratch / uuid.uuid4().hex
        held = self._matches.take(path) if self._is_looking else None
        try:
            is_whole = held is None or (self._copy(held, path, copy) and not _is_written_again(path, held, listed))
            session.wait()
            if not all(self._call(Rendezvous.all_gather, session.rank_info, "copied", is_whole)):
                return self._call(
                    Progress.warn, f"{path} changed after its save seemed to be over. It is not committed."
                )
            metrics = metrics or ({} if (step := step_in(path)) is None else {"step": step})
            self._warn_if_started_over(path, metrics)
            return session.report(metrics, copy if held else None, then_delete=True)
        finally:
            remove(copy)

    def _copy(self, held: Held, path: str, target: Path) -> bool:
        """Whether the files were unchanged throughout. They are hard links to files that the script can still write."""
        target.mkdir()
        is_file = held.links.is_file()
        if is_file:
            (folder := held.links.with_suffix(".file")).mkdir()
            source = held.links.rename(folder / os.path.basename(path))
        else:
            folder = source = held.links
        try:
            files = files_in(folder)
            with self._session.busy(f"Copying {path}", total_size(files), saves=True) as on_bytes:
                stage(folder, files, target, may_link=False, on_bytes=on_bytes)
            for name in empty_folders(folder):
                (target / name).mkdir(parents=True, exist_ok=True)
            record_origin(target, path, is_file)
            return signature_of(source) == held.signature
        finally:
            remove(folder)

    def _warn_if_started_over(self, path: str, metrics: Json) -> None:
        start, restored = self._session.started_from, self._restored
        if start and path != restored and metrics.get("step", start.step) < start.step and not self._session.last_row:
            self._call(
                Progress.warn,
                f"the script was given {restored}, and then saved {path}. It has STARTED OVER. Set resume_args to the "
                "options that make it load a checkpoint.",
            )


def _is_written_again(path: str, held: Held, listed: Sequence[Match]) -> bool:
    """Since this node listed a later match. Without one, its listing may be from before the save's end."""
    times = {match.path: match.modified for match in listed}
    if held.renamed_from or (then := times.pop(path, None)) is None:
        return False
    return any(time >= then for time in times.values()) and any(time > then for _, time in held.signature.values())


def step_in(path: str) -> int | None:
    """The number after `step` in a match's name, or else its first whole number."""
    name = os.path.basename(path)
    found = re.search(r"step[-_=]?(\d{1,15})", name) or re.search(r"(?<![\d.])(\d{1,15})(?!\.?\d)", name)
    return int(found[1]) if found else None
