"""`Loop`: counts epochs and steps, decides when to save, and resumes where the checkpoint was taken."""

import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from enum import Enum, auto
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ..checkpoint.reader import CheckpointReader
from ..run.errors import InputError
from ..runtime.worker.session import current_session
from .folder import CheckpointFolder
from .map_data import MapDataSource, is_map_style
from .objects import Objects
from .parallelism import fix_ddp_buckets, least_distinct_batches
from .position import TrainingPosition
from .randomness import derive_seed
from .ranks import Ranks
from .rates import rates_of
from .resuming import Resuming, start_warm
from .saver import Saver, check_intervals, is_number
from .settings import as_text, settings_of
from .shards import is_sharded
from .sources import Cursor, DataSource
from .streams import StreamSource
from .trees import TreePath, map_leaves, to_device

STEPS_SAVE_SECONDS = 600.0
"""How often `steps()` saves if no interval was given, as a pass over a stream may never end."""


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
    :param every_steps: Save after this many batches. With neither this nor `every_seconds`, save after each epoch,
        or in `steps()` every ten minutes.
    :param every_seconds: Save when this long has passed since the last save.
    :param warm_start: The objects to load from `resume_from_checkpoint`. By default, every `nn.Module`.
    :param folder: Where to save and resume in a plain Python process. Under an operator it is not used.
    :param shared_stream: Ranks are meant to read the same stream, as in context parallelism. Otherwise it is refused.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_seconds: float | timedelta | None = None,
        warm_start: Iterable[str] | None = None,
        folder: str | os.PathLike[str] | None = None,
        shared_stream: bool = False,
    ) -> None:
        if isinstance(every_seconds, timedelta):
            every_seconds = every_seconds.total_seconds()
        check_intervals(every_steps, every_seconds)
        session = current_session()
        ranks = Ranks(session)
        self._session = session
        self._ranks = ranks
        self._objects = Objects(objects, ranks)
        warm_objects = self._objects.choose(warm_start)
        self._least_distinct_streams = 1
        if not shared_stream:
            self._least_distinct_streams = least_distinct_batches(self._objects.modules.values(), ranks.size)
        self._source: DataSource | None = None
        self._stream_state: Any = None
        """The stream's state from the checkpoint, until the next pass begins."""
        self._paused: Iterator[tuple[Cursor, Any]] | None = None
        """The rest of the pass in which `steps()` reached its count."""
        self._phase = _Phase.BETWEEN_EPOCHS
        self._counts: str | None = None
        """Either "epochs" or "steps", once one of them has been iterated."""
        self._logged_at: dict[str, int] = {}
        seeds = ranks.gather(derive_seed(torch.initial_seed()))
        self._position = TrainingPosition(seeds[0], ranks.size, rates=rates_of(self._objects))
        self._position.settings = as_text(settings_of(self._objects))
        self._resuming: Resuming | None = None

        for module in self._objects.modules.values():
            fix_ddp_buckets(module)
        checkpoint_folder = None
        if session:
            # A generator cannot tell a `break` from an exception, so the last save waits for the function's return.
            session.attach_loop(self.finish)
            session.stopwatch.count_the_rest_as("starting")
            start = session.start_reader()
            if start:
                self._load(start, warm_objects if session.is_warm else None)
                session.stopwatch.count_the_rest_as("loading")
        elif folder is not None:
            checkpoint_folder = CheckpointFolder(folder, ranks)
            start = checkpoint_folder.newest()
            if start:
                self._load(start, None)
        self._saver = Saver(
            session, checkpoint_folder, self._objects, self._position, ranks, every_steps, every_seconds
        )

    @property
    def step(self) -> int:
        """The number of the current batch, from 1, over all epochs and restarts."""
        return self._position.step

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, without the epochs that have been trained. The last one ends with a checkpoint."""
        self._check_start("epochs", count)
        return self._epochs(count)

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """This rank's batches of the epoch, on the model's device, without those that have been trained."""
        if not self._in_epoch or self._counts != "epochs":
            raise InputError("Call loop.batches() inside `for epoch in loop.epochs(count)`.")
        if self._phase is not _Phase.EPOCH_BEGUN:
            raise InputError(
                "Call loop.batches() once in an epoch, for training. Iterate a validation loader directly."
            )
        self._use(loader)
        self._phase = _Phase.BATCHES_REQUESTED
        self._end_resume(reload=True)  # the top of the epoch ran a second time, and may have stepped a schedule
        return self._batches(self._begin_pass())

    def steps(self, loader: Iterable[Any], count: int) -> Iterator[Any]:
        """Batches until `step` is `count`, over as many passes as that takes. The last one ends with a checkpoint."""
        self._check_start("steps", count)
        return self._steps(loader, count)

    def log(self, /, **metrics: Any) -> None:
        """Add rank 0's values to this step's row of the history. It waits for nothing, not even the GPU."""
        values = map_leaves(_copied, metrics)
        if self._ranks.rank or self._resuming:
            return
        position = self._position
        position.metrics.update(values)
        step = position.step
        if self._phase in (_Phase.EPOCH_BEGUN, _Phase.BATCHES_REQUESTED):  # it belongs to the epoch's first step
            step += 1
        self._logged_at.update(dict.fromkeys(values, step))
        if not self._session:
            return
        if self._in_epoch:
            self._session.log(step, {**values, "step": step, "epoch": position.epoch})
            return
        # This may be the run's last row, which is its result, so it has the latest value of everything.
        last_epoch = position.epoch
        if last_epoch and not position.cursor.taken:
            last_epoch -= 1
        self._session.log(step, self._row(last_epoch))

    def finish(self) -> None:
        """End the training early with a checkpoint, after which a resume trains nothing. Every rank calls it.

        It does nothing once the epochs or steps have run out. Under an operator, the function's return calls it.
        """
        if self._in_epoch:
            self._position.ended_early = True
            self._end_epoch(last=True)

    def _load(self, start: CheckpointReader, warm_objects: Objects | None) -> None:
        """Resume from the checkpoint, or in a warm start load only `warm_objects`."""
        if warm_objects is None:
            self._resuming = Resuming(start, self._objects, self._ranks)
            self._position = self._resuming.position
        else:
            start_warm(start, warm_objects, self._ranks)
        start.loaded()
        self._ranks.barrier()  # nothing may be logged until every rank has verified its share

    def _check_start(self, method: str, count: int) -> None:
        if not (is_number(count, Integral) and count >= 0):
            raise InputError(f"loop.{method}() takes the number of {method}, not {count!r}.")
        if self._counts not in (None, method):
            raise InputError("A Loop counts either epochs() or steps(). Call the same one again for a second phase.")
        if self._in_epoch:
            raise InputError(f"loop.{method}() was left in the middle of an epoch, and cannot be started again.")

    def _epochs(self, count: int) -> Iterator[int]:
        position = self._position
        if position.ended_early or (position.epoch <= count and not position.cursor.taken):
            self._end_resume(reload=bool(self._counts))  # code between two calls of epochs() ran a second time
        self._counts = "epochs"
        while position.epoch < count and not position.ended_early:
            self._phase = _Phase.EPOCH_BEGUN
            self._saver.announce()
            yield position.epoch
            if self._in_epoch:
                self._end_epoch(last=position.epoch + 1 == count)

    def _steps(self, loader: Iterable[Any], count: int) -> Iterator[Any]:
        position = self._position
        if position.ended_early or position.step <= count:
            has_new_loader = self._source and self._source.loader is not loader
            if has_new_loader and position.cursor.taken and not self._resuming:
                position.begin_next_epoch()
                self._paused = None
            self._use(loader)
            self._end_resume(reload=bool(self._counts))  # code between two calls of steps() ran a second time
        self._counts = "steps"
        if not self._saver.has_interval:
            self._saver.every_seconds = STEPS_SAVE_SECONDS
        while position.step < count and not position.ended_early:
            self._phase = _Phase.BATCHES_REQUESTED
            self._saver.announce()
            rest = self._paused or self._begin_pass()
            self._paused = None
            yield from self._batches(rest, until_step=count)
            if position.step == count and self._in_epoch:
                self._phase = _Phase.BETWEEN_EPOCHS
                self._paused = rest
                self._save(position.epoch)
                self._saver.wait()
            elif self._in_epoch:
                self._end_epoch(last=False)

    def _use(self, loader: Any) -> None:
        if self._source and self._source.loader is loader:
            return
        is_first = self._source is None
        if not is_first:
            self._stream_state = None
        if is_map_style(loader):
            self._source = MapDataSource(loader, self._ranks.rank, self._ranks.size)
        else:
            self._source = StreamSource(loader, self._ranks, self._session, is_first, self._least_distinct_streams)

    def _begin_pass(self) -> Iterator[tuple[Cursor, Any]]:
        assert self._source is not None
        position = self._position
        batches = self._source.batches(position.seed, position.epoch, position.cursor, self._stream_state)
        self._stream_state = None
        return batches

    def _batches(self, rest: Iterator[tuple[Cursor, Any]], until_step: int | None = None) -> Iterator[Any]:
        position = self._position
        device = self._objects.device
        source = self._source
        assert source is not None
        while self._in_epoch and position.step != until_step:
            saves = self._phase is _Phase.IN_BATCHES and self._saver.is_due() and not self._objects.accumulating
            if saves or position.step + 1 == until_step:
                source.mark()
            # A save comes after the next batch is read, so none falls between an epoch's last batch and its validation.
            cursor, batch = next(rest, (None, None))
            if cursor is None:
                return
            if saves:
                self._save(position.epoch)
            if self._phase is _Phase.IN_BATCHES:
                self._saver.announce()
            position.step += 1
            position.cursor = cursor
            self._phase = _Phase.IN_BATCHES
            self._objects.stepped.clear()
            yield to_device(batch, device)

    def _end_epoch(self, last: bool) -> None:
        position = self._position
        counts_epochs = self._counts == "epochs"
        self._end_resume(reload=False)
        had_batches = self._phase is _Phase.IN_BATCHES
        if counts_epochs and not had_batches:  # an epoch that does not use batches() counts as one step
            position.step += 1
        if self._phase is _Phase.EPOCH_BEGUN:  # its last gradients may be unapplied, so they are saved
            self._objects.stepped.clear()
        position.begin_next_epoch()
        self._phase = _Phase.BETWEEN_EPOCHS
        is_due = self._saver.is_due()
        if not counts_epochs:
            # Without a batch, this is the step of the save before, and only code between two phases has run since.
            if last or (is_due and had_batches and not self._objects.accumulating):
                self._save(position.epoch - 1)
        elif is_due or last or self._saver.saves_each_epoch:
            self._save(position.epoch - 1, ends_epoch=True)
        elif self._session:
            self._session.report(self._row(position.epoch - 1))
        if last:
            self._saver.wait()

    @property
    def _in_epoch(self) -> bool:
        return self._phase is not _Phase.BETWEEN_EPOCHS

    def _end_resume(self, reload: bool) -> None:
        """Call this when the user's code is back at the point where the checkpoint was saved."""
        if self._resuming:
            self._stream_state = self._resuming.end(reload)
            self._resuming = None

    def _row(self, epoch: int) -> dict[str, Any]:
        return {**self._position.metrics, "step": self._position.step, "epoch": epoch}

    def _save(self, epoch: int, ends_epoch: bool = False) -> None:
        older = []
        if not ends_epoch:  # values from earlier steps, such as the last validation's, describe other weights
            logged = self._position.metrics.keys() - {"step", "epoch"}
            older = [name for name in logged if self._logged_at.get(name) != self._position.step]
        stream = self._stream_state
        if not stream and self._source:
            stream = self._source.state_dict(self._position.cursor)
        self._saver.save(self._row(epoch), stream, older)


def _copied(where: TreePath, value: Any) -> Any:
    """Copy a metric. Another thread reads it later, when the training may have changed it in place."""
    if isinstance(value, torch.Tensor):
        if is_sharded(value):
            raise InputError(f"The metric {where[0]!r} is a DTensor. Log its .full_tensor(), on every rank.")
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    return value
