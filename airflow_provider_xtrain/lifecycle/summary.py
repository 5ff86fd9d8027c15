"""A run in brief, for `list_runs` and `xtrain list`. Keys are only ever added."""

from concurrent.futures import ThreadPoolExecutor

from ..checkpoint.retention import best_checkpoint, checkpoint_paths
from ..run.decisions.result import cost_of
from ..run.journal.entries import BY_USER, NO_TRIAL, Checkpoint
from ..run.journal.folder import Run
from ..run.journal.state import State
from ..run.leases.status import read_status
from ..run.store import Access
from ..run.values import Json
from .catalog import find_under


def summaries_under(prefix: str, access: Access) -> list[Json]:
    """A summary of each generation under the prefix, newest first."""
    found = find_under(prefix, access)
    existing = [run for run in found.generations if not run.journal.state.deleted]
    with ThreadPoolExecutor(16) as pool:
        summaries = list(pool.map(in_brief, existing))
    unreadable = [{"run_uri": uri, "status": "unreadable", "error": error} for uri, error in found.unreadable.items()]
    return [*sorted(summaries, key=lambda about: -about["started"]), *unreadable]


def stages_of(run: Run) -> list[Json]:
    """A summary of each stage of a Ray program."""
    state = run.journal.state
    stages = []
    for stage in state.stages:
        at_stage = state.at_stage(stage.number)
        checkpoint = _shown_checkpoint(at_stage)
        if stage.result is not None:
            status = "finished"
        elif stage is state.stage and state.is_live(len(state.attempts)):
            status = "running"
        else:
            status = "unfinished"
        stages.append(
            {
                "number": stage.number,
                "name": stage.name,
                "kind": "sweep" if at_stage.claimed_spec.sweep else "training",
                "status": status,
                "settings": stage.settings,
                "trial_count": len(stage.work.trials),
                "step": checkpoint and checkpoint.step,
                "metrics": _shown_metrics(stage.result, checkpoint),
                "checkpoint": checkpoint and run.uri_of(checkpoint.path),
            }
        )
    return stages


def _shown_checkpoint(state: State) -> Checkpoint | None:
    """A sweep's best checkpoint, or a training's newest."""
    if state.claimed_spec.sweep:
        return best_checkpoint(state)
    return next(reversed(state.kept()), None)


def _shown_metrics(result: Json | None, checkpoint: Checkpoint | None) -> Json:
    if result and result.get("metrics"):
        return dict(result["metrics"])
    return checkpoint.metrics if checkpoint else {}


def in_brief(run: Run) -> Json:
    state = run.journal.state
    spec = state.claimed_spec
    result = state.result or {}
    shown = _shown_checkpoint(state)
    trial = shown.trial if shown else NO_TRIAL
    paths = result or checkpoint_paths(state.kept(trial), spec)
    best = state.checkpoint_at(paths.get("best_checkpoint"))
    return {
        "run_uri": run.uri,
        "kind": "sweep" if spec.sweep else "training",
        "status": read_status(run),
        "entrypoint": spec.program,
        "function": state.attempts[-1].label or spec.program,
        "config": spec.config,
        "started": state.attempts[0].started,
        "ended": state.attempts[-1].ended,
        "attempt_count": len(state.attempts),
        "step": shown and shown.step,
        "metrics": _shown_metrics(result, shown),
        "best_checkpoint": best and run.uri_of(best.path),
        "best_metrics": best and best.metrics,
        "best_step": best and best.step,
        "ended_early": result.get("ended_early", False),
        "source_checkpoint": state.source or None,
        "protected": [run.uri_of(path) for path, holders in state.protected.items() if BY_USER in holders],
        **cost_of(run),
    }
