"""Reading a checkpoint through a local folder, in which only what was asked for has to be present."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..run.store import Access
from .ranges import Range

Wanted = Mapping[str, Sequence[Range] | None]
"""Byte ranges, by file name. None stands for the whole file."""


class CheckpointReader(ABC):
    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        self.folder = folder
        self.sizes = sizes
        """The sizes of all the checkpoint's files, by name."""

    @abstractmethod
    def fetch(self, wanted: Wanted) -> None:
        """Make these bytes readable in `folder`. Other bytes there may be holes. Raises `DamagedCheckpointError`."""

    def file(self, name: str) -> Path:
        """The path of one file, whole."""
        self.fetch({name: None})
        return self.folder / name

    def whole_folder(self) -> Path:
        self.fetch(dict.fromkeys(self.sizes))
        return self.folder

    def loaded(self) -> None:  # noqa: B027
        """Call this when this rank has read all that it needs."""


class FolderReader(CheckpointReader):
    """A local folder, as it is."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, Access().open(str(folder)).files())

    def fetch(self, wanted: Wanted) -> None:
        pass
