"""A checkpoint that the user's code has already put in storage, and its copy into the run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from ...checkpoint.transfer import OnBytes, for_each_file
from ...checkpoint.writer import upload
from ...run.errors import FileChangedError
from ...run.journal.entries import Manifest
from ...run.store import Store

Listing = dict[str, tuple[int, float]]
"""Each file's size and modification time, by its path inside the folder."""


@dataclass(frozen=True)
class StoredFolder:
    filesystem: Any
    """A `pyarrow.fs.FileSystem`."""

    path: str

    def scan(self) -> tuple[Listing, list[str]]:
        """Its files, and its empty folders."""
        from pyarrow.fs import FileSelector, FileType

        found = self.filesystem.get_file_info(FileSelector(self.path, recursive=True))
        named = {PurePosixPath(one.path).relative_to(self.path): one for one in found}
        parents = {parent for name in named for parent in name.parents}
        files = {
            str(name): (one.size, one.mtime.timestamp() if one.mtime else 0.0)
            for name, one in named.items()
            if one.type == FileType.File
        }
        return files, [
            str(name) for name, one in named.items() if one.type == FileType.Directory and name not in parents
        ]

    def copy_to(self, store: Store, path: str, files: Listing, on_bytes: OnBytes) -> Manifest:
        """Returns the checksums of the files that passed through this process. The server copied the others."""

        def copy_on_server(name: str) -> bool:
            is_s3 = self.filesystem.type_name == "s3"
            copied = is_s3 and store.copy_from(f"s3://{self._path_of(name)}", f"{path}/{name}", *files[name])
            on_bytes(0)
            return bool(copied)

        rest = [name for name, copied in zip(files, for_each_file(copy_on_server, files), strict=True) if not copied]
        sources = {
            name: (partial(self.filesystem.open_input_file, self._path_of(name)), files[name][0]) for name in rest
        }
        try:
            return upload(store, path, sources, on_bytes)
        finally:
            self._require_unchanged(files)

    def _require_unchanged(self, before: Listing) -> None:
        now = self.scan()[0] if before else {}
        if changed := [name for name in before if now.get(name) != before[name]]:
            raise FileChangedError.of(self._path_of(changed[0]))

    def _path_of(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"
