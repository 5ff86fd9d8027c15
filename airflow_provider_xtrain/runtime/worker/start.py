"""The checkpoint that a rank starts from. Its bytes are fetched and verified when the user's code asks for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...checkpoint.reader import CheckpointReader, Wanted
from ...checkpoint.transfer import OnBytes
from ...run.errors import DamagedCheckpointError
from ..coordinator.messages import RankInfo, StartingPoint
from ..coordinator.rank_files import stored_names
from ..coordinator.resume import Resume
from .context import AttemptContext
from .meter import metered
from .node_cache import NodeCache
from .stopwatch import Stopwatch


class StartReader(CheckpointReader):
    def __init__(
        self, context: AttemptContext, rank_info: RankInfo, start: StartingPoint, cache: NodeCache, stopwatch: Stopwatch
    ) -> None:
        self._copy = cache.copy_of(start.ref)
        self._stored_names = stored_names(self._copy.sizes, rank_info.rank)
        folder = self._copy.folder
        if len(self._stored_names) < len(self._copy.sizes):  # ranks have versions of their own
            folder = folder.with_name(f"rank-{rank_info.group_id}-{rank_info.rank}")
        super().__init__(folder, {name: self._copy.sizes[stored] for name, stored in self._stored_names.items()})
        self.ref = start.ref
        self.checkpoint = start.checkpoint
        """The journal's record of it. A warm start has none."""
        self.damage: DamagedCheckpointError | None = None
        """The error is kept, so that the workers are restarted even if the user's code catches it."""
        self._context = context
        self._rank_info = rank_info
        self._cache = cache
        self._label = "Loading"
        if start.checkpoint:
            self._label = f"Loading the checkpoint of step {start.checkpoint.step}"
        self._stopwatch = stopwatch
        self._is_loaded = False

    def fetch(self, wanted: Wanted) -> None:
        stored = {self._stored_names[name]: ranges for name, ranges in wanted.items()}
        with self.reading(self._copy.size_of(stored)) as on_bytes:
            self._cache.folder_for(self.ref.uri)  # holds it again, if a newer checkpoint has replaced it
            self._copy.fetch(stored, on_bytes)
        if self.folder != self._copy.folder:
            self._link_into_own_folder(wanted)

    def _link_into_own_folder(self, wanted: Wanted) -> None:
        for name in self.ref.folders:
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        for name in wanted:
            target = self.folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                target.hardlink_to(self._copy.folder / self._stored_names[name])

    @contextmanager
    def reading(self, size: int = 0) -> Iterator[OnBytes]:
        """Wraps a read of `size` bytes. If the read finds damage, the workers fall back to an older checkpoint."""
        if self.damage:
            raise self.damage
        try:
            with (
                self._stopwatch.measure("loading"),
                metered(self._context, self._rank_info, self._label, size, saves=False) as on_bytes,
            ):
                yield on_bytes
        except DamagedCheckpointError as error:
            self.damage = self._context.coordinator.call(Resume.record_damage, self._rank_info, str(error))
            raise self.damage from None

    def whole_folder(self) -> Path:
        if self.ref.uri not in self._cache.in_use:
            super().whole_folder()
            self._cache.in_use.add(self.ref.uri)
            self.loaded()
        return self.folder

    def loaded(self) -> None:
        if not self._is_loaded:
            self._is_loaded = True
            self._context.coordinator.call(Resume.record_load, self._rank_info)
