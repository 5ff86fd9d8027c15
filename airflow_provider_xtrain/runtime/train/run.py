"""Runs a training: checks its input, starts and restarts its workers, and returns its result."""

from collections import deque
from collections.abc import Callable

from ...checkpoint.ref import check_warm_start
from ...checkpoint.retention import checkpoint_paths
from ...run.entries import NO_TRIAL
from ...run.folder import Run, attempt_path
from ...run.outcome import Outcome
from ...run.values import Json
from ..common.process import ACCESS
from ..common.user_code import check_without_importing
from ..coordinator.progress import Progress
from ..data.datasets import read_datasets
from ..worker.context import AttemptContext
from .workers import Workers


def run_training(run: Run, context: AttemptContext, on_scheduling: Callable[[], None]) -> Json | Outcome:
    spec = context.spec
    check_without_importing(spec.entrypoint, "entrypoint")  # bad input fails here, before any GPU is taken
    if not run.journal.state.kept():
        check_warm_start(spec, ACCESS)
    datasets = read_datasets(spec, context.config, check_rows=True)
    while True:
        workers = Workers(context, datasets)
        on_scheduling()
        deque(workers.run(), maxlen=0)
        if workers.outcome is None:
            break
        # Failed workers are restarted inside `fit()`. This is for a failure of Ray's controller.
        if not context.coordinator.call(Progress.request_restart, NO_TRIAL, workers.outcome):
            return workers.outcome

    kept = run.journal.read().kept(NO_TRIAL)
    last = workers.last_row or (kept[-1] if kept else None)
    return {
        **checkpoint_paths(kept, spec),
        "metrics": last.metrics if last else {},
        **({"artifacts": attempt_path(context.attempt, "artifacts")} if spec.keep_artifacts else {}),
    }
