"""The rows of the table of kept checkpoints."""

from ..checkpoint.retention import best_checkpoint, ranked
from ..run.journal.entries import BY_USER, NO_TRIAL, Checkpoint
from ..run.journal.folder import Run
from ..run.journal.state import State
from ..run.values import Json, flatten
from .cells import cell, metric_cells

MAX_CHECKPOINTS = 1000


def checkpoint_rows(run: Run, state: State) -> list[Json]:
    """A training's checkpoints newest first, or a sweep's best first. The best one is always included."""
    spec = state.claimed_spec
    ordered = list(reversed(state.kept()))
    if spec.sweep:
        by_path = {checkpoint.path: checkpoint for checkpoint in [*ranked(state.kept(), spec), *ordered]}
        ordered = list(by_path.values())
    best = best_checkpoint(state)
    shown = ordered[:MAX_CHECKPOINTS]
    if best and best not in shown:
        shown.append(best)
    rows = []
    for checkpoint in shown:
        holds = {
            "best": checkpoint is best,
            "latest": not spec.sweep and checkpoint is ordered[0],
            "pinned": checkpoint.path in state.pins,
            "protected": checkpoint.path in state.protected,
            "diverged": NO_TRIAL in state.diverged and not state.work.is_sound(checkpoint),
        }
        rows.append(checkpoint_row(run, state, checkpoint) | {"tags": [tag for tag in holds if holds[tag]]})
    return rows


def checkpoint_row(run: Run, state: State, checkpoint: Checkpoint) -> Json:
    return {
        "name": name_of(checkpoint),
        "uri": run.uri_of(checkpoint.path),
        "trial": checkpoint.trial,
        "step": checkpoint.step,
        "value": cell(flatten(checkpoint.metrics).get(state.claimed_spec.metric or "")),
        "metrics": _first_metrics(state, checkpoint),
        "bytes": checkpoint.size,
        "is_sound": state.work.is_sound(checkpoint),
        "is_protected_by_user": BY_USER in state.protected.get(checkpoint.path, ()),
    }


def name_of(checkpoint: Checkpoint) -> str:
    """The name of its folder, by which a request names it. The name has a random part, so it is unique."""
    return checkpoint.path.rpartition("/")[2]


def _first_metrics(state: State, checkpoint: Checkpoint) -> Json:
    metrics = metric_cells(checkpoint.metrics)
    ranking_first = sorted(metrics, key=lambda name: name != state.claimed_spec.metric)
    return {name: metrics[name] for name in ranking_first[:3]}
