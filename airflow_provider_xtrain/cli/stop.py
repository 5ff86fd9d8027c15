"""Stop a run's job. Its checkpoints stay, and the run can be resumed.

If the cluster answers, the job first commits the checkpoint it is saving. Otherwise the
attempt is ended in storage: the job can commit nothing more, and exits when it notices.
A job on KubeRay is asked through the storage, and always gets time for that commit.

An Airflow task that has retries left will resume the run. To prevent that, mark the task
as failed instead, which stops the job too.

With --finish, the training ends as a success instead, at its last checkpoint. That needs
only the storage.
"""

import argparse
from collections.abc import Sequence

from ..launch.address import clean_address
from ..launch.clusters import ClusterProvider
from ..launch.stopping import clean_up, stop_and_wait
from ..lifecycle.finishing import finish_early, request_stop, wait_for_the_job
from ..run.decisions.result import record_outcome, result_of
from ..run.errors import XTrainError
from ..run.failures.outcome import Outcome
from ..run.journal.entries import IN_PROCESS, KUBERAY
from ..run.journal.folder import Run
from ..run.journal.state import Attempt
from ..run.logs import ignoring
from . import clusters, locations, output
from .show import print_result

_WAITING = "Waiting for the job to commit what is in flight"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    parser.add_argument("--finish", action="store_true", help="end the training early, as a success")
    output.add_json(parser)
    clusters.add_arguments(parser, default="the cluster that the job was sent to")


def run(options: argparse.Namespace) -> int:
    found = locations.find_run(options.uri)
    attempt = found.journal.read().attempts[-1]
    was_live = attempt.outcome is None
    if options.finish:
        with output.working("Waiting for the job's last save"):
            finish_early(found)
        print_result(result_of(found), options.json)
        return 0
    through = None
    if was_live:
        through = stop_attempt(found, attempt.number, _candidates(attempt, options))
    outcome = found.journal.read().attempts[attempt.number - 1].outcome
    assert outcome is not None
    if options.json:
        output.print_json({"run_uri": found.uri, "attempt": attempt.number, "through": through, "cause": outcome.cause})
    elif was_live:
        output.say(f"Attempt {attempt.number} has ended ({outcome.headline()}). Its checkpoints stay.")
    else:
        output.say(f"Nothing is running: attempt {attempt.number} had ended ({outcome.headline()}).")
    return 0


def _candidates(attempt: Attempt, options: argparse.Namespace) -> list[ClusterProvider]:
    """The clusters that may have its job."""
    if attempt.cluster.startswith(KUBERAY):
        with ignoring(XTrainError):  # without Kubernetes, its task or KubeRay removes the cluster
            return [clusters.kuberay()]
        return []
    if options.ray_address:
        return [clusters.embedded(), clusters.open_cluster(clean_address(options.ray_address), options)]
    if attempt.cluster == IN_PROCESS:
        return []
    return [clusters.embedded(), clusters.open_recorded_cluster(attempt.cluster, options)]


def stop_attempt(run: Run, number: int, candidates: Sequence[ClusterProvider]) -> str | None:
    """End an attempt, and say whether through `ray` or `storage`. None if it had ended."""
    if not run.journal.read().is_live(number):
        return None
    attempt = run.journal.state.attempts[number - 1]
    if attempt.cluster.startswith(KUBERAY):
        through_ray = False
        with output.working(_WAITING):
            request_stop(run, number)
            wait_for_the_job(run, number)
    else:
        through_ray = any(_stop_on(cluster, run, attempt) for cluster in candidates)
    record_outcome(run, number, Outcome("stopped", "it was stopped from the command line"))
    for cluster in candidates:
        clean_up(run, cluster, attempt)
    return "ray" if through_ray else "storage"


def _stop_on(cluster: ClusterProvider, run: Run, attempt: Attempt) -> bool:
    try:
        job = cluster.find(run, attempt)
        if job and job.live:
            with output.working(_WAITING):
                stop_and_wait(run, cluster, attempt, outage_timeout=0)
            return True
    except XTrainError as error:
        output.remark(f"{error}\nEnding the attempt in storage instead. A checkpoint in flight is not committed.")
    return False
