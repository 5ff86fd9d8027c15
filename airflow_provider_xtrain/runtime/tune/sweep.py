"""Runs a sweep: checks its input, starts or restores Ray's `Tuner`, and returns its result."""

import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from ray import tune

from ...checkpoint.ref import check_warm_start
from ...run.arguments import check_searched_values_are_used
from ...run.errors import InputError
from ...run.folder import Run, attempt_path
from ...run.outcome import Outcome
from ...run.resources import resource_demand
from ...run.spec import Spec, Sweep
from ...run.values import Json
from ..common.process import ACCESS
from ..common.scratch import Scratch
from ..common.user_code import check_without_importing
from ..coordinator.sweeps import Sweeps
from ..data.datasets import read_datasets
from ..ray_compat import tune_controller
from ..worker.context import AttemptContext
from ..worker.inputs import check_inputs
from . import results, search, snapshots
from .callbacks import make_callbacks
from .hooks import JournalHooks
from .table import TrialTable
from .trial import name_in_tune, names_in_tune, trial_class
from .trial_runners import load_trainable

_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints even with verbose=0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_WARN_THRESHOLD_S": "30",
}
_DISTRIBUTED_TRIAL = {"memory": float(1 << 20)}
"""A distributed trial's own process takes no CPU, so it can never hold one that its workers need."""


def run_sweep(run: Run, context: AttemptContext, sweep: Sweep, on_scheduling: Callable[[], None]) -> Json | Outcome:
    spec = context.spec
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    for name in ("tune", "analysis.experiment_analysis"):  # their advice on files and restoring does not apply
        logging.getLogger(f"ray.tune.{name}").disabled = True
    warnings.filterwarnings("ignore", "Consider boosting PBT")
    check_inputs(spec)
    if not run.journal.state.trials:
        check_warm_start(spec, ACCESS)
    trainable = trial_class(context, _check_entrypoint(context))
    space, stop = search.make_space(sweep), search.make_stop(sweep)
    stop = names_in_tune(stop, spec) if isinstance(stop, dict) else stop
    if spec.script:
        check_searched_values_are_used(space, spec.args)
    search.warn_of_ignored_config(spec, space)
    metric = spec.metric and name_in_tune(spec.metric, spec)
    searcher, searchers_limit = search.make_searcher(sweep)

    restarts = len(run.journal.state.attempts[context.attempt - 1].restarts)
    loggers = f"loggers-{restarts}" if restarts else "loggers"  # a restarted controller's loggers begin new files

    # Tune's folder is local and new. Making a Tuner writes tuner.pkl there, with this attempt's own settings.
    scratch = Scratch(f"tune-{os.getpid()}")
    folder = scratch.path / f"xtrain-{context.run_id[:8]}-{os.getpid()}"
    tuner = tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric=metric,
            mode=spec.mode if spec.metric else None,
            search_alg=searcher,
            scheduler=search.make_scheduler(sweep),
            num_samples=sweep.num_samples,
            trial_dirname_creator=attrgetter("trial_id"),
        ),
        run_config=tune.RunConfig(
            name=folder.name,
            storage_path=str(scratch.path),
            stop=stop,
            verbose=0,
            callbacks=make_callbacks(sweep, run.uri, attempt_path(context.attempt, loggers)),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    seconds_left = sweep.time_budget and sweep.time_budget - context.coordinator.call(Sweeps.seconds_spent)
    has_time = seconds_left is None or seconds_left > 0
    if snapshots.fetch(run, folder):
        tuner = tune.Tuner.restore(
            str(folder),
            trainable,
            param_space=space,
            resume_unfinished=sweep.resume_unfinished,
            resume_errored=has_time and sweep.errored_trials == "resume",
            restart_errored=has_time and sweep.errored_trials == "restart",
        )
    criteria, limit = stop if isinstance(stop, dict) else {}, sweep.max_concurrent_trials or searchers_limit
    hooks = JournalHooks(run, context, sweep, criteria, limit, seconds_left, TrialTable(replace(spec, metric=metric)))
    tune_controller.install(hooks)
    on_scheduling()
    try:
        tuner.fit()
    except tune_controller.SweepInterrupted as interruption:
        if interruption.outcome:
            return interruption.outcome
    finally:
        scratch.close()
    if failure := results.failure(run, spec, hooks.failures, stopped_early=not hooks.finished):
        results.write_table(run, context.attempt, spec)
        spent = f"{failure.message}\nThe time_budget is spent. Raise it, or max_errored_trials."
        return failure if has_time else replace(failure, message=spent, permanent=True)
    context.coordinator.call(Sweeps.require_metric)
    return results.result(run, context.attempt, spec)


def _check_entrypoint(context: AttemptContext) -> Any:
    """Fail before any trial starts if it cannot work. Returns what each trial's own process needs."""
    spec = context.spec
    if not spec.script:
        check_without_importing(spec.entrypoint, "entrypoint")
    if not spec.num_workers:
        return _own_resources(spec) or resource_demand(spec)[1]
    from ..train.script import check_script
    from ..train.trainer import build_trainer, load_callbacks

    if spec.script:
        check_script(spec.script)
    datasets = read_datasets(spec, context.config, check_rows=True)
    scratch = Scratch(f"check-{os.getpid()}")
    load_callbacks(spec)
    build_trainer(context, datasets, [], scratch.path)
    scratch.close()
    return _DISTRIBUTED_TRIAL


def _own_resources(spec: Spec) -> Any:
    """What `tune.with_resources` or the class asks for, unless the task says otherwise. Only this needs an import."""
    if spec.use_gpu or (spec.sweep and spec.sweep.resources_per_trial):
        return None
    trainable = load_trainable(spec)
    try:
        asked = trainable.default_resource_request(spec.config)
    except KeyError:
        raise InputError(
            "Resources that depend on a trial's values are not supported. Set resources_per_trial."
        ) from None
    if isinstance(asked, dict):
        return {name.upper() if name in ("cpu", "gpu") else name: amount for name, amount in asked.items()}
    return asked
