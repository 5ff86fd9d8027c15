"""The words in which the page speaks of a run."""

import re

from ..run.journal.state import State
from ..run.leases.status import status_of
from ..run.values import Json

TASK_IS_OVER = ("failed", "success", "skipped", "removed", "upstream_failed")


def in_unit(sentence: str, unit: str) -> str:
    """One of the log's sentences, with the word "step" replaced by the unit that the run counts in."""
    return re.sub(r"(?<= )step(?=s?[ .])", unit, sentence)


def shown_status(state: State, heartbeat: Json, pods_wait_for: str, task_state: str | None) -> str:
    """The run's status. A job that runs may also be starting its workers, waiting for resources, or stopping."""
    status = status_of(state, heartbeat)
    if status == "starting" and pods_wait_for:
        return "waiting"
    if status != "running":
        return status
    attempt = state.attempts[-1]
    was_released = task_state in TASK_IS_OVER and attempt.releases
    if was_released or attempt.stop_requested:
        return "stopping"
    if attempt.finish_requested:
        return "finishing"
    phase = heartbeat.get("phase", "training")
    if phase == "training":
        return "running"
    return str(phase)
