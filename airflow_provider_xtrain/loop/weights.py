"""A model's weights out of a `Loop` checkpoint, whole, without fetching the optimizer's state."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.disk import empty_folder, require_space
from ..checkpoint.local_copy import LocalCopy
from ..checkpoint.reader import CheckpointReader, FolderReader
from ..checkpoint.ref import CheckpointRef
from ..run.arguments.checks import checkpoint_uri
from ..run.errors import InputError
from ..run.journal.folder import block_hashes_path
from ..run.store import Access
from .files import load_untrusted
from .shards import ShardReader
from .trees import map_tensors, tensors_of

FILE_SIZE = 10**9
"""An export has one file's tensors in memory at a time."""


def load_weights(checkpoint: Any, name: str = "model") -> dict[str, Any]:
    """The whole state dict of one of a `Loop`'s objects, on the CPU, however it was sharded.

    :param checkpoint: A folder, a URI, a task's or a sensor's result, or a Ray `Checkpoint`.
    """
    with _open(checkpoint) as reader:
        state, shards = _read(reader, name)
        return map_tensors(lambda where, saved: shards.restore(where, saved, None).clone(), state)  # type: ignore[no-any-return]


def export_weights(
    checkpoint: Any,
    folder: str | os.PathLike[str],
    name: str = "model",
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> Path:
    """Write the weights as safetensors, to a new or empty folder. With `config`, `from_pretrained` loads that folder.

    :param config: The model's `config.json`, a folder that holds it, or its content.
    """
    try:
        from safetensors.torch import save_file
    except ImportError:
        raise InputError("An export needs the package safetensors. Install it with pip.") from None
    target = Path(folder).expanduser()
    config_text = None
    if config is not None:
        config_text = _config_text(config)
    with empty_folder(target), _open(checkpoint) as reader:
        state, shards = _read(reader, name)
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        if not tensors:
            raise InputError(f"{name!r} is not a model: its state dict has no tensors. Name the model's object.")
        others = sorted(state.keys() - tensors.keys())
        if others:
            warnings.warn(f"safetensors holds only tensors, so the export leaves out {others}.", stacklevel=2)
        total = sum(tensor.nbytes for tensor in tensors.values())
        require_space(target, total, "Export to a larger disk.")
        files = _files_for(tensors)
        for file, keys in files.items():
            # Each is copied, as safetensors refuses tied weights that share their memory.
            whole = ((key, shards.restore((key,), tensors[key], None)) for key in keys)
            copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in whole}
            save_file(copies, target / file, metadata={"format": "pt"})
            del copies
        if len(files) > 1:
            weight_map = {key: file for file, keys in files.items() for key in keys}
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        if config_text:
            (target / "config.json").write_text(config_text)
    return target


@contextmanager
def _open(checkpoint: Any) -> Iterator[CheckpointReader]:
    reader = getattr(checkpoint, "reader", checkpoint)
    if isinstance(reader, CheckpointReader):
        yield reader
        return
    if hasattr(checkpoint, "filesystem"):  # Ray's Checkpoint
        scheme = checkpoint.filesystem.type_name
        prefix = "" if scheme == "local" else f"{scheme}://"
        checkpoint = prefix + checkpoint.path
    if isinstance(checkpoint, (str, os.PathLike)) and "://" not in str(checkpoint):
        checkpoint = Path(checkpoint).expanduser().absolute()
    uri = checkpoint_uri(checkpoint, "checkpoint")
    ref = CheckpointRef.find(uri, Access())
    if "://" not in uri and not block_hashes_path(uri):  # it is outside any run, so there is nothing to verify
        yield FolderReader(Path(uri))
        return
    with tempfile.TemporaryDirectory(prefix="xtrain-weights-") as scratch:
        yield LocalCopy(ref, Access(), Path(scratch, "files"), Path(scratch, "verified"))


def _read(reader: CheckpointReader, name: str) -> tuple[Any, ShardReader]:
    state = load_untrusted(reader, name, "Name one of Loop's objects.")
    shards = ShardReader(reader, name)
    shards.fetch((where, saved, None) for where, saved in tensors_of(state).items())
    return state, shards


def _files_for(tensors: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
    """Divide the tensors' keys among files, which are named as Transformers names them."""
    groups: list[list[str]] = []
    room = 0
    for key, tensor in tensors.items():
        if not groups or tensor.nbytes > room:
            groups.append([])
            room = FILE_SIZE
        groups[-1].append(key)
        room -= tensor.nbytes
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": keys for number, keys in enumerate(groups, 1)}


def _config_text(config: str | os.PathLike[str] | Mapping[str, Any]) -> str:
    try:
        if not isinstance(config, Mapping):
            path = Path(config).expanduser()
            if path.is_dir():
                path /= "config.json"
            config = json.loads(path.read_bytes())
        if not isinstance(config, Mapping):
            raise ValueError("it is not a JSON object")
        return json.dumps(dict(config), indent=2)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the config: {error}. Give the model's config.json, or its folder.") from None
