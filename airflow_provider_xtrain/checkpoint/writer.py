"""Uploading a checkpoint's files, with the checksums that its commit will hold."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO

from ..run.entries import Manifest
from ..run.store import Access, Source, Store
from .transfer import for_each_file

Files = Mapping[str, tuple[Source, int]]
"""How to open each file, and its size, by its path inside the checkpoint."""

LazyFiles = Mapping[str, Callable[[], tuple[Source, int]]]
"""Files that are made only when their upload begins."""


def files_in(folder: str | Path) -> Files:
    sizes = Access().open(str(folder)).files()
    return {name: (partial(_open, Path(folder, name)), size) for name, size in sizes.items()}


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def upload(store: Store, path: str, files: Files) -> Manifest:
    sent = for_each_file(lambda name: store.upload(f"{path}/{name}", *files[name]), files)
    return {name: {"size": stream.size, "sha256": stream.sha256} for name, stream in zip(files, sent, strict=True)}


def make_files(files: LazyFiles) -> Files:
    return {name: make() for name, make in files.items()}
