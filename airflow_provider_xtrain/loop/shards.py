"""Tensors that are saved in the ranks' `.part-` files. In the object's own file, a meta tensor replaces each."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ..checkpoint.ranges import Range
from ..checkpoint.reader import CheckpointReader
from ..checkpoint.transfer import for_each_file
from ..run.errors import InputError
from .files import PartFile, Shards
from .trees import TreePath

Block = tuple[Sequence[int], Sequence[int]]
"""A part of a tensor: where it begins in each dimension, and its shape."""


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
    """Puts one object's tensors together from the ranks' shards, fetching only the bytes that this rank needs."""

    def __init__(self, reader: CheckpointReader, name: str, place: float = 0.0) -> None:
        """`place` says where this rank is among all, from 0 to 1. The parts of the ranks near it are opened first."""
        found = (re.fullmatch(rf"{re.escape(name)}\.part-(\d+)\.pt", file) for file in reader.sizes)
        ranks = {match[0]: int(match[1]) for match in found if match}
        middle = place * (max(ranks.values(), default=0) + 1) - 0.5
        self._reader = reader
        self._unopened = sorted(ranks, key=lambda file: abs(ranks[file] - middle))
        self._parts: list[PartFile] = []
        self._pieces: dict[str, dict[tuple[int, ...], PartFile]] = defaultdict(dict)

    def fetch(self, tensors: Iterable[tuple[TreePath, torch.Tensor, Any]]) -> None:
        """Call this before `restore`, with the arguments of all its calls."""
        blocks = {name_of(where): _block_for(saved, like) for where, saved, like in tensors if saved.is_meta}
        for name, block in blocks.items():
            while sum(view.numel() for _, view, _ in self._overlaps(name, block)) < math.prod(block[1]):
                self._open_more(name)
        wanted: dict[str, list[Range] | None] = {}
        for name, block in blocks.items():
            for part, view, _ in self._overlaps(name, block):
                if (ranges := part.ranges_of(view)) is None:
                    wanted[part.name] = None
                elif (so_far := wanted.setdefault(part.name, [])) is not None:
                    so_far += ranges
        self._reader.fetch(wanted)
        for part in self._parts:
            part.reload()

    def restore(self, where: TreePath, saved: torch.Tensor, like: Any) -> torch.Tensor:
        """The saved tensor, sharded as `like` is now. It may still be mapped from its file."""
        if not saved.is_meta and not (is_sharded(like) and like.shape == saved.shape):
            return saved
        block = _block_for(saved, like)
        values = self._assemble(name_of(where), block, saved.dtype) if saved.is_meta else saved[_slices(block)]
        if not is_sharded(like):
            return values
        from torch.distributed.tensor import DTensor, Replicate

        if like.shape != saved.shape:
            return DTensor.from_local(values, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
        return DTensor.from_local(
            values.contiguous(), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).to(like.device)

    def _open_more(self, lacking: str) -> None:
        """As many again as are open, so that a rank that needs hundreds does not open them one by one."""
        if not self._unopened:
            raise InputError(f"The checkpoint lacks some of {lacking}. Copy its folder with all its .part- files.")
        count = max(len(self._parts), 1)
        names, self._unopened = self._unopened[:count], self._unopened[count:]
        for part in for_each_file(partial(PartFile, self._reader), names):
            self._parts.append(part)
            for name, (offset, _) in part.shards.items():
                self._pieces[name].setdefault(tuple(offset), part)

    def _overlaps(self, name: str, block: Block) -> Iterator[tuple[PartFile, torch.Tensor, Block]]:
        """For each shard that has some of the block: its file, those values, and their place in the block."""
        for start, part in self._pieces[name].items():
            values = part.shards[name][1]
            lows = [max(wanted, held) for wanted, held in zip(block[0], start, strict=True)]
            highs = map(min, map(sum, zip(*block, strict=True)), map(sum, zip(start, values.shape, strict=True)))
            shape = [high - low for low, high in zip(lows, highs, strict=True)]
            if all(size > 0 for size in shape):
                yield part, values[_slices((_minus(lows, start), shape))], (_minus(lows, block[0]), shape)

    def _assemble(self, name: str, block: Block, dtype: torch.dtype) -> torch.Tensor:
        overlaps = list(self._overlaps(name, block))
        if len(overlaps) == 1:
            return overlaps[0][1]
        whole = torch.empty(tuple(block[1]), dtype=dtype, device="cpu")
        for _, values, place in overlaps:
            whole[_slices(place)] = values
        return whole


def _block_for(saved: torch.Tensor, like: Any) -> Block:
    """The part of the saved tensor that this rank needs."""
    if is_sharded(like) and like.shape == saved.shape:
        chunk = like.__create_chunk_list__()[0]
        return chunk.offsets, chunk.sizes
    return [0] * saved.dim(), saved.shape


def _slices(block: Block) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(*block, strict=True))


def _minus(offset: Sequence[int], origin: Sequence[int]) -> list[int]:
    return [one - other for one, other in zip(offset, origin, strict=True)]
