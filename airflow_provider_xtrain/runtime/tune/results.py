"""Builds a sweep's result from its journal, or the summary of its trials' failures."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow
import pyarrow.parquet

from ...checkpoint.artifacts import copy_earlier_trials
from ...checkpoint.retention import checkpoint_paths, score
from ...run.entries import Trial
from ...run.folder import Run, attempt_path
from ...run.history import lasting_divergences
from ...run.outcome import Outcome, shorten
from ...run.spec import Spec
from ...run.values import Json, encode, flatten, merge, revive

SUMMARY_ROWS = 20
SUMMARY_BYTES = 32_000


def result(run: Run, attempt: int, spec: Spec) -> Json | Outcome:
    trials = _best_first(run, spec)
    diverged = _diverged_trials(run) if spec.on_nan != "warn" else set()
    best = next((trial for trial in trials if trial.status == "finished" and trial.id not in diverged), None)
    if best is None or (spec.metric and score(best.metrics, spec) is None):
        problem = f"none of the {len(trials)} trials finished"
        if spec.metric:
            problem += f" with a finite {spec.metric!r}"
        if diverged:
            problem += " and without diverging"
        return Outcome(
            "user_error",
            f"{problem}. Finished trials never run again, so fix the cause and trigger a new DAG run.",
            permanent=bool(trials) and all(trial.status == "finished" for trial in trials),
        )
    summary = [
        {"trial_id": one.id, "status": one.status, "params": one.params, "metrics": one.metrics, "error": one.error}
        for one in trials[:SUMMARY_ROWS]
    ]
    while len(encode(summary)) > SUMMARY_BYTES:
        summary.pop()
    if spec.keeps_artifacts:
        copy_earlier_trials(run, attempt, run.journal.state.stage_number)
    return {
        **_checkpoints(run, best, spec),
        "metrics": {**best.metrics, "training_iteration": best.iterations},
        "best_config": merge(spec.config, best.params) if spec.metric or len(trials) == 1 else None,
        "trials": summary,
        "trial_count": len(trials),
        "errored_trial_count": sum(trial.status == "errored" for trial in trials),
        "trials_table": write_table(run, attempt, spec),
        **({"artifacts": attempt_path(attempt, "artifacts")} if spec.keeps_artifacts else {}),
    }


def _diverged_trials(run: Run) -> set[str]:
    if not run.journal.state.diverged:
        return set()
    return set(lasting_divergences(run))


def failure(run: Run, spec: Spec, outcomes: Mapping[str, Outcome], stopped_early: bool) -> Outcome | None:
    """The trials' errors, grouped by message. None if `max_errored_trials` allows that many."""
    assert spec.sweep is not None
    trials = run.journal.read().trials.values()
    groups = defaultdict(list)
    for trial in trials:
        if trial.status == "errored":
            groups[trial.error].append(trial.id)
    count = sum(map(len, groups.values()))
    if count <= spec.max_errored_trials and not stopped_early:
        return None
    largest = sorted(groups.items(), key=lambda group: -len(group[1]))[:10]
    lines = [f"  {len(ids)} x {error} ({', '.join(ids[:5])}{', …' if len(ids) > 5 else ''})" for error, ids in largest]
    limit = "fail_fast is on" if stopped_early else f"max_errored_trials is {spec.max_errored_trials}"
    examples = [next((outcomes[one] for one in ids if one in outcomes), None) for _, ids in largest]
    known = list(filter(None, examples))
    not_retried = {"ignore": count, "resume": sum(outcome.permanent for outcome in outcomes.values())}
    return Outcome(
        known[0].cause if known else "user_error",
        "\n".join([f"{count} of {len(trials)} trials failed, and {limit}:", *lines]),
        shorten("\n".join(outcome.detail for outcome in known[:3])),
        step=sum(trial.iterations for trial in trials),
        permanent=not_retried.get(spec.sweep.errored_trials, 0) > spec.max_errored_trials,
    )


def write_table(run: Run, attempt: int, spec: Spec) -> str:
    rows = []
    for trial in _best_first(run, spec):
        ours = {
            "trial_id": trial.id,
            "status": trial.status,
            "training_iteration": trial.iterations,
            "error": trial.error,
        }
        ours |= {name: path and run.uri_of(path) for name, path in _checkpoints(run, trial, spec).items()}
        ours |= flatten({"config": trial.params})
        metrics = flatten(revive(trial.metrics)).items()
        rows.append(ours | {f"metrics/{name}" if name in ours else name: value for name, value in metrics})
    names = dict.fromkeys(name for row in rows for name in row)
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({name: _column([row.get(name) for row in rows]) for name in names}), sink)
    stage = run.journal.state.stage_number
    path = attempt_path(attempt, f"stages/{stage}/trials.parquet" if stage else "trials.parquet")
    run.store.write(path, sink.getvalue().to_pybytes())
    return path


def _column(values: list[Any]) -> Any:
    """Values of several kinds, or nested ones, become JSON text."""
    if not any(isinstance(value, (dict, list)) for value in values):
        try:
            return pyarrow.array(values)
        except (pyarrow.ArrowException, OverflowError):
            pass
    return pyarrow.array([None if value is None else json.dumps(value) for value in values])


def _best_first(run: Run, spec: Spec) -> list[Trial]:
    """Finished trials by the last value of the metric, then the rest."""

    def order(trial: Trial) -> tuple[bool, bool, float]:
        value = score(trial.metrics, spec)
        return trial.status != "finished", value is None, -(value or 0)

    return sorted(run.journal.read().trials.values(), key=order)


def _checkpoints(run: Run, trial: Trial, spec: Spec) -> Json:
    return checkpoint_paths(run.journal.state.work.kept_by(trial.id), spec)
