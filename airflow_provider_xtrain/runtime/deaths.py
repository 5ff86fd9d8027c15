"""Why a Ray actor died."""

import re
from contextlib import suppress

import ray

from ..run.ending import Cause, Ending, shorten


def ending_of_death(error: BaseException, rank: int | None = None, node: str | None = None) -> Ending:
    said = str(error)
    cause: Cause
    if getattr(error, "preempted", False):
        cause, message = "preempted", "its node was drained"
    elif isinstance(error, ray.exceptions.OutOfMemoryError) or re.search(
        r"running low on memory|memory pressure", said
    ):
        cause, message = "out_of_memory", "Ray killed the worker, as its node ran low on memory"
    elif re.search(r"node (has died|died|was terminated)|node is dead", said) or _is_dead(node):
        cause, message = "node_lost", "its node died"
    else:
        cause, message = "crashed", "the worker's process died (killed, exited, or out of memory)"
    return Ending(cause, message, shorten(said, 4000), rank)


def _is_dead(node: str | None) -> bool:
    with suppress(Exception):
        return any(one["NodeID"] == node and not one["Alive"] for one in ray.nodes())
    return False
