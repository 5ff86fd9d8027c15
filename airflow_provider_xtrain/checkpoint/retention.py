"""Which checkpoints are best, and which stay."""

from collections.abc import Collection, Sequence

from ..run.entries import Checkpoint
from ..run.spec import Spec
from ..run.values import Json, finite


def score(metrics: Json, spec: Spec) -> float | None:
    """Higher is better. None for metrics that cannot be ranked."""
    value = finite(metrics, spec.metric)
    return value if value is None or spec.metric_mode == "max" else -value


def ranked(checkpoints: Sequence[Checkpoint], spec: Spec) -> list[Checkpoint]:
    """Those that can be ranked, best first. A tie goes to the earlier: the later may only repeat its metric."""
    scored = [(score(one.metrics, spec), -place, one) for place, one in enumerate(checkpoints)]
    return [one for _, _, one in sorted((row for row in scored if row[0] is not None), reverse=True)]


def to_drop(checkpoints: Sequence[Checkpoint], spec: Spec, pins: Collection[str] = ()) -> list[str]:
    """The paths that retention drops, given one trial's checkpoints, oldest first."""
    newest = [one.path for one in reversed(checkpoints)]
    best = [one.path for one in ranked(checkpoints, spec)]
    always = {*newest[:1], *best[:1]}
    if spec.keep_checkpoints is None:
        kept = {*always, *newest[:2]}
    else:
        by_priority = list(dict.fromkeys([*newest[:1], *best, *newest]))
        kept = {*always, *by_priority[: spec.keep_checkpoints]}
    return [path for path in reversed(newest) if path not in kept and path not in pins]


def checkpoint_paths(kept: Sequence[Checkpoint], spec: Spec) -> Json:
    """The result's `checkpoint` and `best_checkpoint`. If none can be ranked, the latest is the best."""
    latest = kept[-1] if kept else None
    best = next(iter(ranked(kept, spec)), latest)
    return {"checkpoint": latest and latest.path, "best_checkpoint": best and best.path}
