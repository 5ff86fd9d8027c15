"""Collects the checksums of the artifacts that ranks upload, and stores them beside the files.

No call waits for another rank, as ranks also upload their artifacts after a failure.
"""

from dataclasses import dataclass, field

from ...checkpoint.artifacts import CHECKSUMS_FILE, Contents, write_checksums
from .messages import RankInfo
from .run_writer import RunWriter


@dataclass
class _Folder:
    group_id: str
    claimed: set[str] = field(default_factory=lambda: {CHECKSUMS_FILE})
    contents: Contents = field(default_factory=Contents)
    is_written: bool = False


class Artifacts:
    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._folders: dict[str, _Folder] = {}

    async def claim(self, caller: RankInfo, path: str, names: list[str]) -> list[str]:
        """Returns the names that this rank uploads. If several ranks have a file of one name, the first gets it."""
        folder = self._folder(caller, path)
        free = [name for name in names if name not in folder.claimed]
        folder.claimed.update(free)
        await self._write(path, folder)  # this replaces the checksums of earlier workers, before their files change
        return free

    async def record(self, caller: RankInfo, path: str, stored: Contents) -> None:
        folder = self._folder(caller, path)
        folder.contents.files.update(stored.files)
        folder.contents.folders.extend(stored.folders)
        folder.contents.links.update(stored.links)
        folder.is_written = False
        await self._write(path, folder)

    def _folder(self, caller: RankInfo, path: str) -> _Folder:
        if path not in self._folders or self._folders[path].group_id != caller.group_id:
            self._folders[path] = _Folder(caller.group_id)
        return self._folders[path]

    async def _write(self, path: str, folder: _Folder) -> None:
        """One write serves all the calls that came while the write before it was running."""

        def write() -> None:
            if not folder.is_written:
                folder.is_written = True
                contents = folder.contents  # it is copied, as calls add to it on another thread
                copy = Contents(contents.files.copy(), contents.folders.copy(), contents.links.copy())
                write_checksums(self._writer.run.store, path, copy)

        await self._writer.in_order(write)
