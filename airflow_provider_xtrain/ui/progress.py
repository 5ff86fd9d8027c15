"""How far a run has come, where its config or its sweep says how far it will go."""

from ..run.arguments.spec import Sweep
from ..run.journal.state import State
from ..run.values import Json
from .curves import TrialHistory

_TOTALS = {
    "step": ("max_steps", "total_steps", "num_steps", "n_steps", "train_steps", "num_training_steps", "steps"),
    "epoch": ("epochs", "num_epochs", "n_epochs", "max_epochs", "num_train_epochs"),
}


def progress(state: State, settings: Json, training: TrialHistory, now: float) -> Json | None:
    """Returns `done` of `total` in some `unit`, and `seconds_left` while there is a pace to tell it by."""
    sweep = state.claimed_spec.sweep
    if sweep:
        return _of_sweep(state, sweep, now)
    for unit, rate in training.rates.items():
        total = _total(settings, unit)
        if total and rate.count is not None:
            done = rate.count
            if rate.lags and _is_finished(state):
                done += 1
            return _as_json(state, unit, done, total, rate.per_second())
    return None


def _total(settings: Json, unit: str) -> int | None:
    for name in _TOTALS[unit]:
        for key in (f"config.{name}", f"args.{name}", f"args.{name.replace('_', '-')}"):
            text = str(settings.get(key))
            if text.isdecimal() and len(text) < 16 and int(text) > 0:
                return int(text)
    return None


def _of_sweep(state: State, sweep: Sweep, now: float) -> Json | None:
    total = sweep.trial_count()
    if not total or state.stage:  # a stage's spec need not have its whole search
        return None
    done = sum(trial.status != "running" for trial in state.trials.values())
    seconds = sum((attempt.ended or now) - attempt.started for attempt in state.attempts)
    return _as_json(state, "trial", done, total, done / max(seconds, 1e-3))


def _is_finished(state: State) -> bool:
    if state.stage:
        return state.stage.result is not None
    return state.result is not None


def _as_json(state: State, unit: str, done: float, total: int, per_second: float) -> Json:
    done = max(0, min(done, total))
    seconds_left = None
    if per_second and done < total and state.is_live(len(state.attempts)) and not _is_finished(state):
        seconds_left = (total - done) / per_second
    return {"unit": unit, "done": done, "total": total, "seconds_left": seconds_left}
