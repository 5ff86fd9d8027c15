"""Ends a training early, through the storage alone: as a success, or to be resumed."""

import time

from ..checkpoint.retention import early_result
from ..run.errors import InputError
from ..run.journal.entries import Finished, FinishRequested, StopRequested
from ..run.journal.folder import Run
from ..run.journal.state import State
from ..run.leases.heartbeat import is_fresh, read_heartbeat
from ..run.leases.secrets import delete_secrets

ANSWER_WITHIN = 45.0
"""Seconds to wait for a job to end. After that, the wait goes on only while its heartbeat says that it is stopping."""


def finish_early(run: Run) -> None:
    """A live job makes its last save, and writes the result. Otherwise the result names the newest checkpoint."""
    state = run.journal.read()
    if state.claimed_spec.sweep:
        raise InputError("A sweep cannot be finished early. Lower its time_budget, and clear the task.")
    number = len(state.attempts)
    request = run.journal.append(lambda now: FinishRequested(attempt=number) if now.is_live(number) else None)
    if request:
        wait_for_the_job(run, number)

    def make_entry(now: State) -> Finished | None:
        if now.result is not None:
            return None
        if now.closed:
            raise InputError(f"{run.uri} has been replaced or deleted.")
        if not now.kept():
            then = " It will finish at its first." if now.is_live(number) else ""
            raise InputError(f"{run.uri} has no checkpoint to finish with.{then}")
        return Finished(early_result(now), attempt=len(now.attempts))

    run.journal.read()
    run.journal.append(make_entry)
    delete_secrets(run, len(run.journal.state.attempts))


def request_stop(run: Run, number: int) -> None:
    run.journal.append(lambda state: StopRequested(attempt=number) if state.is_live(number) else None)


def wait_for_the_job(run: Run, number: int) -> None:
    """Wait until a job that was asked to end has ended, or shows no sign that it will."""
    began = time.monotonic()
    while run.journal.read().is_live(number):
        heartbeat = read_heartbeat(run.store, number)
        if not is_fresh(heartbeat):
            return
        if time.monotonic() - began > ANSWER_WITHIN and heartbeat.get("phase") != "stopping":
            return
        time.sleep(0.5)
