"""Moves the worker pods of a live RayJob off the Kubernetes nodes that its run has left out.

KubeRay ignores a change to a RayJob's `rayClusterSpec`. It makes each new pod from the RayCluster's template, and
leaves running pods as they are. So the ban goes into the RayCluster, and then the pod is deleted. Kueue compares only
the RayJob's containers, tolerations and counts with what it admitted, so the job keeps its place.

A mere preference would not do: the scheduler would put the pod back if only that node is free, and a cluster autoscaler
would add none. The ban is lifted if a pod cannot be placed under it.
"""

import logging
import time

from ....run.errors import XTrainError
from ....run.values import Json
from ...jobs import UnreachableError
from .affinity import affinity_away_from, forbids
from .api import Namespace, seconds_of
from .pods import is_head, is_unschedulable

log = logging.getLogger(__name__)

PLACEMENT_WAIT = 300.0
"""Seconds for which a pod waits for another node, which a cluster autoscaler may have to start."""

PERMISSIONS = [("get", "rayclusters.ray.io"), ("patch", "rayclusters.ray.io"), ("delete", "pods")]
"""The permissions that moving a pod takes, each as a verb and a resource. A task that lacks them still trains."""

_USED_ANYWAY = "xtrain/nodes-used-anyway"
"""The RayCluster's annotation that lists the nodes whose ban was lifted, so that a later watcher does not renew it."""


class PodMover:
    def __init__(self, namespace: Namespace, schedule_timeout: float | None) -> None:
        self._namespace = namespace
        self._wait = PLACEMENT_WAIT
        if schedule_timeout:  # the pod must still have time to start on the node that was left out
            self._wait = min(PLACEMENT_WAIT, schedule_timeout / 2)
        self._used_anyway: set[str] = set()
        self._is_refused = False

    def move(self, ray_job: Json, pods: list[Json], nodes: set[str]) -> list[str]:
        """Take the next step away from `nodes`, if one is due. Returns lines for the task's log."""
        workers = [pod for pod in pods if not is_head(pod) and not pod["metadata"].get("deletionTimestamp")]
        banned = nodes - self._used_anyway
        misplaced = [pod for pod in workers if _node_of(pod) in banned]
        stuck = [pod for pod in workers if self._is_stuck(pod, nodes)]
        if self._is_refused or not (misplaced or stuck):
            return []
        try:
            self._namespace.require(PERMISSIONS)  # a ban that cannot be lifted must not be written
            return self._replace(ray_job, misplaced, stuck, nodes)
        except UnreachableError as error:  # also if the RayCluster changed meanwhile
            log.debug("The pods are moved at a later poll: %s", error)
            return []
        except XTrainError as error:
            self._is_refused = True
            return [f"Pods cannot be moved off the nodes that were left out ({_listed(nodes)}). {error}"]

    def _is_stuck(self, pod: Json, nodes: set[str]) -> bool:
        if not is_unschedulable(pod) or not any(forbids(pod["spec"], node) for node in nodes):
            return False
        return time.time() - seconds_of(pod["metadata"]["creationTimestamp"]) >= self._wait

    def _replace(self, ray_job: Json, misplaced: list[Json], stuck: list[Json], nodes: set[str]) -> list[str]:
        cluster = self._namespace.ray_cluster(ray_job["status"]["rayClusterName"])
        if cluster is None:
            return []
        stored = cluster["metadata"].get("annotations", {}).get(_USED_ANYWAY, "")
        used_anyway = set(stored.split())
        for pod in stuck:
            used_anyway |= {node for node in nodes if forbids(pod["spec"], node)}
        misplaced = [pod for pod in misplaced if _node_of(pod) not in used_anyway]
        if misplaced or stuck:
            self._write_affinity(ray_job, cluster, nodes, used_anyway)
        for pod in misplaced + stuck:
            self._namespace.delete_pod(pod["metadata"]["name"])

        lines = []
        for node in sorted(used_anyway - self._used_anyway):
            lines.append(f"The node {node} was left out, but is used: no other had room within {self._wait:g} s.")
        for pod in misplaced:
            lines.append(f"Replacing the pod {pod['metadata']['name']}, as its node {_node_of(pod)} was left out.")
        self._used_anyway = used_anyway
        return lines

    def _write_affinity(self, ray_job: Json, cluster: Json, nodes: set[str], used_anyway: set[str]) -> None:
        """Each group's affinity is made anew from the RayJob's, which has no ban of ours."""
        originals = {group["groupName"]: group for group in ray_job["spec"]["rayClusterSpec"]["workerGroupSpecs"]}
        groups = cluster["spec"]["workerGroupSpecs"]
        for group in groups:
            original = originals.get(group["groupName"], group)["template"]["spec"]
            group["template"]["spec"]["affinity"] = affinity_away_from(original, nodes, nodes - used_anyway)
        metadata = {
            # The patch replaces the whole list, so it must fail if Ray's autoscaler has changed that meanwhile.
            "resourceVersion": cluster["metadata"]["resourceVersion"],
            "annotations": {_USED_ANYWAY: " ".join(sorted(used_anyway))},
        }
        changes = {"metadata": metadata, "spec": {"workerGroupSpecs": groups}}
        self._namespace.patch_ray_cluster(cluster["metadata"]["name"], changes)


def _node_of(pod: Json) -> str:
    return str(pod["spec"].get("nodeName", ""))


def _listed(nodes: set[str]) -> str:
    return ", ".join(sorted(nodes))
