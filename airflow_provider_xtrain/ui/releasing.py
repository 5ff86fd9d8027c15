"""Stops the job of a task that ended while no try was watching. The listener in plugin.py calls this."""

import logging

from ..run.errors import XTrainError
from ..run.leases.leases import WatcherLease, release
from .database import read_task, trainings_of
from .locate import Identity, in_default_storage, pointed_at

log = logging.getLogger(__name__)


def release_jobs(dag_id: str, run_id: str, task: tuple[str, int] | None) -> None:
    """`task` is a task id and a map index, or None for every task that the end of the DAG run cuts short."""
    for identity in [Identity(dag_id, run_id, *task)] if task else trainings_of(dag_id, run_id):
        try:
            found = read_task(**vars(identity))
            if found is None or (task is None and found.state == "failed"):  # a refused try leaves its job running
                continue
            if location := pointed_at(found) or in_default_storage(identity):
                run = location.open(outage_timeout=60)
                if (attempt := run.journal.read().attempt) and attempt.outcome is None:
                    release(run, WatcherLease(run.store, attempt.number, released=True))
        except XTrainError as error:
            log.warning("The job of %s may run on until its orphan_timeout: %s", identity, error)
