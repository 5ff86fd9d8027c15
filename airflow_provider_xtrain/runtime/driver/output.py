"""Uploads a job's output to storage, where it outlives the cluster."""

import re
import sys
import threading
from io import BufferedIOBase

from ...run.errors import XTrainError
from ...run.history.chunks import Chunks
from ...run.logs import ignoring
from ...run.masking import masked_pieces

CHUNK_BYTES = 256 << 10
BACKLOG_BYTES = 32 << 20
_COLOURS = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")


class Output:
    def __init__(self, chunks: Chunks) -> None:
        self.chunks_written = 0
        self._chunks = chunks
        self._backlog = bytearray()
        self._dropped = 0
        self._unwritten = b""
        """A chunk whose write failed. It is written before any other."""
        self._backlog_lock = threading.Lock()
        self._flush_lock = threading.Lock()

    def say(self, message: str) -> None:
        self.write(f"[xtrain] {message}\n".encode(errors="replace"))

    def follow(self, stream: BufferedIOBase) -> None:
        for data in masked_pieces(stream):
            self.write(data)

    def write(self, data: bytes) -> None:
        with ignoring(OSError):  # a full disk must not stop the reading, or the training would block in `print`
            # Ray's own log endpoint answers 500 for one byte that is not UTF-8.
            sys.stdout.buffer.write(data.decode(errors="replace").encode())
            sys.stdout.buffer.flush()
        with self._backlog_lock:
            self._backlog += data
            if len(self._backlog) > BACKLOG_BYTES:  # the storage is down or slow; training must not wait for it
                self._dropped += BACKLOG_BYTES // 2
                del self._backlog[: BACKLOG_BYTES // 2]

    @property
    def is_behind(self) -> bool:
        return len(self._backlog) >= CHUNK_BYTES and not self._unwritten

    def flush(self, final: bool = False) -> None:
        """Write what has come so far: whole lines only, unless it is final."""
        with self._flush_lock:
            for _ in range(len(self._backlog) // (CHUNK_BYTES // 2) + 1):
                self._write_chunk()
                self._unwritten = _COLOURS.sub(b"", self._take(final))
                self._write_chunk()

    def finish(self) -> int:
        """Write the rest, without ever raising. Returns how many bytes could not be written."""
        with ignoring(XTrainError):
            self.flush(final=True)
        return len(self._unwritten) + len(self._backlog)

    def _write_chunk(self) -> None:
        if self._unwritten:
            self._chunks.append(self._unwritten)
            self._unwritten = b""
            self.chunks_written += 1

    def _take(self, final: bool) -> bytes:
        with self._backlog_lock:
            data = bytes(self._backlog[:CHUNK_BYTES])
            whole_lines = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if len(data) == CHUNK_BYTES:
                if whole_lines > CHUNK_BYTES // 2:
                    data = data[:whole_lines]
            elif not final:
                data = data[:whole_lines]
            del self._backlog[: len(data)]
            dropped = self._dropped
            self._dropped = 0
        if dropped:
            return f"[xtrain] {dropped:,} bytes of output came too fast to keep.\n".encode() + data
        return data
