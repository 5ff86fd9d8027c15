"""`Loop`: counts epochs and steps, decides when to save, and resumes where the checkpoint was taken."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from enum import Enum, auto
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..checkpoint.writer import LazyFiles
from ..run.errors import InputError
from ..runtime.common.process import say
from ..runtime.worker.session import current_session
from .backends import CheckpointBackend, FolderBackend, RunBackend
from .data import Cursor, MapDataSource, to_device
from .modules import fix_ddp_buckets
from .objects import Objects
from .position import FILE, TrainingPosition
from .randomness import derive_seed
from .ranks import Ranks
from .shards import is_sharded
from .snapshot import Snapshot, file_of
from .trees import TreePath, map_leaves


class _Phase(Enum):
    """Where the user's code is. An epoch goes through these in order, and may end from any of the last three."""

    BETWEEN_EPOCHS = auto()
    EPOCH_BEGUN = auto()
    BATCHES_REQUESTED = auto()
    IN_BATCHES = auto()


class Loop:
    """Counts epochs and steps, saves the objects and the position in the data, and resumes exactly.

    Every rank makes one, after the model has been moved and wrapped. If there is a checkpoint, it is loaded here.

    :param objects: What to save, by name: anything with `state_dict` and `load_state_dict`.
    :param every_steps: Save after this many batches. With neither this nor `every_seconds`, save after each epoch.
    :param every_seconds: Save when this long has passed since the last save.
    :param warm_start: The objects to load from `resume_from_checkpoint`. By default, every `nn.Module`.
    :param folder: Where to save and resume in a plain Python process. Under an operator it is not used.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_seconds: float | timedelta | None = None,
        warm_start: Iterable[str] | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(every_seconds, timedelta):
            every_seconds = every_seconds.total_seconds()
        if every_steps is not None and not (_is(every_steps, Integral) and every_steps > 0):
            raise InputError(f"every_steps must be a whole number above 0, or None, not {every_steps!r}.")
        if every_seconds is not None and not (_is(every_seconds, Real) and every_seconds > 0):
            raise InputError(f"every_seconds must be a number above 0, or None, not {every_seconds!r}.")
        self._every_steps, self._every_seconds = every_steps, every_seconds
        session = current_session()
        self._ranks = ranks = Ranks(session)
        self._objects = Objects(objects, ranks.rank, ranks.size)
        warm_names = self._objects.choose(warm_start)
        self._snapshots: dict[str, Snapshot] = {}
        self._source: MapDataSource | None = None
        self._phase = _Phase.BETWEEN_EPOCHS
        self._epochs_was_called = False
        self._save_requests_served = 0
        self._position = TrainingPosition(ranks.from_rank_zero(derive_seed(torch.initial_seed())), ranks.size)
        self._resuming: Path | None = None
        """The checkpoint's folder, until the user's code is back at the point where it was saved."""

        if session:
            self._backend: CheckpointBackend = RunBackend(session, self.finish)
        else:
            self._backend = CheckpointBackend() if folder is None else FolderBackend(folder, ranks)
        for module in self._objects.modules.values():
            fix_ddp_buckets(module)
        if (start := self._backend.start) and self._backend.is_warm:
            self._objects.start_warm(start, warm_names)
        elif start:
            self._position, self._resuming = TrainingPosition.read(start), start
            rates = self._objects.learning_rates()
            self._objects.resume(start, self._position.workers)
            if ranks.rank == 0 and (saved := self._objects.learning_rates()) != rates:
                say(
                    f"WARNING: the learning rates go on as saved, {saved}, and not as the code set them, {rates}. "
                    "To change one in mid-run, set it inside loop.batches()."
                )
        self._saved_step, self._saved_at = self._position.step, time.monotonic()

    @property
    def step(self) -> int:
        """The number of the current batch, from 1, over all epochs and restarts."""
        return self._position.step

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, without the epochs that have been trained. The last one ends with a checkpoint."""
        if not (_is(count, Integral) and count >= 0):
            raise InputError(f"loop.epochs() takes the number of epochs, not {count!r}.")
        if self._in_epoch:
            raise InputError("loop.epochs() was left in the middle of an epoch, and cannot be started again.")
        return self._epochs(count)

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """This rank's share of the epoch, on the model's device, without the batches that have been trained."""
        if not self._in_epoch:
            raise InputError("Call loop.batches() inside `for epoch in loop.epochs(count)`.")
        if self._phase is not _Phase.EPOCH_BEGUN:
            raise InputError(
                "Call loop.batches() once in an epoch, for training. Iterate a validation loader directly."
            )
        if self._source is None or self._source.loader is not loader:
            self._source = MapDataSource(loader, self._ranks.rank, self._ranks.size)
        self._phase = _Phase.BATCHES_REQUESTED
        self._end_resume(reload=True)  # the top of the epoch ran a second time, and may have stepped a schedule
        return self._batches(self._source)

    def log(self, /, **metrics: Any) -> None:
        """Add rank 0's values to this step's row of the history. It waits for nothing, not even the GPU."""
        values = map_leaves(_copied, metrics)
        if self._ranks.rank or self._resuming:
            return
        self._position.metrics.update(values)
        step = self._position.step + (self._phase in (_Phase.EPOCH_BEGUN, _Phase.BATCHES_REQUESTED))
        if self._in_epoch:
            self._backend.log(step, {**values, "step": step, "epoch": self._position.epoch})
        else:  # it may be the run's last row, which is its result
            self._backend.log(step, self._row(max(self._position.epoch - 1, 0)))

    def finish(self) -> None:
        """End the training early with a checkpoint, after which a resume trains nothing. Every rank calls it.

        It does nothing once the epochs have run out. Under an operator, the function's return calls it.
        """
        if self._in_epoch:
            self._position.ended_early = True
            self._end_epoch(last=True)

    def _epochs(self, count: int) -> Iterator[int]:
        position = self._position
        if position.ended_early or (position.epoch <= count and not position.cursor.taken):
            self._end_resume(reload=self._epochs_was_called)  # code between two calls of epochs() ran a second time
        self._epochs_was_called = True
        while position.epoch < count and not position.ended_early:
            self._phase = _Phase.EPOCH_BEGUN
            self._ranks.announce(self._is_time)
            yield position.epoch
            if self._in_epoch:
                self._end_epoch(last=position.epoch + 1 == count)

    def _batches(self, source: MapDataSource) -> Iterator[Any]:
        position, device = self._position, self._objects.device
        # A save comes after the next batch is read, so none falls between an epoch's last batch and its validation.
        for cursor, batch in source.batches(position.seed, position.epoch, position.cursor):
            if not self._in_epoch:
                return
            if self._phase is _Phase.IN_BATCHES:
                if self._is_due() and not self._objects.accumulating:
                    self._save(position.epoch)
                self._ranks.announce(self._is_time)
            position.step, position.cursor, self._phase = position.step + 1, cursor, _Phase.IN_BATCHES
            self._objects.stepped.clear()
            yield to_device(batch, device)

    def _end_epoch(self, last: bool) -> None:
        position = self._position
        self._end_resume(reload=False)
        if self._phase is not _Phase.IN_BATCHES:  # an epoch without batches from us counts as one step
            position.step += 1
        if self._phase is _Phase.EPOCH_BEGUN:  # its last gradients may be unapplied, so they are saved
            self._objects.stepped.clear()
        position.epoch, position.cursor, self._phase = position.epoch + 1, Cursor(), _Phase.BETWEEN_EPOCHS
        each_epoch = self._backend.compares_checkpoints or not (self._every_steps or self._every_seconds)
        if self._is_due() or last or each_epoch:
            self._save(position.epoch - 1)
        else:
            self._backend.report(self._row(position.epoch - 1))
        if last:
            self._backend.wait()

    @property
    def _in_epoch(self) -> bool:
        return self._phase is not _Phase.BETWEEN_EPOCHS

    def _end_resume(self, reload: bool) -> None:
        """The user's code is back where the checkpoint was saved. `reload` undoes what it did on the way there."""
        if self._resuming:
            if reload:
                self._objects.resume(self._resuming, self._position.workers)
            self._objects.restore_rng_state(
                self._resuming, derive_seed(self._position.seed, self._position.step, self._ranks.rank)
            )
            self._position.workers, self._resuming = self._ranks.size, None

    def _is_due(self) -> bool:
        """Whether to save now. Every rank gets the same answer."""
        every = self._every_steps
        return self._ranks.decision(self._is_time) or bool(
            every and self._position.step // every > self._saved_step // every
        )

    def _is_time(self) -> bool:
        """Whether the clock or the coordinator asks for a save. Only rank 0's answer counts."""
        if self._backend.save_requests() > self._save_requests_served:
            return True
        every = self._every_seconds
        return bool(every and time.monotonic() - self._saved_at >= every and not self._backend.is_busy())

    def _row(self, epoch: int) -> dict[str, Any]:
        return {**self._position.metrics, "step": self._position.step, "epoch": epoch}

    def _save(self, epoch: int) -> None:
        self._save_requests_served = self._backend.save_requests()
        self._backend.save(self._row(epoch), self._snapshot)
        self._saved_step, self._saved_at = self._position.step, time.monotonic()

    def _snapshot(self) -> LazyFiles:
        contents = self._objects.contents()
        self._snapshots = {name: self._snapshots.get(name) or Snapshot() for name in contents}
        files: dict[str, Any] = {name: self._snapshots[name].take(content).file for name, content in contents.items()}
        if self._ranks.rank == 0:
            files[FILE] = partial(file_of, [memoryview(self._position.encode())])
        return files


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _copied(where: TreePath, value: Any) -> Any:
    """Values are read later, on another thread, and by then the training may have changed them in place."""
    if isinstance(value, torch.Tensor):
        if is_sharded(value):
            raise InputError(f"The metric {where[0]!r} is a DTensor. Log its .full_tensor(), on every rank.")
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value
