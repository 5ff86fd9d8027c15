"""Running tasks and actors on chosen nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def alive_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def on_node(node: str) -> Any:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def run_on_nodes(
    function: Callable[..., Any], calls: Sequence[tuple[str, tuple[Any, ...]]], timeout: float
) -> list[Any]:
    """`calls` has a node's id and the arguments for each. A call that fails or is too slow gives Ray's error."""
    task = ray.remote(num_cpus=0, max_retries=0)(function)
    pending = [task.options(scheduling_strategy=on_node(node)).remote(*args) for node, args in calls]
    return get_all(pending, timeout)


def get_all(pending: list[Any], timeout: float) -> list[Any]:
    """The value of each object reference, or Ray's error for it."""

    def value(reference: Any) -> Any:
        try:
            return ray.get(reference, timeout=0)
        except ray.exceptions.RayError as error:
            return error

    ray.wait(pending, num_returns=len(pending), timeout=timeout)
    return list(map(value, pending))
