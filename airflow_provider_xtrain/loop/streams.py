"""A rank's batches from a stream, which the user's code has sharded. It resumes from its own state, or by skipping."""

import copy
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..checkpoint.transfer import ignore_progress
from ..run.errors import InputError
from ..run.values import build
from ..runtime.common.process import say
from ..runtime.worker.session import WorkerSession
from .fingerprints import fingerprint
from .map_data import samplers_of
from .randomness import ForkedRng, draw_seeds
from .ranks import Ranks
from .sources import Cursor, DataSource, has_state

log = logging.getLogger(__name__)

_END = object()
_FAILED = object()

COMPARED_BATCHES = 16
"""Ranks whose streams begin with this many equal batches are taken to have the same stream."""


@dataclass
class _Place:
    """A place in a pass, to which a stream can be set back."""

    taken: int
    """How many batches of the pass lie before it."""
    own: Any
    """The stream's state in a list of one, or False if there is none."""
    random: Any
    next_batch: int | None = None
    """The fingerprint of the batch that follows."""


class StreamSource(DataSource):
    """Reads a stream with RNGs of its own, so that it draws the same numbers whatever the training draws in between."""

    def __init__(
        self, loader: Any, ranks: Ranks, session: WorkerSession | None, is_reused: bool, least_distinct: int
    ) -> None:
        """
        :param is_reused: False if the pass before had another loader, so the next will probably have a new one too.
        :param least_distinct: How many different streams the ranks must have.
        """
        _check(loader)
        super().__init__(loader)
        self._ranks = ranks
        self._session = session
        self._is_reused = is_reused
        self._least_distinct = least_distinct
        self._stateful = _state_holder(loader)
        self._seeds: list[int] = []
        self._rng: ForkedRng | None = None
        self._iterator: Iterator[Any] = iter(())
        self._read_ahead: deque[Any] = deque()
        self._start: _Place | None = None
        self._marked: _Place | None = None
        """The latest place that is known in this pass."""
        self._marks_next_batch = False
        self._is_exhausted = False
        self._passes = 0

    def batches(self, seed: int, epoch: int, cursor: Cursor, saved: Any = None) -> Iterator[tuple[Cursor, Any]]:
        self._passes += 1
        self._is_exhausted = False
        if saved:
            self._is_reused = saved["is_reused"]
        this_pass = self._passes
        _set_epoch(self.loader, epoch)
        if cursor.taken and not cursor.length:
            assert saved is not None
            taken, batch = self._resume_pass(cursor.taken, saved)
        else:
            if cursor.taken:
                self._ranks.say("The checkpoint's loader was not a stream, so this stream begins at its first batch.")
            elif saved:
                self._say_what_is_assumed(saved)
            taken = 0
            batch = self._begin_pass(saved)
            self._refuse_empty_stream(batch, after_resume=saved is not None)
            if self._passes == 1 and saved is None:
                self._refuse_same_stream(batch)
        while True:
            ended = self._ranks.count(batch is _END)
            if ended:
                break
            taken += 1
            self._marks_next_batch = False
            try:
                yield Cursor(taken), batch
            except GeneratorExit:
                if self._passes == this_pass:
                    self._iterator = iter(())  # the training left the pass, so the loader's workers may end
                raise
            batch = self._next_batch(taken)
        self._is_exhausted = batch is _END
        if ended < self._ranks.size and self._passes == 1:
            self._ranks.say(
                f"After {taken:,} batches the stream has ended on {ended} of {self._ranks.size} ranks, so the pass "
                "ends on all. The others leave their remaining batches out."
            )

    def mark(self) -> None:
        self._marks_next_batch = True

    def state_dict(self, cursor: Cursor) -> Any:
        place = self._marked
        if place is None or not cursor.taken:
            place = self._place(cursor.taken, self._own_state())
        return {
            **vars(place),
            "start": vars(self._start) if cursor.taken and self._start else None,
            "kind": type(self._stateful).__name__,
            "seeds": self._seeds,
            "workers": self._ranks.size,
            "is_exhausted": self._is_exhausted,
            "is_reused": self._is_reused or self._passes > 1,
        }

    def _next_batch(self, taken: int) -> Any:
        if self._read_ahead or not self._marks_next_batch:
            return self._take()
        self._marked = self._place(taken, self._own_state())
        batch = self._read()
        self._marked.next_batch = fingerprint(batch)
        return batch

    def _place(self, taken: int, own: Any) -> _Place:
        return _Place(taken, own, self._rng and self._rng.state)

    def _own_state(self) -> Any:
        if self._stateful is None:
            return False
        return [copy.deepcopy(self._stateful.state_dict())]

    def _begin_pass(self, saved: dict[str, Any] | None) -> Any:
        """Returns the first batch. `saved` is from the end of the pass before."""
        self._seeds = draw_seeds()
        if saved and saved["is_reused"] and self._fits(saved):  # it may hold a count of epochs, or a sampler's RNG
            with ForkedRng(self._seeds):
                self._stateful.load_state_dict(saved["own"][0])
                if not saved["is_exhausted"]:
                    iter(self.loader)  # a loader such as torchdata's would go on with the old pass in its next iterator
            batch = self._read_first()
            if batch is not _END:
                return batch
            # That iterator only finished the old pass.
        return self._read_first()

    def _read_first(self) -> Any:
        """Begin to iterate, remember that place as the start of the pass, and return the first batch."""
        self._iterate()
        try:
            own = self._own_state()
        except Exception:  # some streams have a state only once they have given a batch
            log.debug("The stream has no state before its first batch.", exc_info=True)
            own = False
        self._start = self._place(0, own)
        self._marked = self._start
        batch = self._read()
        self._start.next_batch = fingerprint(batch)
        return batch

    def _say_what_is_assumed(self, saved: dict[str, Any]) -> None:
        """Log the conditions of a resume at the end of a pass, where there is no next batch to compare."""
        was_cut = self._ranks.count(not saved["is_exhausted"])
        if not (saved["is_reused"] and self._fits(saved)):
            condition = "it gives the same batches for the same epoch"
        elif was_cut:
            condition = "it was made before the first pass, and iter() does not go on with the pass that was cut short"
        else:
            condition = "it was made before the first pass, as it was given its state from the end of the last one"
        self._ranks.say(f"The stream begins a new pass. The resume is exact only if {condition}.")

    def _resume_pass(self, taken: int, saved: dict[str, Any]) -> tuple[int, Any]:
        """Returns how many batches lie behind, and the next batch."""
        self._seeds = saved["seeds"]
        place = build(_Place, {"taken": taken, **saved})
        if self._ranks.all(self._fits(saved)):
            batch, how = self._resume_with_state(place, saved.get("start"))
        else:
            if saved["workers"] != self._ranks.size:
                taken = taken * saved["workers"] // self._ranks.size
                place = _Place(taken, False, None)
            batch, how = self._skip(self._read_first(), place.taken, self._why_skipping(saved))
        self._say_whether_exact(how, saved["workers"], place, batch)
        self._marked = place
        return taken, self._drop(batch, taken - place.taken)

    def _resume_with_state(self, place: _Place, start: dict[str, Any] | None) -> tuple[Any, str]:
        """Returns the batch at `place`, and how it was reached. A state that leaves out a buffer does not reach it."""
        if start:
            self._start = build(_Place, start)
        else:  # older releases did not save the start of the pass
            self._read_first()
        from_state = f"The stream goes on from its own state, after {place.taken:,} batches."
        if place.taken == 0:
            return self._rewind(), from_state
        batch = self._try_reading_at(place)
        if self._is_due(batch, place):
            return batch, from_state

        assert self._start is not None
        batch = self._rewind()
        if self._is_due(batch, self._start):
            why = "The stream's own state does not give the batch that was due, as with a shuffle buffer."
            batch, how = self._skip(batch, place.taken, why)
            if self._is_due(batch, place):
                return batch, how
        return self._read_at(place), from_state

    def _rewind(self) -> Any:
        """Go back to the start of the pass, and return the first batch."""
        assert self._start is not None
        batch = self._try_reading_at(self._start)
        if self._is_due(batch, self._start) and self._ranks.all(batch is not _END):
            return batch
        # That state did not load, or was from the end of the pass before.
        if isinstance(self._stateful, DataLoader) and self._stateful.persistent_workers:
            self.loader.load_state_dict({})  # torchdata then starts new workers, which have loaded nothing
        self._iterate()
        return self._read()

    def _try_reading_at(self, place: _Place) -> Any:
        """Returns `_FAILED` if the state does not load, as with Hugging Face's shuffle in a loader's workers."""
        workers = self.loader.num_workers if isinstance(self.loader, DataLoader) else 0
        try:
            batch = self._read_at(place)
            for _ in range(1, workers):  # each worker's error comes with its first batch
                self._read_ahead.append(self._read())
        except Exception as error:
            say(f"The stream could not go on from its state after {place.taken:,} batches: {error}")
            return _FAILED
        return batch

    def _read_at(self, place: _Place) -> Any:
        self._iterator = iter(())  # a generator may reset its stream when it is closed, so that comes before the load
        if place.own:
            self._stateful.load_state_dict(copy.deepcopy(place.own[0]))
        self._iterate()
        assert self._rng is not None
        self._rng.state = place.random
        return self._read()

    def _skip(self, first: Any, count: int, why: str) -> tuple[Any, str]:
        """Returns the batch that comes `count` after the pass's `first`, and how it was reached."""
        self._ranks.say(f"{why} Each rank reads and drops {count:,} batches first.")
        began = time.monotonic()
        batch = self._drop(first, count)
        self._ranks.barrier()
        return batch, f"Skipping took {time.monotonic() - began:.1f} s."

    def _drop(self, batch: Any, count: int) -> Any:
        """Returns the batch that comes `count` after `batch`."""
        if count == 0:
            return batch
        busy = self._session.busy("Skipping batches") if self._session else nullcontext(ignore_progress)
        with busy as on_progress:  # so that this is not taken for a stall
            for _ in range(count):
                if batch is _END:
                    break
                batch = self._take()
                on_progress(0)
        return batch

    def _is_due(self, batch: Any, place: _Place) -> bool:
        """Whether every rank's batch is the one that followed its `place`, as far as that is known."""
        matches = place.next_batch is None or place.next_batch == fingerprint(batch)
        return self._ranks.all(matches and batch is not _FAILED)

    def _fits(self, saved: dict[str, Any]) -> bool:
        """Whether the checkpoint has a state of this kind of stream, from equally many ranks."""
        kind = type(self._stateful).__name__
        return bool(saved["own"]) and (saved["kind"], saved["workers"]) == (kind, self._ranks.size)

    def _why_skipping(self, saved: dict[str, Any]) -> str:
        if saved["workers"] != self._ranks.size:
            return f"The stream's state is that of {saved['workers']} workers, and there are {self._ranks.size} now."
        if self._stateful is not None:
            return "The checkpoint has no state of this kind of stream."
        if has_state(getattr(self.loader, "dataset", None)):
            return (
                "The data set's state is hidden in the loader's workers. torchdata's StatefulDataLoader would keep it."
            )
        return "The stream has no state_dict() and load_state_dict(), which would save it this."

    def _say_whether_exact(self, how: str, saved_workers: int, place: _Place, batch: Any) -> None:
        ranks = self._ranks
        if saved_workers != ranks.size or not self._is_due(batch, place):
            ranks.say(
                f"WARNING: {how} The resume is NOT exact: the stream does not give the batch that was due, so the "
                "rest of this pass may repeat or leave out samples."
            )
        elif ranks.count(place.next_batch is None):
            ranks.say(f"{how} The resume is exact if the stream gives the same batches each time.")
        else:
            ranks.say(f"{how} The resume is exact: every rank's next batch is the one that was due.")

    def _refuse_empty_stream(self, batch: Any, after_resume: bool) -> None:
        empty = self._ranks.count(batch is _END)
        if not empty:
            return
        advice = "Check the data, and that it has at least one shard and one batch for each rank."
        if self._passes > 1 or after_resume:
            advice = "It must start again on each iter(): pass a loader or a data set, and not a used-up iterator."
        raise InputError(f"The stream gives no batch on {empty} of {self._ranks.size} ranks. {advice}")

    def _refuse_same_stream(self, batch: Any) -> None:
        """Raise if ranks have the same stream. It reads ahead only for as long as their batches are equal."""
        if self._least_distinct == 1 or isinstance(self.loader, (range, itertools.count)):  # a counter holds no data
            return
        compared: list[list[int]] = []
        while True:
            fingerprints = self._ranks.gather(fingerprint(batch, only_whole=True) or 0)
            if 0 in fingerprints:
                return
            compared.append(fingerprints)
            distinct = len(set(zip(*compared, strict=True)))
            if distinct >= self._least_distinct:
                return
            if len(compared) == COMPARED_BATCHES:
                break
            batch = self._read()
            self._read_ahead.append(batch)
            if self._ranks.count(batch is _END):
                break
        if all(fingerprints == compared[0] for fingerprints in compared):  # a constant batch is a placeholder
            return
        raise InputError(
            f"Several ranks have the same stream: their first {len(compared)} batches are equal, so each row would be "
            "trained more than once. Give each rank its own part, as with datasets.distributed.split_dataset_by_node "
            "or a DistributedSampler. If the ranks must share their batches, pass Loop(..., shared_stream=True)."
        )

    def _iterate(self) -> None:
        self._read_ahead.clear()
        self._rng = ForkedRng(self._seeds)
        with self._rng:
            self._iterator = iter(())  # closes the one before, and ends its workers
            self._iterator = iter(self.loader)

    def _take(self) -> Any:
        """The next batch, which may have been read ahead."""
        if self._read_ahead:
            return self._read_ahead.popleft()
        return self._read()

    def _read(self) -> Any:
        assert self._rng is not None
        with self._rng:
            return next(self._iterator, _END)


def _state_holder(loader: Any) -> Any:
    """The object that has the stream's state. A DataLoader's workers read copies, so its data set then has none."""
    if has_state(loader):
        return loader
    if isinstance(loader, DataLoader) and loader.num_workers == 0 and has_state(loader.dataset):
        return loader.dataset
    return None


def _set_epoch(loader: Any, epoch: int) -> None:
    parts: list[Any] = [loader, getattr(loader, "dataset", None), *samplers_of(loader)]
    for part in parts:
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def _check(loader: Any) -> None:
    kind = type(loader).__name__
    if kind == "_WrappedDataLoader":
        raise InputError("Leave out prepare_data_loader(): loop.batches() shards the loader and moves its batches.")
    if hasattr(loader, "iter_torch_batches"):
        raise InputError(f"Pass the {kind}'s batches: loop.batches(shard.iter_torch_batches(batch_size=...)).")
    if not isinstance(loader, Iterable) or isinstance(loader, (str, bytes, Mapping, torch.Tensor, np.ndarray)):
        raise InputError(f"Loop takes a DataLoader or another iterable of batches, not a {kind}.")
