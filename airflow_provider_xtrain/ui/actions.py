"""What the tab's buttons do to a run. The page then has Airflow's own API clear or mark the task."""

from ..checkpoint import protection
from ..lifecycle import reopening
from ..lifecycle.finishing import finish_early, request_stop
from ..run.decisions.result import record_outcome
from ..run.errors import InputError
from ..run.failures.outcome import Outcome
from ..run.journal.entries import Checkpoint, FinishRequested
from ..run.journal.folder import Run
from ..run.journal.state import State, chosen_stage
from ..run.leases.heartbeat import is_fresh, read_heartbeat
from .checkpoints import name_of


def stop(run: Run) -> None:
    """Ask the job to make its last save and end. A job with no heartbeat cannot answer, so it is ended in storage."""
    attempt = len(run.journal.read().attempts)
    if not run.journal.state.is_live(attempt):
        raise InputError("The run has already ended.")
    if is_fresh(read_heartbeat(run.store, attempt)):
        request_stop(run, attempt)
    else:
        record_outcome(run, attempt, Outcome("stopped", "it was stopped from the Training tab"))


def finish(run: Run) -> None:
    """End the training as a success. This does not wait for a live job, which writes the result by itself."""
    state = run.journal.read()
    attempt = len(state.attempts)
    if state.claimed_spec.sweep or state.stages:
        raise InputError("Only a single training can be finished early.")

    def request(now: State) -> FinishRequested | None:
        return FinishRequested(attempt=attempt) if now.is_live(attempt) else None

    has_job = is_fresh(read_heartbeat(run.store, attempt))
    if not has_job or not run.journal.append(request):
        finish_early(run)


def rewind(run: Run, name: str, stage: int | None) -> None:
    state = chosen_stage(run.journal.read(), stage)
    checkpoint = _named(state.kept(), name)
    reopening.rewind(run, checkpoint.step, stage, checkpoint.path)


def protect(run: Run, name: str) -> None:
    protection.protect(run.uri_of(find_checkpoint(run, name).path), run.access)


def unprotect(run: Run, name: str) -> None:
    protection.unprotect(run.uri_of(find_checkpoint(run, name).path), run.access)


def find_checkpoint(run: Run, name: str) -> Checkpoint:
    """The kept checkpoint of this name, in any stage."""
    return _named(run.journal.read().committed, name)


def _named(checkpoints: list[Checkpoint], name: str) -> Checkpoint:
    for checkpoint in checkpoints:
        if name_of(checkpoint) == name:
            return checkpoint
    raise InputError("The run no longer keeps this checkpoint.")
