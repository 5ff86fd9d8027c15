"""What is checked before a RayJob is made. Each check raises an `InputError` that names the fix."""

from collections import defaultdict
from collections.abc import Callable
from decimal import Decimal
from functools import partial

from kubernetes.utils.quantity import parse_quantity

from ....run.errors import InputError
from ....run.values import Json
from .api import Namespace
from .manifests import runs_on_another_cluster

PERMISSIONS = {
    "rayjobs.ray.io": ("create", "get", "list", "patch", "delete"),
    "pods": ("list",),
    "events": ("list",),
    "resourcequotas": ("list",),
    "secrets": ("create",),
}
"""The part of docs/kuberay-role.yaml without which no RayJob is made. Only forwarded keys need a Secret."""


def checks_before(namespace: Namespace, ray_job: Json, forwards_keys: bool) -> dict[str, Callable[[], None]]:
    """The checks in the order in which they run, under the names that `xtrain check` shows."""
    return {
        "crd": partial(_check_crd, namespace),
        # All are checked first, because a RayJob that cannot be watched or deleted must not be made.
        "permissions": partial(namespace.require, permissions_needed(forwards_keys)),
        "dry run": partial(_check_dry_run, namespace, ray_job, forwards_keys),
        "quota": partial(_check_quotas, namespace, ray_job["spec"]["rayClusterSpec"]),
    }


def permissions_needed(forwards_keys: bool) -> list[tuple[str, str]]:
    """The permissions that a task must have, each as a verb and a resource."""
    return [(verb, kind) for kind, verbs in PERMISSIONS.items() for verb in verbs if forwards_keys or kind != "secrets"]


def _check_crd(namespace: Namespace) -> None:
    if not namespace.has_ray_jobs():
        raise InputError(
            f"Kubernetes at {namespace.host} lacks the CRD rayjobs.ray.io. Install KubeRay's operator, 1.7 or newer."
        )


def _check_dry_run(namespace: Namespace, ray_job: Json, forwards_keys: bool) -> None:
    admitted = namespace.create_ray_job(ray_job, dry_run=True)
    if forwards_keys and admitted and runs_on_another_cluster(admitted):
        raise InputError(
            "This queue uses MultiKueue, which runs the job on another cluster and does not copy the Secret with the "
            "forwarded keys. Drop forward_credentials, and give the pods access by kuberay['service_account']."
        )


def _check_quotas(namespace: Namespace, cluster_spec: Json) -> None:
    """Refuse a cluster that would not fit even if the namespace were empty. One that fits later waits.

    Kubernetes refuses only single pods, in the same words for both cases. The pods that fit would hold their GPUs.
    """
    needed = _demand(cluster_spec)
    for quota in namespace.quotas():
        if quota["spec"].get("scopes") or quota["spec"].get("scopeSelector"):  # it may not apply to these pods
            continue
        for resource, limit in quota["spec"].get("hard", {}).items():
            if needed[resource] > parse_quantity(limit):
                amount = f"{needed[resource] / 2**30:.4g}Gi" if "memory" in resource else f"{needed[resource]:f}"
                raise InputError(
                    f"The cluster needs {amount} of {resource}, and the quota {quota['metadata']['name']!r} of the "
                    f"namespace {namespace.name!r} allows {limit} in all. Ask for less, or have the quota raised."
                )


def _demand(cluster_spec: Json) -> dict[str, Decimal]:
    """What the cluster's first pods ask for in all, under each name that a quota may use."""
    groups = [(cluster_spec["headGroupSpec"], 1)]
    for group in cluster_spec.get("workerGroupSpecs") or []:
        replicas = max(group.get("replicas") or 0, group.get("minReplicas") or 0)
        hosts = group.get("numOfHosts") or 1
        groups.append((group, replicas * hosts))
    total: dict[str, Decimal] = defaultdict(Decimal)
    for group, count in groups:
        for name in ("pods", "count/pods"):
            total[name] += count
        for container in group["template"]["spec"]["containers"]:
            given = container.get("resources") or {}
            limits = given.get("limits") or {}
            for resource, amount in limits.items():
                total[f"limits.{resource}"] += count * parse_quantity(amount)
            requests = limits | (given.get("requests") or {})  # a request defaults to its limit
            for resource, amount in requests.items():
                for name in (resource, f"requests.{resource}"):
                    total[name] += count * parse_quantity(amount)
    return total
