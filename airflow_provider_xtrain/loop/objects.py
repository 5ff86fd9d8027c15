"""The objects that the user gives `Loop` to save."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..run.errors import InputError, suggest
from .modules import weights_of
from .optimizers import parameters_of
from .parallelism import replicated_parameters
from .randomness import CPU, derive_seed
from .ranks import Ranks
from .shards import is_sharded
from .sources import has_state
from .trees import is_dense


class Objects:
    def __init__(self, objects: Mapping[str, Any], ranks: Ranks) -> None:
        _check(objects)
        self.all = dict(objects)
        self._ranks = ranks
        self._may_differ = [
            name
            for name in sorted({*self.modules, *self.optimizers})
            if ranks.size > 1 and ranks.count(bool(self._unsynchronized_parameters(name)))
        ]
        self.stepped: set[str] = set()
        """The optimizers that have stepped since this was cleared."""
        stepped = self.stepped  # the hooks must not keep the other objects alive
        for name, optimizer in self.optimizers.items():
            optimizer.register_step_post_hook(lambda *_, name=name: stepped.add(name))

    @property
    def modules(self) -> dict[str, nn.Module]:
        return {name: value for name, value in self.all.items() if isinstance(value, nn.Module)}

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: value for name, value in self.all.items() if isinstance(value, Optimizer)}

    @property
    def device(self) -> torch.device:
        """The device of the first parameter, or else the one that this process uses."""
        for module in self.modules.values():
            for parameter in module.parameters():
                return parameter.device
        if torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return CPU

    @property
    def accumulating(self) -> bool:
        """Whether gradients are being accumulated: no optimizer has stepped in this batch."""
        return bool(self.optimizers) and not self.stepped

    def state_of(self, name: str) -> Any:
        if name in self.modules:
            return weights_of(self.modules[name])
        return self.all[name].state_dict()

    def with_parts(self) -> Iterator[tuple[str, Any]]:
        """Yields each object, and each scheduler inside a `SequentialLR` or `ChainedScheduler`, with a label."""
        for name, value in self.all.items():
            yield from _with_parts(repr(name), value)

    def schedulers_of(self, optimizer: Optimizer) -> list[Any]:
        """The objects that schedule this optimizer, and the schedulers inside them, each once."""
        by_id = {id(part): part for _, part in self.with_parts() if getattr(part, "optimizer", None) is optimizer}
        return [part for part in by_id.values() if not isinstance(part, Optimizer)]

    def differing(self) -> set[str]:
        """The models and optimizers whose parameters are not the same on all ranks. Every rank calls it."""
        names = set()
        for name in self._may_differ:
            sums = [_checksum(parameter) for parameter in self._unsynchronized_parameters(name)]
            hashes = self._ranks.gather(derive_seed(sums))
            if len(set(hashes)) > 1:
                names.add(name)
        return names

    def choose(self, names: Iterable[str] | None) -> "Objects":
        """The objects that a warm start loads, given `Loop`'s argument `warm_start`."""
        if names is None:
            names = self.modules
        elif isinstance(names, str):
            names = [names]
        chosen = copy.copy(self)
        chosen.all = {}
        for name in names:
            if name not in self.all:
                raise InputError(f"warm_start names {name!r}, which Loop was not given. {suggest(name, self.all)}")
            chosen.all[name] = self.all[name]
        return chosen

    def _unsynchronized_parameters(self, name: str) -> list[torch.Tensor]:
        """The parameters of a model or an optimizer that are neither sharded nor kept equal by DDP."""
        replicated = {key for module in self.modules.values() for key in replicated_parameters(module)}
        if name in self.modules:
            parameters: list[Any] = list(self.modules[name].parameters())
        else:
            parameters = parameters_of(self.optimizers[name])
        return [
            parameter
            for parameter in parameters
            if not (id(parameter) in replicated or is_sharded(parameter) or nn.parameter.is_lazy(parameter))
        ]


def _with_parts(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield label, value
    if hasattr(value, "optimizer"):
        for index, part in enumerate(getattr(value, "_schedulers", ())):
            yield from _with_parts(f"{label}, part {index}", part)


def _checksum(parameter: torch.Tensor) -> float | None:
    """The sum of the values. None for quantized and other special tensors, which may not have one."""
    is_plain = type(parameter) is nn.Parameter and is_dense(parameter)
    if not is_plain or parameter.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return None
    return float(parameter.detach().sum(dtype=torch.float32))


def _check(objects: Any) -> None:
    if not isinstance(objects, Mapping):
        raise InputError(f"Loop takes a dict such as {{'model': model}}, not a {type(objects).__name__}.")
    for name, value in objects.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII):
            raise InputError(f"{name!r} will name a file. Use letters, digits, _ and -.")
        if not has_state(value):
            raise InputError(
                f"{name!r} is a {type(value).__name__}. Loop saves objects with state_dict() and load_state_dict()."
            )
        parts = value.modules() if isinstance(value, nn.Module) else [value]
        for part in parts:
            kind = type(part).__name__
            if kind in ("FullyShardedDataParallel", "ZeroRedundancyOptimizer"):
                raise InputError(
                    f"{name!r} uses {kind}, which hides its shards. Use torch.distributed.fsdp.fully_shard."
                )
