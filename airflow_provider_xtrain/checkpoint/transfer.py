"""Running the transfers of a checkpoint's files in parallel."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def for_each_file(work: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(4, thread_name_prefix="xtrain-transfer") as pool:
        return list(pool.map(work, names))
