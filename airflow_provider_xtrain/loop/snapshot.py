"""`torch.save` at the cost of one copy in memory.

The training waits only while the tensors are copied, into buffers that the next snapshot uses again, and the rest is
pickled. Later, torch lays the file out with gaps where the tensors' bytes belong, and whoever reads the file is handed
the layout and the buffers in turn.
"""

from __future__ import annotations

import io
import os
import pickle
from collections import defaultdict, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import IO, Any

import torch

from ..run.store import Source
from .trees import is_dense


class Snapshot:
    """One file's content. It stays as it is until the next `take`."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._rest = io.BytesIO()

    def take(self, state: Any) -> Snapshot:
        """Copy the state's tensors, and pickle the rest with a reference to a buffer in place of each."""
        spare: dict[object, list[_Buffer]] = defaultdict(list)
        for buffer in reversed(self._buffers):
            spare[buffer.form].append(buffer)
        indices: dict[object, int] = {}
        pairs: list[tuple[torch.Tensor, _Buffer]] = []  # holds each source, so its address is not reused

        class Pickler(pickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if type(value) is not torch.Tensor or not is_dense(value):
                    return NotImplemented
                identity = _identity(value)
                if identity not in indices:
                    indices[identity] = len(pairs)
                    fitting = spare[_form(value)] or [_Buffer(value)]
                    pairs.append((value, fitting.pop()))
                return _Buffer, (indices[identity],)  # `_unpickled` reads this as "the buffer with this index"

        self._rest = io.BytesIO()
        Pickler(self._rest).dump(state)
        self._buffers = [buffer for _, buffer in pairs]
        _copy(pairs)
        return self

    def file(self) -> tuple[Source, int]:
        """The state from `take`, as `torch.save` would have written it. Any thread may call this."""
        state = self._unpickled()
        buffers = {_identity(buffer.tensor): buffer for buffer in self._buffers}
        in_file: dict[_Buffer | None, None] = {}  # in the order of their gaps; None is a tensor that has no buffer

        class Pickler(pickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if type(value) is not torch.Tensor:
                    return NotImplemented
                if value.is_meta:  # as torch would, without its warning that there is no data to skip
                    arguments = value.dtype, tuple(value.shape), value.stride(), False
                    return torch._utils._rebuild_meta_tensor_no_storage, arguments
                buffer = buffers.get(_identity(value)) if is_dense(value) else None
                in_file[buffer] = None
                if buffer is None:
                    return NotImplemented
                return buffer.reduced

        layout = _Layout()
        pickling: Any = SimpleNamespace(__name__="pickle", Pickler=Pickler)
        with torch.serialization.skip_data():
            torch.save(state, layout, pickle_module=pickling)  # type: ignore[arg-type]
        blocks = layout.filled([buffer.bytes for buffer in in_file if buffer and buffer.bytes.nbytes])
        if None in in_file or blocks is None:
            # Sparse and quantized tensors and some subclasses hand torch their storage directly.
            whole = io.BytesIO()
            torch.save(state, whole)
            blocks = [whole.getbuffer()]
        return file_of(blocks)

    def _unpickled(self) -> Any:
        """A copy of the state, whose tensors are the buffers."""
        buffers = self._buffers

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                if found is _Buffer:
                    return lambda index: buffers[index].tensor
                return found

        return Unpickler(io.BytesIO(self._rest.getvalue())).load()


def file_of(blocks: list[memoryview]) -> tuple[Source, int]:
    def source() -> IO[bytes]:
        return io.BufferedReader(_Blocks(blocks))

    return source, sum(block.nbytes for block in blocks)


class _Buffer:
    """Host memory for the copy of one tensor."""

    def __init__(self, like: torch.Tensor) -> None:
        self.form = _form(like)
        with torch.inference_mode(False):
            self.tensor = torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)
            as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.tensor.untyped_storage())
            self.bytes = as_bytes.numpy().data
        self.reduced = self.tensor.__reduce_ex__(2)


def _identity(tensor: torch.Tensor) -> object:
    """A key that is equal for tied weights, so that they are stored once."""
    return tensor.data_ptr(), tensor.is_conj(), tensor.is_neg(), _form(tensor)


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


@torch.no_grad()
def _copy(pairs: list[tuple[torch.Tensor, _Buffer]]) -> None:
    devices = {tensor.device for tensor, _ in pairs if tensor.is_cuda}
    for device in devices:
        torch.cuda.synchronize(device)  # another stream may still be writing
    for tensor, buffer in pairs:
        buffer.tensor.copy_(tensor, non_blocking=tensor.is_cuda)
    for device in devices:
        torch.cuda.synchronize(device)


class _Layout:
    """What torch writes, and the sizes of the gaps that it leaves."""

    def __init__(self) -> None:
        self._parts: list[bytearray | int] = []

    def write(self, data: bytes) -> int:
        if self._parts and isinstance(self._parts[-1], bytearray):
            self._parts[-1] += data
        else:
            self._parts.append(bytearray(data))
        return len(data)

    def seek(self, distance: int, whence: int) -> None:
        assert whence == os.SEEK_CUR
        if distance:
            self._parts.append(distance)

    def flush(self) -> None:
        """There is nothing to flush, but `torch.save` calls this."""

    def filled(self, contents: list[memoryview]) -> list[memoryview] | None:
        """The file's blocks, with the contents in its gaps. None if they do not fit."""
        gaps = [part for part in self._parts if isinstance(part, int)]
        if gaps != [content.nbytes for content in contents]:
            return None
        rest = iter(contents)
        return [next(rest) if isinstance(part, int) else memoryview(part) for part in self._parts]


class _Blocks(io.RawIOBase):
    """Reads blocks of memory as one file, without joining them first."""

    def __init__(self, blocks: Iterable[memoryview]) -> None:
        self._blocks = deque(block for block in blocks if block.nbytes)

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._blocks:
            return 0
        block = self._blocks.popleft()
        count = min(len(target), len(block))
        target[:count] = block[:count]
        if count < len(block):
            self._blocks.appendleft(block[count:])
        return count
