"""Puts off garbage collection while a process imports Ray Train and torch, where it takes a quarter of the time."""

import gc

_USUAL = gc.get_threshold()


def defer_gc() -> None:
    gc.set_threshold(200_000)


def resume_gc() -> None:
    """Call this after the imports. Python then collects as usual, but never scans the objects that exist now."""
    gc.freeze()
    gc.set_threshold(*_USUAL)
