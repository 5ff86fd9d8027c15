"""Runs a sweep through the journal, whether it was built from the task's arguments or by a Ray program."""

import logging
import os
import warnings
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from ray import tune

from ...run.arguments.spec import Sweep
from ...run.failures.outcome import Outcome
from ...run.journal.folder import Run, attempt_path
from ...run.values import Json
from ..common.scratch import Scratch
from ..coordinator.rendezvous import Rendezvous
from ..coordinator.sweeps import Sweeps
from ..ray_compat import tune_controller
from ..ray_compat.analysis import TrialRecord
from ..ray_compat.fit_calls import rays_own
from ..worker.context import AttemptContext
from . import callbacks, results, snapshots
from .hooks import JournalHooks
from .table import TrialTable
from .trial import TrialDefinition, name_in_tune, trial_class

_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints even with verbose=0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_WARN_THRESHOLD_S": "30",
}
_RESUME = tune.ResumeConfig.ResumeType
_ERRORED_TRIALS = {"resume": _RESUME.RESUME, "restart": _RESUME.RESTART, "ignore": _RESUME.SKIP}


@dataclass(frozen=True)
class SweepEnd:
    result: Json | Outcome
    trials: list[TrialRecord] = field(default_factory=list)
    error: BaseException | None = None
    """What interrupted the sweep itself, such as a callback's exception."""

    was_interrupted: bool = False


def run_sweep(run: Run, context: AttemptContext, definition: TrialDefinition, options: Json) -> SweepEnd:
    """`options` are arguments of `tune.run`: the search space, searcher, scheduler, stop, callbacks and more."""
    spec = context.spec
    sweep = context.spec.sweep
    assert sweep is not None
    _quieten_tune()
    options = dict(options)
    limit = sweep.max_concurrent_trials
    if isinstance(options["search_alg"], tune.search.ConcurrencyLimiter):
        # It would drop the result of a trial that failed and resumed, so the hooks apply its limit.
        limit = limit or options["search_alg"].max_concurrent
        options["search_alg"] = options["search_alg"].searcher
    seconds_left = sweep.time_budget
    if seconds_left:
        seconds_left -= context.coordinator.call(Sweeps.seconds_spent)
    has_time = seconds_left is None or seconds_left > 0
    criteria = options["stop"] if isinstance(options["stop"], dict) else {}
    table = TrialTable(replace(spec, metric=spec.metric and name_in_tune(spec.metric, spec)))
    hooks = JournalHooks(run, context, sweep, criteria, limit, seconds_left, table)

    trials: list[Any] = []
    try:
        with tune_controller.installed(hooks) as trials:
            _call_tune(run, context, trial_class(context, definition), options, _resume_config(sweep, has_time))
    except tune_controller.SweepInterrupted as interruption:
        if interruption.outcome:
            return SweepEnd(interruption.outcome, error=interruption.error, was_interrupted=True)
    records = [TrialRecord.of(trial, hooks.errors.get(trial.trial_id)) for trial in trials]

    failure = results.failure(run, spec, hooks.failures, stopped_early=not hooks.finished)
    if failure is None:
        context.coordinator.call(Sweeps.require_metric)
        return SweepEnd(results.result(run, context.attempt, spec), records)
    results.write_table(run, context.attempt, spec)
    if not has_time:
        message = f"{failure.message}\nThe time_budget is spent. Raise it, or max_errored_trials."
        failure = replace(failure, message=message, permanent=True)
    return SweepEnd(failure, records)


def _call_tune(run: Run, context: AttemptContext, trainable: Any, options: Json, resume_config: Any) -> None:
    assert context.spec.sweep is not None
    scratch = Scratch(f"tune-{os.getpid()}")  # Tune's folder is local and new
    name = options.pop("name", None) or f"xtrain-{context.run_id[:8]}-{os.getpid()}"
    folder = scratch.path / os.path.basename(name)
    try:
        folder.mkdir()
        has_state = snapshots.fetch(run, folder)
        context.coordinator.call(Rendezvous.scheduling_began)
        with callbacks.attached(options["callbacks"], run.uri, _loggers_path(run, context)) as attached:
            rays_own(tune.run)(
                trainable,
                **options | {"callbacks": attached},
                num_samples=context.spec.sweep.num_samples,
                name=folder.name,
                storage_path=str(scratch.path),
                trial_dirname_creator=attrgetter("trial_id"),
                resume_config=resume_config if has_state else None,
                raise_on_failed_trial=False,
                verbose=0,
            )
    finally:
        scratch.close()


def _resume_config(sweep: Sweep, has_time: bool) -> Any:
    unfinished = _RESUME.RESUME if sweep.resume_unfinished else _RESUME.SKIP
    errored = _ERRORED_TRIALS[sweep.errored_trials] if has_time else _RESUME.SKIP
    return tune.ResumeConfig(unfinished=unfinished, errored=errored)


def _loggers_path(run: Run, context: AttemptContext) -> str:
    """A restarted controller's loggers begin new files."""
    restarts = len(run.journal.state.attempts[context.attempt - 1].restarts)
    return attempt_path(context.attempt, f"loggers-{restarts}" if restarts else "loggers")


def _quieten_tune() -> None:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    for name in ("tune", "analysis.experiment_analysis"):  # their advice on files and restoring does not apply
        logging.getLogger(f"ray.tune.{name}").disabled = True
    warnings.filterwarnings("ignore", "Consider boosting PBT")
