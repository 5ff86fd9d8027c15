"""One try of a training: launch an attempt, watch it, and conclude. The operators and `xtrain run` share this."""

import json
import shlex
from collections.abc import Callable

from ..checkpoint.ref import check_warm_start
from ..run.decisions.decide import Try
from ..run.decisions.failure_policy import TRY_ENDS, decide_on_ended_attempt
from ..run.decisions.result import failure_of, record_giving_up, stopped_for_earlier_try
from ..run.errors import ChangeRefusedError, XTrainError
from ..run.failures.outcome import Outcome, shorten
from ..run.journal.folder import Run
from ..run.leases.leases import WatcherLease, release
from ..run.logs import ignoring
from .clusters import ClusterProvider
from .launcher import Launcher
from .measures import MetricsSink
from .request import JobRequest
from .stopping import end_attempt, end_idle_cluster, wait_for_stop
from .watcher import Watch, Watcher


class Supervisor:
    def __init__(
        self, run: Run, cluster: ClusterProvider, log_line: Callable[[str], None], metrics: MetricsSink | None = None
    ) -> None:
        self.job_page = ""
        """The launched job's page in Ray's dashboard."""
        self._run = run
        self._cluster = cluster
        self._log_line = log_line
        self._metrics = metrics
        self._launcher: Launcher | None = None
        self._watcher: Watcher | None = None

    @property
    def run(self) -> Run:
        """The current generation. A launch may move on to a new one."""
        return self._launcher.run if self._launcher else self._run

    @property
    def lease(self) -> WatcherLease | None:
        """This try's lease on the job. None while it has no job."""
        holder = self._watcher or self._launcher
        return holder.lease if holder else None

    def train(self, request: JobRequest, this: Try, poll_interval: float, wait: Callable[[Watch], None]) -> None:
        """Return once `run` has a result, or raise why it has none.

        `wait` gets each launched attempt, and returns when that has ended. It calls `watch`, or defers the task by
        raising. A deferred task goes on with `conclude`.
        """
        while True:
            watch = self.launch(request, this, poll_interval)
            if watch is None:
                return
            assert self.lease is not None
            wait(watch)
            if conclude(self.run, watch, self.lease.number, this.tries_left, self._log_line):
                return

    def launch(self, request: JobRequest, this: Try, poll_interval: float) -> Watch | None:
        """Start an attempt, or attach to one. None if the run already has a result."""
        if not self.run.journal.read().attempts:
            check_warm_start(request.spec, self.run.access)
        self._launcher = Launcher(self.run, self._cluster, request, this)
        self._watcher = None
        attempt = self._launcher.launch(self._log_line)
        if attempt is None:
            return None
        with ignoring(XTrainError):
            self.job_page = self._cluster.page(attempt)
            self._log_line(f"Attempt {attempt.number} is {self._cluster.describe(attempt)}")
        self._log_line(f"The run is kept in {self.run.uri}")
        spec = request.spec
        if not spec.entrypoint:
            self._log_line(f"Command: {spec.program} {shorten(shlex.join(spec.args), 2000)}")
        else:
            self._log_line(f"Config: {shorten(json.dumps(spec.config, ensure_ascii=False), 2000)}")
        return Watch(self.run.uri, attempt.number, poll_interval, self.run.access.outage_timeout, this.deadline)

    def watch(self, watch: Watch) -> Watcher:
        """A watcher that polls from this process."""
        self._watcher = Watcher(watch, self.run, self._cluster, self._log_line, self.lease, metrics=self._metrics)
        return self._watcher

    def release(self) -> None:
        """Let the job stop, unless another try takes a lease on it soon."""
        lease = self.lease
        if lease is None:
            return
        with ignoring(XTrainError):  # the job also stops at its deadline, and at orphan_timeout
            release(self.run, lease)
            if not lease.is_superseded():
                end_idle_cluster(self.run, self._cluster, lease.attempt, lease.number)

    def clean_up_after_timeout(self) -> None:
        """Call this after `release`. It waits for the job's last save, and removes a cluster that was made for it."""
        lease = self.lease
        if lease is None or not self._cluster.is_per_attempt:
            return
        with ignoring(XTrainError):  # KubeRay also ends the pods, and a later task removes the RayJob
            if lease.is_superseded():
                return
            attempt = self.run.journal.read().attempts[lease.attempt - 1]
            wait_for_stop(self.run, self._cluster, attempt)  # the job stops by itself at the try's deadline
            if not lease.is_superseded():
                outcome = Outcome("stopped", "the task's execution_timeout passed", watcher=lease.number)
                end_attempt(self.run, self._cluster, lease.attempt, outcome)


def conclude(
    run: Run, watch: Watch, first_lease: int, tries_left: bool | None, log_line: Callable[[str], None]
) -> bool:
    """Whether an attempt that has ended finished the run. If not, the try launches again, or its failure is raised."""
    state = run.journal.read()
    attempt = watch.attempt
    if state.result is not None and len(state.attempts) == attempt:
        return True
    if stopped_for_earlier_try(state, attempt, first_lease):
        return False
    if state.pending_reopening and len(state.attempts) == attempt and not state.closed:  # it has just been rewound
        return False
    if not state.closed and len(state.attempts) == attempt:
        decision = decide_on_ended_attempt(state)
        if decision.action == "next_attempt":
            watch.check_deadline()
            log_line(decision.reason)
            return False
        if decision.reason.startswith(TRY_ENDS):
            log_line(decision.reason)
    raise failure_of(state, attempt, tries_left, run.uri)


def give_up(run: Run, error: XTrainError, open_cluster: Callable[[], ClusterProvider]) -> None:
    """No try follows. Tell the sensors, and let a job that still runs stop.

    The cluster is opened last, as its connection may be what failed.
    """
    with ignoring(XTrainError):
        attempt = run.journal.read().attempt
        if attempt is None:
            return
        if not run.journal.state.is_live(attempt.number):
            record_giving_up(run, attempt.number, error)
        elif not isinstance(error, ChangeRefusedError):  # undoing the change and clearing the task attaches again
            release(run, WatcherLease(run.store, attempt.number, released=True))
            record_giving_up(run, attempt.number, error)
            end_idle_cluster(run, open_cluster(), attempt.number)
