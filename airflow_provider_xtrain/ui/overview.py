"""All that the page shows of a run, as JSON of a bounded size."""

import json
import math
import shlex
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..checkpoint.retention import best_checkpoint, ranked, score
from ..lifecycle.summary import stages_of
from ..run.entries import NO_TRIAL, Checkpoint, Trial
from ..run.outcome import shorten
from ..run.result import advice, how_to_rewind
from ..run.resume_check import describe_resume
from ..run.spec import Spec
from ..run.state import Attempt, State, chosen_stage
from ..run.status import status_of
from ..run.time_spent import total_of
from ..run.values import Json, flatten, plain
from .curves import MAX_METRICS, MAX_TRIALS, Curves, TrialHistory, WorkerStart
from .progress import progress
from .reader import RunReader
from .series import Series

MAX_CHECKPOINTS = 100
MAX_ATTEMPTS = 50
MAX_DRAWN_TRIALS = 40
DRAWN_TRIALS = 8
_MAX_CONFIG_LENGTH = 20_000
_TASK_IS_OVER = ("failed", "success", "skipped", "removed")
_MAX_TEXT_LENGTH = 200


def overview(
    reader: RunReader, task_state: str | None, wanted_trials: Sequence[str] | None = None, stage: int | None = None
) -> Json:
    state = chosen_stage(reader.run.journal.state, stage)
    curves, now = reader.curves_of(state), time.time()
    spec = state.claimed_spec
    trials = _trials(state, spec, curves) if spec.sweep else None
    status, drawn = _status(reader, task_state), [NO_TRIAL]
    if trials is not None:
        wanted = [one["id"] for one in trials[:DRAWN_TRIALS]] if wanted_trials is None else wanted_trials
        drawn = [name for name in dict.fromkeys(wanted) if name in state.trials][:MAX_DRAWN_TRIALS]
    tracks = {name: curves.tracks[name] for name in drawn if name in curves.tracks}
    training = curves.tracks.get(NO_TRIAL)
    spent = list(filter(None, reader.time_spent.values()))
    resumes = list(training.resumes) if training else []
    return {
        "uri": reader.run.uri,
        "now": now,
        "stages": plain(stages_of(reader.run)),
        "stage": state.stage_number,
        "status": status,
        "waiting_for": reader.pods_wait_for or reader.heartbeat.get("phase_detail") if status == "waiting" else None,
        "advice": advice(state, task_state not in _TASK_IS_OVER, reader.run.uri) if status == "failed" else None,
        "source": state.source or None,
        "divergence": _divergence(reader),
        "rewound_to": (state.pending_reopening or {}).get("rewound_to"),
        "ended_early": (state.result or {}).get("ended_early", False),
        "config": shorten(
            shlex.join(spec.args) if spec.script else json.dumps(spec.config, indent=2, ensure_ascii=False),
            _MAX_CONFIG_LENGTH,
        ),
        "best_trial": best.trial if (best := best_checkpoint(state)) and spec.sweep else None,
        "loading": not reader.caught_up,
        "left_out": curves.left_out,
        "damaged_chunks": reader.damaged_chunks,
        "entrypoint": state.attempts[-1].label or spec.program,
        "workers": spec.num_workers,
        "use_gpu": spec.use_gpu,
        "metric": spec.metric,
        "metric_mode": spec.mode,
        "step": last.step if training and (last := training.last) else None,
        "progress": progress(state, curves, now) if reader.caught_up else None,
        "attempts": [_attempt(one, resumes) for one in state.attempts[-MAX_ATTEMPTS:]],
        "resumes": [{**resume, "text": describe_resume(resume)} for resume in state.resumes],
        "time_spent": total_of(spent).to_json() if spent else None,
        "checkpoints": _checkpoints(reader, state),
        "checkpoint_count": len(state.kept()),
        "trials": trials,
        "trial_count": len(state.trials),
        "drawn": drawn,
        **_charts(state, curves, tracks),
    }


def _status(reader: RunReader, task_state: str | None) -> str:
    """A job that runs may also be starting its workers, waiting for resources, or stopping."""
    attempt = reader.run.journal.state.attempts[-1]
    if (status := status_of(reader.run.journal.state, reader.heartbeat)) != "running":
        return "waiting" if status == "starting" and reader.pods_wait_for else status
    phase = reader.heartbeat.get("phase", "training")
    was_released = task_state in _TASK_IS_OVER and attempt.releases
    return "stopping" if was_released else "running" if phase == "training" else str(phase)


def _divergence(reader: RunReader) -> Json | None:
    state = reader.run.journal.state
    if NO_TRIAL not in state.diverged or state.pending_reopening:
        return None
    return {**state.diverged[NO_TRIAL], "advice": how_to_rewind(state, reader.run.uri)}


def _attempt(attempt: Attempt, resumes: list[WorkerStart]) -> Json:
    resumes_after = [one for one in resumes if one.reached.attempt == attempt.number]
    restarts, later = [], [*(one.time for one in attempt.restarts[1:]), math.inf]
    for restart, until in list(zip(attempt.restarts_as_json(), later, strict=False))[-MAX_ATTEMPTS:]:
        own = (
            one for one in resumes_after if one.attempt == attempt.number and restart["time"] - 1e-3 <= one.time < until
        )
        restarts.append({**restart, "cost": _cost(next(own, None))})
    return {
        "number": attempt.number,
        "try_number": attempt.try_number,
        "started": attempt.started,
        "ended": attempt.ended,
        "ending": attempt.outcome and vars(attempt.outcome),
        "cost": _cost(next((one for one in resumes_after if one.attempt > attempt.number), None)),
        "restarts": restarts,
    }


