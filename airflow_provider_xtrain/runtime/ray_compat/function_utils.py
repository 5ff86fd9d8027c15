"""What we replace in the process that runs the user's code: where `report()` goes, and how devices are found."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ray.train.v2._internal.execution import train_fn_utils

from . import names
from .fit_calls import replacing


def replace_function_utils(make: Callable[[Any], Any]) -> None:
    """Replace the `TrainFnUtils` of one of Ray's workers with what `make` builds around it."""
    train_fn_utils.set_train_fn_utils(make(train_fn_utils.get_train_fn_utils()))


@contextmanager
def using_function_utils(utils: Any) -> Iterator[None]:
    """Install a `TrainFnUtils` in a process that is not one of Ray's workers."""
    train_fn_utils.set_train_fn_utils(utils)
    try:
        yield
    finally:
        train_fn_utils.set_train_fn_utils(None)


def using_devices(get_devices: Callable[[], list[Any]]) -> AbstractContextManager[None]:
    """Outside a worker, `ray.train.torch.get_device()` would start a Ray cluster, to ask it for this worker's GPUs."""
    names.require(names.TORCH)
    return replacing("ray.train.v2.torch.train_loop_utils:", "get_devices_distributed", get_devices)
