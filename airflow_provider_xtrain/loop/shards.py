"""Tensors that are saved in the ranks' `.part-` files. In the object's own file, a meta tensor replaces each."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..checkpoint.ranges import Range
from ..checkpoint.reader import CheckpointReader
from ..checkpoint.transfer import for_each_file
from ..run.errors import InputError
from .files import PartFile, Shards
from .trees import TreePath


class Block(NamedTuple):
    """A part of a tensor: where it begins in each dimension, and its shape."""

    offset: Sequence[int]
    shape: Sequence[int]

    def overlap(self, other: "Block") -> "Block | None":
        offset = []
        shape = []
        for start, size, other_start, other_size in zip(*self, *other, strict=True):
            low = max(start, other_start)
            high = min(start + size, other_start + other_size)
            if high <= low:
                return None
            offset.append(low)
            shape.append(high - low)
        return Block(offset, shape)

    def slices_in(self, outer_offset: Sequence[int]) -> tuple[slice, ...]:
        """The index of this block in a larger one that begins at `outer_offset`."""
        dimensions = zip(self.offset, self.shape, outer_offset, strict=True)
        return tuple(slice(start - origin, start - origin + size) for start, size, origin in dimensions)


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
    if coordinate is None:
        return {}
    for index, placement in zip(coordinate, tensor.placements, strict=True):
        if index > 0 and placement.is_replicate():
            return {}
    offset = list(tensor.__create_chunk_list__()[0].offsets)
    return {name_of(where): (offset, tensor.detach().to_local())}


class ShardReader:
    """Puts one object's tensors together from the ranks' shards, fetching only the bytes that this rank needs."""

    def __init__(self, reader: CheckpointReader, name: str, place: float = 0.0) -> None:
        """`place` says where this rank is among all, from 0 to 1. The parts of the ranks near it are opened first."""
        matches = (re.fullmatch(rf"{re.escape(name)}\.part-(\d+)\.pt", file) for file in reader.sizes)
        rank_of_file = {match[0]: int(match[1]) for match in matches if match}
        saved_ranks = max(rank_of_file.values(), default=0) + 1
        nearest_rank = place * saved_ranks - 0.5
        self._reader = reader
        self._unopened = sorted(rank_of_file, key=lambda file: abs(rank_of_file[file] - nearest_rank))
        self._parts: list[PartFile] = []
        self._shard_files: dict[str, dict[tuple[int, ...], PartFile]] = defaultdict(dict)
        """The open file that has each shard, by the tensor's name and the shard's offset."""

    def fetch(self, tensors: Iterable[tuple[TreePath, torch.Tensor, Any]]) -> None:
        """Call this before `restore`, with the arguments of all its calls."""
        blocks = {name_of(where): _block_for(saved, like) for where, saved, like in tensors if saved.is_meta}
        for name, block in blocks.items():
            while sum(view.numel() for _, view, _ in self._overlaps(name, block)) < math.prod(block.shape):
                self._open_more(name)
        wanted: dict[str, list[Range]] = defaultdict(list)
        for name, block in blocks.items():
            for part, view, _ in self._overlaps(name, block):
                wanted[part.name] += part.ranges_of(view)
        self._reader.fetch(wanted)
        for part in self._parts:
            part.reload()

    def restore(self, where: TreePath, saved: torch.Tensor, like: Any) -> torch.Tensor:
        """The saved tensor, sharded as `like` is now. It may still be mapped from its file."""
        if not saved.is_meta and not (is_sharded(like) and like.shape == saved.shape):
            return saved
        block = _block_for(saved, like)
        if saved.is_meta:
            values = self._assemble(name_of(where), block, saved.dtype)
        else:
            values = saved[block.slices_in([0] * saved.dim())]
        if not is_sharded(like):
            return values
        from torch.distributed.tensor import DTensor, Replicate

        if like.shape != saved.shape:
            return DTensor.from_local(values, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
        return DTensor.from_local(
            values.contiguous(), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).to(like.device)

    def _open_more(self, lacking: str) -> None:
        """Double the number of open files, so that a rank that needs hundreds does not open them one by one."""
        if not self._unopened:
            raise InputError(f"The checkpoint lacks some of {lacking}. Copy its folder with all its .part- files.")
        count = max(len(self._parts), 1)
        files = self._unopened[:count]
        del self._unopened[:count]
        for part in for_each_file(partial(PartFile, self._reader), files):
            self._parts.append(part)
            for name, (offset, _) in part.shards.items():
                self._shard_files[name].setdefault(tuple(offset), part)

    def _overlaps(self, name: str, block: Block) -> Iterator[tuple[PartFile, torch.Tensor, Block]]:
        """Yields the file of each shard that has some of the block, those values, and their place in the tensor."""
        for offset, part in self._shard_files[name].items():
            _, values = part.shards[name]
            overlap = block.overlap(Block(offset, values.shape))
            if overlap is not None:
                yield part, values[overlap.slices_in(offset)], overlap

    def _assemble(self, name: str, block: Block, dtype: torch.dtype) -> torch.Tensor:
        overlaps = list(self._overlaps(name, block))
        if len(overlaps) == 1:
            _, values, _ = overlaps[0]
            return values
        whole = torch.empty(tuple(block.shape), dtype=dtype, device="cpu")
        for _, values, overlap in overlaps:
            whole[overlap.slices_in(block.offset)] = values
        return whole


def _block_for(saved: torch.Tensor, like: Any) -> Block:
    """The part of the saved tensor that this rank needs."""
    if is_sharded(like) and like.shape == saved.shape:
        chunk = like.__create_chunk_list__()[0]
        return Block(chunk.offsets, chunk.sizes)
    return Block([0] * saved.dim(), saved.shape)
