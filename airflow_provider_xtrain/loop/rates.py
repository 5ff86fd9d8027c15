"""Lets a learning rate that the code now sets replace the one in the checkpoint, keeping the schedule's place."""

import math
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, CyclicLR, LRScheduler, OneCycleLR, _enable_get_lr_call

from ..run.logs import ignoring
from .objects import Objects

Rates = dict[str, list[float]]
"""Maps an optimizer's NAME to its groups' rates before any scheduler changed them, and NAME.peaks to its peak rates.

The peak rates are those between which `OneCycleLR` and `CyclicLR` move. The code sets them apart from the base rate.
"""

PEAKS = ".peaks"


def rates_of(objects: Objects) -> Rates:
    rates = {}
    for name, optimizer in objects.optimizers.items():
        rates[name] = [float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups]
        rates[name + PEAKS] = [float(holder[key]) for holder, key in _peaks(optimizer, objects)]
    return rates


def replace_rates(objects: Objects, old: Rates, new: Rates) -> None:
    """Replace the rates that `old` has an entry for."""
    for name, optimizer in objects.optimizers.items():
        if name in old:
            _rescale(optimizer, objects, old[name], new[name])
        if name + PEAKS in old:
            for (holder, key), rate in zip(_peaks(optimizer, objects), new[name + PEAKS], strict=False):
                holder[key] = rate


def follows_formula(scheduler: Any) -> bool:
    """Whether the scheduler's formula gives the present rates, so that nothing else has changed those."""
    rates = _formula_rates(scheduler)
    if not rates:
        return False
    pairs = zip(scheduler.optimizer.param_groups, rates, strict=False)
    return all(math.isclose(group["lr"], rate, rel_tol=1e-6, abs_tol=1e-15) for group, rate in pairs)


def set_rates_from_formula(scheduler: Any) -> None:
    """Recompute the rates. A ratio would also scale a peak or a floor, and would leave a cosine at 0 for good."""
    groups = scheduler.optimizer.param_groups
    for group, rate in zip(groups, _formula_rates(scheduler), strict=False):
        group["lr"] = group["lr"] * 0 + rate  # keeps a tensor a tensor
    scheduler._last_lr = [group["lr"] for group in groups]


def _formula_rates(scheduler: Any) -> list[Any]:
    """The rates at the scheduler's present step, from its settings alone. Empty if it cannot tell."""
    if isinstance(scheduler, LRScheduler) and scheduler.last_epoch > 0:
        if hasattr(scheduler, "_get_closed_form_lr"):
            return list(scheduler._get_closed_form_lr())
        if isinstance(scheduler, (CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR)):
            with _enable_get_lr_call(scheduler), ignoring(ValueError):  # `OneCycleLR` raises it past its last step
                return scheduler.get_lr()
    return []


def _rescale(optimizer: Optimizer, objects: Objects, old: list[float], new: list[float]) -> None:
    """Multiply each group's rates by `new / old`, in the optimizer and in its schedulers."""

    def scaled(rate: Any, index: int) -> Any:
        if index >= min(len(old), len(new)) or old[index] == new[index]:
            return rate
        if old[index] in (0, rate):  # from 0 there is no ratio, and from the old rate it would only add rounding
            return rate * 0 + new[index]  # keeps a tensor a tensor
        return rate * (new[index] / old[index])

    for index, group in enumerate(optimizer.param_groups):
        for key in ("lr", "initial_lr"):
            if group.get(key) is not None:
                group[key] = scaled(group[key], index)
    for scheduler in objects.schedulers_of(optimizer):
        for name in ("base_lrs", "_last_lr"):
            rates = getattr(scheduler, name, None)
            if rates:
                setattr(scheduler, name, [scaled(rate, index) for index, rate in enumerate(rates)])


def _peaks(optimizer: Optimizer, objects: Objects) -> Iterator[tuple[Any, Any]]:
    """The dict or list that holds each peak rate, and its key there."""
    for group in optimizer.param_groups:
        for key in ("max_lr", "min_lr"):
            if isinstance(group.get(key), (int, float)):
                yield group, key
    for scheduler in objects.schedulers_of(optimizer):
        for index in range(len(getattr(scheduler, "max_lrs", ()))):
            yield scheduler.max_lrs, index
