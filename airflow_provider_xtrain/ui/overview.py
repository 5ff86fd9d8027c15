"""All that the Training tab shows of a run, as JSON of a bounded size."""

import time
from collections.abc import Sequence

from ..checkpoint.retention import best_checkpoint
from ..lifecycle.reopening import restorable
from ..lifecycle.summary import stages_of
from ..run.decisions.result import advice, how_to_rewind, last_sound_checkpoint
from ..run.history.time_spent import total_of
from ..run.journal.entries import NO_TRIAL
from ..run.journal.state import State, chosen_stage
from ..run.values import Json
from .attempts import attempt_rows
from .cells import metric_cells, settings_of
from .charts import axis_of, metric_charts, system_charts
from .checkpoints import checkpoint_row, checkpoint_rows
from .curves import Curves
from .marks import marks_of
from .progress import progress
from .reader import RunReader
from .trials import trial_rows
from .wording import TASK_IS_OVER, in_unit, shown_status

MAX_DRAWN_TRIALS = 40
DRAWN_TRIALS = 8


def overview(
    reader: RunReader, task_state: str | None, wanted_trials: Sequence[str] | None = None, stage: int | None = None
) -> Json:
    """`wanted_trials` are drawn, by default the best. `stage` is one of a Ray program's, by default the current."""
    state = chosen_stage(reader.run.journal.state, stage)
    spec = state.claimed_spec
    curves = reader.curves_of(state)
    trials = None
    drawn = [NO_TRIAL]
    if spec.sweep:
        trials = trial_rows(state, curves)
        drawn = _drawn_trials(trials, wanted_trials)
    axis = axis_of([history for trial, history in curves.histories.items() if trial in drawn])
    unit = "epoch" if axis == "epoch" else "step"
    best = best_checkpoint(state)
    return {
        **_summary(reader, state, task_state, unit),
        **_charts(reader, state, curves, drawn, axis),
        "unit": unit,
        "stage": state.stage_number,
        "stage_id": state.stage_id,
        "stages": [_stage_row(about) for about in stages_of(reader.run)],
        "attempts": attempt_rows(state, curves.training, unit),
        "checkpoints": checkpoint_rows(reader.run, state),
        "checkpoint_count": len(state.kept()),
        "trials": trials,
        "trial_count": len(state.trials),
        "best_trial": best and best.trial,
    }


def _drawn_trials(trials: list[Json], wanted: Sequence[str] | None) -> list[str]:
    best_first = [trial["id"] for trial in trials]
    if wanted is None:
        return best_first[:DRAWN_TRIALS]
    return [trial for trial in dict.fromkeys(wanted) if trial in best_first][:MAX_DRAWN_TRIALS]


def _summary(reader: RunReader, state: State, task_state: str | None, unit: str) -> Json:
    spec = state.claimed_spec
    training = reader.curves_of(state).training
    settings = settings_of(state)
    status = shown_status(state, reader.heartbeat, reader.pods_wait_for, task_state)
    kept = state.kept(NO_TRIAL)
    restored = restorable(state)
    now = time.time()
    summary = {
        "uri": reader.run.uri,
        "now": now,
        "status": status,
        "is_live": state.is_live(len(state.attempts)),
        "entrypoint": state.attempts[-1].label or spec.program,
        "workers": spec.num_workers,
        "use_gpu": spec.use_gpu,
        "metric": spec.metric,
        "settings": settings,
        "source": state.source or None,
        "step": training.last and training.last.step,
        "resumes_from": kept[-1].step if kept else None,
        "rewound_to": (state.pending_reopening or {}).get("rewound_to"),
        "undo_to": restored[-1].step if restored else None,
        "ended_early": (state.result or {}).get("ended_early", False),
        "divergence": _divergence(reader, state, unit),
        "waiting_for": None,
        "advice": None,
        "progress": None,
        "time_spent": None,
    }
    if status == "waiting":
        summary["waiting_for"] = reader.pods_wait_for or reader.heartbeat.get("phase_detail")
    if status == "failed":
        text = advice(reader.run.journal.state, task_state not in TASK_IS_OVER, reader.run.uri)
        summary["advice"] = in_unit(text, unit)
    if reader.caught_up:
        summary["progress"] = progress(state, settings, training, now)
    spent = [spent for spent in reader.time_spent.values() if spent]
    if spent:
        summary["time_spent"] = total_of(spent).to_json()
    return summary


def _divergence(reader: RunReader, state: State, unit: str) -> Json | None:
    if NO_TRIAL not in state.diverged:
        return None
    sound = last_sound_checkpoint(state)
    return {
        **state.diverged[NO_TRIAL],
        "advice": in_unit(how_to_rewind(state, reader.run.uri), unit),
        "checkpoint": sound and checkpoint_row(reader.run, state, sound),
    }


def _charts(reader: RunReader, state: State, curves: Curves, drawn: list[str], axis: str) -> Json:
    by_step = axis != "report"
    return {
        "axis": axis,
        "drawn": drawn,
        "began": state.attempts[0].started,
        "charts": metric_charts(curves, drawn, by_step),
        "system_charts": system_charts(curves, drawn, state.attempts[0].started),
        "marks": marks_of(state, curves.training, by_step),
        "loading": not reader.caught_up,
        "left_out": curves.left_out,
        "damaged_chunks": reader.damaged_chunks,
    }


def _stage_row(about: Json) -> Json:
    row = {name: about[name] for name in ("number", "name", "kind", "status", "trial_count")}
    return row | {"metrics": metric_cells(about["metrics"])}
