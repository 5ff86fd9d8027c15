"""The checkpoints that a node keeps on its disk for one trial, so that a restart need not download them.

Each rank holds the folders that it needs: the newest committed checkpoint, the one that is being saved, and the one
that its function may still be reading. A folder is removed when the last rank on the node releases it.
"""

import hashlib
import io
import os
import shutil
from functools import partial
from pathlib import Path
from typing import IO, Any

from ...checkpoint.local_copy import LocalCopy
from ...checkpoint.ref import CheckpointRef
from ...checkpoint.writer import Files, files_in, total_size
from ...run.errors import XTrainError
from ...run.logs import ignoring
from ...run.store import Source
from ..common.process import ACCESS
from ..common.scratch import HeldFolder, Scratch, remove_if_free
from ..coordinator.messages import RankInfo

RESERVE = 0.05
"""The share of the disk that kept files never take."""


class NodeCache:
    def __init__(self, job_scratch: Path, rank_info: RankInfo) -> None:
        self._group_id = rank_info.group_id
        self._trial = Scratch(rank_info.trial or "training", job_scratch / "checkpoints")
        self._held: dict[str, HeldFolder] = {}
        self.in_use: set[str] = set()
        """The checkpoints whose whole folder was handed to the user's function."""

    def folder_for(self, uri: str) -> Path:
        if uri not in self._held:
            self._held[uri] = HeldFolder(self._trial.path / hashlib.sha256(uri.encode()).hexdigest()[:16])
        (folder := self._held[uri].path / "files").mkdir(exist_ok=True)
        return folder

    def copy_of(self, ref: CheckpointRef) -> LocalCopy:
        """Each start of the workers has marks of its own, so what the node kept is verified again."""
        folder = self.folder_for(ref.uri)
        return LocalCopy(ref, ACCESS, folder, folder.with_name(f"verified-{self._group_id}"))

    def remove_leftovers(self) -> None:
        """Those of the workers before a restart. Call `folder_for` first, for the one that is still needed."""
        for folder in self._trial.path.iterdir():
            remove_if_free(folder)

    def committed(self, uri: str) -> None:
        """Remove older checkpoints. This one stays only if the disk then has room for saving and staging the next."""
        for older in [one for one in list(self._held) if one != uri and one not in self.in_use]:
            self._held.pop(older).close()
        with ignoring(OSError, XTrainError):  # another rank may be removing it
            if uri not in self._held or _has_room(folder := self.folder_for(uri), 2 * total_size(files_in(folder))):
                return
        self._held.pop(uri).close()

    def keeping(self, uri: str, files: Files) -> Files:
        """The same files. Reading one also writes it to the cache, for as long as the disk has room."""
        with ignoring(OSError):
            if files and _has_room(folder := self.folder_for(uri), 3 * total_size(files)):
                return {
                    name: (partial(_Tee.open, source, folder / name), size) for name, (source, size) in files.items()
                }
        return files

    def close(self, keep: bool) -> None:
        for held in (*self._held.values(), self._trial):
            held.release() if keep else held.close()
        self._held.clear()


def _has_room(folder: Path, size: int) -> bool:
    """A container's limit on its disk cannot be seen from inside, so there is a switch."""
    disk = shutil.disk_usage(folder)
    return os.environ.get("XTRAIN_NODE_CACHE") != "0" and disk.free - size >= RESERVE * disk.total


class _Tee(io.RawIOBase):
    """Passes a stream through, and copies it to a file. If that fails, the file is removed and the stream goes on."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream, self._path = stream, path
        self._file: IO[bytes] | None = None
        with ignoring(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)

    @classmethod
    def open(cls, source: Source, path: Path) -> Any:
        return cls(source(), path)

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        if self._file:
            with ignoring(OSError):
                if _has_room(self._path, len(data)) and self._file.write(data) == len(data):
                    return data
            self._close_file()
            self._path.unlink(missing_ok=True)
        return data

    def close(self) -> None:
        self._close_file()
        self._stream.close()
        super().close()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        with ignoring(OSError):
            if file:
                file.close()
