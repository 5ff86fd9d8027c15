"""What we change in the process that runs the user's code: Ray Train's seam for `report()`, and two more names."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

from ray.train.v2._internal.execution import train_fn_utils
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from . import names


def replace_function_utils(make: Callable[[Any], Any]) -> None:
    """In a worker: replace Ray's `TrainFnUtils` with what `make` builds around it."""
    train_fn_utils.set_train_fn_utils(make(train_fn_utils.get_train_fn_utils()))


@contextmanager
def using_function_utils(utils: Any) -> Iterator[None]:
    """In a process that is not one of Ray's workers."""
    train_fn_utils.set_train_fn_utils(utils)
    try:
        yield
    finally:
        train_fn_utils.set_train_fn_utils(None)


def using_devices(get_devices: Callable[[], list[Any]]) -> AbstractContextManager[None]:
    """Outside a worker, `ray.train.torch.get_device()` would start a Ray cluster, to ask it for this worker's GPUs."""
    from ray.train.v2.torch import train_loop_utils

    names.require(names.TORCH)
    return _replaced(train_loop_utils, "get_devices_distributed", get_devices)


def on_new_trainer(notify: Callable[[Any], None]) -> AbstractContextManager[None]:
    """`notify` gets the `train_loop_per_worker` of each trainer that is built meanwhile."""
    original = DataParallelTrainer.__init__

    @wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        notify(self.train_loop_per_worker)

    return _replaced(DataParallelTrainer, "__init__", init)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
