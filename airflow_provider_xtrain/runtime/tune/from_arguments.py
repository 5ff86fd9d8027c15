"""Builds the sweep that `XTuneOperator`'s arguments describe, and runs it. Bad input fails before any trial starts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ray import tune

from ...run.arguments.combinations import check_searched_values_are_used
from ...run.arguments.resources import resource_demand
from ...run.arguments.spec import Sweep
from ...run.failures.outcome import Outcome
from ...run.journal.folder import Run
from ...run.values import Json, merge
from ..common import startup
from ..data.datasets import read_datasets
from ..worker.context import AttemptContext
from . import search
from .callbacks import make_callbacks
from .sweep import run_sweep
from .trial import TrialDefinition, name_in_tune, names_in_tune
from .trial_runners import load_trainable

_DISTRIBUTED_TRIAL = {"memory": float(1 << 20)}
"""A distributed trial's own process takes no CPU, so it can never hold one that its workers need."""


def run_sweep_of_task(run: Run, context: AttemptContext, sweep: Sweep) -> Json | Outcome:
    spec = context.spec
    resources = _resources_of_trial(context)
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
    definition = TrialDefinition(partial(load_trainable, spec), resources)
    return run_sweep(run, context, definition, options).result


def _resources_of_trial(context: AttemptContext) -> Callable[[Json], Any]:
    """What a trial's own process needs, by its drawn values. It also checks the trainer or the trainable."""
    spec = context.spec
    if spec.num_workers:
        from ..train.trainer import build_trainer

        build_trainer(context, read_datasets(spec, context.config, check_rows=True))
        return lambda _: tune.PlacementGroupFactory([_DISTRIBUTED_TRIAL])
    if spec.use_gpu or (spec.sweep and spec.sweep.resources_per_trial):  # the head may be unable to import the code
        _, bundle = resource_demand(spec)
        return lambda _: tune.PlacementGroupFactory([bundle])
    load_trainable(spec)
    return lambda drawn: load_trainable(spec).default_resource_request(merge(spec.config, drawn))
