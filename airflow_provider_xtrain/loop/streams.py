"""A rank's batches from a stream, which the user's code has sharded. It resumes from its own state, or by skipping."""

import copy
import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..checkpoint.transfer import OnBytes
from ..run.errors import InputError
from .map_data import nested_samplers
from .randomness import ForkedRng, draw_seeds
from .ranks import Ranks
from .sources import Cursor, DataSource, has_state
from .trees import map_leaves

_END = object()


class StreamSource(DataSource):
    """Reading uses RNGs of its own, so that it draws the same numbers whatever the training draws in between."""

    def __init__(
        self, loader: Any, ranks: Ranks, keep_alive: Callable[[], AbstractContextManager[OnBytes]], is_reused: bool
    ) -> None:
        """`is_reused` is False if the pass before had another loader, so the next will probably have a new one too."""
        _check(loader)
        super().__init__(loader)
        self._ranks, self._keep_alive, self._is_reused = ranks, keep_alive, is_reused
        self._stateful = _state_holder(loader)
        self._seeds: list[int] = []
        self._rng: ForkedRng | None = None
        self._marked: dict[str, Any] | None = None
        self._saved: dict[str, Any] | None = None
        self._is_exhausted = False
        self._passes = 0

    def batches(self, seed: int, epoch: int, cursor: Cursor) -> Iterator[tuple[Cursor, Any]]:
        saved, self._saved = self._saved, None
        self._passes, self._is_exhausted = self._passes + 1, False
        self._is_reused = saved["is_reused"] if saved else self._is_reused
        _set_epoch(self.loader, epoch)
        if cursor.taken and not cursor.length:
            taken, iterator, batch = self._resume_pass(cursor.taken, saved)
        else:
            if cursor.taken:
                self._ranks.say("WARNING: the checkpoint's loader was not a stream, so this pass starts again.")
            elif saved:
                self._say_what_is_assumed(saved)
            taken, (iterator, batch) = 0, self._begin_pass(saved)
            self._check_first(batch, after_resume=saved is not None)
        while (ended := self._ranks.count(batch is _END)) == 0:
            taken += 1
            yield Cursor(taken), batch
            batch = self._read(iterator)
            if self._marked is not None:
                self._marked["next_batch"] = fingerprint(batch)
        self._marked, self._is_exhausted = None, batch is _END
        if ended < self._ranks.size and self._passes == 1:
            self._ranks.say(
                f"After {taken:,} batches the stream has ended on {ended} of {self._ranks.size} ranks, so the pass "
                "ends on all. The others leave their remaining batches out."
            )

    def mark(self) -> None:
        self._marked = None
        self._marked = self.state_dict()

    def state_dict(self) -> Any:
        if (marked := self._marked) is not None:
            self._marked = None
            return marked
        return {
            "kind": type(self._stateful).__name__,
            "own": self._stateful is not None and [copy.deepcopy(self._stateful.state_dict())],
            "seeds": self._seeds,
            "random": self._rng and self._rng.state,
            "workers": self._ranks.size,
            "is_exhausted": self._is_exhausted,
            "is_reused": self._is_reused or self._passes > 1,
            "next_batch": None,
        }

    def load_state_dict(self, state: Any) -> None:
        self._saved = state

    def _begin_pass(self, saved: dict[str, Any] | None) -> tuple[Iterator[Any], Any]:
        """Returns the iterator and its first batch. `saved` is from the end of the pass before."""
        self._seeds = draw_seeds()
        if saved and saved["is_reused"] and self._fits(saved):  # it may hold a count of epochs, or a sampler's RNG
            with ForkedRng(self._seeds):
                self._stateful.load_state_dict(saved["own"][0])
                if not saved["is_exhausted"]:
                    iter(self.loader)  # a loader such as torchdata's would go on with the old pass in its next iterator
            if (batch := self._read(iterator := self._iterate())) is not _END:
                return iterator, batch
            # That iterator only finished the old pass.
        return (iterator := self._iterate()), self._read(iterator)

    def _say_what_is_assumed(self, saved: dict[str, Any]) -> None:
        """No batch was read ahead at the end of a pass, so there is none to compare."""
        was_cut = self._ranks.count(not saved["is_exhausted"])
        if not (saved["is_reused"] and self._fits(saved)):
            condition = "it gives the same batches for the same epoch"
        elif was_cut:
            condition = "it was made before the first pass, and iter() does not go on with the pass that was cut short"
        else:
            condition = "it was made before the first pass, as it was given its state from the end of the last one"
        self._ranks.say(f"The stream begins a new pass. The resume is exact only if {condition}.")

    def _resume_pass(self, taken: int, saved: dict[str, Any] | None) -> tuple[int, Iterator[Any], Any]:
        """Returns how many batches lie behind, the iterator, and its next batch."""
        assert saved is not None
        self._seeds = saved["seeds"]
        if self._ranks.count(self._fits(saved)) == self._ranks.size:
            self._stateful.load_state_dict(saved["own"][0])
            iterator, how = self._iterate(), f"The stream goes on from its own state, after {taken:,} batches."
            assert self._rng is not None
            self._rng.state = saved["random"]
        else:
            taken = taken * saved["workers"] // self._ranks.size
            self._ranks.say(f"{self._why_skipping(saved)} Each rank reads and drops {taken:,} batches first.")
            iterator, began = self._iterate(), time.monotonic()
            with self._keep_alive() as on_progress:
                for _ in range(taken):
                    if self._read(iterator) is _END:
                        break
                    on_progress(0)
            self._ranks.barrier()
            how = f"Skipping took {time.monotonic() - began:.1f} s."
        batch = self._read(iterator)
        self._say_whether_exact(how, saved, batch)
        return taken, iterator, batch

    def _fits(self, saved: dict[str, Any]) -> bool:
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

    def _say_whether_exact(self, how: str, saved: dict[str, Any], batch: Any) -> None:
        ranks, due = self._ranks, saved["next_batch"]
        differs = saved["workers"] != ranks.size or (due is not None and due != fingerprint(batch))
        if ranks.count(differs):
            ranks.say(
                f"WARNING: {how} The resume is NOT exact: the stream does not give the batch that was due, so the "
                "rest of this pass may repeat or leave out samples."
            )
        elif ranks.count(due is None):
            ranks.say(f"{how} The resume is exact if the stream gives the same batches each time.")
        else:
            ranks.say(f"{how} The resume is exact: every rank's next batch is the one that was due.")

    def _check_first(self, batch: Any, after_resume: bool) -> None:
        ranks = self._ranks
        if empty := ranks.count(batch is _END):
            raise InputError(
                f"The stream gives no batch on {empty} of {ranks.size} ranks. "
                + (
                    "It must start again on each iter(): pass a loader or a data set, and not a used-up iterator."
                    if self._passes > 1 or after_resume
                    else "Check the data, and that it has at least one shard and one batch for each rank."
                )
            )
        if ranks.size > 1 and self._passes == 1 and self._is_reused:
            own = fingerprint(batch)
            if ranks.count(ranks.from_rank_zero(own or 0) == own) == ranks.size:
                ranks.say(
                    "WARNING: every rank's stream begins with the same batch. Loop does not shard a stream: give each "
                    "rank its own part, as with datasets.distributed.split_dataset_by_node or a DistributedSampler."
                )

    def _iterate(self) -> Iterator[Any]:
        self._rng = ForkedRng(self._seeds)
        with self._rng:
            return iter(self.loader)  # type: ignore[no-any-return]

    def _read(self, iterator: Iterator[Any]) -> Any:
        assert self._rng is not None
        with self._rng:
            return next(iterator, _END)


