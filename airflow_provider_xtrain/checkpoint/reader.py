"""Reading a checkpoint through a local folder, in which only what was asked for has to be present."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..run.store import Access
from .ranges import Range

Wanted = Mapping[str, Sequence[Range]]
"""Byte ranges, by file name."""


class CheckpointReader(ABC):
    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        self.folder = folder
        self.sizes = sizes
        """The sizes of all the checkpoint's files, by name."""

    @abstractmethod
    def fetch(self, wanted: Wanted) -> None:
        """Make these bytes readable in `folder`. Other bytes there may be holes. Raises `DamagedCheckpointError`."""

    def fetch_whole(self, names: Iterable[str]) -> None:
        self.fetch({name: [(0, self.sizes[name])] for name in names})

    def file(self, name: str) -> Path:
        """The path of one file, whole."""
        self.fetch_whole([name])
        return self.folder / name

    def whole_folder(self) -> Path:
        self.fetch_whole(self.sizes)
        return self.folder

    def loaded(self) -> None:  # noqa: B027
        """Call this when this rank has read all that it needs."""


class FolderReader(CheckpointReader):
    """A local folder, as it is."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, Access().open(str(folder)).files())

    def fetch(self, wanted: Wanted) -> None:
        pass
