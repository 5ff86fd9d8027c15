"""Polls one attempt until it ends: shows its log, renews the lease, and records the outcome of a job that died."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..run.decisions.result import record_outcome
from ..run.errors import InputError, StorageError, XTrainError
from ..run.failures.causes import classify
from ..run.failures.outcome import NO_CREDENTIALS_EXIT_CODE, NO_STORAGE_EXIT_CODE, STOPPED_THROUGH_RAY, Outcome, shorten
from ..run.history.chunks import Chunks
from ..run.journal.folder import Run
from ..run.journal.state import Attempt
from ..run.leases.heartbeat import read_heartbeat
from ..run.leases.leases import RELEASED, RENEW_EVERY, LeaseMonitor, WatcherLease, release
from ..run.leases.pod_status import PodStatus
from ..run.logs import ignoring
from ..run.pacing import pace
from ..run.values import Json, build
from .clusters import ClusterProvider
from .jobs import Job, UnreachableError
from .measures import MetricsSink, RunMeasures
from .stopping import clean_up, has_idle_cluster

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
    outage_timeout: float
    deadline: float | None = None
    """When the task's `execution_timeout` passes, in Unix seconds."""

    def check_deadline(self) -> None:
        if self.deadline is not None and time.time() >= self.deadline:
            raise ExecutionTimeoutError(
                "The task's execution_timeout passed. Its job stops, and keeps its checkpoints."
            )

    def to_json(self) -> Json:
        """Deferred tasks of earlier releases hold these keys, so they may not change."""
        fields = dict(vars(self))
        fields["patience"] = fields.pop("outage_timeout")
        return fields

    @classmethod
    def from_json(cls, fields: Json) -> Watch:
        return build(cls, {**fields, "outage_timeout": fields["patience"]})


