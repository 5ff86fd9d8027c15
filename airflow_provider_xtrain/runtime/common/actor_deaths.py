"""Why a Ray actor died."""

import time

import ray

from ...run.failures.causes import Cause, classify
from ...run.failures.outcome import Outcome, shorten
from .nodes import alive_nodes

NODE_DEATH_WAIT = 45.0
"""Ray takes 15 s or more to declare a silent node dead."""


_MESSAGES: dict[Cause, str] = {
    "preempted": "its node was drained",
    "out_of_memory": "Ray killed the worker, as its node ran low on memory",
    "node_lost": "its node died",
    "crashed": "the worker's process died (killed, exited, or out of memory)",
}


def outcome_of_death(error: BaseException, rank: int | None = None, node: str | None = None) -> Outcome:
    cause = classify(error).cause
    if cause == "crashed" or cause not in _MESSAGES:
        cause = "node_lost" if _lost_its_node(error, node) else "crashed"
    return Outcome(cause, _MESSAGES[cause], shorten(str(error), 4000), rank)


def _lost_its_node(error: BaseException, node: str | None) -> bool:
    """Ray calls an actor "unavailable" until it has declared its node dead, so this waits for that."""
    suspects = {node} if node else alive_nodes()
    give_up = time.monotonic()
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        give_up += NODE_DEATH_WAIT
    while suspects <= alive_nodes():
        if time.monotonic() >= give_up:
            return False
        time.sleep(0.5)
    return True
