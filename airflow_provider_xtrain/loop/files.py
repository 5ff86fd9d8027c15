"""Reading the `torch.save` files of a checkpoint: whole, or for a `.part-` file only some tensors' bytes."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.ranges import Range
from ..checkpoint.reader import CheckpointReader

Shards = dict[str, tuple[list[int], torch.Tensor]]
"""By the tensor's name: where this shard begins in each dimension, and its values."""

_HEADER = 256
"""More than the zip header and the padding that come before a tensor's bytes."""


def load(path: Path, trusted: bool) -> Any:
    """A run's own checkpoints may hold any object. One from elsewhere may not run code."""
    return torch.load(path, map_location="cpu", mmap=True, weights_only=not trusted)


class PartFile:
    """Opening it fetches only its index. Until their ranges are fetched, its tensors have shapes but wrong values."""

    def __init__(self, reader: CheckpointReader, name: str) -> None:
        self.name = name
        self._path = reader.folder / name
        with zipfile.ZipFile(_FetchingFile(reader, name)) as archive:
            records = sorted(archive.infolist(), key=lambda record: record.header_offset)
        ends = [*(record.header_offset for record in records[1:]), reader.sizes[name]]
        spans = {record: (record.header_offset, end) for record, end in zip(records, ends, strict=True)}
        data = [record for record in records if record.filename.split("/")[1] == "data"]
        reader.fetch({name: [spans[record] for record in spans.keys() - data]})
        self.shards: Shards = {}
        self.reload()
        # The file is mapped as one piece, so its storages lie in memory in the order of their records.
        storages = sorted({_address(values) for _, values in self.shards.values() if values.untyped_storage().nbytes()})
        starts = [record.header_offset for record in data if record.file_size]
        self._record_starts = dict(zip(storages, starts, strict=True)) if len(storages) == len(starts) else None

    def ranges_of(self, view: torch.Tensor) -> list[Range] | None:
        """For a view of one of `shards`, before `reload`. None if only the whole file will do."""
        if self._record_starts is None:
            return None
        start, item = self._record_starts[_address(view)], view.element_size()
        extent = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        first = start + int(view.storage_offset()) * item
        return [(start, start + _HEADER), (first, first + extent * item + _HEADER)]

    def reload(self) -> None:
        """After a fetch, as torch finds a tensor's bytes through the header before them."""
        self.shards = load(self._path, trusted=False)


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


class _FetchingFile(io.RawIOBase):
    def __init__(self, reader: CheckpointReader, name: str) -> None:
        self._reader, self._name, self._position = reader, name, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._reader.sizes[self._name])[whence] + offset, 0)
        return self._position

    def readinto(self, target: Any) -> int:
        self._reader.fetch({self._name: [(self._position, self._position + len(target))]})
        with (self._reader.folder / self._name).open("rb") as file:
            file.seek(self._position)
            self._position += (count := file.readinto(target))
        return count
