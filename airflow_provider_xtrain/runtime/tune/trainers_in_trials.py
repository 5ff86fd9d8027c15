"""A Ray Train trainer inside a Tune function, which is how Ray documents tuning a distributed training."""

import copy
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray.train
from ray import tune
from ray.tune.integration.ray_train import CHECKPOINT_PATH_KEY, TuneReportCallback

from ...run.values import Json, revive
from ..coordinator.commits import Commits
from ..coordinator.sweeps import Sweeps
from ..train.own_trainer import fit_own_trainer, overrides_of_trainer, ray_error, ray_result
from ..worker.session import WorkerSession


class TrainersInTrial:
    def __init__(self, session: WorkerSession) -> None:
        self._session = session
        self._fits: Counter[int] = Counter()
        """How often `fit()` was called after each of the trial's reports."""

    def fit(self, trainer: Any) -> Any:
        """Each call has checkpoints of its own, which it finds again when the trial is restarted."""
        context = self._session.context
        spec = replace(context.spec, **overrides_of_trainer(trainer, context.spec))
        context = replace(context, trial=self._next_id(), spec=spec)
        earlier_rows = context.coordinator.call(Sweeps.start_trainer, context.trial, spec)
        callbacks = trainer.run_config.callbacks
        others = [callback for callback in callbacks if not isinstance(callback, TuneReportCallback)]
        if len(others) < len(callbacks):
            trainer = copy.copy(trainer)
            trainer.run_config = replace(trainer.run_config, callbacks=[*others, _ReportToTune()])
            for row in earlier_rows:  # so that each later report has the number that it had before the restart
                checkpoint = row.checkpoint and ray.train.Checkpoint(f"{context.run_uri}/{row.checkpoint}")
                _report_to_tune(revive(row.metrics), checkpoint)
        workers = fit_own_trainer(context, trainer)
        if workers.outcome:
            raise ray_error(workers.outcome, workers.errors)
        kept = context.coordinator.call(Commits.kept, context.trial)
        return ray_result(trainer, context.run_uri, kept, workers.return_value, Path(context.trial).absolute())

    def _next_id(self) -> str:
        """A function that resumes from a checkpoint of its own skips earlier calls, so they count from a report."""
        latest = self._session.last_row or self._session.started_from
        reports = (latest.index or 0) if latest else 0
        self._fits[reports] += 1
        return f"{self._session.context.trial}.{reports}_{self._fits[reports]}"


class _ReportToTune(ray.train.UserCallback):  # type: ignore[misc]
    """Takes the place of `TuneReportCallback`, whose reports would bypass the journal."""

    def after_report(self, run_context: Any, metrics: list[Json], checkpoint: Any) -> None:
        _report_to_tune(metrics[0], checkpoint)


def _report_to_tune(metrics: Json, checkpoint: Any) -> None:
    if checkpoint:
        metrics = {**metrics, CHECKPOINT_PATH_KEY: checkpoint.path}
    tune.report(metrics)
