"""Leases, by which a job learns whether anyone still wants it.

Each operator or trigger that watches a job rewrites a file of its own every few seconds, and marks it as released when
its task is stopped. The job goes by whether those files change, so its clock need not agree with Airflow's.
"""

import itertools
import threading
import time
import uuid
from collections.abc import Callable

from ..failures.outcome import Outcome
from ..journal.entries import Released
from ..journal.folder import Run, attempt_path
from ..store import Store
from ..values import Json, encode

RENEW_EVERY = 5.0
RELEASE_GRACE = 20.0
"""How long a job goes on after a release: enough for another watcher to renew, or a cleared task to attach."""

RELEASED = f"The task released its lease. Unless another try attaches, the job stops in about {RELEASE_GRACE:g} s."


def _lease_key(attempt: int, number: int) -> str:
    return attempt_path(attempt, f"watchers/{number:06d}.json")


class WatcherLease:
    """One watcher's lease on an attempt's job. A later watcher's lease has a higher number."""

    def __init__(self, store: Store, attempt: int, deadline: float | None = None, released: bool = False) -> None:
        """A lease that is taken only to release the job starts as `released`, so that it supersedes no watcher."""
        self._store = store
        self.attempt = attempt
        self._deadline = deadline
        self._released = released
        self.renew_every = RENEW_EVERY
        self._lock = threading.RLock()  # a renewal under way must not land after the release
        earlier = len(store.names(attempt_path(attempt, "watchers")))
        self.log_chunk: int = store.read_json(_lease_key(attempt, earlier)).get("log_chunk", 0)
        """How much of the job's log was shown, by this watcher and those before it."""
        self.number = earlier + 1
        while not self._claim():
            self.number += 1

    def renew(self) -> None:
        with self._lock:
            self._store.write(_lease_key(self.attempt, self.number), self._content())

    def release(self) -> None:
        self._released = True
        self.renew()

    def is_superseded(self) -> bool:
        """Whether a later watcher holds a lease."""
        return self._store.read_json(_lease_key(self.attempt, self.number + 1)).get("released") is False

    def _claim(self) -> bool:
        key = _lease_key(self.attempt, self.number)
        content = self._content()
        return self._store.create(key, content) or self._store.read(key) == content

    def _content(self) -> bytes:
        left = None if self._deadline is None else self._deadline - time.time()
        fields = {"released": self._released, "seconds_left": left, "log_chunk": self.log_chunk}
        return encode({"nonce": uuid.uuid4().hex, "every": round(self.renew_every), **fields})


class LeaseMonitor:
    """Reads the leases for the job, and says when the job should stop."""

    def __init__(
        self, store: Store, attempt: int, orphan_timeout: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._store = store
        self._attempt = attempt
        self._orphan_timeout = orphan_timeout
        self._clock = clock
        self._leases: dict[int, Json] = {}
        self._held_until: dict[int, float] = {}
        """When each lease's next renewal is overdue."""
        self._changed_at = self._read_at = clock()
        self._deadline: float | None = None

    def reason_to_stop(self, read: bool = True) -> Outcome | None:
        """The outcome to record if the job should stop. Without `read`, the leases are read only to confirm one."""
        self._discount_outage()
        if read or self._why_stop(len(self._leases)):
            self._read_leases()
            self._discount_outage()
        newest = len(self._leases)
        reason = self._why_stop(newest)
        return Outcome("stopped", reason, watcher=newest) if reason else None

    def _read_leases(self) -> None:
        for number in itertools.count(len(self._leases) + 1):
            lease = self._store.read_json(_lease_key(self._attempt, number))
            if not lease:
                break
            self._record(number, lease)
        newest = len(self._leases)
        if newest:
            self._reread(newest)
        if self._clock() - self._changed_at > 2 * RENEW_EVERY:  # an older watcher may be the one that still renews
            for number in range(1, newest):
                self._reread(number)

    def _discount_outage(self) -> None:
        """Nobody could renew while the storage was down, so that time does not count against the job."""
        now = self._clock()
        outage = max(0.0, now - self._read_at - RENEW_EVERY)
        self._changed_at = min(now, self._changed_at + outage)
        self._read_at = now

    def _why_stop(self, newest: int) -> str | None:
        now = self._clock()
        if self._deadline is not None and now >= self._deadline:
            return "the task's execution_timeout passed"
        is_held = any(now < until for until in self._held_until.values())
        if self._leases.get(newest, {}).get("released") and now - self._changed_at >= RELEASE_GRACE and not is_held:
            return "its task was marked, cleared or timed out in Airflow"
        if self._orphan_timeout is not None and now - self._changed_at >= max(self._orphan_timeout, 2 * RENEW_EVERY):
            return f"nobody watched it for {self._orphan_timeout:g} s (orphan_timeout)"
        return None

    def _reread(self, number: int) -> None:
        lease = self._store.read_json(_lease_key(self._attempt, number))
        if lease and lease != self._leases[number]:
            self._record(number, lease)

    def _record(self, number: int, lease: Json) -> None:
        self._leases[number] = lease
        if lease["released"]:
            self._held_until[number] = 0
        else:
            self._held_until[number] = self._clock() + lease.get("every", 0) + 2 * RENEW_EVERY
        newest = len(self._leases)
        if number == newest or not lease["released"]:
            self._changed_at = self._clock()
        # Take the deadline from a lease that is held. A late `on_kill` can write the newest one, with an old deadline.
        if not lease["released"] and (number == newest or self._leases[newest]["released"]):
            self._deadline = None if lease["seconds_left"] is None else self._clock() + lease["seconds_left"]


def release(run: Run, lease: WatcherLease) -> None:
    """Release a lease, and make the job notice at once."""
    lease.release()
    run.journal.append(lambda state: Released() if state.is_live(lease.attempt) else None)
