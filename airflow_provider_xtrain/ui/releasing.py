"""Stops the job of a task that ended while no try was watching. The listener in plugin.py calls this."""

import logging

from ..run.errors import XTrainError
from ..run.leases.leases import WatcherLease, release
from .database import read_task, trainings_of
from .locate import Identity, Task, in_default_storage, pointed_at

log = logging.getLogger(__name__)


def release_jobs(dag_id: str, run_id: str, task: tuple[str, int] | None) -> None:
    """`task` is a task id and a map index, or None for every task that the end of the DAG run cuts short."""
    if task:
        identities = [Identity(dag_id, run_id, *task)]
    else:
        identities = trainings_of(dag_id, run_id)
    for identity in identities:
        found = read_task(**vars(identity))
        if found is None:
            continue
        if task is None and found.state == "failed":  # a refused try leaves its job running
            continue
        try:
            _release_job(found)
        except XTrainError as error:
            log.warning("The job of %s may run on until its orphan_timeout: %s", identity, error)


def _release_job(task: Task) -> None:
    location = pointed_at(task) or in_default_storage(task.identity)
    if location is None:
        return
    run = location.open(outage_timeout=60)
    attempt = run.journal.read().attempt
    if attempt and attempt.outcome is None:
        release(run, WatcherLease(run.store, attempt.number, released=True))
