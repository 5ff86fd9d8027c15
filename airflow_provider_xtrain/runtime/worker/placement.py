"""Keeps workers off the nodes that the failure policy avoids, while the cluster has room for them elsewhere."""

from collections.abc import Mapping, Sequence

import ray

from ...run.values import Json
from ..coordinator.health import Health
from ..coordinator.progress import Progress
from .context import CoordinatorCalls

_NODE_ID_LABEL = "ray.io/node-id"


def label_selector(
    coordinator: CoordinatorCalls, bundles: Sequence[Mapping[str, float]], has_waited: bool = False
) -> dict[str, str]:
    """What to add to each bundle's label selector. `has_waited` says that other nodes were found to be taken."""
    avoided = coordinator.call(Health.nodes_to_avoid)
    if not avoided:
        return {}
    alive = [node for node in ray.nodes() if node["Alive"]]
    hosts = ", ".join(sorted(node["NodeManagerHostname"] for node in alive if node["NodeID"] in avoided))
    if not hosts:
        return {}
    if has_waited or not have_room([node for node in alive if node["NodeID"] not in avoided], bundles):
        line = f"the cluster has no room for the workers without {hosts}, so they may run there despite its faults."
        coordinator.call(Progress.warn, line)
        return {}
    coordinator.call(Progress.tell, f"Placing the workers away from {hosts}.")
    return {_NODE_ID_LABEL: f"!in({','.join(sorted(avoided))})"}


def have_room(nodes: Sequence[Json], bundles: Sequence[Mapping[str, float]]) -> bool:
    """Whether the bundles would fit if nothing else ran on these nodes."""
    free = [dict(node["Resources"]) for node in nodes]
    for bundle in bundles:
        fitting = (room for room in free if all(room.get(name, 0) + 1e-6 >= need for name, need in bundle.items()))
        room = next(fitting, None)
        if room is None:
            return False
        for name, need in bundle.items():
            room[name] = room.get(name, 0) - need
    return True
