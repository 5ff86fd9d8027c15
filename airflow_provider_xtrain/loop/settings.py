"""The settings of optimizers and schedulers, such as weight decay or `T_max`. `rates.py` has the learning rates."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer, RMSprop
from torch.optim.lr_scheduler import LRScheduler

from .objects import Objects
from .rates import schedulers_of
from .trees import map_leaves

Settings = dict[str, Any]
"""Values by a name such as "weight_decay of 'optimizer', group 0"."""

_RATES = {"lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "max_lrs", "_last_lr"}
_NOT_SETTINGS = {"params", "param_names", "last_epoch", "_step_count", "_is_initial", "_get_lr_called_within_step"}
_KERNEL_CHOICES = {"foreach", "fused", "capturable", "differentiable"}
"""These options stay as saved, because the saved state is laid out for them."""


def settings_of(objects: Objects) -> Settings:
    return {name: copy.deepcopy(holder[key]) for name, holder, key in _places(objects)}


def as_text(settings: Settings) -> dict[str, str]:
    """The form in which settings are stored, compared and logged."""
    return {name: repr(map_leaves(_as_python, value)) for name, value in settings.items()}


def is_of_optimizer(name: str) -> bool:
    """Whether the setting with this name is an optimizer's, and not a scheduler's."""
    return ", group " in name


def apply_settings(objects: Objects, settings: Settings) -> None:
    for name, holder, key in _places(objects):
        if name not in settings:
            continue
        value = copy.deepcopy(settings[name])
        if key == "betas" and "max_momentum" in holder:  # a cyclic schedule sets the first
            value = (holder[key][0], *value[1:])
        holder[key] = value
    for optimizer in objects.optimizers.values():
        _add_missing_state(optimizer)


def schedulers_with_formula(objects: Objects) -> list[Any]:
    """The schedulers whose formula gives the present rates, so that nothing else has changed those."""
    found = []
    for optimizer in objects.optimizers.values():
        for scheduler in schedulers_of(optimizer, objects.all.values()):
            if not hasattr(scheduler, "_get_closed_form_lr") or scheduler.last_epoch <= 0:
                continue
            pairs = zip(optimizer.param_groups, scheduler._get_closed_form_lr(), strict=False)
            if all(math.isclose(group["lr"], rate, rel_tol=1e-6, abs_tol=1e-15) for group, rate in pairs):
                found.append(scheduler)
    return found


def set_rates_from_formula(scheduler: Any) -> None:
    """Recompute the rates. Torch derives each from the one before, so a cosine at 0 would stay 0, whatever `T_max`."""
    groups = scheduler.optimizer.param_groups
    for group, rate in zip(groups, scheduler._get_closed_form_lr(), strict=False):
        group["lr"] = group["lr"] * 0 + rate  # keeps a tensor a tensor
    scheduler._last_lr = [group["lr"] for group in groups]


def _places(objects: Objects) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each setting's name, the dict that holds it, and its key there."""
    for owner, holder in _holders(objects):
        for key, value in holder.items():
            is_cycled = key == "momentum" and "max_momentum" in holder
            if key not in _RATES | _NOT_SETTINGS | _KERNEL_CHOICES and not is_cycled and _is_plain(value):
                yield f"{key} of {owner}", holder, key


def _holders(objects: Objects) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, optimizer in objects.optimizers.items():
        for index, group in enumerate(optimizer.param_groups):
            yield f"{name!r}, group {index}", group
    for name, scheduler in objects.all.items():
        if isinstance(scheduler, LRScheduler):
            yield from _scheduler_holders(repr(name), scheduler)


def _scheduler_holders(owner: str, scheduler: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    yield owner, vars(scheduler)
    for index, part in enumerate(getattr(scheduler, "_schedulers", ())):
        yield from _scheduler_holders(f"{owner}, part {index}", part)


def _is_plain(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() == 0 and not value.requires_grad
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (int, float, str, np.generic))


def _as_python(_: object, value: Any) -> Any:
    if isinstance(value, (torch.Tensor, np.generic)):
        return value.item()
    return value


def _add_missing_state(optimizer: Optimizer) -> None:
    """Add the state that a changed setting needs. Torch makes it only in a parameter's first step."""
    needs = {"amsgrad": ("max_exp_avg_sq", "exp_avg_sq")}
    if isinstance(optimizer, RMSprop):
        needs = {"momentum": ("momentum_buffer", "square_avg"), "centered": ("grad_avg", "square_avg")}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for setting, (needed, like) in needs.items():
                if group.get(setting) and like in state and needed not in state:
                    state[needed] = torch.zeros_like(state[like])
