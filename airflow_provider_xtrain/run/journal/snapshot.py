"""`snapshot.json`: a stored copy of a run's state, which saves a reader from fetching every journal entry.

A snapshot that is missing, old, damaged or of another release changes no answer.
"""

import hashlib
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ..logs import ignoring
from ..store import Store
from ..values import Json, encode
from .state import State

SNAPSHOT = "snapshot.json"
_FORMAT = 1


def save_snapshot(store: Store, state: State) -> None:
    store.write(SNAPSHOT, encode({"format": _FORMAT, "sha256": _sha256(state), "state": state}))


def load_snapshot(store: Store) -> State | None:
    with ignoring(ValueError, KeyError, TypeError, AttributeError):
        snapshot = store.read_json(SNAPSHOT)
        state: State = _parse(State, snapshot["state"])
        # The checksum is of the state as this release reads it. That rejects the snapshot of a release with other
        # fields, which may have ignored entries that this one knows.
        if snapshot["format"] == _FORMAT and snapshot["sha256"] == _sha256(state):
            return state
    return None


def _parse(kind: Any, value: Any) -> Any:
    """Turn JSON back into the type that a field declares: a dataclass, an optional one, or lists and dicts of them."""
    if value is None or kind == Json:
        return value
    origin = get_origin(kind)
    if origin is list:
        return [_parse(get_args(kind)[0], item) for item in value]
    if origin is dict:
        return {key: _parse(get_args(kind)[1], item) for key, item in value.items()}
    if origin is UnionType:
        kind = get_args(kind)[0]
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: _parse(declared, value[name]) for name, declared in _field_types(kind).items()})
    return value


@cache
def _field_types(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


def _sha256(state: State) -> str:
    return hashlib.sha256(encode(state)).hexdigest()
