"""A file's checksums: one of the whole, and for a large file one of each block, so that a range can be verified."""

import hashlib
import io
from typing import IO

from ..run.values import Json
from .transfer import OnBytes

BLOCK = 256 << 10
DIGEST_SIZE = 8
LARGE_FILE = 8 << 20
"""A smaller file is one request anyway, and gets no block hashes."""


def block_digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_SIZE]


class FileHashes:
    def __init__(self, with_blocks: bool) -> None:
        self.size = 0
        self._whole = hashlib.sha256()
        self._block = hashlib.sha256()
        self._with_blocks = with_blocks
        self._digests = bytearray()

    def update(self, data: bytes) -> None:
        self._whole.update(data)
        rest = memoryview(data)
        room = BLOCK - self.size % BLOCK
        self.size += len(data)
        while self._with_blocks and rest:
            self._block.update(rest[:room])
            if len(rest) >= room:
                self._digests += self._block.digest()[:DIGEST_SIZE]
                self._block = hashlib.sha256()
            rest = rest[room:]
            room = BLOCK

    @property
    def block_digests(self) -> bytes:
        """The digests of all blocks, in a row. There are none unless it was made `with_blocks`."""
        digests = bytes(self._digests)
        if self._with_blocks and self.size % BLOCK:  # the last block is not full
            digests += self._block.digest()[:DIGEST_SIZE]
        return digests

    def manifest_entry(self) -> Json:
        entry: Json = {"size": self.size, "sha256": self._whole.hexdigest()}
        digests = self.block_digests
        if digests:
            entry["blocks"] = {"size": BLOCK, "sha256": hashlib.sha256(digests).hexdigest()}
        return entry


class HashingStream(io.RawIOBase):
    """Passes a stream through, hashing it. It cannot seek, so every byte passes once, in order."""

    def __init__(self, stream: IO[bytes], hashes: FileHashes, on_bytes: OnBytes) -> None:
        self._stream = stream
        self._hashes = hashes
        self._on_bytes = on_bytes

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read() if size < 0 else self._stream.read(size)
        self._hashes.update(data)
        self._on_bytes(len(data))
        return data

    def close(self) -> None:
        self._stream.close()
        super().close()
