"""Finding a checkpoint in storage, and downloading it verified against its commit."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..run.entries import Checkpoint, Commit, Manifest, size_of
from ..run.errors import DamagedCheckpointError, InputError, StorageError
from ..run.folder import Run
from ..run.journal import entry_key
from ..run.spec import Spec
from ..run.store import Access, Store
from .disk import empty_folder, require_space
from .ranges import read_file
from .transfer import OnBytes, for_each_file, ignore_progress

_INSIDE_A_RUN = re.compile(r"(?P<run>.+/gen-\d+)/(?P<path>attempts/\d+/checkpoints/[^/]+)")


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
        inside = _INSIDE_A_RUN.fullmatch(uri)
        if inside and (run := Run(inside["run"], access)).store.read(entry_key(1)) is not None:
            if (state := run.journal.read()).deleted:
                raise InputError(f"There is no checkpoint at {uri}: its run was deleted.")
            if kept := state.checkpoint_at(inside["path"]):
                return cls.of(run, kept)
            if inside["path"] in state.held:  # held, though its trial has since restarted from zero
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

    def check_names(self) -> None:
        for name in (*self.files, *self.folders):
            if name.startswith("/") or ".." in name.split("/"):
                raise DamagedCheckpointError(f"{self.uri} lists {name!r}, which is outside it.")

    def check_sizes(self, access: Access) -> None:
        """Find a missing or cut file by a listing, without reading any."""
        found = access.open(self.uri).files()
        for name, about in self.files.items():
            if name not in found:
                raise DamagedCheckpointError(f"{self.uri}/{name} is missing.")
            if found[name] != about["size"]:
                raise DamagedCheckpointError(f"{self.uri}/{name} has {found[name]:,} bytes, not {about['size']:,}.")

    def download(self, access: Access, target: Path | None, on_bytes: OnBytes = ignore_progress) -> None:
        """Fetch and verify in one pass. With no target, only verify. Raises `DamagedCheckpointError`."""
        self.check_names()
        for_each_file(partial(self.download_file, access.open(self.uri), target, on_bytes), self.files)
        for name in self.folders if target else ():
            Path(target or "", name).mkdir(parents=True, exist_ok=True)

    def download_to_empty_folder(self, access: Access, folder: Path, on_bytes: OnBytes = ignore_progress) -> None:
        with empty_folder(folder):
            require_space(folder, size_of(self.files), "Download it to a larger disk.")
            self.download(access, folder, on_bytes)

    def download_file(self, store: Store, target: Path | None, on_bytes: OnBytes, name: str) -> None:
        """`store` is rooted at this checkpoint."""
        expected, checksum = self.files[name], hashlib.sha256()
        try:
            if target:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
            with (
                open(target / name if target else os.devnull, "wb") as file,
                closing(read_file(store, name, expected["size"])) as parts,
            ):
                for data in parts:
                    file.write(data)
                    checksum.update(data)
                    on_bytes(len(data))
        except OSError as error:
            raise StorageError(f"A local file for {self.uri} failed: {error}") from error
        if checksum.hexdigest() != expected.get("sha256", checksum.hexdigest()):
            raise DamagedCheckpointError(f"{self.uri}/{name} was altered: its checksum differs.")


def check_warm_start(spec: Spec, access: Access) -> None:
    """Fail early if `resume_from_checkpoint` names no checkpoint."""
    if spec.resume_from_checkpoint:
        CheckpointRef.find(spec.resume_from_checkpoint, access)
