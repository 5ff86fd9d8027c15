"""The ledger as a Ray actor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def on_node(node: str) -> Any:
    return NodeAffinitySchedulingStrategy(node, soft=False)


@dataclass(frozen=True)
class Line:
    actor: Any

    @classmethod
    def open(cls, ledger: type, run_uri: str, attempt: int) -> Line:
        here = on_node(ray.get_runtime_context().get_node_id())
        options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": here}
        return cls(ray.remote(**options)(ledger).remote(run_uri, attempt))

    def send(self, method: str, *arguments: Any) -> Any:
        return getattr(self.actor, method).remote(*arguments)

    def __call__(self, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(self.send(method, *arguments))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
