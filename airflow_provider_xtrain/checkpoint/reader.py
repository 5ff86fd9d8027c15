"""Finding a checkpoint in storage, and downloading it verified against its commit."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from ..run.entries import Commit, Manifest
from ..run.errors import DamagedCheckpointError, InputError
from ..run.folder import Run
from ..run.spec import Spec
from ..run.store import Access, Store
from .transfer import for_each_file

_INSIDE_A_RUN = re.compile(r"(?P<run>.+/gen-\d+)/(?P<path>attempts/\d+/checkpoints/[^/]+)")


@dataclass(frozen=True)
class CheckpointRef:
    """A checkpoint in storage, and the files that it should hold."""

    uri: str
    files: Manifest

    @classmethod
    def find(cls, uri: str, access: Access) -> CheckpointRef:
        """A run's checkpoint as its journal lists it, or any other folder as it is."""
        if (inside := _INSIDE_A_RUN.fullmatch(uri)) and (run := Run(inside["run"], access)).exists():
            for checkpoint in run.journal.read().kept():
                if checkpoint.path == inside["path"]:
                    return cls(uri, checkpoint.files)
            if inside["path"] in run.journal.state.pins:  # of a trial that has since started from zero
                commits = (entry.checkpoint for entry in run.journal.entries() if isinstance(entry, Commit))
                return cls(uri, next(one.files for one in commits if one.path == inside["path"]))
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

    def download(self, access: Access, target: Path | None) -> None:
        """Fetch and verify in one pass. With no target, only verify. Raises `DamagedCheckpointError`."""
        for_each_file(partial(self._fetch, access.open(self.uri), target), self.files)

    def _fetch(self, store: Store, target: Path | None, name: str) -> None:
        def sink() -> IO[bytes]:
            if target is None:
                return open(os.devnull, "wb")
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            return (target / name).open("wb")

        if name.startswith("/") or ".." in name.split("/"):
            raise DamagedCheckpointError(f"{self.uri} lists {name!r}, which is outside it.")
        expected, found = self.files[name], store.download(name, sink)
        if found is None:
            raise DamagedCheckpointError(f"{self.uri}/{name} is missing.")
        if found.size != expected["size"]:
            raise DamagedCheckpointError(f"{self.uri}/{name} has {found.size:,} bytes, not {expected['size']:,}.")
        if found.sha256 != expected.get("sha256", found.sha256):
            raise DamagedCheckpointError(f"{self.uri}/{name} was altered: its checksum differs.")


def check_warm_start(spec: Spec, access: Access) -> None:
    """Fail early if `resume_from_checkpoint` names no checkpoint."""
    if spec.resume_from_checkpoint:
        CheckpointRef.find(spec.resume_from_checkpoint, access)
