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
    now = unwrapped.state_dict()
    unwrapped.load_state_dict(_renamed(weights, {_plain(key): key for key in (*now, *getattr(now, "_metadata", ()))}))


def buffers_of(module: nn.Module) -> set[str]:
    return {_plain(name) for name, _ in _unwrapped(module).named_buffers(remove_duplicate=False)}


def fix_ddp_buckets(module: nn.Module) -> None:
    """Have DDP choose its gradient buckets now, and the same ones after every start.

    Left alone, it regroups them after its first backward pass. Among three ranks or more, the grouping decides the
    order of additions, so the first step after a resume would round otherwise than it did undisturbed.
    """
    for ddp in _layers(module):
        if isinstance(ddp, DistributedDataParallel) and ddp.process_group.size() > 2 and _allows_dummy_backward(ddp):
            with torch.enable_grad():
                ddp.reducer.prepare_for_forward()
                ddp.reducer.prepare_for_backward([])
                # Gradients arrive last parameter first, as they roughly do in training.
                torch.autograd.backward([one.sum().real for one in ddp.parameters() if one.requires_grad])
            ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
            ddp.zero_grad()


def _allows_dummy_backward(ddp: DistributedDataParallel) -> bool:
    """Whether a dummy backward pass is needed, and would have no side effect."""
    return not (
        ddp.find_unused_parameters
        or ddp.static_graph
        or ddp._has_rebuilt_buckets
        or ddp._comm_hooks
        or any(getattr(one, "sparse", False) is True for one in ddp.modules())
        or any(
            one.grad is not None or one._backward_hooks or one._post_accumulate_grad_hooks for one in ddp.parameters()
        )
    )


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The wrappers from the outside in, and then the model."""
    yield module
    if isinstance(module, (DistributedDataParallel, nn.DataParallel)):
        yield from _layers(module.module)
    elif compiled := [inner for name, inner in module.named_children() if name == "_orig_mod"]:
        yield from _layers(compiled[0])


def _unwrapped(module: nn.Module) -> nn.Module:
    return list(_layers(module))[-1]


def _plain(key: str) -> str:
    """Without the prefix that `torch.compile` adds, which may be on any layer."""
    return key.replace("_orig_mod.", "").removesuffix("._orig_mod")


def _renamed(state: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    renamed: Any = OrderedDict((names.get(key) or _plain(key), value) for key, value in state.items())
    if versions := getattr(state, "_metadata", None):
        renamed._metadata = _renamed(versions, names)
    return renamed  # type: ignore[no-any-return]
