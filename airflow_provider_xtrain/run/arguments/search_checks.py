"""Checks for a sweep's arguments: search spaces as plain data, searchers and schedulers by name."""

import math
from collections.abc import Iterator, Mapping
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
DISTRIBUTIONS = (*GRIDS, "choice", *_NUMBERS)
SEARCHERS = ("random", "grid", "optuna")
SCHEDULERS = ("fifo", "asha", "hyperband", "median", "pbt")


def as_distribution(node: Any) -> tuple[str, Any] | None:
    if isinstance(node, dict) and len(node) == 1 and next(iter(node)) in DISTRIBUTIONS:
        return next(iter(node.items()))
    return None


def grid_size(node: Any) -> int:
    """The most trials that one sample can make. A grid inside a grid's value multiplies only that value."""
    if found := as_distribution(node):
        sizes = list(map(grid_size, found[1])) if found[0] in (*GRIDS, "choice") else [1]
        return sum(sizes) if found[0] in GRIDS else max(sizes)
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return math.prod(map(grid_size, children))


def lists_distributions(node: Any) -> bool:
    """Whether a distribution is inside any list, a choice's values among them."""
    if isinstance(node, list):
        return any(distributions(node))
    return isinstance(node, dict) and any(map(lists_distributions, node.values()))


def nests_distributions(space: Any) -> bool:
    """Whether a choice or a grid has a distribution among its values."""
    return any(any(distributions(values)) for _, values in distributions(space))


def distributions(node: Any) -> Iterator[tuple[str, Any]]:
    if found := as_distribution(node):
        yield found
    elif isinstance(node, (dict, list)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from distributions(child)


def search_space(value: Any, name: str) -> Json | str:
    if isinstance(value, str):
        return checks.import_path(value, name)
    try:
        space = checks.mapping(value, name)
    except InputError as error:
        raise InputError(f"{error} For Ray's own objects, name a 'module:function' that returns the space.") from None
    space = {key: _node(child, f"{name}[{key!r}]") for key, child in space.items()}
    if not any(distributions(space)) and (listed := [key for key, child in space.items() if isinstance(child, list)]):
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
    if len(node) == 1 and isinstance(only := next(iter(node.values())), list) and not any(distributions(only)):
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
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise InputError(f"{form} with {broken[0]}, not {given!r}.")
    return [int(value) for value in numbers] if "int" in name else numbers


def named(known: tuple[str, ...]) -> checks.Check:
    """A name, `{"name": ..., **options}`, `{name: options}`, or a 'module:function'."""

    def clean(value: Any, argument: str) -> Json:
        options: Json = {"name": value} if isinstance(value, str) else checks.mapping(value, argument)
        if "name" not in options and len(options) == 1 and isinstance(inner := next(iter(options.values())), dict):
            options = {"name": next(iter(options)), **inner}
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
            if not (mutations := checks.mapping(options.get("hyperparam_mutations"), "hyperparam_mutations")):
                raise InputError("PBT needs `hyperparam_mutations`, such as {'lr': {'loguniform': [1e-4, 1e-1]}}.")
            options["hyperparam_mutations"] = {
                key: _node(child, f"hyperparam_mutations[{key!r}]") for key, child in mutations.items()
            }
        return {**options, "name": name}

    return clean


def stop(value: Any, name: str) -> dict[str, float] | str | None:
    if isinstance(value, str):
        return checks.import_path(value, name)
    return {key: checks.number(limit, f"{name}[{key!r}]") for key, limit in checks.mapping(value, name).items()} or None


def num_samples(value: Any, name: str) -> int:
    return -1 if checks.number(value, name) == -1 else int(checks.whole(1)(value, name))


def callbacks(value: Any, name: str) -> list[Json]:
    """Each is a 'module:name', or `{"name": 'module:name', **options}`."""
    given = value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    if objects := [one for one in given if not isinstance(one, (str, Mapping))]:
        raise InputError(
            f"{name} takes import paths such as 'ray.tune.logger:TBXLoggerCallback', not a {type(objects[0]).__name__}."
            " For options, write {'name': 'module:Class', 'option': value}."
        )
    options = [{"name": one} if isinstance(one, str) else checks.mapping(one, name) for one in given]
    return [{**one, "name": checks.import_path(one.get("name"), f"A name in {name}")} for one in options]
