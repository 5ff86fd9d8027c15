"""Checks for a sweep's arguments: search spaces as plain data, searchers and schedulers by name."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..errors import InputError, suggest
from ..values import Json
from . import checks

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
LISTING_VALUES = (*GRIDS, "choice")
"""The distributions whose parameters are the values to choose from."""

DISTRIBUTIONS = (*LISTING_VALUES, *_NUMBERS)
SEARCHERS = ("random", "grid", "optuna")
SCHEDULERS = ("fifo", "asha", "hyperband", "median", "pbt")


def as_distribution(node: Any) -> tuple[str, Any] | None:
    """Returns the kind and the parameters of a node such as `{"uniform": [0, 1]}`, and None for any other."""
    if isinstance(node, dict) and len(node) == 1 and next(iter(node)) in DISTRIBUTIONS:
        return next(iter(node.items()))
    return None


def children_of(node: Any) -> Iterable[Any]:
    if isinstance(node, dict):
        return node.values()
    if isinstance(node, (list, tuple)):
        return node
    return ()


def grid_size(node: Any) -> int:
    """The most trials that one sample can make. A grid inside a grid's value multiplies only that value."""
    distribution = as_distribution(node)
    if distribution is None:
        return math.prod(map(grid_size, children_of(node)))
    kind, parameters = distribution
    if kind in GRIDS:
        return sum(map(grid_size, parameters))
    if kind == "choice":
        return max(map(grid_size, parameters))
    return 1


def lists_distributions(node: Any) -> bool:
    """Whether a distribution is inside any list, a choice's values among them."""
    if isinstance(node, list):
        return any(distributions(node))
    return isinstance(node, dict) and any(map(lists_distributions, node.values()))


def nests_distributions(space: Any) -> bool:
    """Whether a choice or a grid has a distribution among its values."""
    return any(any(distributions(values)) for _, values in distributions(space))


def distributions(node: Any) -> Iterator[tuple[str, Any]]:
    distribution = as_distribution(node)
    if distribution:
        yield distribution
    else:
        for child in children_of(node):
            yield from distributions(child)


def search_space(value: Any, name: str) -> Json | str:
    if isinstance(value, str):
        return checks.import_path(value, name)
    try:
        space = checks.mapping(value, name)
    except InputError as error:
        raise InputError(f"{error} For Ray's own objects, name a 'module:function' that returns the space.") from None
    unnamed = as_distribution(space)
    if unnamed and not isinstance(unnamed[1], dict):
        raise InputError(f"{name} must name what varies, as in {{'lr': {{{unnamed[0]!r}: [...]}}}}.")
    space = _nodes(space, name)
    lists = [key for key, child in space.items() if isinstance(child, list)]
    if lists and not any(distributions(space)):
        raise InputError(
            f"{name}[{lists[0]!r}] is a plain list, which is a constant, and nothing in the space varies. "
            "To try its values, write {'grid': [...]} or {'choice': [...]}."
        )
    return space


def _node(node: Any, where: str) -> Any:
    distribution = as_distribution(node)
    if distribution:
        kind, parameters = distribution
        return {kind: _parameters(kind, parameters, where)}
    if isinstance(node, list):
        return [_node(child, f"{where}[{place}]") for place, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    for key, child in node.items():
        if not isinstance(child, list):
            continue
        if key in DISTRIBUTIONS:
            raise InputError(f"{where} has {key!r} beside other keys. A distribution is a dict with that one key.")
        if len(node) == 1 and not any(distributions(child)):
            raise InputError(
                f"{where}: {key!r} is not a distribution. {suggest(key, DISTRIBUTIONS)} "
                "A constant list belongs in `config`."
            )
    return _nodes(node, where)


def _nodes(nodes: Json, where: str) -> Json:
    return {key: _node(child, f"{where}[{key!r}]") for key, child in nodes.items()}


def _parameters(name: str, given: Any, where: str) -> list[Any]:
    if name not in _NUMBERS:
        if not isinstance(given, list) or not given:
            raise InputError(f"{where}: {name!r} takes a list of at least one value, not {given!r}.")
        return [_node(value, where) if any(distributions(value)) else value for value in given]
    form = f"{where}: {name!r} takes [{', '.join(_NUMBERS[name])}]"
    if not isinstance(given, list) or len(given) != len(_NUMBERS[name]):
        raise InputError(f"{form}, not {given!r}.")
    numbers = [checks.number(value, f"{form}, and each") for value in given]
    rules = {
        "low below high": "randn" in name or numbers[0] < numbers[1],
        "a deviation above zero": "randn" not in name or numbers[1] > 0,
        "low above zero": "log" not in name or numbers[0] > 0,
        "a step above zero": len(numbers) < 3 or numbers[2] > 0,
        "whole numbers": "int" not in name or all(value.is_integer() for value in numbers),
    }
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"{form} with {rule}, not {given!r}.")
    return [int(value) for value in numbers] if "int" in name else numbers


def named(known: tuple[str, ...]) -> checks.Check:
    """Makes a check that accepts a name, `{"name": ..., **options}`, `{name: options}`, or a 'module:function'."""

    def clean(value: Any, argument: str) -> Json:
        options: Json = {"name": value} if isinstance(value, str) else checks.mapping(value, argument)
        if "name" not in options and len(options) == 1:
            [(key, inner)] = options.items()
            if isinstance(inner, dict):
                options = {"name": key, **inner}
        name = checks.text(options.get("name"), f"{argument}['name']")
        if ":" in name or "." in name:
            return {**options, "name": checks.import_path(name, argument)}
        name = name.lower()
        if name not in known:
            raise InputError(
                f"There is no {argument} {name!r}. {suggest(name, known)} "
                "For another, name a 'module:function' that returns Ray's object."
            )
        if name == "pbt":
            mutations = checks.mapping(options.get("hyperparam_mutations"), "hyperparam_mutations")
            if not mutations:
                raise InputError("PBT needs `hyperparam_mutations`, such as {'lr': {'loguniform': [1e-4, 1e-1]}}.")
            options["hyperparam_mutations"] = _nodes(mutations, "hyperparam_mutations")
        return {**options, "name": name}

    return clean


def stop(value: Any, name: str) -> dict[str, float] | str | None:
    if isinstance(value, str):
        return checks.import_path(value, name)
    return checks.dict_of(checks.number)(value, name) or None


def num_samples(value: Any, name: str) -> int:
    if checks.number(value, name) == -1:
        return -1
    return int(checks.whole(1)(value, name))


def callbacks(value: Any, name: str) -> list[Json]:
    """A callback is a 'module:name', or `{"name": 'module:name', **options}`."""
    if value is None:
        return []
    given = value if isinstance(value, (list, tuple)) else [value]
    return [_callback(callback, name) for callback in given]


def _callback(value: Any, name: str) -> Json:
    if not isinstance(value, (str, Mapping)):
        raise InputError(
            f"{name} takes import paths such as 'ray.tune.logger:TBXLoggerCallback', not a {type(value).__name__}."
            " For options, write {'name': 'module:Class', 'option': value}."
        )
    options = {"name": value} if isinstance(value, str) else checks.mapping(value, name)
    return {**options, "name": checks.import_path(options.get("name"), f"A name in {name}")}
