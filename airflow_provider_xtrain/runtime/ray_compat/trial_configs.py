"""Gives a restored trial the config with which it ran.

Tune rebuilds that config from the search space, so that it has the objects of the new process. But it also draws each
`sample_from` again, and undoes what PBT has changed.
"""

import json
from itertools import zip_longest
from typing import Any

import ray
from ray.tune.impl.placeholder import _id_hash, _RefResolver

from ...run.values import Json

_Keys = tuple[Any, ...]
"""The keys and indexes that lead to a value in a config."""


def config_that_ran(trial: Any, stored: Json, resolvers: Any) -> Any:
    """`stored` is the config in Tune's JSON, and the trial has the rebuilt one. `resolvers` has the space's objects."""
    is_perturbed = "@perturbed" in trial.experiment_tag
    new_objects = set()
    for keys, alternatives in (resolvers or {}).items():
        for resolver in alternatives:
            is_constant = resolver.hash == _id_hash(keys)  # PBT may have replaced one of several choices
            if isinstance(resolver, _RefResolver) and (is_constant or not is_perturbed):
                new_objects.add((keys, id(resolver.resolve())))

    def combine(old: Any, rebuilt: Any, keys: _Keys) -> Any:
        if (keys, id(rebuilt)) in new_objects or _stands_for(rebuilt, old):
            return rebuilt
        if isinstance(old, dict) and isinstance(rebuilt, dict):  # JSON has turned keys into text
            own_keys = {json.dumps(key): key for key in rebuilt if not isinstance(key, str)}
            values = {own_keys.get(name, name): value for name, value in old.items()}
            return {key: combine(value, rebuilt.get(key), (*keys, key)) for key, value in values.items()}
        if isinstance(old, list) and isinstance(rebuilt, (list, tuple)):  # and tuples into lists
            pairs = zip_longest(old, rebuilt[: len(old)])
            items = [combine(*pair, (*keys, index)) for index, pair in enumerate(pairs)]
            return tuple(items) if isinstance(rebuilt, tuple) else items
        return old

    return combine(stored, trial.config, ())


def _stands_for(rebuilt: Any, old: Any) -> bool:
    """JSON drops the class of a value such as an `IntEnum`, and a reference into Ray has ended with its job."""
    if not isinstance(rebuilt, type(old)):
        return False
    if isinstance(old, (int, float, str)):
        return bool(rebuilt == old)
    return isinstance(old, (ray.ObjectRef, ray.actor.ActorHandle)) or type(old).__module__.startswith("ray.data.")
