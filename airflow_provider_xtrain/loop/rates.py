"""Lets a learning rate that the code now sets replace the one in the checkpoint, keeping the schedule's place."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

Rates = dict[str, list[float]]
"""Maps an optimizer's NAME to its groups' rates before any scheduler changed them, and NAME.peaks to its peak rates.

The peak rates are those between which `OneCycleLR` and `CyclicLR` move. The code sets them apart from the base rate.
"""

PEAKS = ".peaks"
_IN_GROUPS = ("lr", "initial_lr")
_IN_SCHEDULERS = ("base_lrs", "_last_lr")


def rates_of(optimizers: Mapping[str, Optimizer], objects: Collection[Any]) -> Rates:
    rates = {}
    for name, optimizer in optimizers.items():
        rates[name] = [float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups]
        rates[name + PEAKS] = [float(holder[key]) for holder, key in _peaks(optimizer, objects)]
    return rates


def rescale(optimizer: Optimizer, objects: Iterable[Any], old: list[float], new: list[float]) -> None:
    """Multiply each group's rates by `new / old`, in the optimizer and in those of `objects` that schedule it."""

    def scaled(rate: Any, index: int) -> Any:
        if index >= min(len(old), len(new)) or old[index] == new[index]:
            return rate
        if old[index] in (0, rate):  # from 0 there is no ratio, and from the old rate it would only add rounding
            return rate * 0 + new[index]  # keeps a tensor a tensor
        return rate * (new[index] / old[index])

    for index, group in enumerate(optimizer.param_groups):
        for key in _IN_GROUPS:
            if group.get(key) is not None:
                group[key] = scaled(group[key], index)
    for scheduler in schedulers_of(optimizer, objects):
        for name in _IN_SCHEDULERS:
            rates = getattr(scheduler, name, None)
            if rates:
                setattr(scheduler, name, [scaled(rate, index) for index, rate in enumerate(rates)])


def set_peak_rates(optimizer: Optimizer, objects: Iterable[Any], rates: list[float]) -> None:
    for (holder, key), rate in zip(_peaks(optimizer, objects), rates, strict=False):
        holder[key] = rate


def _peaks(optimizer: Optimizer, objects: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """The dict or list that holds each peak rate, and its key there."""
    for group in optimizer.param_groups:
        for key in ("max_lr", "min_lr"):
            if isinstance(group.get(key), (int, float)):
                yield group, key
    for scheduler in schedulers_of(optimizer, objects):
        for index in range(len(getattr(scheduler, "max_lrs", ()))):
            yield scheduler.max_lrs, index


def schedulers_of(optimizer: Optimizer, objects: Iterable[Any]) -> list[Any]:
    """The objects that schedule this optimizer, and the schedulers inside them, each once."""
    schedulers = []
    for candidate in objects:
        if getattr(candidate, "optimizer", None) is optimizer and not isinstance(candidate, Optimizer):
            schedulers.append(candidate)
            schedulers += schedulers_of(optimizer, getattr(candidate, "_schedulers", ()))
    by_id = {id(scheduler): scheduler for scheduler in schedulers}
    return list(by_id.values())
