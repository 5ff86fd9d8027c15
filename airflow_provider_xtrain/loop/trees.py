"""Walking the nested dicts, lists and tuples of a state dict or a batch."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

TreePath = tuple[Any, ...]
"""The keys and indices that lead to a leaf."""


def map_leaves(change: Callable[[TreePath, Any], Any], tree: Any, where: TreePath = ()) -> Any:
    """Copy a tree with each leaf changed. Containers keep their types and attributes, such as torch's `_metadata`."""
    if isinstance(tree, MutableMapping):
        changed = copy.copy(tree)
        for key, value in tree.items():
            changed[key] = map_leaves(change, value, (*where, key))
        return changed
    # A PackedSequence is a named tuple too, but must be moved by its own `to`.
    is_named_tuple = isinstance(tree, tuple) and hasattr(tree, "_make") and not hasattr(tree, "to")
    if type(tree) in (list, tuple) or is_named_tuple:
        items = [map_leaves(change, value, (*where, index)) for index, value in enumerate(tree)]
        make = tree._make if is_named_tuple else type(tree)
        return make(items)
    return change(where, tree)


def map_tensors(change: Callable[[TreePath, torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda where, leaf: change(where, leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def tensors_of(tree: Any) -> dict[TreePath, torch.Tensor]:
    found: dict[TreePath, torch.Tensor] = {}
    map_tensors(found.setdefault, tree)
    return found


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are ordinary numbers in one block of memory."""
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def to_device(batch: Any, device: torch.device) -> Any:
    def move(_: object, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=True)
        if callable(getattr(leaf, "to", None)):
            return leaf.to(device)
        return leaf

    if device.type == "cpu":
        return batch
    return map_leaves(move, batch)
