"""Reading the `torch.save` files of a checkpoint: whole, or for a `.part-` file only some tensors' bytes."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.ranges import Range
from ..checkpoint.reader import CheckpointReader
from ..run.errors import InputError, suggest

Shards = dict[str, tuple[list[int], torch.Tensor]]
"""Maps a tensor's name to the offset of its shard in each dimension, and the shard's values."""

_HEADER = 256
"""More than the zip header and the padding that come before a tensor's bytes."""


def load(path: Path, trusted: bool) -> Any:
    """Load a file. A run's own checkpoints are `trusted` to hold any object. One from elsewhere may not run code."""
    return torch.load(path, map_location="cpu", mmap=True, weights_only=not trusted)


def file_of_object(reader: CheckpointReader, name: str, advice: str) -> str:
    """The name of an object's file. If the checkpoint lacks it, the error ends with `advice`."""
    if f"{name}.pt" in reader.sizes:
        return f"{name}.pt"
    held = sorted({file.partition("/")[0] for file in reader.sizes})
    problem = f"The checkpoint has no {name}.pt. It holds: {', '.join(held[:20])}."
    others = [file.removesuffix(".pt") for file in reader.sizes if re.fullmatch(r"[\w-]+\.pt", file)]
    if others:
        problem += " " + suggest(name, others)
    raise InputError(f"{problem} {advice}")


def load_untrusted(reader: CheckpointReader, name: str, advice: str) -> Any:
    """An object's state from a checkpoint that is not this run's. An error ends with `advice`."""
    path = reader.file(file_of_object(reader, name, advice))
    try:
        return load(path, trusted=False)
    except Exception as error:
        raise InputError(
            f"The checkpoint's {path.name} is not a state_dict that torch.load reads with weights_only=True. {advice}"
        ) from error


class PartFile:
    """One rank's shards of an object. Until their ranges are fetched, they have the right shapes but wrong values."""

    def __init__(self, reader: CheckpointReader, name: str) -> None:
        self.name = name
        self._path = reader.folder / name
        self._size = reader.sizes[name]
        with _FetchingFile(reader, name) as file, zipfile.ZipFile(file) as archive:
            records = sorted(archive.infolist(), key=lambda record: record.header_offset)
        ends = [record.header_offset for record in records[1:]] + [self._size]
        index_ranges = []
        data_starts = []
        for record, end in zip(records, ends, strict=True):
            if record.filename.split("/")[1] != "data":
                index_ranges.append((record.header_offset, end))
            elif record.file_size:
                data_starts.append(record.header_offset)
        reader.fetch({name: index_ranges})
        self.shards: Shards = load(self._path, trusted=False)

        # The file is mapped as one piece, so its storages lie in memory in the order of their records.
        addresses = {_address(values) for _, values in self.shards.values() if values.untyped_storage().nbytes()}
        self._record_starts: dict[int, int] | None = None
        if len(addresses) == len(data_starts):
            self._record_starts = dict(zip(sorted(addresses), data_starts, strict=True))

    def ranges_of(self, view: torch.Tensor) -> list[Range]:
        """The bytes that a view of one of `shards` needs. Ask before `reload`."""
        if self._record_starts is None:
            return [(0, self._size)]
        record_start = self._record_starts[_address(view)]
        elements = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        start = record_start + int(view.storage_offset()) * view.element_size()
        stop = start + elements * view.element_size() + _HEADER
        return [(record_start, record_start + _HEADER), (start, stop)]

    def reload(self) -> None:
        """Call this after a fetch, because torch finds a tensor's bytes through the header before them."""
        self.shards = load(self._path, trusted=False)


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


class _FetchingFile(io.FileIO):
    """A checkpoint's file that fetches each range just before it is read."""

    def __init__(self, reader: CheckpointReader, name: str) -> None:
        self._reader = reader
        self._name = name
        self._size = reader.sizes[name]
        reader.fetch({name: [(max(self._size - 1, 0), self._size)]})  # the local file then has its full size
        super().__init__(reader.folder / name)

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else self.tell() + size
        self._reader.fetch({self._name: [(self.tell(), stop)]})
        return super().read(size)
