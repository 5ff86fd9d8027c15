"""Follows one attempt to its end. The operator, the trigger and the command line share this one `poll`."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ..run.chunks import Chunks
from ..run.errors import InputError, StorageError, XTrainError
from ..run.folder import Run
from ..run.heartbeat import read_heartbeat
from ..run.leases import RENEW_EVERY, WatcherLease
from ..run.outcome import NO_STORAGE_EXIT_CODE, Outcome, shorten
from ..run.result import record_outcome
from ..run.state import Attempt
from .clusters.base import ClusterProvider
from .jobs import Job, UnreachableError

LOG_BYTES_PER_POLL = 512 << 10
LOG_CHUNKS_PER_POLL = 200


class ExecutionTimeoutError(XTrainError):
    """The try's `execution_timeout` passed."""


@dataclass(frozen=True)
class Watch:
    """What to watch. It is stored in Airflow's trigger table, so it holds no secret."""

    run_uri: str
    attempt: int
    poll_interval: float
    patience: float
    deadline: float | None = None


class Watcher:
    def __init__(
        self,
        watch: Watch,
        run: Run,
        cluster: ClusterProvider,
        tell: Callable[[str], None],
        mark: WatcherLease | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.mark = mark or WatcherLease(run.store, watch.attempt, watch.deadline)
        self.pause = min(watch.poll_interval, RENEW_EVERY)
        """Seconds to sleep between calls of `poll`. The mark is renewed that often, however rare full polls are."""
        self._watch = watch
        self._run = run
        self._cluster = cluster
        self._tell = tell
        self._clock = clock
        self._log = Chunks(run.store, watch.attempt, "log")
        self._next_look = self._next_renewal = clock()
        self._storage_answered = clock()
        self._silent_since: float | None = None
        self._heartbeat: float | None = None
        self._trouble: str | None = None

    def wait(self) -> None:
        while not self.poll():
            time.sleep(self.pause)

    def poll(self) -> bool:
        """Whether the attempt has ended. Its outcome is then in the journal."""
        if self._watch.deadline is not None and time.time() >= self._watch.deadline:
            raise ExecutionTimeoutError(
                "The task's execution_timeout passed. Its job stops, and keeps its checkpoints."
            )
        try:
            ended = self._is_due() and self._look()
            if not ended and self._clock() >= self._next_renewal:
                self.mark.renew()
                self._storage_answered = self._clock()
                self._next_renewal = self._clock() + RENEW_EVERY * 0.9
        except StorageError as error:
            if self._clock() - self._storage_answered > self._watch.patience:
                raise
            self._silent_since = None  # the job cannot show life while its storage is away
            self._complain(f"Waiting for the storage: {error}")
            return False
        return ended

    def _is_due(self) -> bool:
        if due := self._clock() >= self._next_look:
            self._next_look = self._clock() + self._watch.poll_interval * 0.9
        return due

    def _look(self) -> bool:
        attempt = self._run.journal.read().attempts[self._watch.attempt - 1]
        if attempt.outcome is None and (outcome := self._find_fault(attempt)):
            record_outcome(self._run, attempt.number, outcome)  # unless the job recorded its own a moment ago
        self._show_log()  # after the journal: a job writes its last lines before its outcome
        return attempt.outcome is not None

    def _find_fault(self, attempt: Attempt) -> Outcome | None:
        """An outcome that the job cannot record itself."""
        silence = self._silence(attempt)
        try:
            job = self._cluster.find(attempt.job_id)
        except (UnreachableError, InputError) as error:  # the token did for the submit, so a refusal may pass too
            if silence > self._watch.patience:
                return Outcome("lost", f"neither the cluster nor the job gave a sign for {silence:.0f} s. {error}")
            self._complain(f"{error} That does not mean that the job is dead, so the task goes on watching it.")
            return None
        if job is None or not job.live:
            return outcome_of(job)
        self._trouble = None
        if job.status == "PENDING":
            self._silent_since = None
            return self._pending_too_long(attempt, job)
        if silence > self._watch.patience:
            with suppress(UnreachableError):
                self._cluster.connect().stop(attempt.job_id)
            return Outcome("lost", f"its job wrote no heartbeat for {silence:.0f} s")
        return None

    def _silence(self, attempt: Attempt) -> float:
        """Seconds for which the job was seen to be silent. The time before the look that found it so is not known."""
        heartbeat = read_heartbeat(self._run.store, attempt.number).get("time")
        if heartbeat != self._heartbeat:
            self._heartbeat, self._silent_since = heartbeat, None
            return 0.0
        if self._silent_since is None:
            self._silent_since = self._clock()
        return self._clock() - self._silent_since

    def _pending_too_long(self, attempt: Attempt, job: Job) -> Outcome | None:
        spec = self._run.journal.state.spec
        if spec and spec.schedule_timeout and time.time() - attempt.started > max(spec.schedule_timeout, 60):
            return Outcome("unschedulable", f"Ray did not start the job within schedule_timeout. {job.message}")
        return None

    def _show_log(self) -> None:
        """Show what is new, within a budget: a flood is cut down to its two ends."""
        shown, first = 0, self.mark.log_chunk
        for number, data in self._log.after(first):
            self._show(number, data)
            shown += len(data)
            if shown >= LOG_BYTES_PER_POLL or number - first >= LOG_CHUNKS_PER_POLL:
                last = self._log.count(at_least=number)
                if last - 2 > number:
                    self._tell(f"[…] The job prints faster than this log can show. See: xtrain logs {self._run.uri}")
                for tail in range(max(number + 1, last - 1), last + 1):
                    self._show(tail, self._log.read(tail) or b"")
                return

    def _show(self, number: int, data: bytes) -> None:
        for line in data.decode(errors="replace").splitlines():
            self._tell(line)
        self.mark.log_chunk = number

    def _complain(self, trouble: str) -> None:
        if self._trouble is None:
            self._tell(trouble)
        self._trouble = trouble


def outcome_of(job: Job | None) -> Outcome:
    """What to record for a job that is over but recorded nothing."""
    if job is None:
        return Outcome("lost", "the cluster does not know its job: the head restarted, or this is another cluster")
    if job.status == "STOPPED":
        return Outcome("stopped", "its job was stopped through Ray")
    detail = shorten(job.message, 8_000)
    if job.exit_code == NO_STORAGE_EXIT_CODE:
        return Outcome("storage", detail.strip().rpartition("\n")[2] or "the job cannot reach it", permanent=True)
    if "runtime_env setup failed" in job.message:
        return Outcome("bad_input", "Ray could not set up the job's runtime_env", detail)
    return Outcome("crashed", f"its driver ended ({job.status}, exit code {job.exit_code}) with no word", detail)
