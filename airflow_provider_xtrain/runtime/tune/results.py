"""Builds a sweep's result from its journal, or the summary of its trials' failures."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow
import pyarrow.parquet

from ...checkpoint.artifacts import copy_earlier_trials
from ...checkpoint.retention import checkpoint_paths, rank_key, score
from ...run.arguments.spec import Spec
from ...run.failures.outcome import Outcome, shorten
from ...run.history.rows import lasting_divergences
from ...run.journal.entries import Trial
from ...run.journal.folder import Run, attempt_path
from ...run.logs import ignoring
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
        {
            "trial_id": trial.id,
            "status": trial.status,
            "params": trial.params,
            "metrics": trial.metrics,
            "error": trial.error,
        }
        for trial in trials[:SUMMARY_ROWS]
    ]
    while len(encode(summary)) > SUMMARY_BYTES:
        summary.pop()
    artifacts = {}
    if spec.keeps_artifacts:
        copy_earlier_trials(run, attempt, run.journal.state.stage_number)
        artifacts["artifacts"] = attempt_path(attempt, "artifacts")
    return {
        **_checkpoints(run, best, spec),
        "metrics": {**best.metrics, "training_iteration": best.iterations},
        "best_config": merge(spec.config, best.params) if spec.metric or len(trials) == 1 else None,
        "trials": summary,
        "trial_count": len(trials),
        "errored_trial_count": sum(trial.status == "errored" for trial in trials),
        "trials_table": write_table(run, attempt, spec),
        **artifacts,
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
    lines = []
    known = []
    for error, ids in largest:
        more = ", …" if len(ids) > 5 else ""
        lines.append(f"  {len(ids)} x {error} ({', '.join(ids[:5])}{more})")
        known += [outcomes[trial_id] for trial_id in ids if trial_id in outcomes][:1]
    limit = "fail_fast is on" if stopped_early else f"max_errored_trials is {spec.max_errored_trials}"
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
        metrics = {}
        for name, value in flatten(revive(trial.metrics)).items():
            column = f"metrics/{name}" if name in ours else name
            metrics[column] = value
        rows.append(ours | metrics)
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: _column([row.get(name) for row in rows]) for name in names}
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink)
    stage = run.journal.state.stage_number
    path = attempt_path(attempt, f"stages/{stage}/trials.parquet" if stage else "trials.parquet")
    run.store.write(path, sink.getvalue().to_pybytes())
    return path


def _column(values: list[Any]) -> Any:
    """Values of several kinds, or nested ones, become JSON text."""
    if not any(isinstance(value, (dict, list)) for value in values):
        with ignoring(pyarrow.ArrowException, OverflowError):
            return pyarrow.array(values)
    return pyarrow.array([None if value is None else json.dumps(value) for value in values])


def _best_first(run: Run, spec: Spec) -> list[Trial]:
    """Finished trials by the last value of the metric, then the rest."""
    trials = run.journal.read().trials.values()
    return sorted(trials, key=lambda trial: (trial.status != "finished", rank_key(trial.metrics, spec)))


def _checkpoints(run: Run, trial: Trial, spec: Spec) -> Json:
    return checkpoint_paths(run.journal.state.work.kept_by(trial.id), spec)