def _cost(resume: WorkerStart | None) -> Json | None:
    """What a failure cost: the work that no checkpoint had saved, and the time until workers started again."""
    if resume is None:
        return None
    return {
        "resumed_from": resume.saved.step if resume.saved.row else None,
        "lost_steps": max(resume.reached.step - resume.saved.step, 0),
        "lost_seconds": max(resume.reached.time - resume.saved.time, 0),
        "idle_seconds": max(resume.time - resume.reached.time, 0),
    }


def _checkpoints(reader: RunReader, state: State) -> list[Json]:
    """A training's checkpoints newest first, or a sweep's best first. The best one is always included."""
    spec = state.claimed_spec
    kept = state.kept()
    best_first = ranked(kept, spec)
    best = found.path if (found := best_checkpoint(state)) else None
    order = {one.path: one for one in [*(best_first if spec.sweep else []), *reversed(kept)]}
    shown = [one for place, one in enumerate(order.values()) if place < MAX_CHECKPOINTS or one.path == best]

    def tags(one: Checkpoint) -> list[str]:
        holds = {
            "best": one.path == best,
            "latest": not spec.sweep and one is kept[-1],
            "pinned": one.path in state.pins,
            "protected": one.path in state.protected,
            "diverged": bool(one.not_finite),
        }
        return [tag for tag in holds if holds[tag]]

    return [
        {
            "uri": reader.run.uri_of(one.path),
            "trial": one.trial,
            "step": one.step,
            "value": _short(flatten(one.metrics).get(spec.metric or "")),
            "bytes": one.size,
            "tags": tags(one),
        }
        for one in shown
    ]


def _trials(state: State, spec: Spec, curves: Curves) -> list[Json]:
    """Best first. The journal has a trial's metrics once it has ended, and until then the history has them."""
    rows, longest = [], max((one.iterations for one in state.trials.values() if one.status == "finished"), default=0)
    for trial in state.trials.values():
        metrics, iterations = flatten(trial.metrics), trial.iterations
        if (track := curves.tracks.get(trial.id)) and (trial.status == "running" or not metrics):
            metrics |= {name: plain(one.values[-1]) for name, one in track.series.items() if one.values}
            iterations = max(iterations, track.rows)
        rows.append(
            {
                "id": trial.id,
                "status": _trial_status(state, trial, track, longest),
                "iterations": iterations,
                "error": trial.error and trial.error[:2000],
                "params": {name: _short(one) for name, one in list(flatten(trial.params, ".").items())[:MAX_METRICS]},
                "metrics": {name: _short(metrics[name]) for name in curves.names if name in metrics},
            }
        )

    def rank_key(row: Json) -> tuple[bool, float]:
        value = score(row["metrics"], spec)
        return row["status"] != "errored", -math.inf if value is None else value

    return sorted(rows, key=rank_key, reverse=True)[:MAX_TRIALS]


def _trial_status(state: State, trial: Trial, history: TrialHistory | None, longest: int) -> str:
    if trial.status == "running" and not state.is_live(len(state.attempts)):
        return "interrupted"
    if trial.status == "running" and (history is None or history.attempt != len(state.attempts)):
        return "queued"
    return "stopped early" if trial.stopped and trial.iterations < longest else trial.status


def _charts(state: State, curves: Curves, tracks: dict[str, TrialHistory]) -> Json:
    by_step = all(track.steps_rise for track in tracks.values())
    by_epoch = by_step and any(track.counts_epochs and not track.counts_steps for track in tracks.values())

    line = partial(line_of, by_step=by_step)

    def chart(name: str) -> Json:
        found = {trial: series for trial, track in tracks.items() if (series := track.series.get(name))}
        return {
            "name": name,
            "lines": [{"trial": trial, **line(series)} for trial, series in found.items()],
            "lost": [line(lost[name]) for track in tracks.values() for lost in track.lost if name in lost],
            "last": plain(found[NO_TRIAL].values[-1]) if NO_TRIAL in found and found[NO_TRIAL].values else None,
        }

    marks = []
    after_rewinds = {one["after_attempt"] + 1 for one in state.reopenings if one["rewound_to"] is not None}
    if track := tracks.get(NO_TRIAL):
        for one in track.resumes:
            label = "restart" if one.attempt == one.reached.attempt else f"attempt {one.attempt}"
            label = "rewound" if one.attempt > one.reached.attempt and one.attempt in after_rewinds else label
            marks.append({"kind": "resume", "x": one.saved.step if by_step else one.saved.row, "label": label})
        for kept in state.kept(NO_TRIAL)[-MAX_CHECKPOINTS:]:
            if by_step or kept.path in track.saved:
                marks.append({"kind": "checkpoint", "x": kept.step if by_step else track.saved[kept.path].row})
    return {
        "axis": "epoch" if by_epoch else "step" if by_step else "report",
        "charts": [one for one in map(chart, curves.names) if one["lines"]],
        "marks": marks,
    }


def line_of(series: Series, by_step: bool) -> Json:
    values = [value if math.isfinite(value) else None for value in series.values]
    return {"x": list(map(int, series.steps if by_step else series.rows)), "y": values}


def _short(value: Any) -> Any:
    """A value for a table's cell."""
    value = plain(value)
    return value if value is None or isinstance(value, int | float) else str(value)[:_MAX_TEXT_LENGTH]
