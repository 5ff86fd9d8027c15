"""Uploading a checkpoint's files, with the checksums that its commit will hold."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from ..run.entries import Manifest
from ..run.errors import FileChangedError
from ..run.store import Access, Source, Store
from ..run.store.folder import walk
from .transfer import for_each_file

Files = Mapping[str, tuple[Source, int]]
"""How to open each file, and its size, by its path inside the checkpoint."""

LazyFiles = Mapping[str, Callable[[], tuple[Source, int]]]
"""Files that are made only when their upload begins."""


def files_in(folder: str | Path) -> Files:
    sizes = Access().open(str(folder)).files()
    return {name: (partial(_open, Path(folder, name)), size) for name, size in sizes.items()}


def files_named(folder: Path, names: Iterable[str]) -> Files:
    return {name: (partial(_open, folder / name), (folder / name).stat().st_size) for name in names}


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def upload(store: Store, path: str, files: Files) -> Manifest:
    sent = for_each_file(lambda name: store.upload(f"{path}/{name}", *files[name]), files)
    return {name: {"size": stream.size, "sha256": stream.sha256} for name, stream in zip(files, sent, strict=True)}


def make_files(files: LazyFiles) -> Files:
    return {name: make() for name, make in files.items()}


def empty_folders(folder: Path) -> list[str]:
    """A folder that holds only broken links counts as empty, as those are not stored."""
    found = (
        parent
        for parent, folders, names in walk(folder)
        if not folders and not any((parent / one).is_file() for one in names)
    )
    return sorted(one.relative_to(folder).as_posix() for one in found if one != folder)


@contextmanager
def unchanged(folder: Path, names: Collection[str]) -> Iterator[None]:
    """Raise if any of these files was written to, replaced or deleted during the block."""

    def signature(name: str) -> object:
        with suppress(FileNotFoundError):
            about = (folder / name).stat()
            return about.st_size, about.st_mtime_ns, about.st_ino
        return None

    before = {name: signature(name) for name in names}
    try:
        yield
    finally:
        if changed := [name for name in names if before[name] is None or signature(name) != before[name]]:
            raise FileChangedError(
                f"{folder / changed[0]} changed while the checkpoint was being read, so it was not committed. Call "
                "report() only after every write has ended: wait for an asynchronous save, and keep logs elsewhere."
            )