class Watcher:
    def __init__(
        self,
        watch: Watch,
        run: Run,
        cluster: ClusterProvider,
        log_line: Callable[[str], None],
        lease: WatcherLease | None = None,
        clock: Callable[[], float] = time.monotonic,
        metrics: MetricsSink | None = None,
        find: Callable[[Run, Attempt], Job | None] | None = None,
    ) -> None:
        """`find` takes the place of the cluster's own, for a caller that cannot wait for a hung cluster."""
        self.lease = lease or WatcherLease(run.store, watch.attempt, watch.deadline)
        self.pause = min(watch.poll_interval, RENEW_EVERY)
        """Seconds to sleep between calls of `poll`. Short enough to renew the lease, whatever `poll_interval` is."""
        self._watch = watch
        self._run = run
        self._cluster = cluster
        self._find_job = find or cluster.find
        self._log_line = log_line
        self._clock = clock
        self._chunks = Chunks(run.store, watch.attempt, "log")
        self._pods = PodStatus(run.store, watch.attempt)
        self._leases = LeaseMonitor(run.store, watch.attempt, None, clock)
        self._measures = RunMeasures(run, watch.attempt, metrics, clock) if metrics else None
        self._began = self._next_check = self._next_read = self._next_renewal = clock()
        self._storage_answered = clock()
        self._silent_since: float | None = None
        self._last_beat: float | None = None
        self._has_logged_trouble = False

    def wait(self, after_poll: Callable[[], None] = lambda: None) -> None:
        while not self.poll():
            after_poll()
            time.sleep(self.pause)

    def poll(self) -> bool:
        """Whether the attempt has ended. Its outcome is then in the journal."""
        self._watch.check_deadline()
        try:
            ended = self._check()
            if not ended and self._clock() >= self._next_renewal:
                self.lease.renew_every = self._renewal_pause()
                self.lease.renew()
                self._storage_answered = self._clock()
                self._next_renewal = self._clock() + self.lease.renew_every
        except StorageError as error:
            if self._clock() - self._storage_answered > self._watch.outage_timeout + self._pace(0, 60):
                raise
            self._silent_since = None  # the job cannot write its heartbeat while the storage is down
            self._log_trouble(f"Waiting for the storage: {error}")
            return False
        return ended

    def release(self) -> None:
        release(self._run, self.lease)
        self._log_line(RELEASED)

    def follow_released_job(self) -> bool:
        """Show a released job's output, and at last its outcome. True once it has ended or has another watcher."""
        if self.lease.is_superseded():
            return True
        number = self._watch.attempt
        if has_idle_cluster(self._run, self._cluster, number):
            reason = self._leases.reason_to_stop()
            if reason:
                record_outcome(self._run, number, reason)
        attempt = self._run.journal.read().attempts[number - 1]
        self._show_log()
        if attempt.outcome:
            clean_up(self._run, self._cluster, attempt)
            self._log_line(f"Attempt {number} ended ({attempt.outcome.headline()}).")
        return attempt.outcome is not None

    def _pace(self, at_first: float, after_hours: float) -> float:
        return pace(at_first, after_hours, self._clock() - self._began)

    def _renewal_pause(self) -> float:
        pause = self._pace(RENEW_EVERY * 0.9, 60)
        if pause <= RENEW_EVERY:
            return pause
        orphan_timeout = self._run.journal.state.claimed_spec.orphan_timeout or math.inf
        longest = max(orphan_timeout / 4, RENEW_EVERY)
        return min(pause, longest)

    def _check(self) -> bool:
        """The cluster is asked every `poll_interval`. The storage is read less often as the watch ages."""
        if self._clock() < self._next_check:
            return False
        self._next_check = self._clock() + self._watch.poll_interval * 0.9
        if self._clock() < self._next_read and self._is_running():
            return False
        self._next_read = self._clock() + self._pace(0, 60)
        attempt = self._run.journal.read().attempts[self._watch.attempt - 1]
        if attempt.outcome is None:
            fault = self._find_fault(attempt)
            if fault:
                record_outcome(self._run, attempt.number, fault)  # unless the job recorded its own a moment ago
        try:
            self._show_log()  # after the journal: a job writes its last lines before its outcome
            if attempt.outcome:
                self._report_lost_output()
        except XTrainError as error:
            self._log_trouble(f"The job's output cannot be read: {error}")
        if self._measures:
            with ignoring(XTrainError):  # metrics must not end the watch
                self._measures.send()
        if attempt.outcome:
            clean_up(self._run, self._cluster, attempt)
        return attempt.outcome is not None

    def _report_lost_output(self) -> None:
        lost = read_heartbeat(self._run.store, self._watch.attempt).get("log_bytes_lost")
        if lost:
            self._log_line(f"The last {lost:,} bytes of the job's output could not be stored. Ray's job log has them.")

    def _find(self, attempt: Attempt) -> Job | None:
        job = self._find_job(self._run, attempt)
        if job is None:
            return None
        lines = self._pods.update(job.waiting_for, job.lost_pods)
        if job.live and self._run.journal.state.left_out_nodes:
            lines += self._cluster.avoid_left_out_nodes(self._run, attempt)
        for line in lines:
            self._log_line(line)
        return job

    def _is_running(self) -> bool:
        """Asks only Ray, which is free, so that a job's end is noticed at once however rarely the storage is read."""
        with ignoring(XTrainError):
            job = self._find(self._run.journal.state.attempts[self._watch.attempt - 1])
            return job is not None and job.status == "RUNNING"
        return True

    def _find_fault(self, attempt: Attempt) -> Outcome | None:
        """An outcome that the job cannot record itself."""
        heartbeat = read_heartbeat(self._run.store, attempt.number)
        silence = self._silence(heartbeat)
        is_silent = silence > max(self._watch.outage_timeout, 3 * heartbeat.get("every", 0))
        try:
            job = self._find(attempt)
        except (UnreachableError, InputError) as error:  # the token worked for the submit, so a 401 may be temporary
            if is_silent:
                return Outcome(
                    "lost", f"the cluster did not answer and the job wrote no heartbeat for {silence:.0f} s. {error}"
                )
            self._log_trouble(f"{error} That does not mean that the job is dead, so the task goes on watching it.")
            return None
        if job is None or not job.live:
            return outcome_of(job)
        self._has_logged_trouble = False
        if job.status == "PENDING" and not heartbeat:
            self._silent_since = None
            return self._pending_too_long(attempt, job)
        if is_silent:
            with ignoring(UnreachableError):
                self._cluster.stop(self._run, attempt)
            return Outcome("lost", f"its job wrote no heartbeat for {silence:.0f} s")
        return None

    def _silence(self, heartbeat: Json) -> float:
        """Seconds for which the heartbeat has not changed, from the first poll that found it unchanged."""
        if heartbeat.get("time") != self._last_beat:
            self._last_beat = heartbeat.get("time")
            self._silent_since = None
            return 0.0
        if self._silent_since is None:
            self._silent_since = self._clock()
        return self._clock() - self._silent_since

    def _pending_too_long(self, attempt: Attempt, job: Job) -> Outcome | None:
        limit = self._run.journal.state.claimed_spec.schedule_timeout
        if limit and time.time() - attempt.started > max(limit, 60):
            why = job.waiting_for or job.message
            return Outcome("unschedulable", f"Ray did not start the job within schedule_timeout. {why}")
        return None

    def _show_log(self) -> None:
        """Show the job's new output. If there is too much, show only its start and its end."""
        shown = 0
        first = self.lease.log_chunk
        for number, data in self._chunks.after(first):
            self._show(number, data)
            shown += len(data)
            if shown >= LOG_BYTES_PER_POLL or number - first >= LOG_CHUNKS_PER_POLL:
                last = self._chunks.count(at_least=number)
                if last - 2 > number:
                    self._log_line(
                        f"[…] The job prints faster than this log can show. See: xtrain logs {self._run.uri}"
                    )
                for tail in range(max(number + 1, last - 1), last + 1):
                    self._show(tail, self._chunks.read(tail) or b"")
                return

    def _show(self, number: int, data: bytes) -> None:
        for line in data.decode(errors="replace").splitlines():
            self._log_line(line)
        self.lease.log_chunk = number

    def _log_trouble(self, trouble: str) -> None:
        if not self._has_logged_trouble:
            self._log_line(trouble)
        self._has_logged_trouble = True


def outcome_of(job: Job | None) -> Outcome:
    """What to record for a job that is over but recorded nothing."""
    if job is None:
        return Outcome("lost", "the cluster does not know its job: the head restarted, or this is another cluster")
    if job.outcome:
        return job.outcome
    if job.status == "STOPPED":
        return STOPPED_THROUGH_RAY
    detail = shorten(job.message, 8_000)
    last_line = detail.strip().rpartition("\n")[2]
    if job.exit_code == NO_STORAGE_EXIT_CODE:
        return Outcome("storage", last_line or "the job cannot reach it", permanent=True)
    if job.exit_code == NO_CREDENTIALS_EXIT_CODE:
        return Outcome("credentials", last_line or "the job has no valid credentials for the storage")
    if "runtime_env setup failed" in job.message:
        verdict = classify(job.message)
        return Outcome(verdict.cause, "Ray could not set up the job's runtime_env", detail, permanent=verdict.permanent)
    return Outcome(
        "crashed", f"its driver ended ({job.status}, exit code {job.exit_code}) without recording why", detail
    )
