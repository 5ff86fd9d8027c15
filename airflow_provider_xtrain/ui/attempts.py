"""The rows of the table of attempts: how each ended, what that cost, and what was noticed in it."""

import math

from ..run.history.resume_check import describe_resume
from ..run.journal.state import Attempt, State
from ..run.values import Json
from .cells import cell
from .curves import MAX_METRICS, TrialHistory, WorkerStart
from .wording import in_unit

MAX_ATTEMPTS = 50


def attempt_rows(state: State, training: TrialHistory, unit: str) -> list[Json]:
    return [_row(state, attempt, training, unit) for attempt in state.attempts[-MAX_ATTEMPTS:]]


def notes_of(state: State, notes: list[Json], attempt: int) -> list[Json]:
    """The verdicts or the stragglers that belong to an attempt and to the current stage."""
    return [note for note in notes if note["attempt"] == attempt and note.get("stage", 0) == state.stage_id]


def _row(state: State, attempt: Attempt, training: TrialHistory, unit: str) -> Json:
    starts = [start for start in training.resumes if start.reached.attempt == attempt.number]
    next_attempts_start = next((start for start in starts if start.attempt > attempt.number), None)
    verdicts = notes_of(state, state.resumes, attempt.number)
    return {
        "number": attempt.number,
        "try_number": attempt.try_number,
        "started": attempt.started,
        "ended": attempt.ended,
        "ending": _ending(attempt, unit),
        "cost": _cost(next_attempts_start),
        "restarts": _restarts(attempt, [start for start in starts if start.attempt == attempt.number]),
        "settings": _changing_settings(state, attempt),
        "is_undone": (state.stage_id, attempt.number) in state.undone_attempts,
        "resumes": [{**verdict, "text": in_unit(describe_resume(verdict), unit)} for verdict in verdicts],
        "stragglers": notes_of(state, state.stragglers, attempt.number),
        "left_out_nodes": [node for node in state.left_out_nodes if node["attempt"] == attempt.number],
    }


def _ending(attempt: Attempt, unit: str) -> Json | None:
    if attempt.outcome is None:
        return None
    ending = dict(vars(attempt.outcome))
    if attempt.outcome.cause == "diverged":  # other messages may be the user's own words
        ending["message"] = in_unit(attempt.outcome.message, unit)
    return ending


def _restarts(attempt: Attempt, starts: list[WorkerStart]) -> list[Json]:
    """Each restart, with the cost that is known once workers have started after it."""
    rows = []
    until = math.inf
    for restart in reversed(attempt.restarts_as_json()[-MAX_ATTEMPTS:]):
        since = restart["time"] - 1e-3  # the journal rounds its times
        start = next((start for start in starts if since <= start.time < until), None)
        rows.append({**restart, "cost": _cost(start)})
        until = restart["time"]
    return rows[::-1]


def _cost(start: WorkerStart | None) -> Json | None:
    """What a failure cost: the work that no checkpoint had saved, and the wait until workers started again."""
    if start is None:
        return None
    return {
        "resumed_from": start.saved.step if start.saved.row else None,
        "lost_steps": max(start.reached.step - start.saved.step, 0),
        "lost_seconds": max(start.reached.time - start.saved.time, 0),
        "idle_seconds": max(start.time - start.reached.time, 0),
    }


def _changing_settings(state: State, attempt: Attempt) -> Json:
    """The attempt's own value of each setting that was changed at any time in the run."""
    values = {}
    for later in reversed(state.attempts[attempt.number :]):
        values.update({name: change["was"] for name, change in later.changed.items()})
    for earlier in state.attempts[: attempt.number]:
        values.update({name: change["is"] for name, change in earlier.changed.items()})
    return {name: cell(values[name]) for name in sorted(values)[:MAX_METRICS]}
