"""Which of a training's metrics show that it has diverged, if they are NaN or infinite."""

import re
from functools import lru_cache

from .values import NOT_FINITE, Json, flatten

_NEVER = re.compile(r"grad|scale|best|^(global_)?step$|^epoch$", re.IGNORECASE)
"""Mixed precision makes a gradient's norm infinite now and then, and a best value often starts as infinity."""
_HELD_OUT = re.compile(r"(?<![a-z])(e?val(id(ation)?)?|test|dev)(?![a-z])|(e?val|test|dev)loss", re.IGNORECASE)


@lru_cache(maxsize=4096)
def relevance(name: str) -> int:
    """3 for a training loss, 2 for another loss, 1 for any other metric, and 0 for one that shows nothing."""
    if _NEVER.search(name):
        return 0
    return 1 if "loss" not in name.lower() else 2 if _HELD_OUT.search(name) else 3


def watched(metrics: Json) -> dict[str, bool]:
    """Whether each of the most relevant numbers is finite. The others may be NaN only as they were not computed."""
    numbers = {
        name: isinstance(value, int | float)
        for name, value in flatten(metrics).items()
        if isinstance(value, int | float) or value in NOT_FINITE
    }
    most = max(map(relevance, numbers), default=0)
    return {name: is_finite for name, is_finite in numbers.items() if relevance(name) == most > 0}


def training_loss_not_finite(metrics: Json) -> str:
    """Its name, or "". Whether another metric counts depends on what else the training reports."""
    return next((name for name, is_finite in watched(metrics).items() if not is_finite and relevance(name) == 3), "")
