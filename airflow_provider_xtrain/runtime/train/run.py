"""Runs a trainer through the journal, whether it was built from the task's arguments or by the user's code."""

from pathlib import Path
from typing import Any

from ...checkpoint.retention import training_result
from ...run.failures.outcome import Outcome
from ...run.journal.folder import Run
from ...run.values import Json
from ..common import startup
from ..coordinator.progress import Progress
from ..coordinator.rendezvous import Rendezvous
from ..data.datasets import read_datasets
from ..worker.context import AttemptContext
from ..worker.train_function import Work
from .trainer import build_trainer, work_of
from .workers import Workers


def run_training(run: Run, context: AttemptContext, cancel_file: Path) -> Json | Outcome:
    """Train the task's `entrypoint` or `script`."""
    spec = context.spec
    trainer = build_trainer(context, read_datasets(spec, context.config, check_rows=True))
    startup.resume_gc()
    workers = fit(context, trainer, work_of(spec), cancel_file)
    return workers.outcome or training_result(run.journal.read(), workers.last_row)


def fit(context: AttemptContext, trainer: Any, work: Work, cancel_file: Path | None = None) -> Workers:
    """Returns the last workers, which tell how the training ended."""
    while True:
        workers = Workers(context, trainer, work, cancel_file)
        context.coordinator.call(Rendezvous.scheduling_began)
        for _ in workers.run():  # only a sweep needs the reports
            pass
        if not workers.lost_controller or workers.outcome is None:
            return workers
        # Failed workers are restarted inside Ray's `fit()`. This is for a failure of Ray's controller.
        if not context.coordinator.call(Progress.request_restart, context.trial, workers.outcome):
            return workers
