"""Running the transfers of a checkpoint's files in parallel."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..run.store.parts import CONNECTIONS

T = TypeVar("T")

OnBytes = Callable[[int], None]
"""A function that a transfer's threads call with the size of each piece that is done."""


def ignore_progress(size: int) -> None:
    pass


def for_each_file(work: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="xtrain-transfer") as pool:
        return list(pool.map(work, names))
