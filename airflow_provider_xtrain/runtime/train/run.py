"""A training, from its checks to its result, with restarts between."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ...checkpoint.reader import CheckpointRef
from ...checkpoint.retention import checkpoint_paths
from ...run.entries import NO_TRIAL
from ...run.folder import Run, attempt_path
from ...run.outcome import Outcome
from ...run.values import Json
from ..common.process import ACCESS
from ..data.datasets import read_datasets
from ..worker.context import AttemptContext
from ..worker.train_function import load_function
from .workers import Workers


def run_training(run: Run, brief: AttemptContext, workers_wanted: Callable[[], None]) -> Json | Outcome:
    spec = brief.spec
    load_function(spec.entrypoint)  # what can be wrong with the input fails here, before any GPU is taken
    if spec.resume_from_checkpoint and not run.journal.state.kept():
        CheckpointRef.find(spec.resume_from_checkpoint, ACCESS)
    datasets = read_datasets(spec)
    while True:
        workers = Workers(brief, datasets)
        workers_wanted()
        deque(workers.run(), maxlen=0)
        if workers.outcome is None:
            break
        if not brief.ask("restart", NO_TRIAL, workers.outcome):
            return workers.outcome

    kept = run.journal.read().kept(NO_TRIAL)
    last = workers.last_row or (kept[-1] if kept else None)
    return {
        **checkpoint_paths(kept, spec),
        "metrics": last.metrics if last else {},
        **({"artifacts": attempt_path(brief.attempt, "artifacts")} if spec.keep_artifacts else {}),
    }
