"""Why a Ray actor died."""

import re
import time

import ray

from ...run.outcome import Cause, Outcome, shorten

NODE_DEATH_WAIT = 45.0
"""Ray takes 15 s or more to declare a silent node dead."""


def outcome_of_death(error: BaseException, rank: int | None = None, node: str | None = None) -> Outcome:
    text = str(error)
    cause: Cause
    if getattr(error, "preempted", False):
        cause, message = "preempted", "its node was drained"
    elif isinstance(error, ray.exceptions.OutOfMemoryError) or re.search(
        r"running low on memory|memory pressure", text
    ):
        cause, message = "out_of_memory", "Ray killed the worker, as its node ran low on memory"
    elif re.search(r"node (has died|died|was terminated)|node is dead", text) or _lost_its_node(error, node):
        cause, message = "node_lost", "its node died"
    else:
        cause, message = "crashed", "the worker's process died (killed, exited, or out of memory)"
    return Outcome(cause, message, shorten(text, 4000), rank)


def _lost_its_node(error: BaseException, node: str | None) -> bool:
    """Ray calls an actor "unavailable" until it has declared its node dead, so this waits for that."""
    suspects = {node} if node else _alive()
    give_up = time.monotonic() + (NODE_DEATH_WAIT if isinstance(error, ray.exceptions.ActorUnavailableError) else 0)
    while suspects <= _alive():
        if time.monotonic() >= give_up:
            return False
        time.sleep(0.5)
    return True


def _alive() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}
