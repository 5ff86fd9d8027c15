"""A run's status, as the command line and the Training tab show it."""

from typing import Literal

from .folder import Run
from .heartbeat import is_fresh, read_heartbeat
from .state import Attempt
from .values import Json

Status = Literal["starting", "running", "silent", "finished", "stopped", "failed"]


def status_of(attempt: Attempt, heartbeat: Json) -> Status:
    """From the newest attempt. Storage cannot tell a dead job from a disconnected one, so both are `silent`."""
    if outcome := attempt.outcome:
        return "finished" if outcome.cause == "finished" else "stopped" if outcome.cause == "stopped" else "failed"
    if not heartbeat:
        return "starting"
    return "running" if is_fresh(heartbeat) else "silent"


def read_status(run: Run) -> Status:
    attempt = run.journal.state.attempts[-1]
    return status_of(attempt, {} if attempt.outcome else read_heartbeat(run.store, attempt.number))
