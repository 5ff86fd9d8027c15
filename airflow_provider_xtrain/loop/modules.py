"""Reading and loading a model's weights, whether it is plain, compiled, in DDP, or sharded by FSDP2."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def weights_of(module: nn.Module) -> dict[str, Any]:
    """The state, under the names that the model has without its wrappers."""
    return _renamed(_unwrapped(module).state_dict(), {})


def set_weights(module: nn.Module, weights: Mapping[str, Any]) -> None:
    unwrapped = _unwrapped(module)
    live_state = unwrapped.state_dict()
    live_keys = [*live_state, *getattr(live_state, "_metadata", ())]
    live_names = {_plain(key): key for key in live_keys}
    unwrapped.load_state_dict(_renamed(weights, live_names))


def retyped_parameters(module: nn.Module, weights: Mapping[str, Any]) -> set[int]:
    """The ids of the parameters that have another type than in `weights`."""
    retyped = set()
    for name, parameter in _unwrapped(module).named_parameters():
        saved = weights.get(_plain(name))
        if isinstance(saved, torch.Tensor) and saved.dtype != parameter.dtype:
            retyped.add(id(parameter))
    return retyped


def set_buffer_types(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """Give each buffer the type that it has in `weights`. A training may have replaced it with a more precise one."""
    for name, buffer in _unwrapped(module).named_buffers():
        saved = weights.get(_plain(name))
        if isinstance(saved, torch.Tensor) and saved.dtype != buffer.dtype:
            buffer.data = buffer.data.to(saved.dtype)


def buffers_of(module: nn.Module) -> set[str]:
    return {_plain(name) for name, _ in _unwrapped(module).named_buffers(remove_duplicate=False)}


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The wrappers from the outside in, and then the model."""
    yield module
    children = dict(module.named_children())
    if isinstance(module, (DistributedDataParallel, nn.DataParallel)):
        yield from layers_of(module.module)
    elif "_orig_mod" in children:
        yield from layers_of(children["_orig_mod"])


def _unwrapped(module: nn.Module) -> nn.Module:
    return list(layers_of(module))[-1]


def _plain(key: str) -> str:
    """The key without the prefix that `torch.compile` adds, which may be on any layer."""
    return key.replace("_orig_mod.", "").removesuffix("._orig_mod")


def _renamed(state: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """A copy of the state with the keys that `names` gives, and plain keys for the rest."""
    renamed: Any = OrderedDict((names.get(key) or _plain(key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", None)
    if versions:
        renamed._metadata = _renamed(versions, names)
    return renamed  # type: ignore[no-any-return]
