"""Signs of life between a job and those who watch it. Stopping is decided from them without comparing clocks."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable

from .folder import attempt_path
from .outcome import Outcome
from .store import Store
from .values import Json, encode

RENEW_EVERY = 5.0
RELEASE_GRACE = 20.0
"""Long enough for a watcher that still cares to renew, and for a cleared task's next try to attach."""


def _mark_key(attempt: int, number: int) -> str:
    return attempt_path(attempt, f"watchers/{number:06d}.json")


class WatcherLease:
    """One watcher's sign that it wants the job to go on. A later watcher's mark has a higher number."""

    def __init__(self, store: Store, attempt: int, deadline: float | None = None) -> None:
        self._store = store
        self._attempt = attempt
        self._deadline = deadline
        self._released = False
        self._lock = threading.RLock()  # a renewal under way must not land after the release
        earlier = len(store.names(attempt_path(attempt, "watchers")))
        self.log_chunk: int = store.read_json(_mark_key(attempt, earlier)).get("log_chunk", 0)
        """How much of the job's log was shown, by this watcher and those before it."""
        self.number = earlier + 1
        while not self._claim():
            self.number += 1

    def renew(self) -> None:
        with self._lock:
            self._store.write(_mark_key(self._attempt, self.number), self._content())

    def release(self) -> None:
        self._released = True
        self.renew()

    def _claim(self) -> bool:
        key, content = _mark_key(self._attempt, self.number), self._content()
        return self._store.create(key, content) or self._store.read(key) == content

    def _content(self) -> bytes:
        left = None if self._deadline is None else self._deadline - time.time()
        return encode(
            {"nonce": uuid.uuid4().hex, "released": self._released, "seconds_left": left, "log_chunk": self.log_chunk}
        )


class LeaseMonitor:
    """The job's view of the marks."""

    def __init__(
        self, store: Store, attempt: int, orphan_timeout: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._store = store
        self._attempt = attempt
        self._orphan_timeout = orphan_timeout
        self._clock = clock
        self._marks: dict[int, Json] = {}
        self._changed = self._looked = clock()
        self._deadline: float | None = None

    def reason_to_stop(self) -> Outcome | None:
        """Look at the marks again."""
        while first_look := self._store.read_json(_mark_key(self._attempt, len(self._marks) + 1)):
            self._note(len(self._marks) + 1, first_look)
        newest = len(self._marks)
        if newest:
            self._look(newest)
        if self._clock() - self._changed > 2 * RENEW_EVERY:  # an older watcher may be the one still at work
            for number in range(1, newest):
                self._look(number)
        self._forgive_blind_time()
        reason = self._judge(newest)
        return Outcome("stopped", reason, watcher=newest) if reason else None

    def _forgive_blind_time(self) -> None:
        """While the storage was away nobody could renew, so that silence is no sign."""
        now = self._clock()
        self._changed = min(now, self._changed + max(0.0, now - self._looked - RENEW_EVERY))
        self._looked = now

    def _judge(self, newest: int) -> str | None:
        now = self._clock()
        if self._deadline is not None and now >= self._deadline:
            return "the task's execution_timeout passed"
        if self._marks.get(newest, {}).get("released") and now - self._changed >= RELEASE_GRACE:
            return "its task was marked, cleared or timed out in Airflow"
        if self._orphan_timeout is not None and now - self._changed >= max(self._orphan_timeout, 2 * RENEW_EVERY):
            return f"nobody watched it for {self._orphan_timeout:g} s (orphan_timeout)"
        return None

    def _look(self, number: int) -> None:
        mark = self._store.read_json(_mark_key(self._attempt, number))
        if mark and mark != self._marks[number]:
            self._note(number, mark)

    def _note(self, number: int, mark: Json) -> None:
        self._marks[number] = mark
        newest = len(self._marks)
        if number == newest or not mark["released"]:
            self._changed = self._clock()
        # The deadline is that of whoever watches. A late `on_kill` may leave the newest mark, with an old try's.
        if not mark["released"] and (number == newest or self._marks[newest]["released"]):
            self._deadline = None if mark["seconds_left"] is None else self._clock() + mark["seconds_left"]
