"""Has the launcher decide on a try without a cluster, and claim its attempt."""

import uuid
from collections.abc import Callable
from dataclasses import replace

from ..launch.clusters import ClusterProvider, Destination
from ..launch.jobs import Job
from ..launch.launcher import Launcher
from ..launch.request import JobRequest
from ..run.decisions.decide import Try
from ..run.errors import InputError
from ..run.failures.outcome import Outcome
from ..run.journal.entries import IN_PROCESS
from ..run.journal.folder import Run
from ..run.journal.state import Attempt
from ..run.leases.heartbeat import is_fresh, read_heartbeat


class _ThisProcess(ClusterProvider):
    """Submits nothing, because the caller runs the attempt once it is claimed."""

    def find(self, run: Run, attempt: Attempt) -> Job:
        if is_fresh(read_heartbeat(run.store, attempt.number)):
            raise InputError(f"{run.uri} is training on a cluster. Stop it with `xtrain stop`, or use another --name.")
        return Job("STOPPED", outcome=Outcome("stopped", f"replaced by attempt {attempt.number + 1}"))

    def prepare(self, run: Run, attempt: int, request: JobRequest) -> Destination:
        return Destination(IN_PROCESS, f"local-{uuid.uuid4().hex[:12]}", named_cluster=False)


def claim_attempt(run: Run, request: JobRequest, this: Try, log_line: Callable[[str], None]) -> Run:
    """Returns the generation that has the new attempt, or that already has a result."""
    if request.spec.sweep or request.spec.ray_script or request.spec.datasets:
        raise InputError(
            "A sweep, a ray_script, or a training with `datasets` needs Ray. `xtrain run` without --local starts one."
        )
    request = replace(request, read_secrets=dict)  # they are in this process already, so none are stored
    launcher = Launcher(run, _ThisProcess(), request, this)
    launcher.launch(log_line)
    return launcher.run
