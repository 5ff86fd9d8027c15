"""Which checkpoints are best, and which stay."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import itemgetter

from ..run.arguments.spec import Spec
from ..run.history.rows import Row
from ..run.journal.entries import NO_TRIAL, Checkpoint
from ..run.journal.folder import attempt_path
from ..run.journal.state import State
from ..run.values import NOT_FINITE, Json, finite, flatten


def score(metrics: Json, spec: Spec) -> float | None:
    """Higher is better. None for metrics that cannot be ranked."""
    value = finite(metrics, spec.metric)
    if value is None:
        return None
    return value if spec.mode == "max" else -value


def rank_key(metrics: Json, spec: Spec) -> float:
    """A sort key that puts the best metrics first, and those that cannot be ranked last."""
    value = score(metrics, spec)
    return math.inf if value is None else -value


def ranked(checkpoints: Sequence[Checkpoint], spec: Spec) -> list[Checkpoint]:
    """The checkpoints that can be ranked, best first. A tie goes to the earlier: the later may only repeat its metric.

    One whose loss was not finite is left out, unless all are so.
    """
    keys = [(rank_key(checkpoint.metrics, spec), checkpoint) for checkpoint in _finite(checkpoints) or checkpoints]
    return [checkpoint for key, checkpoint in sorted(keys, key=itemgetter(0)) if key < math.inf]


def best_of(checkpoints: Sequence[Checkpoint], spec: Spec) -> Checkpoint | None:
    """The best checkpoint by the spec's metric. None if none can be ranked."""
    return next(iter(ranked(checkpoints, spec)), None)


def to_drop(checkpoints: Sequence[Checkpoint], spec: Spec, pins: Collection[str] = ()) -> list[str]:
    """The paths that retention drops, given one trial's checkpoints, oldest first."""
    if len(checkpoints) <= (spec.keep_checkpoints or 2):
        return []
    newest = [checkpoint.path for checkpoint in reversed(checkpoints)]
    best = [checkpoint.path for checkpoint in ranked(checkpoints, spec)]
    always = {*newest[:1], *best[:1]}
    finite_count = 1 if spec.keep_checkpoints else 2
    always |= {checkpoint.path for checkpoint in _finite(checkpoints)[-finite_count:]}
    newest_sound = next(filter(_has_only_finite_metrics, reversed(checkpoints)), None)
    if newest_sound:
        always.add(newest_sound.path)
    always |= {path for checkpoint in checkpoints[-2:] for path in checkpoint.framework_best}
    if not checkpoints[-1].origin:  # the code may have started over, unless PBT has copied another trial into this one
        always.add(max(reversed(checkpoints), key=lambda checkpoint: checkpoint.step).path)
    every = spec.keep_every_steps
    if every:
        first_after_multiple = {checkpoint.step // every: checkpoint.path for checkpoint in reversed(checkpoints)}
        always |= {path for multiple, path in first_after_multiple.items() if multiple > 0}
    if spec.keep_checkpoints is None:
        kept = {*always, *newest[:2]}
    else:
        if spec.retention_metric is not None:
            by_own_score = replace(spec, metric=spec.retention_metric, metric_mode=spec.retention_mode)
            best = [checkpoint.path for checkpoint in ranked(checkpoints, by_own_score)]
        by_priority = list(dict.fromkeys([*newest[:1], *best, *newest]))
        kept = {*always, *by_priority[: spec.keep_checkpoints]}
    return [path for path in reversed(newest) if path not in kept and path not in pins]


def best_checkpoint(state: State) -> Checkpoint | None:
    """The checkpoint that the result names, or would name if the run ended now. None if none can be ranked."""
    spec = state.claimed_spec
    if not spec.sweep:
        return best_of(state.kept(), spec)
    if state.result and spec.metric:  # it leaves out diverged trials, which the journal alone cannot tell
        for checkpoint in state.kept():
            if checkpoint.path == state.result.get("best_checkpoint"):
                return checkpoint
    finished = {trial.id: trial.metrics for trial in state.trials.values() if trial.status == "finished"}
    last_metrics = finished or {checkpoint.trial: checkpoint.metrics for checkpoint in state.kept()}
    best_trial = min(last_metrics, key=lambda trial: rank_key(last_metrics[trial], spec), default=None)
    if best_trial is None or score(last_metrics[best_trial], spec) is None:
        return None
    return best_of(state.work.kept_by(best_trial), spec)


def checkpoint_paths(kept: Sequence[Checkpoint], spec: Spec) -> Json:
    """The result's `checkpoint` and `best_checkpoint`.

    If none can be ranked, the best is the one that Transformers or Lightning calls so, or else the latest finite one.
    """
    if not kept:
        return {"checkpoint": None, "best_checkpoint": None}
    latest_finite = (_finite(kept) or kept)[-1]
    best = best_of(kept, spec) or _framework_best(kept) or latest_finite
    return {"checkpoint": kept[-1].path, "best_checkpoint": best.path}


def training_result(state: State, last_row: Row | None) -> Json:
    """The result of a training whose newest attempt has just finished."""
    spec = state.claimed_spec
    kept = state.kept(NO_TRIAL)
    result = checkpoint_paths(kept, spec)
    if last_row:
        result["metrics"] = last_row.metrics
    else:
        result["metrics"] = kept[-1].metrics if kept else {}
    if spec.keeps_artifacts_at_end(has_checkpoint=bool(kept)):
        result["artifacts"] = attempt_path(len(state.attempts), "artifacts")
    return result


def early_result(state: State) -> Json:
    """The result of a training that ends at its newest checkpoint."""
    artifacts = {"artifacts": None} if state.claimed_spec.keeps_artifacts else {}
    return {**training_result(state, None), **artifacts, "ended_early": True}


def _framework_best(kept: Sequence[Checkpoint]) -> Checkpoint | None:
    paths = kept[-1].framework_best[:1]
    return next((checkpoint for checkpoint in kept if checkpoint.path in paths), None)


def _finite(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    return [checkpoint for checkpoint in checkpoints if not checkpoint.not_finite]


def _has_only_finite_metrics(checkpoint: Checkpoint) -> bool:
    return not checkpoint.not_finite and not any(value in NOT_FINITE for value in flatten(checkpoint.metrics).values())
