"""Reading a committed file, or byte ranges of it, from storage, in parallel."""

import hashlib
import os
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path

from ..run.errors import DamagedCheckpointError, StorageError
from ..run.store import Store
from ..run.store.parts import PART, in_parallel
from ..run.values import Json
from .transfer import OnBytes

Range = tuple[int, int]
"""The first byte, and the one after the last."""


def read_range(store: Store, key: str, size: int, wanted: Range) -> bytes:
    """Read a range of a file. Raises `DamagedCheckpointError` unless the file exists and has this size."""
    found = store.read_range(key, *wanted)
    if found is None:
        raise DamagedCheckpointError(f"{store.uri}/{key} is missing.")
    data, stored_size = found
    if stored_size != size:
        raise DamagedCheckpointError(f"{store.uri}/{key} has {stored_size:,} bytes, not {size:,}.")
    return data


def read_file(store: Store, key: str, size: int) -> Generator[bytes, None, None]:
    """All the parts of a file, in order. Close the generator if you leave it early."""
    parts = ((start, min(start + PART, size)) for start in range(0, max(size, 1), PART))
    return in_parallel(lambda part: read_range(store, key, size, part), parts, min(size, PART))


def download_file(store: Store, key: str, expected: Json, target: Path | None, on_bytes: OnBytes) -> None:
    """Fetch a file, and verify its `size` and any `sha256` in the same pass. With no target, only verify."""
    checksum = hashlib.sha256()
    try:
        if target:
            target.parent.mkdir(parents=True, exist_ok=True)
        with open(target or os.devnull, "wb") as file, closing(read_file(store, key, expected["size"])) as parts:
            for data in parts:
                file.write(data)
                checksum.update(data)
                on_bytes(len(data))
    except OSError as error:
        raise StorageError(f"A local file for {store.uri} failed: {error}") from error
    if checksum.hexdigest() != expected.get("sha256", checksum.hexdigest()):
        raise DamagedCheckpointError(f"{store.uri}/{key} was altered: its checksum differs.")


def blocks_of(ranges: Iterable[Range], block: int) -> list[int]:
    """The numbers of the blocks that these ranges touch."""
    numbers: set[int] = set()
    for start, stop in ranges:
        if start < stop:
            last = (stop - 1) // block
            numbers.update(range(start // block, last + 1))
    return sorted(numbers)


def parts_of(blocks: Iterable[int], block: int, size: int) -> list[Range]:
    """Ascending blocks, with neighbours joined into ranges of at most one part."""
    parts: list[Range] = []
    for number in blocks:
        start = number * block
        stop = min(start + block, size)
        extends_the_last = parts and parts[-1][1] == start and start + block - parts[-1][0] <= PART
        if extends_the_last:
            start, _ = parts.pop()
        parts.append((start, stop))
    return parts
