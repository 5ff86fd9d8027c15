"""Reading the `torch.save` files of a checkpoint: whole, or for a `.part-` file only some tensors' bytes."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.ranges import Range
from ..checkpoint.reader import CheckpointReader

Shards = dict[str, tuple[list[int], torch.Tensor]]
"""Maps a tensor's name to the offset of its shard in each dimension, and the shard's values."""

_HEADER = 256
"""More than the zip header and the padding that come before a tensor's bytes."""


def load(path: Path, trusted: bool) -> Any:
    """Load a file. A run's own checkpoints are `trusted` to hold any object. One from elsewhere may not run code."""
    return torch.load(path, map_location="cpu", mmap=True, weights_only=not trusted)


def object_names(reader: CheckpointReader) -> list[str]:
    return [name.removesuffix(".pt") for name in reader.sizes if re.fullmatch(r"[\w-]+\.pt", name)]


class PartFile:
    """One rank's shards of an object. Until their ranges are fetched, they have the right shapes but wrong values."""

    def __init__(self, reader: CheckpointReader, name: str) -> None:
        self.name = name
        self._path = reader.folder / name
        with zipfile.ZipFile(_FetchingFile(reader, name)) as archive:
            records = sorted(archive.infolist(), key=lambda record: record.header_offset)
        ends = [record.header_offset for record in records[1:]] + [reader.sizes[name]]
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

    def ranges_of(self, view: torch.Tensor) -> list[Range] | None:
        """The bytes that a view of one of `shards` needs, or None if it needs the whole file. Ask before `reload`."""
        if self._record_starts is None:
            return None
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


class _FetchingFile(io.RawIOBase):
    """A checkpoint's file that fetches each range just before it is read."""

    def __init__(self, reader: CheckpointReader, name: str) -> None:
        self._reader = reader
        self._name = name
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._reader.sizes[self._name]}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, target: Any) -> int:
        self._reader.fetch({self._name: [(self._position, self._position + len(target))]})
        with (self._reader.folder / self._name).open("rb") as file:
            file.seek(self._position)
            count = file.readinto(target)
        self._position += count
        return count
