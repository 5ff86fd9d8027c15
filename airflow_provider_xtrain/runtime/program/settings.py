"""Describes what a program gives to a trainer or a Tuner, as JSON that is the same in each run of the program."""

import argparse
import dataclasses
import hashlib
import inspect
import io
import os
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from ray import cloudpickle

from ...run.masking import mask
from ...run.values import MAX_DEPTH, Json, digest, encode, flatten, plain

_LONGEST_VALUE = 500
"""A value that takes more bytes as JSON is stored as its digest."""

_MOST_VALUES = 500
_MEMBERS_ADDED_BY_PYTHON = ("__dict__", "__weakref__", "__slotnames__", "_abc_impl")
_NEW_IN_EACH_RUN = re.compile(
    r"\d{9,}\.\d+|(?<![a-z0-9])[0-9a-f]{4,}([-_:./T ]\d\d(?![0-9a-f]))*(?![a-z0-9])|\d\d([-_:./T ]\d\d){2,}|\d{6,}"
)
"""The part of a run's name that is a timestamp or a random id."""


def describe_settings(values: Json, run_name: str | None) -> Json:
    """A flat dict, with keys such as "config.lr"."""
    replacements = {os.getcwd(): "."}
    if run_name:
        replacements[run_name] = _NEW_IN_EACH_RUN.sub("*", run_name)
    values = {**values, "name": run_name}
    described = flatten(_describe(values, replacements, depth=0), ".")
    settings = {key: _shortened(value) for key, value in described.items() if value != {}}
    keys = list(settings)
    if len(keys) > _MOST_VALUES:
        settings["config.further values"] = digest([settings.pop(key) for key in keys[_MOST_VALUES:]])[:16]
    return settings


def code_digest(function: Any, config: Any, *others: Any) -> str:
    """Equal digests mean the same code, with the same captured values. The reverse need not hold."""
    if isinstance(config, Mapping):  # the stage's settings have its plain values
        config = {key: value for key, value in config.items() if not isinstance(value, (str, int, float))}
    buffer = io.BytesIO()
    _PicklerForDigests(buffer).dump((function, config, others))
    return hashlib.sha256(buffer.getvalue()).hexdigest()[:16]


class _PicklerForDigests(cloudpickle.CloudPickler):  # type: ignore[misc]
    """cloudpickle gives each class of the program a random id. This writes only its name and its members."""

    def reducer_override(self, value: Any) -> Any:
        if not inspect.isclass(value) or value.__module__ != "__main__":
            return super().reducer_override(value)
        members = {name: member for name, member in vars(value).items() if name not in _MEMBERS_ADDED_BY_PYTHON}
        return str, (value.__qualname__,), (value.__bases__, members)


def location_of(storage_path: Any, name: str = "") -> str:
    """One spelling for the folder that the program has named for a run."""
    path = mask(os.path.join(os.path.expanduser(storage_path), name)).removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.abspath(path)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # a partial
    return str(getattr(function, "__name__", type(function).__name__))


def _shortened(value: Any) -> Any:
    return value if len(encode(value)) <= _LONGEST_VALUE else f"a long value ({digest(value)[:16]})"


def _describe(value: Any, replacements: Mapping[str, str], depth: int) -> Any:
    def describe(part: Any) -> Any:
        return _describe(part, replacements, depth + 1)

    modules = [kind.__module__ for kind in type(value).__mro__]
    if "ray.train._checkpoint" in modules:
        return f"the checkpoint {value.path}"
    if isinstance(value, (str, os.PathLike, Enum)):
        text = mask(str(value))
        for old, new in replacements.items():
            text = text.replace(old, new)
        return text
    if value is None or isinstance(value, (bool, int, float)):
        return plain(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"<{name_of(value)}>"
    if depth > MAX_DEPTH:
        return "<nested>"
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return list(map(describe, value))
    if isinstance(value, (set, frozenset)):
        return sorted(map(describe, value), key=str)
    if dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace):
        return describe(getattr(value, "__dict__", {}))
    if "ray.tune.search.sample" in modules:  # a distribution, or its sampler
        parameters = ", ".join(f"{name}={describe(item)}" for name, item in sorted(vars(value).items()))
        return f"{type(value).__name__.strip('_')}({parameters})"
    if "numpy" in modules and getattr(value, "ndim", None) == 0:
        return plain(value)
    # An array or another object, such as a model with random weights, may differ in each run of the program.
    return f"<{type(value).__name__}>"
