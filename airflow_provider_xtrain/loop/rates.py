"""Lets a learning rate that the code now sets replace the one in the checkpoint, keeping the schedule's place."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

Rates = dict[str, list[float]]
"""For each optimizer, the rate of each parameter group before any scheduler has changed it."""

_IN_GROUPS = ("lr", "initial_lr", "max_lr", "min_lr")
_IN_SCHEDULERS = ("base_lrs", "max_lrs", "_last_lr")


def base_rates(optimizers: Mapping[str, Optimizer]) -> Rates:
    return {
        name: [float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups]
        for name, optimizer in optimizers.items()
    }


def rescale(optimizer: Optimizer, objects: Iterable[Any], old: list[float], new: list[float]) -> None:
    """Multiply each group's rates by `new / old`, in the optimizer and in those of `objects` that schedule it."""

    def scaled(rate: Any, index: int) -> Any:
        if index >= min(len(old), len(new)) or old[index] == new[index]:
            return rate
        # From a rate of 0 there is no ratio. The product keeps a tensor a tensor.
        return rate * 0 + new[index] if old[index] in (0, rate) else rate * (new[index] / old[index])

    for index, group in enumerate(optimizer.param_groups):
        group.update({key: scaled(group[key], index) for key in _IN_GROUPS if group.get(key) is not None})
    for scheduler in _schedulers(optimizer, objects):
        for name in _IN_SCHEDULERS:
            if rates := getattr(scheduler, name, None):
                setattr(scheduler, name, [scaled(rate, index) for index, rate in enumerate(rates)])


def _schedulers(optimizer: Optimizer, objects: Iterable[Any]) -> Iterable[Any]:
    def nested(some: Iterable[Any]) -> Iterator[Any]:
        for one in some:
            if getattr(one, "optimizer", None) is optimizer and not isinstance(one, Optimizer):
                yield one
                yield from nested(getattr(one, "_schedulers", ()))

    return {id(one): one for one in nested(objects)}.values()
