"""What a process does around its imports of Ray Train and torch."""

import gc
import os
import sys

_USUAL = gc.get_threshold()


def defer_gc() -> None:
    """Garbage collection would take a quarter of the imports' time."""
    gc.set_threshold(200_000)


def resume_gc() -> None:
    """After the imports: collect as usual, but never scan the objects that exist now."""
    gc.freeze()
    gc.set_threshold(*_USUAL)


def use_rays_thread_count() -> None:
    """Ray sets OMP_NUM_THREADS as an actor starts. In a forked worker, the libraries have read it before that."""
    count = os.environ.get("OMP_NUM_THREADS", "")
    if count.isdigit() and int(count) > 1 and (torch := sys.modules.get("torch")):
        torch.set_num_threads(int(count))
