"""Finding a checkpoint in storage, and downloading it verified against its commit."""

from __future__ import annotations

import io
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..run.entries import Checkpoint, Commit, Manifest
from ..run.errors import DamagedCheckpointError, InputError
from ..run.folder import Run
from ..run.spec import Spec
from ..run.store import Access, Store
from .transfer import for_each_file

_INSIDE_A_RUN = re.compile(r"(?P<run>.+/gen-\d+)/(?P<path>attempts/\d+/checkpoints/[^/]+)")

OnBytes = Callable[[int], None]
"""Called from the transfer's threads, with the size of each block."""


@dataclass(frozen=True)
class CheckpointRef:
    """A checkpoint in storage, and the files that it should hold."""

    uri: str
    files: Manifest
    folders: Sequence[str] = ()

    @classmethod
    def of(cls, run: Run, checkpoint: Checkpoint) -> CheckpointRef:
        return cls(run.uri_of(checkpoint.path), checkpoint.files, checkpoint.folders)

    @classmethod
    def find(cls, uri: str, access: Access) -> CheckpointRef:
        """For a run's checkpoint, the files that its commit lists. For any other folder, the files that it has."""
        if (inside := _INSIDE_A_RUN.fullmatch(uri)) and (run := Run(inside["run"], access)).exists():
            if kept := next((one for one in run.journal.read().kept() if one.path == inside["path"]), None):
                return cls.of(run, kept)
            if inside["path"] in run.journal.state.pins:  # pinned, though its trial has since restarted from zero
                commits = (entry.checkpoint for entry in run.journal.entries() if isinstance(entry, Commit))
                return cls.of(run, next(one for one in commits if one.path == inside["path"]))
            raise InputError(
                f"{uri} is not a checkpoint that its run keeps: it was dropped by `keep_checkpoints`, found damaged, "
                "or never committed. Take the one in the run's result, or one from XTrainCheckpointSensor."
            )
        sizes = access.open(uri).files()
        if not sizes:
            raise InputError(f"There is no checkpoint at {uri}: it must be a folder with files in it.")
        if any(name.endswith(entry) for name in sizes for entry in ("journal/000001.json", "manager_snapshot.json")):
            raise InputError(f"{uri} holds a whole run. Name the folder of one of its checkpoints.")
        return cls(uri, {name: {"size": size} for name, size in sizes.items()})

    def download(self, access: Access, target: Path | None, on_bytes: OnBytes | None = None) -> None:
        """Fetch and verify in one pass. With no target, only verify. Raises `DamagedCheckpointError`."""
        if outside := [
            name for name in (*self.files, *self.folders) if name.startswith("/") or ".." in name.split("/")
        ]:
            raise DamagedCheckpointError(f"{self.uri} lists {outside[0]!r}, which is outside it.")
        for_each_file(partial(self._fetch, access.open(self.uri), target, on_bytes), self.files)
        for name in self.folders if target else ():
            Path(target or "", name).mkdir(parents=True, exist_ok=True)

    def download_to_empty_folder(self, access: Access, folder: Path, on_bytes: OnBytes | None = None) -> None:
        """Overwrite nothing. After a failure the folder is as it was: empty or absent."""
        try:
            if (existed := folder.exists()) and (not folder.is_dir() or any(folder.iterdir())):
                raise InputError(
                    f"{folder} is not an empty folder. Download to a new one, so that no file is overwritten."
                )
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot use the folder {folder}: {error.strerror}.") from None
        try:
            self.download(access, folder, on_bytes)
        except BaseException:
            for path in list(folder.iterdir()) if existed else [folder]:
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
            raise

    def _fetch(self, store: Store, target: Path | None, on_bytes: OnBytes | None, name: str) -> None:
        def sink() -> IO[bytes]:
            if target is not None:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
            return _CountingFile(os.devnull if target is None else target / name, on_bytes)

        expected, found = self.files[name], store.download(name, sink)
        if found is None:
            raise DamagedCheckpointError(f"{self.uri}/{name} is missing.")
        if found.size != expected["size"]:
            raise DamagedCheckpointError(f"{self.uri}/{name} has {found.size:,} bytes, not {expected['size']:,}.")
        if found.sha256 != expected.get("sha256", found.sha256):
            raise DamagedCheckpointError(f"{self.uri}/{name} was altered: its checksum differs.")


class _CountingFile(io.BufferedWriter):
    def __init__(self, path: str | Path, on_bytes: OnBytes | None) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._on_bytes = on_bytes

    def write(self, data: Any) -> int:
        if self._on_bytes:
            self._on_bytes(len(data))
        return super().write(data)


def check_warm_start(spec: Spec, access: Access) -> None:
    """Fail early if `resume_from_checkpoint` names no checkpoint."""
    if spec.resume_from_checkpoint:
        CheckpointRef.find(spec.resume_from_checkpoint, access)
