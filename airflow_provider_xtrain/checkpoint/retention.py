"""Which checkpoints are best, and which stay."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice

from ..run.entries import NO_TRIAL, Checkpoint
from ..run.folder import attempt_path
from ..run.history import Row
from ..run.spec import Spec
from ..run.state import State
from ..run.values import NOT_FINITE, Json, finite, flatten

Scores = dict[str, float | None]
"""A cache of checkpoints' scores, by path."""


def score(metrics: Json, spec: Spec) -> float | None:
    """Higher is better. None for metrics that cannot be ranked."""
    value = finite(metrics, spec.metric)
    return value if value is None or spec.mode == "max" else -value


def ranked(checkpoints: Sequence[Checkpoint], spec: Spec, scores: Scores | None = None) -> list[Checkpoint]:
    """Those that can be ranked, best first. A tie goes to the earlier: the later may only repeat its metric.

    One whose loss was not finite is left out, unless all are so.
    """
    checkpoints = _finite(checkpoints) or checkpoints
    known = {} if scores is None else scores
    known.update({one.path: score(one.metrics, spec) for one in checkpoints if one.path not in known})
    return sorted((one for one in checkpoints if known[one.path] is not None), key=lambda one: -(known[one.path] or 0))


def to_drop(
    checkpoints: Sequence[Checkpoint], spec: Spec, pins: Collection[str] = (), scores: Scores | None = None
) -> list[str]:
    """The paths that retention drops, given one trial's checkpoints, oldest first."""
    if len(checkpoints) <= (spec.keep_checkpoints or 2):
        return []
    newest = [one.path for one in reversed(checkpoints)]
    best = [one.path for one in ranked(checkpoints, spec, scores)]
    always = {*newest[:1], *best[:1]}
    always |= {one.path for one in _finite(checkpoints)[-1 if spec.keep_checkpoints else -2 :]}
    always |= set(islice((one.path for one in reversed(checkpoints) if _has_only_finite_metrics(one)), 1))
    always |= {path for checkpoint in checkpoints[-2:] for path in checkpoint.framework_best}
    if not checkpoints[-1].origin:  # the code may have started over, unless PBT has copied another trial into this one
        always.add(max(reversed(checkpoints), key=lambda checkpoint: checkpoint.step).path)
    if every := spec.keep_every_steps:  # the first at or after each multiple
        always |= {*{one.step // every: one.path for one in reversed(checkpoints) if one.step >= every}.values()}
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
    """The one that the result names, or would name if the run ended now. None if none can be ranked."""
    spec = state.claimed_spec
    if not spec.sweep:
        return next(iter(ranked(state.kept(), spec)), None)
    finished = {trial.id: trial.metrics for trial in state.trials.values() if trial.status == "finished"}
    last_metrics = finished or {one.trial: one.metrics for one in state.kept()}
    scores = {trial: value for trial, metrics in last_metrics.items() if (value := score(metrics, spec)) is not None}
    return next(iter(ranked(state.work.kept_by(max(scores, key=scores.__getitem__)), spec)), None) if scores else None


def checkpoint_paths(kept: Sequence[Checkpoint], spec: Spec) -> Json:
    """The result's `checkpoint` and `best_checkpoint`.

    If none can be ranked, the best is the one that Transformers or Lightning calls so, or else the latest finite one.
    """
    latest = kept[-1] if kept else None
    best = next(iter(ranked(kept, spec) or _framework_best(kept) or _finite(kept)[-1:]), latest)
    return {"checkpoint": latest and latest.path, "best_checkpoint": best and best.path}


def training_result(state: State, last_row: Row | None) -> Json:
    """Of a training whose newest attempt has just finished."""
    spec, kept = state.claimed_spec, state.kept(NO_TRIAL)
    last = last_row or (kept[-1] if kept else None)
    has_artifacts = spec.keeps_artifacts_at_end(has_checkpoint=bool(kept))
    return {
        **checkpoint_paths(kept, spec),
        "metrics": last.metrics if last else {},
        **({"artifacts": attempt_path(len(state.attempts), "artifacts")} if has_artifacts else {}),
    }


def early_result(state: State) -> Json:
    """Of a training that ends at its newest checkpoint."""
    artifacts = {"artifacts": None} if state.claimed_spec.keeps_artifacts else {}
    return {**training_result(state, None), **artifacts, "ended_early": True}


def _framework_best(kept: Sequence[Checkpoint]) -> list[Checkpoint]:
    paths = kept[-1].framework_best[:1] if kept else []
    return [checkpoint for checkpoint in kept if checkpoint.path in paths]


def _finite(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    return [one for one in checkpoints if not one.not_finite]


def _has_only_finite_metrics(checkpoint: Checkpoint) -> bool:
    return not checkpoint.not_finite and not any(value in NOT_FINITE for value in flatten(checkpoint.metrics).values())
