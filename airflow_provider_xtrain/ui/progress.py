"""How far a run has come, where its config or its sweep says how far it will go."""

from ..run.arguments.spec import Sweep
from ..run.journal.entries import NO_TRIAL
from ..run.journal.state import State
from ..run.values import Json
from .curves import Curves

_TOTALS = {
    "step": ("max_steps", "total_steps", "num_steps", "n_steps", "train_steps", "num_training_steps", "steps"),
    "epoch": ("epochs", "num_epochs", "n_epochs", "max_epochs", "num_train_epochs"),
}


def progress(state: State, curves: Curves, now: float) -> Json | None:
    """`done` of `total` in some `unit`, and `seconds_left` while there is a rate to tell it by."""
    found = _of_sweep(state, sweep, now) if (sweep := state.claimed_spec.sweep) else _of_training(state, curves)
    if found is None:
        return None
    unit, done, total, per_second = found
    done = max(0, min(done, total))
    going = per_second and done < total and state.is_live(len(state.attempts))
    return {"unit": unit, "done": done, "total": total, "seconds_left": (total - done) / per_second if going else None}


def _of_training(state: State, curves: Curves) -> tuple[str, float, int, float] | None:
    config, is_finished = state.claimed_spec.config, state.result is not None
    if track := curves.tracks.get(NO_TRIAL):
        for unit, names in _TOTALS.items():
            rate = track.rates[unit]
            total = next((config[name] for name in names if type(config.get(name)) is int and config[name] > 0), None)
            if total and rate.last:
                return unit, rate.last[1] + (is_finished and rate.lags), total, rate.per_second() or 0.0
    return None


def _of_sweep(state: State, sweep: Sweep, now: float) -> tuple[str, float, int, float] | None:
    if not (total := sweep.trial_count()):
        return None
    done = sum(trial.status != "running" for trial in state.trials.values())
    seconds = sum((attempt.ended or now) - attempt.started for attempt in state.attempts)
    return "trial", done, total, done / seconds if seconds > 0 else 0.0
