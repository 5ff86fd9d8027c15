"""A checkpoint that the user's code has already put in storage, and its copy into the run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ...checkpoint.transfer import OnBytes, for_each_file
from ...checkpoint.writer import upload
from ...run.errors import FileChangedError
from ...run.journal.entries import Manifest
from ...run.store import Source, Store
from ..coordinator.rank_files import FileNames


class Version(NamedTuple):
    size: int
    modified: float


Listing = dict[str, Version]
"""Each file's version, by its path inside the folder."""


@dataclass(frozen=True)
class StoredFolder:
    filesystem: Any
    """A `pyarrow.fs.FileSystem`."""

    path: str

    def scan(self) -> tuple[Listing, list[str]]:
        """Returns its files, and its empty folders."""
        from pyarrow.fs import FileSelector, FileType

        found = self.filesystem.get_file_info(FileSelector(self.path, recursive=True))
        named = {PurePosixPath(info.path).relative_to(self.path): info for info in found}
        parents = {parent for name in named for parent in name.parents}
        files = {}
        empty_folders = []
        for name, info in named.items():
            if info.type == FileType.File:
                modified = info.mtime.timestamp() if info.mtime else 0.0
                files[str(name)] = Version(info.size, modified)
            elif info.type == FileType.Directory and name not in parents:
                empty_folders.append(str(name))
        return files, empty_folders

    def copy_to(self, store: Store, path: str, names: FileNames, listing: Listing, on_bytes: OnBytes) -> Manifest:
        """Returns the checksums of the files that passed through this process. The server copied the others."""
        to_upload: dict[str, tuple[Source, int]] = {}

        def copy_on_server(stored_name: str) -> None:
            source = self._path_of(names[stored_name])
            size, modified = listing[names[stored_name]]
            is_s3 = self.filesystem.type_name == "s3"
            is_copied = is_s3 and store.copy_from(f"s3://{source}", f"{path}/{stored_name}", size, modified)
            if not is_copied:
                to_upload[stored_name] = partial(self.filesystem.open_input_file, source), size
            on_bytes(0)

        for_each_file(copy_on_server, names)
        try:
            return upload(store, path, dict(sorted(to_upload.items())), on_bytes)
        finally:
            self._require_unchanged(names.values(), listing)

    def _require_unchanged(self, names: Iterable[str], before: Listing) -> None:
        now, _ = self.scan()
        for name in names:
            if now.get(name) != before[name]:
                raise FileChangedError.of(self._path_of(name))

    def _path_of(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"
