"""Which of a checkpoint's files holds which part of the user's objects.

NAME.pt          each object's state, as rank 0 has it
NAME.part-R.pt   rank R's shards of it, and the optimizer's tensors that rank R uploads for all
rank.R.pt        what is rank R's alone: RNG state, buffers, unapplied gradients, other objects, its stream's place,
                 and any model or optimizer that differs between the ranks
"""

from collections.abc import Collection
from typing import Any

import torch

from . import randomness
from .files import Shards
from .modules import buffers_of
from .objects import Objects
from .optimizers import parameter_index, parameters_of
from .ranks import Ranks
from .shards import is_sharded, name_of, placeholder, shard_of
from .trees import TreePath, map_tensors

GRADIENTS = ".gradients"
"""The suffix of an optimizer's name under which its unapplied gradients are saved."""

WHOLE = ".whole"
"""The suffix of the name of a model or an optimizer that each rank saves for itself."""


def contents_of(objects: Objects, ranks: Ranks, stream: Any, differing: Collection[str]) -> dict[str, Any]:
    """What this rank saves, by file name. The tensors are the live ones.

    :param differing: The models and optimizers whose parameters are not the same on all ranks.
    """
    files: dict[str, Any] = {}
    own: dict[str, Any] = {}
    uploaders = _assign_optimizer_state(objects, ranks.size, differing)

    def move_shards_to_part_file(name: str, state: Any) -> Any:
        rest, shards = _split(state, ranks.rank, uploaders.get(name, []))
        if shards:
            files[f"{name}.part-{ranks.rank}.pt"] = shards
        return rest

    for name in objects.all:
        state = move_shards_to_part_file(name, objects.state_of(name))
        if ranks.rank == 0:
            files[f"{name}.pt"] = state
        elif name in differing:
            own[name + WHOLE] = state
        elif name in objects.modules:
            own[name] = {key: state[key] for key in buffers_of(objects.modules[name]) if key in state}
        elif name not in objects.optimizers:
            own[name] = state
    for name, optimizer in objects.optimizers.items():
        if name not in objects.stepped:
            gradients = [parameter.grad for parameter in parameters_of(optimizer)]
            own[name + GRADIENTS] = move_shards_to_part_file(name + GRADIENTS, gradients)
    files[f"rank.{ranks.rank}.pt"] = {"objects": own, "random": randomness.capture(objects.device), "stream": stream}
    return files


def _assign_optimizer_state(objects: Objects, size: int, differing: Collection[str]) -> dict[str, list[int]]:
    """Maps each optimizer to the rank that uploads each parameter's state. Rank 0 already uploads the weights."""
    if size == 1:
        return {}
    shared_models = [module for name, module in objects.modules.items() if name not in differing]
    loads = [0] * size
    loads[0] = sum(parameter.numel() for module in shared_models for parameter in module.parameters())
    uploaders: dict[str, list[int]] = {name: [] for name in objects.optimizers if name not in differing}
    for name in uploaders:
        for parameter in parameters_of(objects.optimizers[name]):
            rank = loads.index(min(loads))
            uploaders[name].append(rank)
            loads[rank] += 2 * parameter.numel()  # Adam keeps two values for each weight
    return uploaders


def _split(state: Any, rank: int, uploaders: list[int]) -> tuple[Any, Shards]:
    """Returns the state with a placeholder for each tensor that goes in a part file, and this rank's part."""
    shards: Shards = {}

    def split(where: TreePath, tensor: torch.Tensor) -> torch.Tensor:
        if is_sharded(tensor):
            shards.update(shard_of(where, tensor))
            return placeholder(tensor)
        index = parameter_index(where)
        if not uploaders or index is None or tensor.dim() == 0 or uploaders[index] == 0:
            return tensor
        if uploaders[index] == rank:
            shards[name_of(where)] = [0] * tensor.dim(), tensor
        return placeholder(tensor)

    return map_tensors(split, state), shards
