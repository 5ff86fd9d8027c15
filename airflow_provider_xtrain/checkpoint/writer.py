"""Uploading a checkpoint's files, and computing the checksums for the journal entry that commits it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..run.errors import FileChangedError
from ..run.journal.entries import Manifest
from ..run.journal.folder import block_hashes_path
from ..run.logs import ignoring
from ..run.store import Access, Source, Store
from ..run.store.folder import walk
from ..run.values import Json
from .hashes import LARGE_FILE, FileHashes, HashingStream
from .ranges import read_file
from .transfer import OnBytes, for_each_file, ignore_progress

Files = Mapping[str, tuple[Source, int]]
"""How to open each file, and its size, by its path inside the checkpoint."""

LazyFiles = Mapping[str, Callable[[], tuple[Source, int]]]
"""Like `Files`, but a file's content and size are produced only when its upload begins."""


def files_in(folder: str | Path) -> Files:
    sizes = Access().open(str(folder)).files()
    return {name: (partial(_open, Path(folder, name)), size) for name, size in sizes.items()}


def files_named(folder: Path, names: Iterable[str]) -> Files:
    return {name: (partial(_open, folder / name), (folder / name).stat().st_size) for name in names}


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def total_size(files: Files) -> int:
    return sum(size for _, size in files.values())


def upload(store: Store, path: str, files: Files, on_bytes: OnBytes = ignore_progress) -> Manifest:
    def send(name: str) -> Json:
        source, size = files[name]
        hashes = _new_hashes(path, size)

        def hashed_source() -> Any:
            nonlocal hashes
            hashes = _new_hashes(path, size)  # an upload may start over
            return HashingStream(source(), hashes, on_bytes)

        store.upload(f"{path}/{name}", hashed_source, size)
        return _record(store, path, name, hashes)

    return dict(zip(files, for_each_file(send, files), strict=True))


def hash_in_storage(store: Store, path: str, sizes: Mapping[str, int], on_bytes: OnBytes) -> Manifest:
    """The manifest of files that were copied to `path` within the storage. Each is read once, and touches no disk."""

    def read(name: str) -> Json:
        hashes = _new_hashes(path, sizes[name])
        with closing(read_file(store, f"{path}/{name}", sizes[name])) as parts:
            for data in parts:
                hashes.update(data)
                on_bytes(len(data))
        return _record(store, path, name, hashes)

    return dict(zip(sizes, for_each_file(read, sizes), strict=True))


def _new_hashes(path: str, size: int) -> FileHashes:
    """A large file in a run's checkpoint also gets a hash for each block, so that a range can be verified alone."""
    return FileHashes(with_blocks=size >= LARGE_FILE and block_hashes_path(path) is not None)


def _record(store: Store, path: str, name: str, hashes: FileHashes) -> Json:
    """Store the file's block hashes, and return its entry for the manifest."""
    digests = hashes.block_digests
    if digests:
        store.write(f"{block_hashes_path(path)}/{name}", digests)
    return hashes.manifest_entry()


def empty_folders(folder: Path) -> list[str]:
    """A folder that holds only broken links counts as empty, as those are not stored."""
    empty = []
    for parent, folders, names in walk(folder):
        if parent != folder and not folders and not any((parent / name).is_file() for name in names):
            empty.append(parent.relative_to(folder).as_posix())
    return sorted(empty)


@contextmanager
def unchanged(folder: Path, names: Collection[str]) -> Iterator[None]:
    """Raise if any of these files was written to, replaced or deleted during the block."""

    def signature(name: str) -> object:
        with ignoring(FileNotFoundError):
            about = (folder / name).stat()
            return about.st_size, about.st_mtime_ns, about.st_ino
        return None

    before = {name: signature(name) for name in names}
    try:
        yield
    finally:
        changed = [name for name in names if before[name] is None or signature(name) != before[name]]
        if changed:
            raise FileChangedError.of(folder / changed[0])
