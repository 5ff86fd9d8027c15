"""The `folder` in which a plain process keeps its two newest checkpoints. A rename commits each."""

import os
import re
import shutil
from pathlib import Path

from ..checkpoint.reader import FolderReader
from ..checkpoint.writer import LazyFiles, upload
from ..run.errors import InputError
from ..run.store import Access
from .ranks import Ranks


class CheckpointFolder:
    def __init__(self, folder: str | os.PathLike[str], ranks: Ranks) -> None:
        if "://" in os.fspath(folder):
            raise InputError(f"folder must be a local path, not {folder}. The operator's `storage` takes URIs.")
        self._folder = Path(folder).expanduser().absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._ranks = ranks

    def newest(self) -> FolderReader | None:
        checkpoints = self._checkpoints()
        return FolderReader(checkpoints[-1]) if checkpoints else None

    def save(self, files: LazyFiles) -> None:
        """Every rank calls this with its own files."""
        draft = self._folder / ".checkpoint-draft"
        if self._ranks.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
        self._ranks.barrier()
        upload(Access().open(str(self._folder)), draft.name, {name: make() for name, make in files.items()})
        self._ranks.barrier()
        if self._ranks.rank == 0:
            earlier = self._checkpoints()
            number = max(map(_number, earlier), default=0) + 1
            draft.rename(self._folder / f"checkpoint-{number:06d}")
            for path in earlier[:-1]:
                shutil.rmtree(path)
        self._ranks.barrier()

    def _checkpoints(self) -> list[Path]:
        named = (path for path in self._folder.iterdir() if re.fullmatch(r"checkpoint-\d{6,}", path.name))
        return sorted(named, key=_number)


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
