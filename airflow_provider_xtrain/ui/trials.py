"""The rows of a sweep's table."""

import math

from ..checkpoint.retention import score
from ..run.journal.entries import Trial
from ..run.journal.state import State
from ..run.values import Json, flatten
from .cells import cells
from .curves import MAX_METRICS, MAX_TRIALS, Curves, TrialHistory


def trial_rows(state: State, curves: Curves) -> list[Json]:
    """The sweep's trials, best first."""
    spec = state.claimed_spec
    finished = [trial for trial in state.trials.values() if trial.status == "finished"]
    longest = max((trial.iterations for trial in finished), default=0)
    rows = [_row(state, trial, curves, longest) for trial in state.trials.values()]

    def rank(row: Json) -> tuple[bool, float]:
        value = score(row["metrics"], spec)
        if value is None:
            value = -math.inf
        return row["status"] != "errored", value

    return sorted(rows, key=rank, reverse=True)[:MAX_TRIALS]


def _row(state: State, trial: Trial, curves: Curves, longest: int) -> Json:
    """The journal has a trial's metrics once it has ended. Until then, they come from its history."""
    metrics = flatten(trial.metrics)
    iterations = trial.iterations
    history = curves.histories.get(trial.id)
    if history and (trial.status == "running" or not metrics):
        metrics |= history.latest_values()
        iterations = max(iterations, history.rows)
    return {
        "id": trial.id,
        "status": _status(state, trial, history, longest),
        "iterations": iterations,
        "error": trial.error and trial.error[:2000],
        "params": cells(flatten(trial.params, "."), MAX_METRICS),
        "metrics": cells({name: metrics[name] for name in curves.names if name in metrics}, MAX_METRICS),
    }


def _status(state: State, trial: Trial, history: TrialHistory | None, longest: int) -> str:
    attempt = len(state.attempts)
    if trial.status == "running" and not state.is_live(attempt):
        return "interrupted"
    if trial.status == "running" and (history is None or history.attempt != attempt):
        return "queued"
    if trial.stopped and trial.iterations < longest:
        return "stopped early"
    return trial.status
