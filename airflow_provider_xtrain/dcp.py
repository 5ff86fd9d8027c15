"""For training code that uses `torch.distributed.checkpoint`: a reader with which each rank fetches only its share."""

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
        if (session := current_session()) is None:
            raise InputError("StorageReader works under an operator. Elsewhere, pass dcp.load a checkpoint_id.")
        if (reader := session.latest_reader()) is None:
            raise InputError("There is no checkpoint to load yet. Load only `if ray.train.get_checkpoint():`.")
        self._reader, self._subfolder = reader, PurePosixPath(subfolder)
        indexes = [path for path in map(PurePosixPath, reader.sizes) if path.name.endswith(".metadata")]
        if not (own := [str(path) for path in indexes if path.parent == self._subfolder]):
            others = sorted({str(path.parent) for path in indexes})
            raise InputError(
                f"The checkpoint has no {self._subfolder / '.metadata'}. "
                + (f"Pass one of these as `subfolder`: {others}." if others else "It was not written by dcp.save.")
            )
        self._indexes = own
        super().__init__(reader.folder / self._subfolder)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self._reader.fetch(dict.fromkeys(self._indexes))
        return super().read_metadata(*args, **kwargs)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        wanted: dict[str, list[Range]] = defaultdict(list)
        for place in (self.storage_data[item.storage_index] for item in plan.items):
            wanted[str(self._subfolder / place.relative_path)].append((place.offset, place.offset + place.length))
        if absent := sorted(wanted.keys() - self._reader.sizes.keys()):
            raise InputError(f"The checkpoint lacks {absent[0]}. Every rank must report the folder that it saved to.")
        self._reader.fetch(wanted)
        self._reader.loaded()
        return super().read_data(plan, planner)
