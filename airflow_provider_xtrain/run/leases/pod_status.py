"""`pods.json`: what Kubernetes says of an attempt's pods. The watcher writes it, as the job cannot ask Kubernetes."""

import time
from collections.abc import Mapping
from dataclasses import replace

from ..failures.outcome import Outcome
from ..journal.folder import attempt_path
from ..store import Store
from ..values import Json, encode

_MOST_LOST_PODS = 100
_EXPLAINS_FOR = 180.0
"""Seconds from the loss of a pod within which a failure of the job is put down to it."""


def read_pod_status(store: Store, attempt: int) -> Json:
    """Returns the pods' status, which is empty unless KubeRay runs the attempt. docs/format.md lists its keys."""
    return store.read_json(attempt_path(attempt, "pods.json"))


class PodStatus:
    def __init__(self, store: Store, attempt: int) -> None:
        self._store = store
        self._attempt = attempt
        self._waiting_for = ""
        self._known_losses: set[str] = set()

    def update(self, waiting_for: str, lost_pods: Mapping[str, Outcome]) -> list[str]:
        """Store what has changed, and return it as lines for the log."""
        if waiting_for == self._waiting_for and lost_pods.keys() <= self._known_losses:
            return []
        stored = read_pod_status(self._store, self._attempt).get("lost_pods", [])
        self._known_losses |= {loss["pod"] for loss in stored}
        new = [
            {"pod": pod, "cause": outcome.cause, "message": outcome.message, "time": time.time()}
            for pod, outcome in lost_pods.items()
            if pod not in self._known_losses
        ]
        status = {"waiting_for": waiting_for, "lost_pods": [*stored, *new][-_MOST_LOST_PODS:]}
        self._store.write(attempt_path(self._attempt, "pods.json"), encode(status))
        lines = [f"A pod is lost: {loss['message']}" for loss in new]
        if waiting_for not in ("", self._waiting_for):
            lines.append(f"Waiting: {waiting_for}")
        self._waiting_for = waiting_for
        self._known_losses.update(lost_pods)
        return lines


def explain_by_lost_pod(store: Store, attempt: int, outcome: Outcome) -> Outcome:
    """Ray sees only that a node is gone. If a pod was lost just before, Kubernetes has said why."""
    if outcome.cause not in ("node_lost", "crashed", "collective", "preempted"):
        return outcome
    lost = read_pod_status(store, attempt).get("lost_pods", [])
    if not lost or time.time() - lost[-1]["time"] > _EXPLAINS_FOR:
        return outcome
    return replace(outcome, cause=lost[-1]["cause"], message=lost[-1]["message"])
