"""Carries out what `decide` says, until the run has a live attempt or a result."""

from __future__ import annotations

import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from ..run.decide import JobStatus, Try, decide
from ..run.entries import Claim, Closed
from ..run.errors import InputError, XTrainError
from ..run.folder import Run
from ..run.heartbeat import read_heartbeat
from ..run.leases import WatcherLease
from ..run.outcome import Outcome
from ..run.result import record_outcome
from ..run.state import Attempt, State
from .clusters.base import ClusterProvider
from .jobs import UnreachableError, patiently
from .request import JobRequest
from .watcher import outcome_of

OLDEST_RAY = (2, 58)
FRESH_HEARTBEAT = 60.0
STOP_WAIT = 45.0


class Launcher:
    def __init__(
        self, run: Run, cluster: ClusterProvider, order: JobRequest, this: Try, deadline: float | None = None
    ) -> None:
        self.run = run
        self.mark: WatcherLease | None = None
        """Exists from the moment a job may, so that a kill during the submit can still release it."""
        self._cluster = cluster
        self._order = order
        self._try = this
        self._deadline = deadline
        self._patience = run.access.patience

    def launch(self, tell: Callable[[str], None]) -> Attempt | None:
        """The attempt to watch, or None if the run has a result. Each decision is told once."""
        give_up, told = time.monotonic() + self._patience, None
        while True:
            state = self.run.journal.read()
            if state.closed:
                self.run = self.run.successor()
                continue
            attempts = len(state.attempts)
            job, lost = self._look_at_job(state)
            state = self.run.journal.read()  # a job that was just found gone may have had its last word meanwhile
            if state.closed or len(state.attempts) != attempts:  # what was found is not about the newest attempt
                continue
            decision = decide(state, job, self._try)
            if decision.action == "refuse":
                raise InputError(decision.reason)
            if decision != told:
                tell((told := decision).reason)
            match decision.action:
                case "return":
                    return None
                case "wait" if time.monotonic() < give_up:
                    time.sleep(2)
                case "wait":
                    raise UnreachableError(f"The cluster did not answer for {self._patience:g} s. Check its address.")
                case "attach":
                    self.mark = WatcherLease(self.run.store, len(state.attempts), self._deadline)
                    return state.attempt
                case "new_generation":
                    self._close(state)
                case _:
                    if attempt := self._begin(state, replace=decision.action == "replace", lost=lost):
                        return attempt

    def _look_at_job(self, state: State) -> tuple[JobStatus, Outcome | None]:
        if state.attempt is None or state.attempt.outcome:
            return "gone", None
        try:
            job = self._cluster.find(state.attempt.job_id)
        except UnreachableError:
            age = time.time() - read_heartbeat(self.run.store, state.attempt.number).get("time", 0)
            return ("live" if age < FRESH_HEARTBEAT else "unreachable"), None
        return ("live", None) if job and job.live else ("gone", outcome_of(job))

    def _close(self, state: State) -> None:
        before = len(state.attempts)
        live = state.attempt if state.is_live(before) else None
        if (
            self.run.journal.append(lambda now: None if now.closed or len(now.attempts) != before else Closed())
            and live
        ):
            with suppress(XTrainError):  # it is fenced, and exits by itself when it notices
                self._cluster.connect().stop(live.job_id)

    def _begin(self, state: State, replace: bool, lost: Outcome | None) -> Attempt | None:
        """Claim and submit the next attempt. None if the journal moved meanwhile, which calls for a new decision."""
        before = len(state.attempts)
        jobs = self._cluster.connect()
        check_ray_version(patiently(jobs.version, self._patience)["ray_version"])
        self.run.store.check_create_once()
        for package in self._order.packages:
            patiently(lambda: jobs.upload(package), self._patience)  # noqa: B023
        if lost:
            record_outcome(self.run, before, lost)
        elif replace:
            self._stop(state.attempts[before - 1])
        if not self.run.journal.append(lambda now: self._claim(now, before, jobs.address)):
            return None
        attempt = self.run.journal.state.attempts[before]
        self.mark = WatcherLease(self.run.store, attempt.number, self._deadline)
        try:
            request = self._order.request(self.run.uri, attempt.number, attempt.job_id)
            patiently(lambda: jobs.submit(request), self._patience)
        except InputError as error:
            record_outcome(self.run, attempt.number, Outcome.of(error))
            raise
        return attempt

    def _claim(self, state: State, before: int, cluster: str) -> Claim | None:
        """Written before the submit, so that no crash leaves a job that the journal does not know."""
        if state.closed or state.result is not None or len(state.attempts) != before:
            return None
        name = re.sub(r"[^A-Za-z0-9]+", "-", self._order.spec.entrypoint)[-40:].strip("-")
        return Claim(
            attempt=before + 1,
            job_id=f"xtrain-{name}-{before + 1}-{uuid.uuid4().hex[:12]}",
            cluster=cluster,
            spec=self._order.spec,
            code=self._order.code_digest,
            fingerprint=self._try.fingerprint,
            try_number=self._try.number,
        )

    def _stop(self, attempt: Attempt) -> None:
        """Stop a job, giving it time to commit what is in flight before the next claim fences it."""
        patiently(lambda: self._cluster.connect().stop(attempt.job_id), self._patience)
        give_up = time.monotonic() + STOP_WAIT
        with suppress(UnreachableError):
            while time.monotonic() < give_up and self.run.journal.read().is_live(attempt.number):
                job = self._cluster.find(attempt.job_id)
                if job is None or job.status != "RUNNING":  # Ray cannot stop a pending job; it meets the fence
                    return
                time.sleep(0.5)


def check_ray_version(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_RAY:
        raise InputError(
            f"The cluster runs Ray {version}, and this provider needs {'.'.join(map(str, OLDEST_RAY))}: "
            "it builds on parts of Ray Train and Tune that older releases lack. Upgrade the cluster."
        )
