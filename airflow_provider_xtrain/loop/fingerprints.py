"""Hashes of batches, to tell whether a stream gives the same batch again or on another rank."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
import torch

from .trees import is_dense, map_leaves


def fingerprint(batch: Any, only_whole: bool = False) -> int | None:
    """A hash of the tensors, arrays, texts and numbers in a batch. None if it has none.

    With `only_whole`, it is also None if the batch holds anything else.
    """
    parts = _parts(batch)
    known = [part for part in parts if part is not None]
    if not known or (only_whole and len(known) < len(parts)):
        return None
    return int.from_bytes(hashlib.sha256(b"".join(known)).digest()[:7], "big")


def _parts(batch: Any) -> list[Any]:
    """The bytes of each leaf, or None for a leaf of an unknown kind."""
    parts: list[Any] = []

    def add(_: object, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and is_dense(leaf):
            dense = torch.empty(leaf.numel(), dtype=leaf.dtype, device="cpu").copy_(leaf.detach().flatten())
            parts.append(dense.view(torch.uint8).numpy())
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            parts.append(leaf.tobytes())
        elif isinstance(leaf, np.ndarray):
            map_leaves(add, leaf.tolist())
        elif isinstance(leaf, (str, bytes, int, float, np.generic)):
            parts.append(repr(leaf).encode())
        elif dataclasses.is_dataclass(leaf):
            map_leaves(add, [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])
        elif leaf is not None:
            parts.append(None)
        return leaf

    map_leaves(add, batch)
    return parts
