"""A reader for `torch.distributed.checkpoint`, with which each rank fetches only its share of a checkpoint."""

from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.futures import Future

from .checkpoint.ranges import Range
from .run.errors import InputError
from .runtime.worker.session import current_session

__all__ = ["StorageReader"]


class StorageReader(FileSystemReader):
    """Reads what `ray.train.get_checkpoint()` returns: `dcp.load(state, storage_reader=StorageReader())`.

    :param subfolder: Where in the reported folder `dcp.save` wrote, if not at its top.
    """

    def __init__(self, subfolder: str = "") -> None:
        session = current_session()
        if session is None:
            raise InputError("StorageReader works under an operator. Elsewhere, pass dcp.load a checkpoint_id.")
        reader = session.latest_reader()
        if reader is None:
            raise InputError("There is no checkpoint to load yet. Load only `if ray.train.get_checkpoint():`.")
        self._reader = reader
        self._subfolder = PurePosixPath(subfolder)
        metadata_files = [path for path in map(PurePosixPath, reader.sizes) if path.name.endswith(".metadata")]
        if not metadata_files:
            raise InputError(f"The checkpoint has no {self._subfolder / '.metadata'}. It was not written by dcp.save.")
        self._metadata_files = [str(path) for path in metadata_files if path.parent == self._subfolder]
        if not self._metadata_files:
            others = sorted({str(path.parent) for path in metadata_files})
            raise InputError(
                f"The checkpoint has no {self._subfolder / '.metadata'}. Pass one of these as `subfolder`: {others}."
            )
        super().__init__(reader.folder / self._subfolder)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self._reader.fetch_whole(self._metadata_files)
        return super().read_metadata(*args, **kwargs)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        wanted: dict[str, list[Range]] = defaultdict(list)
        for item in plan.items:
            stored = self.storage_data[item.storage_index]
            file = str(self._subfolder / stored.relative_path)
            wanted[file].append((stored.offset, stored.offset + stored.length))
        absent = sorted(wanted.keys() - self._reader.sizes.keys())
        if absent:
            raise InputError(f"The checkpoint lacks {absent[0]}. Every rank must report the folder that it saved to.")
        self._reader.fetch(wanted)
        self._reader.loaded()  # tells the coordinator that this rank has loaded the checkpoint
        return super().read_data(plan, planner)
