"""Stopping a job through Ray, and waiting for it."""

import time
from contextlib import suppress

from ..run.errors import XTrainError
from ..run.folder import Run
from ..run.heartbeat import is_fresh, read_heartbeat
from ..run.state import Attempt
from .clusters import ClusterProvider
from .jobs import retry_while_unreachable

STOP_WAIT = 45.0
"""After this long, the wait goes on only while the job's heartbeat says that it is stopping."""


def stop_and_wait(run: Run, cluster: ClusterProvider, attempt: Attempt, outage_timeout: float) -> None:
    """Give the job time to commit the checkpoint that it is saving. The caller then fences it in the journal."""
    retry_while_unreachable(lambda: cluster.connect().stop(attempt.job_id), outage_timeout)
    began, longest = time.monotonic(), run.journal.state.claimed_spec.longest_stop

    def has_time() -> bool:
        if (waited := time.monotonic() - began) < STOP_WAIT:
            return True
        heartbeat = read_heartbeat(run.store, attempt.number)
        return waited < longest and is_fresh(heartbeat) and heartbeat.get("phase") == "stopping"

    with suppress(XTrainError):
        while has_time() and run.journal.read().is_live(attempt.number):
            job = cluster.find(attempt.job_id)
            if job is None or job.status != "RUNNING":  # Ray cannot stop a pending job. It exits when it is fenced.
                return
            time.sleep(0.2 if time.monotonic() - began < STOP_WAIT else 2)
