"""Where one rank's script is, and making it wait there while the working folder is copied."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from .shared import SharedState

NEVER = sys.maxsize

Place = Literal["running", "at a step", "after a save", "before a change", "ended", "failed"]
"""The script waits `at a step` of an optimizer, `after a save` in a framework's hook, and `before a change` to its
files. It has `ended` if it exited by itself with code 0."""

_WAITING: tuple[Place, ...] = ("at a step", "after a save", "before a change")


@dataclass(frozen=True)
class Position:
    place: Place
    steps: int
    """The optimizer steps that it has begun, counted so that ranks in the same iteration have the same number."""

    has_stepped: bool
    waited: float
    """The seconds for which it has waited at this step."""
    moves: int
    """How often its place has changed. It tells two waits at the same place apart."""

    @property
    def next_step(self) -> int:
        """The first step at which it can pause."""
        if self.place == "at a step":
            return self.steps
        return self.steps + 1

    @property
    def is_paused(self) -> bool:
        """Whether the others need not wait for it. A rank that has never stepped an optimizer cannot pause."""
        return self.place != "running" or not self.has_stepped


class Gate:
    """The script's calls wait in `wait_at_step` and `wait_at`. The worker's scanning thread calls the rest."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        shared.pause_at = NEVER
        self._place: Place = "running"
        self._since = 0.0
        self._moves = 0
        self._steps_not_counted = 0
        self._is_open_for_good = False
        self._changed = threading.Condition()
        self._one_waiter = threading.Lock()

    def wait_at_step(self, wants_pause: bool, tell_others: Callable[[], None]) -> None:
        """Wait if a pause is due at this step. With `wants_pause`, begin one."""
        with self._one_waiter:
            with self._changed:
                if wants_pause and self._shared.pause_at == NEVER:
                    self._shared.pause_at = 0
                if self._shared.begun < self._shared.pause_at:
                    return
                self._enter("at a step")
            self._wait(tell_others)

    def wait_at(self, place: Place, tell_others: Callable[[], None]) -> None:
        """Wait until the folder has been scanned."""
        with self._one_waiter:
            with self._changed:
                self._enter(place)
            self._wait(tell_others)

    def script_ended(self, by_itself: bool) -> None:
        with self._changed:
            self._enter("ended" if by_itself else "failed")

    def position(self, timeout: float = 0.0) -> Position:
        """Where the script is. If it is running, this first waits up to `timeout` seconds for it to stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._place != "running", timeout)
            waited = 0.0
            if self._place == "at a step":
                waited = time.monotonic() - self._since
            begun = self._shared.begun
            return Position(self._place, begun - self._steps_not_counted, begun > 0, waited, self._moves)

    def pause_at_next_step(self) -> None:
        with self._changed:
            self._shared.pause_at = 0

    def pause_at(self, steps: int) -> None:
        with self._changed:
            self._shared.pause_at = steps + self._steps_not_counted
            if self._place == "at a step" and self._shared.begun < self._shared.pause_at:
                self._enter("running")

    def count_from_here(self) -> None:
        """All ranks call this when they wait for each other with different counts, as after uneven batches."""
        self._steps_not_counted = self._shared.begun

    def release(self, seen: Position, ends_pause: bool) -> None:
        """Let the script go on, unless it began to wait only after it was `seen`."""
        with self._changed:
            if ends_pause:
                self._shared.pause_at = NEVER
                may_go_on = seen.moves == self._moves or self._place == "at a step"
            else:
                may_go_on = seen.moves == self._moves and seen.place == "before a change"
            if may_go_on and self._place in _WAITING:
                self._enter("running")

    def open_for_good(self, call_at_each_step: bool) -> None:
        """Never make the script wait again. With `call_at_each_step`, each step calls the worker, which may raise."""
        with self._changed:
            self._is_open_for_good = True
            self._shared.pause_at = 0 if call_at_each_step else NEVER
            self._changed.notify_all()

    def _enter(self, place: Place) -> None:
        if self._place not in ("ended", "failed"):
            self._place = place
            self._since = time.monotonic()
            self._moves += 1
            self._changed.notify_all()

    def _wait(self, tell_others: Callable[[], None]) -> None:
        if not self._is_open_for_good:
            tell_others()
        with self._changed:
            self._changed.wait_for(lambda: self._place not in _WAITING or self._is_open_for_good)
