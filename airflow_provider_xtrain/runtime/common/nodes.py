"""Running a task or an actor on a chosen node."""

from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def on_node(node: str) -> Any:
    return NodeAffinitySchedulingStrategy(node, soft=False)
