"""The marks on a training's charts. Each has a `kind`, an `x` for the metrics, and a `time` for the system's charts."""

import math

from ..run.journal.entries import NO_TRIAL
from ..run.journal.state import Attempt, State
from ..run.values import Json
from .attempts import notes_of
from .cells import cell
from .curves import Position, TrialHistory, WorkerStart

_MAX_OF_A_KIND = 100
_HANGS = ("stall", "collective")


def marks_of(state: State, training: TrialHistory, by_step: bool) -> list[Json]:
    def x_of(position: Position) -> int:
        return position.step if by_step else position.row

    marks: list[Json] = []
    verdicts = list(state.resumes)
    for start in training.resumes:
        label = _resume_label(state, start, verdicts)
        marks.append({"kind": "resume", "x": x_of(start.saved), "time": start.time, "label": label})
    for checkpoint in state.kept(NO_TRIAL)[-_MAX_OF_A_KIND:]:
        if by_step:
            marks.append({"kind": "checkpoint", "x": checkpoint.step})
        elif checkpoint.path in training.saved:
            marks.append({"kind": "checkpoint", "x": training.saved[checkpoint.path].row})
    for kind, event in _troubles(state, training)[-_MAX_OF_A_KIND:]:
        label = kind.capitalize()
        if event["rank"] is not None:
            label += f", rank {event['rank']}"
        marks.append({"kind": kind, "x": event["step"] if by_step else None, "time": event["time"], "label": label})
    return marks


def _resume_label(state: State, start: WorkerStart, verdicts: list[Json]) -> str:
    """For example "Attempt 2: exact". The verdict that it uses is taken out of `verdicts`."""
    details = []
    title = "Restart"
    if start.attempt != start.reached.attempt:
        title = f"Attempt {start.attempt}"
        rewinds = [reopening for reopening in state.reopenings if reopening["rewound_to"] is not None]
        if any(rewind["after_attempt"] + 1 == start.attempt and "abandoned" in rewind for rewind in rewinds):
            title = "Rewound"
        details = _changes(state.attempts[start.reached.attempt : start.attempt])
    for verdict in notes_of(state, verdicts, start.attempt):
        if verdict["trial"] == NO_TRIAL and verdict["from_step"] == start.saved.step:
            verdicts.remove(verdict)
            details.append(verdict["verdict"])
            break
    if not details:
        return title
    return f"{title}: {', '.join(details)}"


def _changes(attempts: list[Attempt]) -> list[str]:
    texts = []
    for attempt in attempts:
        for name, change in attempt.changed.items():
            short_name = name.rpartition(".")[2]
            texts.append(f"{short_name} {cell(change['was'])} → {cell(change['is'])}"[:60])
    return texts[:2]


def _troubles(state: State, training: TrialHistory) -> list[tuple[str, Json]]:
    """The hangs and stragglers of the current stage. Each has a `rank`, a `step` and a `time`."""
    troubles = []
    for attempt in state.attempts:
        failures = attempt.restarts_as_json()
        if attempt.outcome:
            failures.append({**vars(attempt.outcome), "time": attempt.ended, "trial": NO_TRIAL})
        for failure in failures:
            is_hang = failure["cause"] in _HANGS and failure["trial"] == NO_TRIAL
            if is_hang and _is_in_stage(state, training, failure["time"]):
                troubles.append(("hang", failure))
        for straggler in notes_of(state, state.stragglers, attempt.number):
            if straggler["trial"] == NO_TRIAL:
                troubles.append(("straggler", straggler))
    return troubles


def _is_in_stage(state: State, training: TrialHistory, time: float) -> bool:
    """An attempt's outcome does not name its stage, so this goes by the times of the stage's own lines."""
    if state.stage is None:
        return True
    end = math.inf
    if state.stage.result is not None and training.last:
        end = training.last.time
    return training.first_start <= time <= end
