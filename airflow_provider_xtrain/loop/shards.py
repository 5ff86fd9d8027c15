"""Tensors that are saved in the ranks' `.part-` files. In the object's own file, a meta tensor replaces each."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..run.errors import InputError
from .trees import TreePath

Shards = dict[str, tuple[list[int], torch.Tensor]]
"""By the tensor's name: where this shard begins in each dimension, and its values."""


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and whoever has a DTensor has done so
    return module is not None and isinstance(tensor, module.DTensor)


def placeholder(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def name_of(where: TreePath) -> str:
    return "/".join(map(str, where))


def shard_of(where: TreePath, tensor: Any) -> Shards:
    """This rank's shard of a DTensor, unless a lower rank has the same."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise InputError(f"{name_of(where)} is a partial DTensor. Redistribute it in state_dict().")
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None or any(
        at and how.is_replicate() for at, how in zip(coordinate, tensor.placements, strict=True)
    ):
        return {}
    return {name_of(where): (list(tensor.__create_chunk_list__()[0].offsets), tensor.detach().to_local())}


class ShardReader:
    """Puts one object's tensors together from all ranks' shards."""

    def __init__(self, parts: Iterable[Shards]) -> None:
        self._pieces: dict[str, dict[tuple[int, ...], torch.Tensor]] = defaultdict(dict)
        for part in parts:
            for name, (offset, values) in part.items():
                self._pieces[name].setdefault(tuple(offset), values)

    def restore(self, where: TreePath, saved: torch.Tensor, like: Any) -> torch.Tensor:
        """The saved tensor, sharded as `like` is now. It may still be mapped from its file."""
        origin = (0,) * saved.dim()
        shards = self._pieces[name_of(where)] if saved.is_meta else {origin: saved}
        if is_sharded(like):
            from torch.distributed.tensor import DTensor, Replicate

            if like.shape == saved.shape:
                chunk = like.__create_chunk_list__()[0]
                local = _assemble(where, shards, chunk.offsets, chunk.sizes, saved.dtype)
                return DTensor.from_local(
                    local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
                ).to(like.device)
            if saved.is_meta:
                whole = _assemble(where, shards, origin, saved.shape, saved.dtype)
                return DTensor.from_local(whole, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
        if origin in shards and shards[origin].shape == saved.shape:
            return shards[origin]
        return _assemble(where, shards, origin, saved.shape, saved.dtype)


def _assemble(
    where: TreePath,
    shards: dict[tuple[int, ...], torch.Tensor],
    offset: Sequence[int],
    shape: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    """One block of the whole tensor, read from the shards that overlap it."""
    block, filled = torch.empty(tuple(shape), dtype=dtype, device="cpu"), 0
    for start, values in shards.items():
        target = block
        for dim, (wanted, held) in enumerate(zip(offset, start, strict=True)):
            low, high = max(wanted, held), min(wanted + block.shape[dim], held + values.shape[dim])
            if high <= low:
                break
            target, values = target.narrow(dim, low - wanted, high - low), values.narrow(dim, low - held, high - low)
        else:
            filled += target.copy_(values).numel()
    if filled != block.numel():
        raise InputError(f"The checkpoint lacks some of {name_of(where)}. Copy its folder with all its .part- files.")
    return block
