from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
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
from .modules import settle_buckets
from .objects import Objects
from .position import FILE, TrainingPosition
from .randomness import derive
from .ranks import Ranks
from .shards import is_sharded
from .snapshot import Snapshot, file_of
from .trees import Where, map_leaves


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
        self._feed: MapDataSource | None = None
        self._in_epoch = self._batches_begun = self._stepped_in_epoch = self._skipped_a_phase = False
        self._saves_granted = 0
        self._at = TrainingPosition(ranks.agree(derive(torch.initial_seed())), ranks.size)
        self._resuming: Path | None = None
        """The checkpoint, until the code is back where it was saved. What runs until then has run before."""

        if session:
            self._keeper: CheckpointBackend = RunBackend(session, self.finish)
        else:
            self._keeper = CheckpointBackend() if folder is None else FolderBackend(folder, ranks)
        for module in self._objects.modules.values():
            settle_buckets(module)
        if (start := self._keeper.start) and self._keeper.is_warm:
            self._objects.start_warm(start, warm_names)
        elif start:
            self._at, self._resuming = TrainingPosition.read(start), start
            rates = self._objects.learning_rates()
            self._objects.resume(start, self._at.workers)
            if ranks.rank == 0 and (saved := self._objects.learning_rates()) != rates:
                say(
                    f"WARNING: the learning rates go on as saved, {saved}, and not as the code set them, {rates}. "
                    "To change one in mid-run, set it inside loop.batches()."
                )
        self._saved_step, self._saved_at = self._at.step, time.monotonic()

    @property
    def step(self) -> int:
        """The number of the current batch, from 1, over all epochs and restarts."""
        return self._at.step

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, less the epochs that have been trained. The last one ends with a checkpoint."""
        if not (_is(count, Integral) and count >= 0):
            raise InputError(f"loop.epochs() takes the number of epochs, not {count!r}.")
        if self._in_epoch:
            raise InputError("loop.epochs() was left in the middle of an epoch, and cannot be started again.")
        return self._epochs(count)

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """This rank's share of the epoch, on the model's device, less the batches that have been trained."""
        if not self._in_epoch:
            raise InputError("Call loop.batches() inside `for epoch in loop.epochs(count)`.")
        if self._batches_begun:
            raise InputError(
                "Call loop.batches() once in an epoch, for training. Iterate a validation loader directly."
            )
        if self._feed is None or self._feed.loader is not loader:
            self._feed = MapDataSource(loader, self._ranks.rank, self._ranks.size)
        self._batches_begun = True
        if self._resuming:
            # The top of the epoch ran a second time, and may have stepped a schedule.
            self._objects.resume(self._resuming, self._at.workers)
            self._caught_up()
        return self._batches(self._feed)

    def log(self, /, **metrics: Any) -> None:
        """Add rank 0's values to this step's row of the history. It waits for nothing, not even the GPU."""
        values = map_leaves(_frozen, metrics)
        if self._ranks.rank or self._resuming:
            return
        self._at.metrics.update(values)
        step = self._at.step + (self._in_epoch and not self._stepped_in_epoch)
        if self._in_epoch:
            self._keeper.log(step, {**values, "step": step, "epoch": self._at.epoch})
        else:  # it may be the run's last row, which is its result
            self._keeper.log(step, self._row(max(self._at.epoch - 1, 0)))

    def finish(self) -> None:
        """End the training early with a checkpoint, after which a resume trains nothing. Every rank calls it.

        It does nothing once the epochs have run out. Under an operator, the function's return calls it.
        """
        if self._in_epoch:
            self._at.ended_early = True
            self._end_epoch(last=True)

    def _epochs(self, count: int) -> Iterator[int]:
        at = self._at
        if at.ended_early or (at.epoch <= count and not at.cursor.taken):
            if self._resuming and self._skipped_a_phase:  # the code between the phases ran a second time
                self._objects.resume(self._resuming, at.workers)
            self._caught_up()
        self._skipped_a_phase = True  # if it is still resuming when it is called again
        while at.epoch < count and not at.ended_early:
            self._in_epoch, self._batches_begun, self._stepped_in_epoch = True, False, False
            self._ranks.announce(self._is_time)
            yield at.epoch
            if self._in_epoch:
                self._end_epoch(last=at.epoch + 1 == count)

    def _batches(self, feed: MapDataSource) -> Iterator[Any]:
        at, device = self._at, self._objects.device
        # A save comes after the next batch is read, so none falls between an epoch's last batch and its validation.
        for cursor, batch in feed.batches(at.seed, at.epoch, at.cursor):
            if not self._in_epoch:
                return
            if self._stepped_in_epoch:
                if self._is_due() and not self._objects.accumulating:
                    self._save(at.epoch)
                self._ranks.announce(self._is_time)
            at.step, at.cursor, self._stepped_in_epoch = at.step + 1, cursor, True
            self._objects.stepped.clear()
            yield to_device(batch, device)

    def _end_epoch(self, last: bool) -> None:
        at = self._at
        self._caught_up()
        if not self._stepped_in_epoch:  # the epoch fed itself, and counts as one step
            at.step += 1
        if not self._batches_begun:  # nothing tells whether its last gradients were applied
            self._objects.stepped.clear()
        at.epoch, at.cursor, self._in_epoch = at.epoch + 1, Cursor(), False
        each_epoch = self._keeper.ranks_checkpoints or not (self._every_steps or self._every_seconds)
        if self._is_due() or last or each_epoch:
            self._save(at.epoch - 1)
        else:
            self._keeper.report(self._row(at.epoch - 1))
        if last:
            self._keeper.wait()

    def _caught_up(self) -> None:
        if self._resuming:
            self._objects.resume_generators(self._resuming, derive(self._at.seed, self._at.step, self._ranks.rank))
            self._at.workers, self._resuming = self._ranks.size, None

    def _is_due(self) -> bool:
        """The same on every rank."""
        every = self._every_steps
        return self._ranks.decision(self._is_time) or bool(every and self._at.step // every > self._saved_step // every)

    def _is_time(self) -> bool:
        """What only rank 0 can know."""
        if self._keeper.save_requests() > self._saves_granted:
            return True
        every = self._every_seconds
        return bool(every and time.monotonic() - self._saved_at >= every and not self._keeper.is_busy())

    def _row(self, epoch: int) -> dict[str, Any]:
        return {**self._at.metrics, "step": self._at.step, "epoch": epoch}

    def _save(self, epoch: int) -> None:
        self._saves_granted = self._keeper.save_requests()
        self._keeper.save(self._row(epoch), self._snapshot)
        self._saved_step, self._saved_at = self._at.step, time.monotonic()

    def _snapshot(self) -> LazyFiles:
        contents = self._objects.contents()
        self._snapshots = {name: self._snapshots.get(name) or Snapshot() for name in contents}
        files: dict[str, Any] = {name: self._snapshots[name].take(content).file for name, content in contents.items()}
        if self._ranks.rank == 0:
            files[FILE] = partial(file_of, [memoryview(self._at.encode())])
        return files


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _frozen(where: Where, value: Any) -> Any:
    """Values are read later, on another thread, and by then the training may have changed them in place."""
    if isinstance(value, torch.Tensor):
        if is_sharded(value):
            raise InputError(f"The metric {where[0]!r} is a DTensor. Log its .full_tensor(), on every rank.")
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value
