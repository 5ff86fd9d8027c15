"""Builds the sweep that `XTuneOperator`'s arguments describe, and runs it. Bad input fails before any trial starts."""

from functools import partial
from typing import Any

from ray import tune

from ...checkpoint.ref import check_warm_start
from ...run.arguments.combinations import check_searched_values_are_used
from ...run.arguments.resources import resource_demand
from ...run.arguments.spec import Spec, Sweep
from ...run.errors import InputError
from ...run.failures.outcome import Outcome
from ...run.journal.folder import Run
from ...run.values import Json
from ..common import startup
from ..common.process import ACCESS
from ..common.user_code import check_program
from ..data.datasets import read_datasets
from ..worker.context import AttemptContext
from ..worker.inputs import check_inputs
from . import search
from .callbacks import make_callbacks
from .sweep import run_sweep
from .trial import TrialDefinition, name_in_tune, names_in_tune
from .trial_runners import load_trainable

_DISTRIBUTED_TRIAL = {"memory": float(1 << 20)}
"""A distributed trial's own process takes no CPU, so it can never hold one that its workers need."""


def run_sweep_of_task(run: Run, context: AttemptContext, sweep: Sweep) -> Json | Outcome:
    spec = context.spec
    check_inputs(spec)
    if not run.journal.state.trials:
        check_warm_start(spec, ACCESS)
    check_program(spec)
    resources = _resources_of_trial(context)
    if isinstance(resources, dict):
        resources = tune.PlacementGroupFactory([resources])
    space = search.make_space(sweep)
    stop = search.make_stop(sweep)
    if spec.script:
        check_searched_values_are_used(space, spec.args)
    search.warn_of_ignored_config(spec, space)
    options = {
        "config": space,
        "metric": spec.metric and name_in_tune(spec.metric, spec),
        "mode": spec.mode if spec.metric else None,
        "search_alg": search.make_searcher(sweep),
        "scheduler": search.make_scheduler(sweep),
        "stop": names_in_tune(stop, spec) if isinstance(stop, dict) else stop,
        "callbacks": make_callbacks(sweep),
    }
    startup.resume_gc()
    definition = TrialDefinition(partial(load_trainable, spec), lambda _: resources)
    return run_sweep(run, context, definition, options).result


def _resources_of_trial(context: AttemptContext) -> Any:
    """Returns what each trial's own process needs. It also checks the datasets and trainer of distributed trials."""
    spec = context.spec
    if not spec.num_workers:
        return _own_resources(spec) or resource_demand(spec)[1]
    from ..train.trainer import build_trainer

    build_trainer(context, read_datasets(spec, context.config, check_rows=True))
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
