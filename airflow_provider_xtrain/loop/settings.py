"""The settings of optimizers and schedulers, such as weight decay or `T_max`. `rates.py` has the learning rates."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer, RMSprop
from torch.optim.lr_scheduler import LRScheduler

from .objects import Objects
from .trees import map_leaves

Settings = dict[str, Any]
"""Values by a name such as "weight_decay of 'optimizer', group 0"."""

_RATES = {"lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "max_lrs", "_last_lr"}
_NOT_SETTINGS = {"params", "param_names", "last_epoch", "_step_count", "_is_initial", "_get_lr_called_within_step"}
_ADDED_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
_KERNEL_CHOICES = {"foreach", "fused", "capturable", "differentiable"}
"""These options stay as saved, because the saved state is laid out for them."""


def settings_of(objects: Objects, with_schedulers: bool = True) -> Settings:
    """Once a scheduler has been loaded, its attributes also hold its progress, which looks like a setting."""
    return {name: copy.deepcopy(holder[key]) for name, holder, key in _places(objects, with_schedulers)}


def as_text(settings: Settings) -> dict[str, str]:
    """The form in which settings are stored, compared and logged."""
    return {name: repr(map_leaves(_as_python, value)) for name, value in settings.items()}


def apply_settings(objects: Objects, settings: Settings) -> None:
    for name, holder, key in _places(objects, with_schedulers=True):
        if name not in settings:
            continue
        value = copy.deepcopy(settings[name])
        if key == "betas" and "max_momentum" in holder:  # a cyclic schedule sets the first
            value = (holder[key][0], *value[1:])
        holder[key] = value
    for optimizer in objects.optimizers.values():
        _add_missing_state(optimizer)


def reset_group(group: dict[str, Any], as_set: dict[str, Any]) -> None:
    """Make a loaded parameter group as the code had set it, with nothing left of the saved schedule."""
    for key in _ADDED_BY_SCHEDULERS:
        group.pop(key, None)
    group.update({key: value for key, value in as_set.items() if key not in _KERNEL_CHOICES})


def _places(objects: Objects, with_schedulers: bool) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each setting's name, the dict that holds it, and its key there."""
    holders: dict[str, dict[str, Any]] = {}
    for name, optimizer in objects.optimizers.items():
        holders |= {f"{name!r}, group {index}": group for index, group in enumerate(optimizer.param_groups)}
    if with_schedulers:
        holders |= {label: vars(part) for label, part in objects.with_parts() if isinstance(part, LRScheduler)}
    for owner, holder in holders.items():
        for key, value in holder.items():
            is_cycled = key == "momentum" and "max_momentum" in holder
            if key not in _RATES | _NOT_SETTINGS | _KERNEL_CHOICES and not is_cycled and _is_plain(value):
                yield f"{key} of {owner}", holder, key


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
