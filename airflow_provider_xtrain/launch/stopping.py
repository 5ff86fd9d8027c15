"""Stopping a job, and removing what was made for it."""

import logging
import time

from ..run.decisions.result import record_outcome
from ..run.errors import XTrainError
from ..run.failures.outcome import Outcome
from ..run.journal.folder import Run
from ..run.journal.state import Attempt
from ..run.leases.heartbeat import is_fresh, read_heartbeat
from ..run.leases.secrets import delete_secrets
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
    wait_for_stop(run, cluster, attempt)


def wait_for_stop(run: Run, cluster: ClusterProvider, attempt: Attempt) -> None:
    """The cluster says whether the job runs, as a heartbeat looks old after an outage or if a node's clock is slow."""
    began = time.monotonic()
    longest = run.journal.state.claimed_spec.longest_stop
    with ignoring(XTrainError):
        while run.journal.read().is_live(attempt.number):
            job = cluster.find(run, attempt)
            if job is None or job.status != "RUNNING":  # Ray cannot stop a pending job. It exits when it is fenced.
                return
            waited = time.monotonic() - began
            if waited >= STOP_WAIT:
                heartbeat = read_heartbeat(run.store, attempt.number)
                if waited >= longest or not is_fresh(heartbeat) or heartbeat.get("phase") != "stopping":
                    return
            time.sleep(0.5)


def clean_up(run: Run, cluster: ClusterProvider, attempt: Attempt) -> None:
    """Remove what was made for an ended attempt. A failure is only logged, as KubeRay ends the pods by itself too."""
    delete_secrets(run, attempt.number)
    try:
        retry_while_unreachable(lambda: cluster.clean_up(run, attempt), _CLEAN_UP_TIMEOUT)
    except XTrainError as error:
        log.warning("Could not remove %s. A later try or task will: %s", attempt.job_id, error)


def has_idle_cluster(run: Run, cluster: ClusterProvider, number: int) -> bool:
    """Whether a live attempt has a cluster of its own, and no job there yet that could notice a released lease."""
    return cluster.is_per_attempt and run.journal.read().is_live(number) and not read_heartbeat(run.store, number)


def end_attempt(run: Run, cluster: ClusterProvider, number: int, outcome: Outcome) -> None:
    """Record the outcome unless the attempt has one, and remove what was made for the attempt."""
    record_outcome(run, number, outcome)
    clean_up(run, cluster, run.journal.state.attempts[number - 1])


def end_idle_cluster(run: Run, cluster: ClusterProvider, number: int, lease: int | None = None) -> None:
    """Remove an ended task's cluster if no job has started there. `lease` is the number of the one it released."""
    if has_idle_cluster(run, cluster, number):
        end_attempt(run, cluster, number, Outcome("stopped", "its task ended before its cluster was up", watcher=lease))
