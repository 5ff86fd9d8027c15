"""Which of a training's metrics show that it has diverged, if they are NaN or infinite."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from .arguments.metric_names import usual_mode
from .values import NOT_FINITE, Json, finite, flatten

_NEVER = re.compile(r"grad|scale|best|^(global_)?step$|^epoch$", re.IGNORECASE)
"""Mixed precision makes a gradient's norm infinite now and then, and a best value often starts as infinity."""
_HELD_OUT = re.compile(r"(?<![a-z])(e?val(id(ation)?)?|test|dev)(?![a-z])|(e?val|test|dev)loss", re.IGNORECASE)
_MAIN_LOSS = re.compile(r"((train(ing)?|total|avg|mean)[-_/. ])*loss([-_/. ](train(ing)?|total))*", re.IGNORECASE)


@lru_cache(maxsize=4096)
def relevance(name: str) -> int:
    """3 for a training loss, 2 for another loss, 1 for any other metric, and 0 for one that shows nothing."""
    if _NEVER.search(name):
        return 0
    if "loss" not in name.lower():
        return 1
    return 2 if _HELD_OUT.search(name) else 3


def watched(metrics: Json) -> dict[str, bool]:
    """Whether each of the most relevant numbers is finite. The others may be NaN only as they were not computed."""
    numbers = {
        name: isinstance(value, int | float)
        for name, value in flatten(metrics).items()
        if isinstance(value, int | float) or value in NOT_FINITE
    }
    if _hides_a_nan_loss(metrics):
        numbers["loss"] = False
    most = max(map(relevance, numbers), default=0)
    return {name: is_finite for name, is_finite in numbers.items() if relevance(name) == most > 0}


def _hides_a_nan_loss(metrics: Json) -> bool:
    """Transformers leaves NaN losses out of its average, which is 0 if there was no other."""
    return metrics.get("loss") == 0 and metrics.get("grad_norm") == "NaN"


def lasting_divergence(rows: Iterable[tuple[int, Json]]) -> tuple[str, int] | None:
    """Given a training's steps and metrics: the loss that has ended NaN or infinite, and since which step.

    A placeholder does not count. That is a value that was missing for as long before and came back, a validation loss
    that was computed at most once, or one loss beside another that is finite.
    """
    stretches: dict[str, _Stretch] = {}
    for step, metrics in rows:
        for name, is_finite in watched(metrics).items():
            stretches.setdefault(name, _Stretch()).add(step, is_finite)
    most = max(map(relevance, stretches), default=0)
    names = [name for name in stretches if relevance(name) == most and not stretches[name].is_a_summary]
    names = [name for name in names if _MAIN_LOSS.fullmatch(name)] or list(filter(usual_mode, names)) or names
    if any(not stretches[name].steps for name in names):
        return None
    for name in names:
        stretch = stretches[name]
        is_longest = len(stretch.steps) > max(stretch.longest_before, 1)
        if most == 3 and (is_longest or not stretch.finite_count):
            return name, stretch.steps[0]
        if is_longest and stretch.finite_count > 1:  # after one validation, the gap between two is unknown
            return name, stretch.steps[0]
    return None


@dataclass
class _Stretch:
    steps: list[int] = field(default_factory=list)
    """The steps since a metric's last finite value."""

    longest_before: int = 0
    finite_count: int = 0

    @property
    def is_a_summary(self) -> bool:
        """It was reported once, as a first loss or the whole training's average is."""
        return self.finite_count == 1 and not self.steps and not self.longest_before

    def add(self, step: int, is_finite: bool) -> None:
        if is_finite:
            self.longest_before = max(self.longest_before, len(self.steps))
            self.steps = []
            self.finite_count += 1
        elif self.steps[-1:] != [step]:
            self.steps.append(step)


def telling_loss(metrics: Json) -> tuple[str, float] | None:
    """The name and value of the finite loss that best shows a model's state. A validation loss has the least noise."""
    losses = {name: finite(metrics, name) for name in flatten(metrics) if relevance(name) >= 2}
    for name in sorted(losses, key=relevance):
        value = losses[name]
        if value is not None:
            return name, value
    return None


def training_loss_not_finite(metrics: Json) -> str:
    """Returns the name of a training loss that is NaN or infinite, or ""."""
    for name, is_finite in watched(metrics).items():
        if not is_finite and relevance(name) == 3:
            return name
    return ""
