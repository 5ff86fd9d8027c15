"""The driver's routine traffic with the storage: the heartbeat, the fence and the leases."""

import time
from collections.abc import Callable

from ...run.errors import FencedError
from ...run.failures.outcome import Outcome
from ...run.history.time_spent import TimeSpent
from ...run.journal.folder import Run
from ...run.leases.heartbeat import write_heartbeat
from ...run.leases.leases import LeaseMonitor
from ...run.pacing import pace
from ...run.values import Json

_ALERT_FOR = 60.0


class StorageMonitor:
    def __init__(self, run: Run, attempt: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._run = run
        self._attempt = attempt
        self._clock = clock
        self._leases = LeaseMonitor(run.store, attempt, run.journal.state.claimed_spec.orphan_timeout, clock)
        self._began = self._next_heartbeat = self._next_lease_read = self._alert_until = clock()
        self._releases = 0
        self._phase: object = None

    @property
    def age(self) -> float:
        return self._clock() - self._began

    @property
    def pause(self) -> float:
        """Seconds between calls of `poll`. It stays short, as it decides how soon a stop is noticed."""
        return 2.0 if self._clock() < self._alert_until else pace(2.0, 4.5, self.age)

    def poll(self, log_chunks: int, phase: Json, spent: TimeSpent) -> Outcome | None:
        """Why the job should stop, if it should. Raises `FencedError` once the attempt is no longer live."""
        if not self._run.journal.read().is_live(self._attempt):
            raise FencedError(f"Attempt {self._attempt} has ended or was replaced.")
        now = self._clock()
        releases = self._run.journal.state.attempts[-1].releases
        if releases != self._releases:
            self._releases = releases
            self._alert_until = now + _ALERT_FOR
        if now >= self._next_heartbeat or phase != self._phase:
            every = pace(0, 45, self.age)
            self.write_heartbeat(log_chunks, spent, every=round(every), **phase)
            self._next_heartbeat = now + every
            self._phase = phase
        is_lease_read_due = now >= self._next_lease_read or now < self._alert_until
        if is_lease_read_due:
            self._next_lease_read = now + pace(0, 180, self.age)
        if self._run.journal.state.attempts[-1].stop_requested:
            return Outcome("stopped", "its job was asked to stop")
        return self._leases.reason_to_stop(read=is_lease_read_due)

    def write_heartbeat(self, log_chunks: int, spent: TimeSpent, **more: object) -> None:
        rounded = {name: round(seconds, 2) for name, seconds in vars(spent).items()}
        write_heartbeat(self._run.store, self._attempt, self.age, log_chunks, time_spent=rounded, **more)
