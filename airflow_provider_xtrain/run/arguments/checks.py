"""Checks for single arguments. Each takes a value and its name, and returns the clean value or names the fix."""

import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from ..errors import InputError, suggest
from ..logs import ignoring
from ..values import Json, strict_json
from .location import clean_uri

PREVIOUS = "previous"
"""As `resume_from_checkpoint`: the best checkpoint of the task's last finished run."""

AUTO = "auto"

Check = Callable[[Any, str], Any]

MAX_WORKERS = 100_000
DATA_FORMATS = {
    "parquet": "parquet",
    "pq": "parquet",
    "csv": "csv",
    "tsv": "csv",
    "jsonl": "json",
    "ndjson": "json",
    "json": "json",
}


def unchecked(value: Any, name: str) -> Any:
    return value


def optional(check: Check) -> Check:
    return lambda value, name: None if value is None else check(value, name)


def or_auto(check: Check) -> Check:
    return lambda value, name: AUTO if value == AUTO else check(value, name)


def text(value: Any, name: str) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{name} must be some text, not {value!r}.")
    return value.strip()


def flag(value: Any, name: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false"):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return word == "true"


def number(value: Any, name: str) -> float:
    try:
        with ignoring(TypeError, ValueError):
            if not isinstance(value, bool) and math.isfinite(float(value)):
                return float(value)
    except OverflowError:
        raise InputError(f"{name} is too large.") from None
    raise InputError(f"{name} must be a number, not {reprlib.repr(value)}.")


def whole(least: int, most: float = math.inf) -> Check:
    def check(value: Any, name: str) -> int:
        given = number(value, name)
        if not given.is_integer() or given < least:
            raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if given > most:
            raise InputError(f"{name} is {given:,.0f}, and the limit is {most:,}.")
        return int(given)

    return check


def seconds(value: Any, name: str) -> float:
    length = value.total_seconds() if isinstance(value, timedelta) else number(value, f"{name} (in seconds)")
    if length <= 0:
        raise InputError(f"{name} must be a timedelta or seconds above zero, not {value!r}.")
    return length


def one_of(*choices: str) -> Check:
    def check(value: Any, name: str) -> str:
        choice = str(value).strip().lower()
        if choice not in choices:
            raise InputError(f"{name} cannot be {value!r}. {suggest(choice, choices)}")
        return choice

    return check


def mapping(value: Any, name: str) -> Json:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, not the {type(value).__name__} {reprlib.repr(value)}.")
    return strict_json(value, name)  # type: ignore[no-any-return]


def dict_of(check: Check) -> Check:
    return lambda value, name: {key: check(item, f"{name}[{key!r}]") for key, item in mapping(value, name).items()}


def names(value: Any, name: str) -> list[str]:
    if not isinstance(value, (Sequence, set, type(None))):
        raise InputError(f"{name} must be a list of names, not {value!r}.")
    if isinstance(value, str):
        return [text(value, name)]
    given = [text(item, name) for item in value or []]
    return sorted(given) if isinstance(value, set) else given  # a set's order differs between processes


def import_path(value: Any, name: str) -> str:
    """Returns `pkg.train:main`, also for the spellings `pkg/train.py:main` and `pkg.train.main`."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be text such as 'train:main', not {value!r}. It is imported on the cluster.")
    given = value.strip()
    module, _, attribute = given.rpartition(":" if ":" in given else ".")
    module = module.strip().removeprefix("./").removesuffix(".py").replace("/", ".")
    attribute = attribute.strip()
    valid = re.fullmatch(r"[\w-]+(\.[\w-]+)*", module) and all(part.isidentifier() for part in attribute.split("."))
    if not valid or (":" not in given and attribute == "py"):
        raise InputError(f"{name} {value!r} must name a module and something in it, as in 'train:main'.")
    return f"{module}:{attribute}"


def workers(value: Any, name: str) -> int | list[int]:
    if not isinstance(value, (list, tuple)):
        return int(whole(1, MAX_WORKERS)(value, name))
    bounds = [whole(1, MAX_WORKERS)(bound, name) for bound in value]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise InputError(f"{name} must be a count, or (min, max) for elastic training, not {value!r}.")
    return bounds


def resources(value: Any, name: str) -> dict[str, float] | None:
    amounts = {}
    for resource, given in mapping(value, name).items():
        amount = number(given, f"{name}[{resource!r}]")
        if resource.upper() in ("CPU", "GPU"):
            resource = resource.upper()
        if amount < 0 or (amount > 1 and not amount.is_integer()):
            raise InputError(f"{name}[{resource!r}] must be a fraction of one or a whole number, not {given!r}.")
        amounts[resource] = amount
    if amounts and not any(amounts.values()):
        raise InputError(
            f"{name} asks for nothing, which Ray cannot place. Ask for a fraction, such as {{'CPU': 0.1}}."
        )
    return amounts or None


def checkpoint_uri(value: Any, name: str) -> str:
    """Accepts a URI, or the result of an upstream task or sensor."""
    if isinstance(value, Mapping):
        if not value.get("checkpoint"):
            raise InputError(f"{name} was given a result without a checkpoint. The upstream task must report one.")
        value = value["checkpoint"]
    return clean_uri(value, name)


def warm_start(value: Any, name: str) -> str:
    if isinstance(value, str) and value.strip().lower() == PREVIOUS:
        return PREVIOUS
    return checkpoint_uri(value, name)


def _dataset(given: Any, where: str) -> Json:
    """A dataset is a URI or a `module:function`, or a dict with a `uri` or a `function` and further options."""
    if isinstance(given, dict):
        options = dict(given)
    elif isinstance(given, str) and re.fullmatch(r"\s*[^/~\s][^:]*:\s*[^/:]+", given):
        options = {"function": given}
    else:
        options = {"uri": given}
    is_split = flag(options.pop("split", True), f"{where}['split']")
    if not is_split:
        options["split"] = False
    if "function" in options:
        options["function"] = import_path(options["function"], where)
        others = sorted(options.keys() - {"function", "split"})
        if others:
            raise InputError(f"{where} names a function, so it takes no {others[0]!r}. Pass values in `config`.")
    else:
        options["uri"] = clean_uri(options.get("uri"), where)
    if "format" in options:
        spelling = one_of(*DATA_FORMATS)(options["format"], f"{where}['format']")
        options["format"] = DATA_FORMATS[spelling]
    return options


datasets = dict_of(_dataset)


def runtime_env(value: Any, name: str) -> Json:
    env = mapping(value, name)
    variables = dict_of(_variable)(env.get("env_vars"), f"{name}['env_vars']")
    if sum(len(key) + len(setting) for key, setting in variables.items()) > 50_000:
        raise InputError(f"{name}['env_vars'] exceeds 50 kB, which hangs Ray's jobs. Pass large values in `config`.")
    return {**env, "env_vars": variables}


def _variable(value: Any, name: str) -> str:
    if value is None or isinstance(value, (dict, list)):
        raise InputError(f"{name} must be text or a number.")
    return str(value)


def secret_env(value: Any, name: str) -> dict[str, Json]:
    """These messages never repeat a value, which may be the secret itself, given by mistake."""
    if not isinstance(value, (Mapping, type(None))):
        raise InputError(f"{name} must be a dict such as {{'HF_TOKEN': 'huggingface'}}, which names a connection.")
    cleaned = {}
    for variable, given in mapping(value, name).items():
        if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
            raise InputError(f"Each key of {name} must be the name of an environment variable, such as 'HF_TOKEN'.")
        where = f"{name}[{variable!r}]"
        source = {"conn_id": given} if isinstance(given, str) else given
        if not isinstance(source, dict) or set(source) not in ({"conn_id"}, {"conn_id", "field"}, {"variable"}):
            raise InputError(
                f"{where} must be a connection's id, {{'conn_id': 'hub', 'field': 'login'}} or {{'variable': 'key'}}."
            )
        cleaned[variable] = dict_of(text)(source, where)
    return cleaned
