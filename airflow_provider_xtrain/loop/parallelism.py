"""What `Loop` must know of how DDP and FSDP2 spread a model over the ranks."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .modules import layers_of
from .shards import is_sharded


def replicated_parameters(module: nn.Module) -> set[int]:
    """The ids of the parameters that DDP keeps equal on all ranks."""
    replicated = set()
    for ddp in module.modules():
        if isinstance(ddp, DistributedDataParallel):
            named = ddp.module.named_parameters()
            replicated |= {id(parameter) for name, parameter in named if name not in ddp.parameters_to_ignore}
    return replicated


def least_distinct_batches(models: Collection[nn.Module], ranks: int) -> int:
    """How many different batches the ranks must have in one step. Tensor-parallel ranks share a batch."""
    sharded: list[Any] = [parameter for model in models for parameter in model.parameters() if is_sharded(parameter)]
    if not sharded:
        return ranks
    from torch.distributed.fsdp import FSDPModule

    uses_fsdp = any(isinstance(layer, FSDPModule) for model in models for layer in model.modules())
    if not uses_fsdp:
        return 1
    return int(min(parameter.device_mesh.size(0) for parameter in sharded))


def fix_ddp_buckets(module: nn.Module) -> None:
    """Have DDP choose its gradient buckets now, and the same ones after every start.

    Left alone, it regroups them after its first backward pass. Among three ranks or more, the grouping decides the
    order of additions, so the first step after a resume would round otherwise than it did undisturbed.
    """
    for ddp in layers_of(module):
        if isinstance(ddp, DistributedDataParallel) and ddp.process_group.size() > 2 and _allows_dummy_backward(ddp):
            with torch.enable_grad():
                ddp.reducer.prepare_for_forward()
                ddp.reducer.prepare_for_backward([])
                # Gradients arrive last parameter first, as they roughly do in training.
                sums = [parameter.sum().real for parameter in ddp.parameters() if parameter.requires_grad]
                torch.autograd.backward(sums)
            ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
            ddp.zero_grad()


def _allows_dummy_backward(ddp: DistributedDataParallel) -> bool:
    """Whether a dummy backward pass is needed, and would have no side effect."""
    if ddp.find_unused_parameters or ddp.static_graph or ddp._has_rebuilt_buckets or ddp._comm_hooks:
        return False
    if any(getattr(layer, "sparse", False) is True for layer in ddp.modules()):
        return False
    for parameter in ddp.parameters():
        if parameter.grad is not None or parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return False
    return True
