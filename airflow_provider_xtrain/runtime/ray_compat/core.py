"""What we read of Ray Core's private parts."""

from typing import Any, NamedTuple

import ray
from ray.core.generated.gcs_pb2 import PlacementGroupTableData
from ray.util.placement_group import PlacementGroup


class ActorsPlacementGroup(NamedTuple):
    actor_id: str
    handle: Any
    is_placed: bool


def draining_nodes() -> list[str]:
    return list(ray._private.state.state.get_draining_nodes())


def placement_groups_of_actors() -> list[ActorsPlacementGroup]:
    """The placement groups that actors have made and not removed. Ray's public table does not say who made one."""
    table = ray._private.state.state._connect_and_get_accessor().get_placement_group_table()
    return [
        ActorsPlacementGroup(
            row.creator_actor_id.hex(),
            PlacementGroup(ray.PlacementGroupID(row.placement_group_id)),
            row.state == row.CREATED,
        )
        for row in map(PlacementGroupTableData.FromString, table)
        if row.state != row.REMOVED
        if not ray.ActorID(row.creator_actor_id).is_nil()
    ]


def remove_placement_groups_of(actor_id: str) -> None:
    for group in placement_groups_of_actors():
        if group.actor_id == actor_id:
            ray.util.remove_placement_group(group.handle)
