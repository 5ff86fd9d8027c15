"""Builds Ray's search space, searcher, scheduler and stopper from a sweep's plain data."""

import inspect
from typing import Any

from ray import tune
from ray.tune import schedulers
from ray.tune.search import BasicVariantGenerator, SearchAlgorithm, Searcher
from ray.tune.search.sample import Domain

from ...run.arguments.search_checks import GRIDS, LISTING_VALUES, as_distribution, children_of
from ...run.arguments.spec import Spec, Sweep
from ...run.errors import InputError, suggest
from ...run.values import Json
from ..common.process import say
from ..common.user_code import load

# Ray counts some of these in seconds, which would make a sweep's decisions depend on the machine.
_BY_ITERATION = {"time_attr": "training_iteration"}
_SCHEDULERS: dict[str, tuple[type, Json]] = {
    "fifo": (schedulers.FIFOScheduler, {}),
    "asha": (schedulers.ASHAScheduler, _BY_ITERATION),
    "hyperband": (schedulers.HyperBandScheduler, _BY_ITERATION),
    "median": (schedulers.MedianStoppingRule, {**_BY_ITERATION, "grace_period": 1}),
    "pbt": (schedulers.PopulationBasedTraining, {**_BY_ITERATION, "perturbation_interval": 4, "log_config": False}),
}


def make_space(sweep: Sweep) -> Json:
    if isinstance(sweep.search_space, str):
        return _call(sweep.search_space, "search_space", {}, (dict,))  # type: ignore[no-any-return]
    space = sweep.search_space
    scheduler = sweep.scheduler or {}
    if scheduler.get("name") == "pbt":
        space = _typed_like(space, scheduler["hyperparam_mutations"])
    return {key: _domain(child) for key, child in space.items()}


def warn_of_ignored_config(spec: Spec, space: Json) -> None:
    scheduler = (spec.sweep and spec.sweep.scheduler) or {}
    if scheduler.get("name") != "pbt":
        return
    for name in scheduler.get("hyperparam_mutations", {}):
        if name in spec.config and name not in space:
            say(
                f"WARNING: PBT draws each trial's first {name!r} from hyperparam_mutations, so config's value is not "
                "used. To start from it, put it in search_space."
            )


def check_drawn(value: Any) -> None:
    """A searcher that does not understand a part of the space passes it to the trial as it is."""
    if isinstance(value, Domain) or (isinstance(value, dict) and "grid_search" in value):
        raise InputError(
            "The searcher left a distribution undrawn, as it does with one inside a choice. Flatten the search "
            "space, or use the default searcher."
        )
    for child in children_of(value):
        check_drawn(child)


def _typed_like(start: Any, mutation: Any) -> Any:
    """PBT rounds every later value if the first was an int, so a start such as 0 takes its mutation's type."""
    mutated_by = as_distribution(mutation)
    if mutated_by is None:
        if isinstance(start, dict) and isinstance(mutation, dict):
            return {key: _typed_like(child, mutation.get(key)) for key, child in start.items()}
        return start
    drawn_from = as_distribution(start)
    if drawn_from and drawn_from[0] in LISTING_VALUES:
        kind, values = drawn_from
        return {kind: [_typed_like(value, mutation) for value in values]}
    number_type = _number_type(*mutated_by)
    if number_type and type(start) in (int, float) and number_type(start) == start:
        return number_type(start)
    return start


def _number_type(kind: str, parameters: list[Any]) -> type | None:
    if kind in LISTING_VALUES:
        return float if any(type(value) is float for value in parameters) else None
    return int if "int" in kind else float


def make_searcher(sweep: Sweep) -> Any:
    options = dict(sweep.searcher or {"name": "random"})
    name = options.pop("name")
    if name == "optuna":
        try:
            import optuna
        except ImportError:
            raise InputError(
                "The cluster lacks Optuna. Add it to its image, or pass runtime_env={'pip': ['optuna']}."
            ) from None
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity("WARNING")
        return _construct(OptunaSearch, options, "searcher")
    if name in ("random", "grid"):
        if "seed" in options:
            options["random_state"] = options.pop("seed")
        return _construct(BasicVariantGenerator, options, "searcher")
    return _call(name, "searcher", options, (Searcher, SearchAlgorithm))


def make_scheduler(sweep: Sweep) -> Any:
    options = dict(sweep.scheduler or {"name": "fifo"})
    name = options.pop("name")
    if name not in _SCHEDULERS:
        return _call(name, "scheduler", options, (schedulers.TrialScheduler,))
    if name == "pbt":
        options["hyperparam_mutations"] = _domain(options["hyperparam_mutations"])
    kind, defaults = _SCHEDULERS[name]
    return _construct(kind, defaults | options, "scheduler")


def make_stop(sweep: Sweep) -> Any:
    if isinstance(sweep.stop, str):
        return _call(sweep.stop, "stop", {}, (dict, tune.Stopper))
    return sweep.stop


def _domain(node: Any) -> Any:
    distribution = as_distribution(node)
    if distribution:
        name = distribution[0]
        parameters = _domain(distribution[1])
        if name in GRIDS:
            return tune.grid_search(parameters)
        try:
            return tune.choice(parameters) if name == "choice" else getattr(tune, name)(*parameters)
        except ValueError as error:
            raise InputError(f"Ray refuses the distribution {node}: {error}") from None
    if isinstance(node, dict):
        return {key: _domain(child) for key, child in node.items()}
    if isinstance(node, list):
        return [_domain(child) for child in node]
    return node


def _construct(kind: type, options: Json, argument: str) -> Any:
    known = set(inspect.signature(kind).parameters) - {"metric", "mode", "space"}
    unknown = sorted(set(options) - known)
    if unknown:
        raise InputError(f"The {argument} has no option {unknown[0]!r}. {suggest(unknown[0], known)}")
    try:
        return kind(**options)
    except (AssertionError, TypeError, ValueError, tune.TuneError) as error:
        raise InputError(f"Ray refuses the {argument}'s options {options}: {error}") from None


def _call(path: str, argument: str, options: Json, expected: tuple[type, ...]) -> Any:
    made = load(path, argument)(**options)
    if not isinstance(made, expected):
        raise InputError(f"{argument} {path!r} must return a {expected[0].__name__}, not a {type(made).__name__}.")
    return made
