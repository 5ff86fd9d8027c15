"""A run's status, as the command line and the Training tab show it."""

from typing import Literal

from ..journal.folder import Run
from ..journal.state import State
from ..values import Json
from .heartbeat import is_fresh, read_heartbeat

Status = Literal["starting", "running", "silent", "finished", "stopped", "failed"]


def status_of(state: State, heartbeat: Json) -> Status:
    """The newest attempt's status. Storage cannot tell a dead job from a disconnected one, so both are `silent`."""
    if state.result is not None:
        return "finished"
    outcome = state.attempts[-1].outcome
    if outcome:
        has_failed = outcome.cause not in ("finished", "stopped") and not state.pending_reopening
        return "failed" if has_failed else "stopped"
    if not heartbeat:
        return "starting"
    return "running" if is_fresh(heartbeat) else "silent"


def read_status(run: Run) -> Status:
    attempt = run.journal.state.attempts[-1]
    heartbeat = {} if attempt.outcome else read_heartbeat(run.store, attempt.number)
    return status_of(run.journal.state, heartbeat)
