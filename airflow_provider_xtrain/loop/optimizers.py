"""Loading an optimizer's state in the types that it was saved in, and without holding it twice."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from .trees import TreePath, tensors_of

_TORCH_CAST = "_process_value_according_to_param_policy"


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_index(where: TreePath) -> int | None:
    """The number of the parameter that a tensor in an optimizer's state dict belongs to, if it belongs to one."""
    if len(where) > 2 and where[0] == "state" and isinstance(where[1], int):
        return where[1]
    return None


def replaceable_optimizers(owner: Any) -> list[Optimizer]:
    """The optimizers that `owner` is or wraps, and that can load into an empty state. Call it before any load."""
    candidates = [owner, *getattr(owner, "__dict__", {}).values()]
    optimizers = [candidate for candidate in candidates if isinstance(candidate, Optimizer)]
    return [
        optimizer
        for optimizer in optimizers
        if not optimizer.state or type(optimizer).load_state_dict is Optimizer.load_state_dict
    ]


def free_state(owner: Any, optimizers: list[Optimizer]) -> None:
    """Empty the optimizers whose state `owner` is about to load. A scheduler holds an optimizer, but not its state."""
    if not optimizers:
        return
    owned = {id(tensor) for tensor in tensors_of(owner.state_dict()).values()}
    for optimizer in optimizers:
        tensors = tensors_of(list(optimizer.state.values())).values()
        if optimizer is owner or any(id(tensor) in owned for tensor in tensors):
            optimizer.state.clear()


@contextmanager
def keeping_saved_types(retyped: Collection[int]) -> Iterator[None]:
    """Stop `Optimizer.load_state_dict` from casting each tensor to the type of its parameter.

    :param retyped: The ids of the parameters whose type the code has changed. Their state is still cast.
    """
    cast = getattr(Optimizer, _TORCH_CAST)

    def move(parameter: torch.Tensor, value: torch.Tensor, index: int, groups: Any, key: Any = None) -> Any:
        if key == "step" or id(parameter) in retyped:
            return cast(parameter, value, index, groups, key)
        return value.to(device=parameter.device)

    setattr(Optimizer, _TORCH_CAST, staticmethod(move))
    try:
        yield
    finally:
        setattr(Optimizer, _TORCH_CAST, staticmethod(cast))
