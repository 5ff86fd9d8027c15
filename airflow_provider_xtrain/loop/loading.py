"""Loads the user's objects from a checkpoint. `contents.py` describes its files."""

from typing import Any

import torch

from ..checkpoint.reader import CheckpointReader
from ..run.errors import InputError
from . import modules
from .contents import GRADIENTS, WHOLE
from .files import file_of_object, load, load_untrusted
from .objects import Objects
from .optimizers import free_state, keeping_saved_types, parameter_index, parameters_of, replaceable_optimizers
from .ranks import Ranks
from .shards import ShardReader, is_sharded
from .trees import TreePath, map_tensors, tensors_of


class ObjectLoader:
    def __init__(self, reader: CheckpointReader, objects: Objects, ranks: Ranks) -> None:
        self._reader = reader
        self._objects = objects
        self._ranks = ranks
        self._replaceable = {name: replaceable_optimizers(owner) for name, owner in objects.all.items()}
        self._retyped: set[int] = set()
        """The ids of the parameters that had another type in the weights that were last loaded."""

    def resume(self, saved_workers: int) -> dict[str, Any]:
        """Load all objects, and return the content of this rank's own file. A new rank takes an old one's file."""
        reader = self._reader
        objects = self._objects
        advice = "To add an object, start a new run, with this one as its resume_from_checkpoint."
        files = {name: file_of_object(reader, name, advice) for name in objects.all}
        rank_file = f"rank.{self._ranks.rank % saved_workers}.pt"
        reader.fetch_whole([rank_file, *files.values()])
        rank_state: dict[str, Any] = load(reader.folder / rank_file, trusted=True)
        own = rank_state.pop("objects")
        self._retyped.clear()
        for name in self._models_first():
            state = load(reader.folder / files[name], trusted=True)
            if name + WHOLE in own:
                state = own[name + WHOLE]
            elif name in objects.modules:
                state.update(own.get(name, {}))
            elif name not in objects.optimizers:
                state = own.get(name, state)
            if name in objects.modules and not modules.retyped_parameters(objects.modules[name], state):
                modules.set_buffer_types(objects.modules[name], state)
            self._load(name, state, "Undo the change to it, or start a new run.")
        for name in objects.optimizers:
            if name + GRADIENTS in own:
                self._load_gradients(name, own[name + GRADIENTS])
            else:
                objects.stepped.add(name)
        return rank_state

    def start_warm(self) -> None:
        """Load the objects from a checkpoint that is not this run's."""
        advice = (
            "Name the objects to load from resume_from_checkpoint with Loop(..., warm_start=[...]). With "
            "warm_start=[], load what you need from ray.train.get_checkpoint() yourself, when "
            "os.environ['XTRAIN_START'] is 'warm'."
        )
        for name in self._models_first():
            self._load(name, load_untrusted(self._reader, name, advice), advice)

    def _models_first(self) -> list[str]:
        """The order of loading. An optimizer's load must know which parameters have another type now."""
        return sorted(self._objects.all, key=lambda name: name not in self._objects.modules)

    def _shard_reader(self, name: str) -> ShardReader:
        return ShardReader(self._reader, name, place=(self._ranks.rank + 0.5) / self._ranks.size)

    def _load_gradients(self, name: str, saved_gradients: list[torch.Tensor | None]) -> None:
        pairs = zip(saved_gradients, parameters_of(self._objects.optimizers[name]), strict=False)
        gradients = [
            ((index,), saved, parameter) for index, (saved, parameter) in enumerate(pairs) if saved is not None
        ]
        shards = self._shard_reader(name + GRADIENTS)
        shards.fetch(gradients)
        for where, saved, parameter in gradients:
            parameter.grad = None  # frees the gradient of an earlier load
            parameter.grad = shards.restore(where, saved, parameter).to(parameter.device, copy=True)

    def _load(self, name: str, state: Any, advice: str) -> None:
        """Give an object its state. If that does not fit, the error ends with `advice`."""
        owner = self._objects.all[name]
        is_module = name in self._objects.modules
        shards = self._shard_reader(name)
        free_state(owner, self._replaceable[name])
        live = tensors_of(self._objects.state_of(name))
        parameters = parameters_of(owner) if name in self._objects.optimizers else []

        def sharded_like(where: TreePath) -> Any:
            """The live tensor whose sharding a saved one gets. An optimizer's state follows its parameter."""
            index = parameter_index(where)
            if parameters and index is not None:
                return parameters[index]
            return live.get(where)

        def restore(where: TreePath, saved: torch.Tensor) -> torch.Tensor:
            tensor = shards.restore(where, saved, sharded_like(where))
            if is_module:
                return _reusing_shard(tensor, live.get(where))
            # Unlike modules, other objects keep the tensors they are given, so those may not stay mapped to the file.
            return tensor.to(live.get(where, tensor).device, copy=True)

        try:
            shards.fetch((where, saved, sharded_like(where)) for where, saved in tensors_of(state).items())
            state = map_tensors(restore, state)
            if is_module:
                self._retyped |= modules.retyped_parameters(owner, state)
                modules.set_weights(owner, state)
            else:
                with keeping_saved_types(self._retyped):
                    owner.load_state_dict(state)
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
            if isinstance(error, (InputError, torch.OutOfMemoryError)) or "CUDA" in str(error):
                raise
            raise InputError(
                f"The checkpoint's {name!r} does not fit this {type(owner).__name__}. {advice}\n{error}"
            ) from error


def _reusing_shard(restored: torch.Tensor, live: Any) -> torch.Tensor:
    """Copy a restored shard into the live one, so that the device does not hold the model twice."""
    if not is_sharded(live) or (live.shape, live.dtype) != (restored.shape, restored.dtype):
        return restored
    with torch.no_grad():
        live.copy_(restored)
    return live  # type: ignore[no-any-return]
