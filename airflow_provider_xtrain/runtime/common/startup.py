"""Puts off garbage collection while a process imports Ray Train and torch, where it takes a quarter of the time."""

import gc

_USUAL = gc.get_threshold()


def defer_gc() -> None:
    gc.set_threshold(200_000)


def resume_gc() -> None:
    """After the imports: collect as usual, but never scan the objects that exist now."""
    gc.freeze()
    gc.set_threshold(*_USUAL)
