"""One rank's share of a DataLoader's epoch, from any position in it.

The order of an epoch and the randomness of each batch follow from one seed. So a position is one number, nothing
before it is read again, and it does not matter how far the loader's workers had read ahead.
"""

import copy
import warnings
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    get_worker_info,
)

from ..run.errors import InputError
from .randomness import derive_seed, seeded
from .sources import Cursor, DataSource, has_state


def is_map_style(loader: Any) -> bool:
    """Whether `Loop` shards and orders it. A loader that keeps its own state does both itself."""
    if not isinstance(loader, DataLoader) or type(loader).__name__ == "_WrappedDataLoader":
        return False
    if isinstance(loader.dataset, IterableDataset):
        return False
    return not (has_state(loader) and _has_own_iter(loader))


class MapDataSource(DataSource):
    def __init__(self, loader: DataLoader[Any], rank: int, size: int) -> None:
        _check(loader)
        super().__init__(loader)
        self._rank = rank
        self._size = size
        self._batch_sampler: BatchSampler | None = None
        """Torch's own batch sampler. Its batches are made here, from the samples of the sampler inside it."""
        self._sampler: Any = loader.sampler
        if type(loader.batch_sampler) is BatchSampler:
            self._batch_sampler = loader.batch_sampler
            self._sampler = loader.batch_sampler.sampler
        elif loader.batch_sampler is not None:
            self._sampler = loader.batch_sampler
        if not isinstance(self._sampler, Sized):
            raise InputError(f"The loader's {type(self._sampler).__name__} has no length. Give it a __len__.")
        self._epoch_sampler = _EpochSampler()
        dataset = _BatchDataset(loader)
        self._inner: DataLoader[Any] = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._epoch_sampler,
            collate_fn=_unchanged,
            worker_init_fn=dataset.start_worker,
            generator=torch.Generator(),  # or each epoch's start would draw from the global RNG
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def batches(self, seed: int, epoch: int, cursor: Cursor, saved: Any = None) -> Iterator[tuple[Cursor, Any]]:
        order = self._order(derive_seed(seed, epoch), epoch)
        length = len(order)
        if cursor.taken and 0 < cursor.length < length and self._orders_all_rows():  # the new rows come last
            length = cursor.length
            order = [*self._earlier_order(derive_seed(seed, epoch), length), *range(length, len(order))]
        elif cursor.taken and cursor.length != length:
            warnings.warn(
                f"The epoch had {cursor.length:,} items when the checkpoint was saved, and has {len(order):,} now. "
                "The rest of this epoch may skip or repeat samples.",
                stacklevel=3,
            )
        stride = self._size
        last_start = len(order) - 1
        if self._batch_sampler is not None:
            stride *= self._batch_sampler.batch_size
            if self._batch_sampler.drop_last:
                last_start = len(order) - stride
        starts = range(cursor.taken, last_start + 1, stride)
        if not starts and not cursor.taken:
            raise InputError(
                f"The loader gives no batch: it has {len(order)} items, and one step of all workers takes {stride}. "
                "Check the data set, lower batch_size, or turn drop_last off."
            )
        self._epoch_sampler.tasks = (
            (derive_seed(seed, epoch, start, self._rank), self._share(order, start, stride)) for start in starts
        )
        for batch, start in zip(self._inner, starts, strict=True):
            yield Cursor(min(start + stride, len(order)), length), batch

    def _order(self, seed: int, epoch: int) -> list[Any]:
        for sampler in _nested_samplers(self._sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        return _order_of(self._sampler, seed)

    def _orders_all_rows(self) -> bool:
        """Whether the sampler is the one that a DataLoader makes for itself, with or without `shuffle`."""
        sampler = self._sampler
        if type(sampler) is RandomSampler:
            return not sampler.replacement and len(sampler) == len(sampler.data_source)
        return type(sampler) is SequentialSampler

    def _earlier_order(self, seed: int, length: int) -> list[int]:
        """The order that the epoch began with, when the data set had only `length` rows."""
        sampler = copy.copy(self._sampler)
        sampler.data_source = range(length)
        return _order_of(sampler, seed)

    def _share(self, order: list[Any], start: int, stride: int) -> Any:
        """This rank's indices for one step. The epoch's last step is padded from its start, so each rank has some."""
        items = order[start : start + stride]
        padding = -len(items) % self._size
        items += [order[index % len(order)] for index in range(padding)]
        if self._batch_sampler is None:
            return items[self._rank]
        return items[self._rank :: self._size]


class _EpochSampler:
    """A sampler whose content is replaced each epoch, so that persistent workers can stay."""

    tasks: Iterator[tuple[int, Any]]
    """The seed and the indices of each batch."""

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        yield from self.tasks


class _BatchDataset(Dataset[Any]):
    """Reads and collates one whole batch, under that batch's seed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._start_worker = loader.worker_init_fn
        self._batched = loader.batch_sampler is not None

    def __getitem__(self, task: tuple[int, Any]) -> Any:
        seed, indices = task
        with seeded(seed):
            if not self._batched:
                return self._collate(self._dataset[indices])
            if getattr(self._dataset, "__getitems__", None):
                return self._collate(self._dataset.__getitems__(indices))
            return self._collate([self._dataset[index] for index in indices])

    def start_worker(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)  # the user's code expects its own there
        if self._start_worker:
            self._start_worker(worker)


def _order_of(sampler: Any, seed: int) -> list[Any]:
    for nested in _nested_samplers(sampler):
        generator = getattr(nested, "generator", None)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
    with seeded(seed):
        return list(sampler)


def _unchanged(batch: Any) -> Any:
    return batch


def _nested_samplers(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def samplers_of(loader: Any) -> Iterator[Any]:
    for name in ("sampler", "batch_sampler"):
        yield from _nested_samplers(getattr(loader, name, None))


def _has_own_iter(loader: DataLoader[Any]) -> bool:
    return type(loader).__iter__ is not DataLoader.__iter__


def _check(loader: Any) -> None:
    kind = type(loader).__name__
    if _has_own_iter(loader):
        raise InputError(f"{kind} has an __iter__ of its own, which Loop would bypass. Pass a plain DataLoader.")
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader)):
        raise InputError("loop.batches() shards the loader itself. Replace its DistributedSampler with shuffle=True.")
