"""Wrapping a public method of a library's class."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def wrapping(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace a method. `wrapper` is called with the original method, followed by the call's own arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)