def fingerprint(batch: Any) -> int | None:
    """A hash of the tensors, arrays, texts and numbers in a batch. None if it has none."""
    parts: list[Any] = []

    def add(_: object, leaf: Any) -> Any:
        if (
            isinstance(leaf, torch.Tensor)
            and leaf.layout == torch.strided
            and not (leaf.is_nested or leaf.is_quantized)
        ):
            dense = torch.empty(leaf.numel(), dtype=leaf.dtype, device="cpu").copy_(leaf.detach().flatten())
            parts.append(dense.view(torch.uint8).numpy())
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            parts.append(leaf.tobytes())
        elif isinstance(leaf, np.ndarray):
            map_leaves(add, leaf.tolist())
        elif isinstance(leaf, (str, bytes, int, float, np.generic)):
            parts.append(repr(leaf).encode())
        return leaf

    map_leaves(add, batch)
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:7], "big") if parts else None


def _state_holder(loader: Any) -> Any:
    """A plain DataLoader's workers each have a copy of the data set, so only without them is its state the real one."""
    if has_state(loader):
        return loader
    if isinstance(loader, DataLoader) and loader.num_workers == 0 and has_state(loader.dataset):
        return loader.dataset
    return None


def _set_epoch(loader: Any, epoch: int) -> None:
    samplers = (one for name in ("sampler", "batch_sampler") for one in nested_samplers(getattr(loader, name, None)))
    for one in (loader, getattr(loader, "dataset", None), *samplers):
        if callable(getattr(one, "set_epoch", None)):
            one.set_epoch(epoch)  # type: ignore[union-attr]


def _check(loader: Any) -> None:
    kind = type(loader).__name__
    if kind == "_WrappedDataLoader":
        raise InputError("Leave out prepare_data_loader(): loop.batches() shards the loader and moves its batches.")
    if hasattr(loader, "iter_torch_batches"):
        raise InputError(f"Pass the {kind}'s batches: loop.batches(shard.iter_torch_batches(batch_size=...)).")
    if not isinstance(loader, Iterable) or isinstance(loader, (str, bytes, Mapping, torch.Tensor, np.ndarray)):
        raise InputError(f"Loop takes a DataLoader or another iterable of batches, not a {kind}.")
