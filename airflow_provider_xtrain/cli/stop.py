"""Stop a run's job. Its checkpoints stay, and the run can be resumed.

If the cluster answers, the job first commits the checkpoint it is saving. Otherwise the
attempt is ended in storage: the job can commit nothing more, and exits when it notices.

An Airflow task that has retries left will resume the run. To prevent that, mark the task
as failed instead, which stops the job too.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from contextlib import suppress

from ..launch.address import clean_address
from ..launch.clusters.base import ClusterProvider
from ..launch.launcher import STOP_WAIT
from ..run.errors import XTrainError
from ..run.folder import Run
from ..run.outcome import Outcome
from ..run.result import record_outcome
from . import clusters, locations, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    output.add_json(parser)
    clusters.add_arguments(parser, default="the cluster that the job was sent to")


def run(options: argparse.Namespace) -> int:
    found = locations.find_run(options.uri)
    attempt = found.journal.read().attempts[-1]
    was_live, through = attempt.outcome is None, None
    if was_live:
        address = clean_address(options.ray_address) if options.ray_address else attempt.cluster
        through = stop_attempt(found, attempt.number, [clusters.embedded(), clusters.open_cluster(address, options)])
    outcome = found.journal.read().attempts[attempt.number - 1].outcome
    assert outcome is not None
    if options.json:
        output.print_json({"run_uri": found.uri, "attempt": attempt.number, "through": through, "cause": outcome.cause})
    elif was_live:
        output.say(f"Attempt {attempt.number} has ended ({outcome.headline()}). Its checkpoints stay.")
    else:
        output.say(f"Nothing is running: attempt {attempt.number} had ended ({outcome.headline()}).")
    return 0


def stop_attempt(run: Run, number: int, candidates: Sequence[ClusterProvider]) -> str | None:
    """End an attempt, and say whether through `ray` or `storage`. None if it had ended."""
    if not run.journal.read().is_live(number):
        return None
    job_id = run.journal.state.attempts[number - 1].job_id
    cluster = next((one for one in candidates if _ask_to_stop(one, job_id)), None)
    give_up = time.monotonic() + STOP_WAIT
    with output.progress() as bar, suppress(XTrainError):
        bar.add_task("Waiting for the job to commit what is in flight", total=None)
        while cluster and time.monotonic() < give_up and run.journal.read().is_live(number):
            job = cluster.find(job_id)
            if job is None or job.status != "RUNNING":  # Ray cannot stop a pending job; it meets the fence
                break
            time.sleep(0.2)
    record_outcome(run, number, Outcome("stopped", "it was stopped from the command line"))
    return "ray" if cluster else "storage"


def _ask_to_stop(cluster: ClusterProvider, job_id: str) -> bool:
    try:
        if (job := cluster.find(job_id)) and job.live:
            cluster.connect().stop(job_id)
            return True
    except XTrainError as error:
        output.remark(f"{error}\nEnding the attempt in storage instead. A checkpoint in flight is not committed.")
    return False
