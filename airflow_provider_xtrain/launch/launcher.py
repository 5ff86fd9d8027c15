"""Carries out what `decide` says, until the run has a live attempt or a result."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from ..lifecycle.reopening import reopen
from ..lifecycle.warm_start import WarmStart
from ..run.decisions.decide import JobStatus, Try, decide
from ..run.decisions.result import hidden_modules_warning, record_outcome
from ..run.errors import ChangeRefusedError, InputError, XTrainError
from ..run.failures.outcome import Outcome
from ..run.journal.entries import Claim, Closed
from ..run.journal.folder import Run
from ..run.journal.state import Attempt, State
from ..run.leases.heartbeat import is_fresh, read_heartbeat
from ..run.leases.leases import WatcherLease
from ..run.leases.secrets import split, store_secrets
from ..run.logs import ignoring
from .clusters import ClusterProvider, Destination
from .jobs import UnreachableError
from .request import JobRequest
from .stopping import clean_up, end_attempt, stop_and_wait
from .watcher import outcome_of

log = logging.getLogger(__name__)

SUBMIT_WAIT = 60.0
_PAUSE = 2.0


class Launcher:
    def __init__(self, run: Run, cluster: ClusterProvider, request: JobRequest, this: Try) -> None:
        self.run = run
        self.lease: WatcherLease | None = None
        """The lease is taken before the submit, so that a task that is killed during it can still release the job."""
        self._cluster = cluster
        self._request = request
        self._try = this
        self._submit_waits: Counter[str] = Counter()
        self._outage_timeout = run.access.outage_timeout

    def launch(self, log_line: Callable[[str], None]) -> Attempt | None:
        """The attempt to watch, or None if the run has a result. Each decision is logged once."""
        give_up = time.monotonic() + self._outage_timeout
        logged = None
        while True:
            state = self.run.journal.read()
            if state.attempts and not state.is_live(len(state.attempts)):
                clean_up(self.run, self._cluster, state.attempts[-1])
            if state.closed:
                self.run = self.run.successor()
                continue
            attempts = len(state.attempts)
            job, lost = self._job_status(state)
            state = self.run.journal.read()  # the job may have written its result just before it was found gone
            if state.closed or len(state.attempts) != attempts:  # another try has started an attempt meanwhile
                continue
            decision = decide(state, job, self._try)
            if decision.action == "refuse":
                raise ChangeRefusedError(decision.reason)
            if decision != logged:
                log_line(decision.reason)
                logged = decision
            match decision.action:
                case "return":
                    return None
                case "wait" if job == "submitting" or time.monotonic() < give_up:
                    time.sleep(_PAUSE)
                case "wait":
                    raise UnreachableError(
                        f"The cluster did not answer for {self._outage_timeout:g} s. Check its address."
                    )
                case "attach":
                    self.lease = WatcherLease(self.run.store, len(state.attempts), self._try.deadline)
                    self._cluster.attach(self.run, state.attempts[-1], self._request, self._try.deadline)
                    return state.attempt
                case "reopen":
                    reopen(self.run, attempts)
                case "new_generation":
                    self._close_generation(state)
                case _:
                    attempt = self._start_attempt(state, decision.action == "replace", lost, log_line)
                    if attempt:
                        return attempt

    def _job_status(self, state: State) -> tuple[JobStatus, Outcome | None]:
        """The status of the newest attempt's job, and the outcome to record if the job is gone without one."""
        if state.attempt is None or state.attempt.outcome:
            return "gone", None
        try:
            job = self._cluster.find(self.run, state.attempt)
        except UnreachableError as error:
            log.debug("The cluster does not answer, so the job is judged by its heartbeat: %s", error)
            if is_fresh(read_heartbeat(self.run.store, state.attempt.number)):
                return "live", None
            return "unreachable", None
        if job is None and self._may_be_submitting(state.attempt):
            return "submitting", None
        if job and job.live:
            return "live", None
        return "gone", outcome_of(job)

    def _may_be_submitting(self, attempt: Attempt) -> bool:
        """A claim is written before its job is submitted, so Ray may not know the job of a fresh one yet."""
        self._submit_waits[attempt.job_id] += 1
        is_recent = time.time() - attempt.started < SUBMIT_WAIT
        has_waited = self._submit_waits[attempt.job_id] * _PAUSE > SUBMIT_WAIT  # in case the clocks disagree
        return is_recent and not has_waited and not read_heartbeat(self.run.store, attempt.number)

    def _close_generation(self, state: State) -> None:
        before = len(state.attempts)
        live = state.attempt if state.is_live(before) else None
        closed = self.run.journal.append(lambda now: None if now.closed or len(now.attempts) != before else Closed())
        if closed and live:
            with ignoring(XTrainError):  # the job is fenced now, so it also exits by itself
                self._cluster.stop(self.run, live)

    def _start_attempt(
        self, state: State, replace: bool, lost: Outcome | None, log_line: Callable[[str], None]
    ) -> Attempt | None:
        """Claim and submit the next attempt. None if another writer changed the run first."""
        before = len(state.attempts)
        if self._request.code and self._request.code.hidden_stdlib_modules:
            log.warning("%s", hidden_modules_warning(self._request.code.hidden_stdlib_modules))
        secrets = self._request.read_secrets()
        pad, stored = split(secrets) if secrets else ("", b"")
        destination = self._cluster.prepare(self.run, before + 1, self._request)
        self.run.store.check_create_once()
        if lost:
            record_outcome(self.run, before, lost)
        elif replace:
            stop_and_wait(self.run, self._cluster, state.attempts[before - 1], self._outage_timeout)
        warm_start = WarmStart(self.run, self._try, log_line)
        if not self.run.journal.append(lambda now: self._claim(now, before, destination, warm_start)):
            return None
        attempt = self.run.journal.state.attempts[before]
        if before:
            clean_up(self.run, self._cluster, self.run.journal.state.attempts[before - 1])
        self.lease = WatcherLease(self.run.store, attempt.number, self._try.deadline)
        try:
            warm_start.after_claim()
            if pad:
                store_secrets(self.run.store, attempt.number, stored)
            self._cluster.submit(self.run, attempt, self._request, pad, self._try.deadline)
        except InputError as error:
            end_attempt(self.run, self._cluster, attempt.number, Outcome.of(error))
            raise
        return attempt

    def _claim(self, state: State, before: int, destination: Destination, warm_start: WarmStart) -> Claim | None:
        """The claim is written before the submit, so that no crash leaves a job that the journal does not know."""
        if state.closed or state.result is not None or len(state.attempts) != before:
            return None
        code = self._request.code
        return Claim(
            attempt=before + 1,
            job_id=destination.job_id,
            cluster=destination.cluster,
            spec=warm_start.spec_to_record(state),
            code=self._request.code_digest,
            fingerprint=self._try.fingerprint,
            try_number=self._try.number,
            named_cluster=destination.named_cluster,
            task_path=self._try.task_path,
            dag_run_id=self._try.dag_run_id,
            run_date=self._try.run_date,
            mapped=self._try.mapped,
            item_name=self._try.item_name,
            left_out=self._request.left_out,
            on_change=self._try.on_change,
            may_change=list(self._try.may_change),
            label=self._request.label,
            hidden_stdlib_modules=list(code.hidden_stdlib_modules) if code else [],
        )
