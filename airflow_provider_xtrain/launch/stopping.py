"""Stopping a job, and removing what was made for it."""

import logging
import time

from ..run.decisions.result import record_outcome
from ..run.errors import XTrainError
from ..run.failures.outcome import Outcome
from ..run.journal.folder import Run
from ..run.journal.state import Attempt
from ..run.leases.heartbeat import is_fresh, read_heartbeat
from ..run.leases.leases import WatcherLease
from ..run.logs import ignoring
from .clusters import ClusterProvider
from .jobs import retry_while_unreachable

log = logging.getLogger(__name__)

_CLEAN_UP_TIMEOUT = 10.0
STOP_WAIT = 45.0
"""Seconds to wait for a job to stop. After that, the wait goes on only while its heartbeat says that it is stopping."""


def stop_and_wait(run: Run, cluster: ClusterProvider, attempt: Attempt, outage_timeout: float) -> None:
    """Give the job time to commit the checkpoint that it is saving. The caller then fences it in the journal."""
    retry_while_unreachable(lambda: cluster.stop(run, attempt), outage_timeout)
    _wait_for_stop(run, cluster, attempt)


def _wait_for_stop(run: Run, cluster: ClusterProvider, attempt: Attempt) -> None:
    began = time.monotonic()
    longest = run.journal.state.claimed_spec.longest_stop

    def has_time() -> bool:
        waited = time.monotonic() - began
        if waited < STOP_WAIT:
            return True
        heartbeat = read_heartbeat(run.store, attempt.number)
        return waited < longest and is_fresh(heartbeat) and heartbeat.get("phase") == "stopping"

    with ignoring(XTrainError):
        while has_time() and run.journal.read().is_live(attempt.number):
            job = cluster.find(run, attempt)
            if job is None or job.status != "RUNNING":  # Ray cannot stop a pending job. It exits when it is fenced.
                return
            is_early = time.monotonic() - began < STOP_WAIT
            time.sleep(0.2 if is_early else 2)


def clean_up(run: Run, cluster: ClusterProvider, attempt: Attempt) -> None:
    """Remove what was made for an ended attempt. A failure is only logged, as KubeRay ends the pods by itself too."""
    try:
        retry_while_unreachable(lambda: cluster.clean_up(run, attempt), _CLEAN_UP_TIMEOUT)
    except XTrainError as error:
        log.warning("Could not remove %s. A later try or task will: %s", attempt.job_id, error)


def has_idle_cluster(run: Run, cluster: ClusterProvider, number: int) -> bool:
    """Whether a live attempt has a cluster of its own, and no job there yet that could notice a released lease."""
    return cluster.is_per_attempt and run.journal.read().is_live(number) and not read_heartbeat(run.store, number)


def end_idle_cluster(run: Run, cluster: ClusterProvider, number: int, lease: int | None = None) -> None:
    """Remove an ended task's cluster if no job has started there. `lease` is the number of the one it released."""
    if number == 0:  # the task was refused before its first attempt
        return
    if has_idle_cluster(run, cluster, number):
        record_outcome(run, number, Outcome("stopped", "its task ended before its cluster was up", watcher=lease))
        clean_up(run, cluster, run.journal.state.attempts[number - 1])


def end_timed_out_cluster(run: Run, cluster: ClusterProvider, lease: WatcherLease) -> None:
    """The job stops by itself at the try's deadline. Wait for its last save, and remove the cluster made for it."""
    if not cluster.is_per_attempt or lease.is_superseded():
        return
    attempt = run.journal.read().attempts[lease.attempt - 1]
    _wait_for_stop(run, cluster, attempt)
    if lease.is_superseded():
        return
    record_outcome(run, attempt.number, Outcome("stopped", "the task's execution_timeout passed", watcher=lease.number))
    clean_up(run, cluster, attempt)
