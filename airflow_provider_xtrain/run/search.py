"""A sweep's arguments: search spaces as plain data, searchers and schedulers by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import arguments as check
from .errors import InputError, suggest
from .values import Json, build

if TYPE_CHECKING:
    from .spec import Spec, Sweep

MAX_TRIALS = 10_000

_NUMBERS = {
    "uniform": ("low", "high"),
    "quniform": ("low", "high", "step"),
    "loguniform": ("low", "high"),
    "qloguniform": ("low", "high", "step"),
    "randint": ("low", "high"),
    "qrandint": ("low", "high", "step"),
    "lograndint": ("low", "high"),
    "qlograndint": ("low", "high", "step"),
    "randn": ("mean", "deviation"),
    "qrandn": ("mean", "deviation", "step"),
}
GRIDS = ("grid", "grid_search")
DISTRIBUTIONS = (*GRIDS, "choice", *_NUMBERS)
SEARCHERS = ("random", "grid", "optuna")
SCHEDULERS = ("fifo", "asha", "hyperband", "median", "pbt")
_ALIASES = {"median_stopping": "median", "median_stopping_rule": "median", "async_hyperband": "asha"}


def as_distribution(node: Any) -> tuple[str, Any] | None:
    if isinstance(node, dict) and len(node) == 1 and next(iter(node)) in DISTRIBUTIONS:
        return next(iter(node.items()))
    return None


def trial_count(sweep: Sweep) -> int | None:
    """How many trials a sweep will have, where that is known before it runs."""
    if isinstance(sweep.search_space, str) or sweep.num_samples < 0:
        return None
    if sweep.searcher and (":" in sweep.searcher["name"] or sweep.searcher.get("points_to_evaluate")):
        return None
    return sweep.num_samples * _grid_size(sweep.search_space)


def _grid_size(space: Any) -> int:
    return math.prod(len(values) for name, values in _distributions(space) if name in GRIDS)


def _distributions(node: Any) -> Iterator[tuple[str, Any]]:
    if found := as_distribution(node):
        yield found
    elif isinstance(node, (dict, list)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _distributions(child)


def _space(value: Any, name: str) -> Json | str:
    if isinstance(value, str):
        return check.import_path(value, name)
    try:
        space = check.mapping(value, name)
    except InputError as error:
        raise InputError(f"{error} For Ray's own objects, name a 'module:function' that returns the space.") from None
    space = {key: _node(child, f"{name}[{key!r}]") for key, child in space.items()}
    if not any(_distributions(space)) and (listed := [key for key, child in space.items() if isinstance(child, list)]):
        raise InputError(
            f"{name}[{listed[0]!r}] is a plain list, which is a constant, and nothing in the space varies. "
            "To try its values, write {'grid': [...]} or {'choice': [...]}."
        )
    return space


def _node(node: Any, where: str) -> Any:
    if found := as_distribution(node):
        return {found[0]: _parameters(*found, where)}
    if isinstance(node, list):
        return [_node(child, f"{where}[{place}]") for place, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if mixed := [key for key in node if key in DISTRIBUTIONS and isinstance(node[key], list)]:
        raise InputError(f"{where} has {mixed[0]!r} beside other keys. A distribution is a dict with that one key.")
    if len(node) == 1 and isinstance(only := next(iter(node.values())), list) and not any(_distributions(only)):
        key = next(iter(node))
        raise InputError(
            f"{where}: {key!r} is not a distribution. {suggest(key, DISTRIBUTIONS)} "
            "A constant list belongs in `config`."
        )
    return {key: _node(child, f"{where}[{key!r}]") for key, child in node.items()}


def _parameters(name: str, given: Any, where: str) -> list[Any]:
    if name not in _NUMBERS:
        if not isinstance(given, list) or not given:
            raise InputError(f"{where}: {name!r} takes a list of at least one value, not {given!r}.")
        return [_node(value, where) if any(_distributions(value)) else value for value in given]
    form = f"{where}: {name!r} takes [{', '.join(_NUMBERS[name])}]"
    if not isinstance(given, list) or len(given) != len(_NUMBERS[name]):
        raise InputError(f"{form}, not {given!r}.")
    numbers = [check.number(value, f"{form}, and each") for value in given]
    rules = {
        "low below high": "randn" in name or numbers[0] < numbers[1],
        "a deviation above zero": "randn" not in name or numbers[1] > 0,
        "low above zero": "log" not in name or numbers[0] > 0,
        "a step above zero": len(numbers) < 3 or numbers[2] > 0,
        "whole numbers": "int" not in name or all(value.is_integer() for value in numbers),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise InputError(f"{form} with {broken[0]}, not {given!r}.")
    return [int(value) for value in numbers] if "int" in name else numbers


def _named(known: tuple[str, ...]) -> check.Check:
    """A name, `{"name": ..., **options}`, `{name: options}`, or a 'module:function'."""

    def clean(value: Any, argument: str) -> Json:
        options: Json = {"name": value} if isinstance(value, str) else check.mapping(value, argument)
        if "name" not in options and len(options) == 1 and isinstance(inner := next(iter(options.values())), dict):
            options = {"name": next(iter(options)), **inner}
        name = check.text(options.get("name"), f"{argument}['name']")
        if ":" in name or "." in name:
            return {**options, "name": check.import_path(name, argument)}
        name = _ALIASES.get(name.lower(), name.lower())
        if name not in known:
            raise InputError(
                f"There is no {argument} {name!r}. {suggest(name, known)} "
                "For another, name a 'module:function' that returns Ray's object."
            )
        if name == "pbt":
            if not (mutations := check.mapping(options.get("hyperparam_mutations"), "hyperparam_mutations")):
                raise InputError("PBT needs `hyperparam_mutations`, such as {'lr': {'loguniform': [1e-4, 1e-1]}}.")
            options["hyperparam_mutations"] = {
                key: _node(child, f"hyperparam_mutations[{key!r}]") for key, child in mutations.items()
            }
        return {**options, "name": name}

    return clean


def _stop(value: Any, name: str) -> dict[str, float] | str | None:
    if isinstance(value, str):
        return check.import_path(value, name)
    return {key: check.number(limit, f"{name}[{key!r}]") for key, limit in check.mapping(value, name).items()} or None


def _samples(value: Any, name: str) -> int:
    return -1 if check.number(value, name) == -1 else int(check.whole(1)(value, name))


SWEEP_CHECKS: dict[str, check.Check] = {
    "search_space": _space,
    "num_samples": _samples,
    "searcher": check.optional(_named(SEARCHERS)),
    "scheduler": check.optional(_named(SCHEDULERS)),
    "max_concurrent_trials": check.optional(check.whole(1)),
    "resources_per_trial": check.resources,
    "stop": _stop,
    "time_budget": check.optional(check.seconds),
    "fail_fast": check.flag,
    "errored_trials": check.one_of("resume", "restart", "ignore"),
    "resume_unfinished": check.flag,
    "max_errored_trials": check.whole(0),
}


def _name(chosen: Json | None) -> str | None:
    return chosen["name"] if chosen else None


# Arguments that cannot go together: their names, when that is so, and what to say.
_CONFLICTS: list[tuple[str, Callable[..., object], str]] = [
    (
        "search_space num_samples",
        lambda space, samples: _grid_size(space) * abs(samples) > MAX_TRIALS,
        f"The grid times num_samples makes more than {MAX_TRIALS:,} trials. Sample with 'choice' instead of 'grid'.",
    ),
    (
        "num_samples time_budget",
        lambda samples, budget: samples < 0 and budget is None,
        "num_samples=-1 draws trials without end, so it needs a time_budget.",
    ),
    (
        "errored_trials max_errored_trials",
        lambda policy, most: policy == "ignore" and most == 0,
        "errored_trials='ignore' needs max_errored_trials above 0, or no retry could ever succeed.",
    ),
    (
        "searcher search_space",
        lambda searcher, space: _name(searcher) == "optuna" and any(n in GRIDS for n, _ in _distributions(space)),
        "Optuna cannot search a 'grid'. Use 'choice', or the default searcher.",
    ),
    (
        "searcher scheduler",
        lambda searcher, scheduler: _name(searcher) == "optuna" and _name(scheduler) == "pbt",
        "PBT chooses its own values, so it cannot be used with Optuna. Drop one of the two.",
    ),
    (
        "metric searcher scheduler",
        lambda metric, *both: not metric and {*map(_name, both)} & {"optuna", *SCHEDULERS[1:]},
        "This searcher or scheduler compares trials, so it needs `metric` and `metric_mode`.",
    ),
    (
        "num_workers resources_per_trial",
        lambda workers, resources: workers and resources,
        "With num_workers, a trial's resources are those of its workers. Use resources_per_worker.",
    ),
    (
        "num_workers resources_per_worker datasets trainer trainer_options",
        lambda workers, *for_workers: not workers and any(for_workers),
        "resources_per_worker, datasets, trainer and trainer_options apply to distributed trials. Set num_workers. "
        "For a Tune function or class, use resources_per_trial.",
    ),
]


def check_sweep(given: Mapping[str, Any]) -> Json:
    """Clean the sweep's arguments that are present, alone and against each other. Others pass through."""
    clean = {name: SWEEP_CHECKS[name](value, name) if name in SWEEP_CHECKS else value for name, value in given.items()}
    for names, conflict, message in _CONFLICTS:
        if set(names.split()) <= set(clean) and conflict(*(clean[name] for name in names.split())):
            raise InputError(message)
    return clean


def sweep_spec(arguments: Mapping[str, Any]) -> Spec:
    """From arguments that `check_arguments` has cleaned. Those that are absent take their defaults."""
    from .spec import Spec, Sweep

    clean = check_sweep({**vars(Spec("", num_workers=None)), **vars(Sweep()), **arguments})
    return build(Spec, {**clean, "sweep": build(Sweep, clean)})
