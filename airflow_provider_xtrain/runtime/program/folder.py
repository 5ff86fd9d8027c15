"""The folder in which a Ray program runs, and the files that it writes there."""

import stat
from collections.abc import Sequence
from pathlib import Path

from ...checkpoint.artifacts import Contents, write_checksums
from ...checkpoint.writer import Files, upload
from ...run.store import Store
from ..script.folder.changes import FileStatus, scan
from ..script.folder.rules import FolderRules

Versions = dict[str, FileStatus]
"""The status of each file, by its path in the folder."""


def versions_in(folder: Path, exclude: Sequence[str]) -> Versions:
    """Links are left out, as they may lead out of the folder."""
    found = scan(FolderRules(folder, exclude=exclude))
    return {name: status for name, status in found.items() if stat.S_ISREG(status.mode)}


def written_since(before: Versions, folder: Path, exclude: Sequence[str]) -> list[str]:
    return [name for name, version in versions_in(folder, exclude).items() if before.get(name) != version]


def upload_with_checksums(store: Store, path: str, files: Files) -> None:
    write_checksums(store, path, Contents(upload(store, path, files)))
