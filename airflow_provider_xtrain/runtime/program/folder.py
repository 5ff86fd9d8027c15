"""The folder in which a Ray program runs, and the files that it writes there."""

import os
import stat
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ...checkpoint.artifacts import Contents, write_checksums
from ...checkpoint.writer import Files, upload
from ...run.logs import ignoring
from ...run.store import Store

Versions = dict[str, tuple[int, int]]
"""The size and modification time of each file, by its path in the folder."""


def versions_in(folder: Path, exclude: Sequence[str]) -> Versions:
    """Links are left out, as they may lead out of the folder."""
    versions = {}
    for parent, subfolders, names in os.walk(folder):
        prefix = PurePosixPath(Path(parent).relative_to(folder))
        subfolders[:] = [name for name in subfolders if not _is_excluded(prefix / name, exclude)]
        for name in names:
            with ignoring(FileNotFoundError):
                status = Path(parent, name).lstat()
                if stat.S_ISREG(status.st_mode) and not _is_excluded(prefix / name, exclude):
                    versions[str(prefix / name)] = status.st_size, status.st_mtime_ns
    return versions


def written_since(before: Versions, folder: Path, exclude: Sequence[str]) -> list[str]:
    return [name for name, version in versions_in(folder, exclude).items() if before.get(name) != version]


def upload_with_checksums(store: Store, path: str, files: Files) -> None:
    write_checksums(store, path, Contents(upload(store, path, files)))


def _is_excluded(path: PurePosixPath, exclude: Sequence[str]) -> bool:
    return path.name == "__pycache__" or any(fnmatchcase(str(path), pattern) for pattern in exclude)
