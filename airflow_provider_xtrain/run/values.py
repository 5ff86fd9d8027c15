"""Plain JSON values: the only kind that crosses between Airflow, the cluster and storage."""

import dataclasses
import hashlib
import json
import math
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from .errors import InputError
from .masking import mask_values

Json = dict[str, Any]
T = TypeVar("T")

MAX_DEPTH = 32
MAX_CONFIG_BYTES = 1 << 20
MAX_METRICS = 10_000
_USE_STORAGE = "Put the data in storage and pass its URI."
NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=vars).encode()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=vars).encode()).hexdigest()


def build(kind: type[T], fields: Mapping[str, Any]) -> T:
    """Make a dataclass from JSON, ignoring the keys that a later release may have added."""
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in fields.items() if name in known})


def flatten(nested: Mapping[str, Any], separator: str = "/") -> Json:
    flat: Json = {}
    for key, value in nested.items():
        if isinstance(value, Mapping) and value:
            flat.update({f"{key}{separator}{inner}": leaf for inner, leaf in flatten(value, separator).items()})
        else:
            flat[key] = value
    return flat


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> Json:
    merged = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = merge(base[key], value)
        else:
            merged[key] = value
    return merged


def strict_json(value: Any, name: str) -> Any:
    """A copy of an argument that JSON carries unchanged, or an error that names the part it cannot."""
    if _count_values(value, MAX_CONFIG_BYTES) > MAX_CONFIG_BYTES:
        raise InputError(f"{name} holds more values than fit in {MAX_CONFIG_BYTES:,} bytes as JSON. {_USE_STORAGE}")
    copy = _strict(value, name, depth=0)
    size = len(encode(copy))
    if size > MAX_CONFIG_BYTES:
        raise InputError(f"{name} takes {size:,} bytes as JSON, and the limit is {MAX_CONFIG_BYTES:,}. {_USE_STORAGE}")
    return copy


def _strict(value: Any, where: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"{where.partition('[')[0]} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise InputError(f"{where} has the key {key!r}, which JSON would turn into text. Use string keys.")
        return {key: _strict(item, f"{where}[{key!r}]", depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [_strict(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
    if hasattr(value, "tolist"):
        return _strict(value.tolist(), where, depth + 1)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise InputError(
        f"{where} is a {type(value).__name__}, which cannot be sent as JSON. "
        "Use text, numbers, booleans, None, lists and dicts."
    )


def _count_values(value: Any, limit: int, depth: int = 0) -> int:
    """Counts values without converting them, and 100 characters as one more. It stops once it has passed `limit`.

    So a tensor that was given by mistake, or a list that contains itself, is refused without being walked in full.
    """
    if isinstance(value, (int, float)) or depth > MAX_DEPTH:
        return 1
    if isinstance(value, (str, bytes)):
        return 1 + len(value) // 100
    if isinstance(value, range):
        return len(value)
    if hasattr(value, "tolist"):
        shape = getattr(value, "shape", None)
        return math.prod(shape) if isinstance(shape, tuple) else 1
    if not isinstance(value, (Mapping, list, tuple)):
        return 1 + len(str(value)) // 100
    count = 0
    if isinstance(value, Mapping):
        count = sum(len(str(key)) // 100 for key in value)
        value = value.values()
    for item in value:
        count += _count_values(item, limit - count, depth + 1)
        if count > limit:
            break
    return count or 1


def plain(value: Any, depth: int = 0) -> Any:
    """Any value from training code, as strict JSON. NaN and infinities become text, which XCom can hold."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)  # other processes lack a class such as the user's IntEnum
    if depth <= MAX_DEPTH:
        if isinstance(value, Mapping):
            return {as_text(key): plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [plain(item, depth + 1) for item in value]
        if hasattr(value, "tolist") and not isinstance(value, type):
            return plain(value.tolist(), depth + 1)
    return as_text(value)


def as_text(value: Any) -> str:
    """Returns the value as text, without the characters that PostgreSQL refuses."""
    return str(value).encode(errors="replace").decode().replace("\0", "")


def revive(value: Any) -> Any:
    """Undo what `plain` did to numbers that are not finite."""
    if isinstance(value, dict):
        return {key: revive(item) for key, item in value.items()}
    if isinstance(value, list):
        return [revive(item) for item in value]
    return float(value) if value in NOT_FINITE else value


def plain_metrics(metrics: Any) -> Json:
    if not isinstance(metrics, Mapping):
        raise InputError(f"Metrics must be a dict such as {{'loss': 0.3}}, not a {type(metrics).__name__}.")
    if _count_values(metrics, MAX_METRICS) > MAX_METRICS:
        raise InputError(
            f"One report holds too many values: the limit is {MAX_METRICS:,}, and 100 characters count as one. "
            "Save arrays and long texts as files of the checkpoint."
        )
    return mask_values(plain(metrics))  # type: ignore[no-any-return]


def finite(metrics: Mapping[str, Any], name: str | None) -> float | None:
    """The named metric (`a/b` when nested) if it can be ranked."""
    if name is None:
        return None
    value = metrics[name] if name in metrics else flatten(metrics).get(name)  # retention calls this thousands of times
    if isinstance(value, (int, float)) and abs(value) <= sys.float_info.max:
        return float(value)
    return None


def describe(metrics: Mapping[str, Any], most: int = 8) -> str:
    """Metrics in one short line."""
    pairs = [
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={str(value)[:40]}"
        for name, value in flatten(metrics).items()
    ]
    if len(pairs) > most:
        pairs[most:] = ["…"]
    return " ".join(pairs)
