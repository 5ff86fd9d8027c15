"""The RayJob of one attempt, and the Secret with its forwarded keys."""

import json
import math
import re
import time
import uuid
from collections.abc import Collection
from dataclasses import replace

from ....run.arguments.spec import Spec
from ....run.journal.folder import attempt_path
from ....run.ray_versions import OLDEST
from ....run.values import Json
from ...bundle import Package
from ...request import JobRequest
from .affinity import affinity_away_from
from .ray_cluster import groups_of

OUR_LABEL = ("app.kubernetes.io/managed-by", "airflow-provider-xtrain")
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_DRAIN_VARIABLE = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
_DRAIN_SECONDS = 90
"""How long Ray keeps a deleted pod's processes up for a last save, if the task has no `stop_timeout`."""

_NODE_VARIABLE = {"name": "XTRAIN_KUBERNETES_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
"""Tells the job which Kubernetes node a pod is on, so that it can name the node that it leaves out."""

_WATCHER_GOES_FIRST = 60
"""Seconds added to KubeRay's own deadline, so that a task that still watches can say what it waited for."""


def new_name(spec: Spec, attempt: int) -> str:
    """A DNS label. It is short enough that KubeRay does not cut it in the names of pods."""
    program = re.sub(r"[^a-z0-9]+", "-", spec.program.lower())[-18:].strip("-")
    return "-".join(filter(None, ["xtrain", program, str(attempt), uuid.uuid4().hex[:10]]))


def packages_path(attempt: int) -> str:
    return attempt_path(attempt, "packages")


def package_path(attempt: int, package: Package) -> str:
    return f"{packages_path(attempt)}/{package.digest[:16]}.zip"


def ray_job(
    request: JobRequest,
    run_uri: str,
    attempt: int,
    name: str,
    secrets_pad: str = "",
    deadline: float | None = None,
    avoided_nodes: Collection[str] = (),
) -> Json:
    assert request.ray_cluster is not None
    root = run_uri if "://" in run_uri else f"file://{run_uri}"
    # Ray fetches the code with the pod's own variables, so those for the storage are the pod's and not the job's.
    job = replace(request, storage_variables={}).body(
        run_uri, attempt, name, secrets_pad, lambda package: f"{root}/{package_path(attempt, package)}"
    )
    metadata = request.ray_cluster["metadata"]
    wait = request.spec.schedule_timeout
    deadlines = {
        "preRunningDeadlineSeconds": wait and math.ceil(max(wait, 60)) + _WATCHER_GOES_FIRST,
        "activeDeadlineSeconds": active_deadline(request.spec, deadline, started=time.time()),
    }
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {
            "name": name,
            **metadata,
            "labels": {**metadata.get("labels", {}), OUR_LABEL[0]: OUR_LABEL[1]},
            "annotations": {
                **metadata.get("annotations", {}),
                "xtrain/run-uri": run_uri,
                "ray.io/disable-provisioned-head-restart": "true",
            },
        },
        "spec": {
            "submissionMode": "HTTPMode",  # the other modes need a submitter pod
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": 0,
            "backoffLimit": 0,
            **{key: seconds for key, seconds in deadlines.items() if seconds},
            "jobId": name,
            "entrypoint": job["entrypoint"],
            "metadata": job["metadata"],
            # JSON is YAML too, and the two sides cannot disagree on which values are text.
            "runtimeEnvYAML": json.dumps(job["runtime_env"], indent=2, ensure_ascii=False),
            "rayClusterSpec": _cluster_spec(request, name, avoided_nodes),
        },
    }


def active_deadline(spec: Spec, deadline: float | None, started: float) -> int | None:
    """The job stops by itself at the try's deadline. KubeRay ends one that has not, after time for its last save."""
    if deadline is None:
        return None
    return math.ceil(max(deadline - started, 0) + spec.longest_stop)


def secret(request: JobRequest, owner: Json) -> Json | None:
    """The Secret with the forwarded keys, if there are any. Kubernetes deletes it with `owner`, the stored RayJob."""
    keys = {name: value for name, value in request.storage_variables.items() if name in _KEYS}
    if not keys:
        return None
    name = owner["metadata"]["name"]
    reference = {"apiVersion": "ray.io/v1", "kind": "RayJob", "name": name, "uid": owner["metadata"]["uid"]}
    metadata = {"name": name, "labels": dict([OUR_LABEL]), "ownerReferences": [reference]}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True, "stringData": keys}


def forwards_keys(request: JobRequest) -> bool:
    return _KEYS[0] in request.storage_variables


def runs_on_another_cluster(ray_job: Json) -> bool:
    """Whether MultiKueue has taken the RayJob. It copies the status back, but the pods cannot be seen from here."""
    return bool(ray_job["spec"].get("managedBy") == "kueue.x-k8s.io/multikueue")


def _cluster_spec(request: JobRequest, name: str, avoided_nodes: Collection[str]) -> Json:
    assert request.ray_cluster is not None
    spec: Json = json.loads(json.dumps(request.ray_cluster["spec"]))  # a copy in which no two pods share a list
    spec.setdefault("rayVersion", "{}.{}.0".format(*OLDEST))
    spec.setdefault("authOptions", {"mode": "token"})  # else any pod of the Kubernetes cluster could submit jobs
    head, *workers = (group["template"]["spec"] for group in groups_of(spec))
    head["restartPolicy"] = "Never"
    _name_dashboard_port(spec["headGroupSpec"])
    for pod in workers:
        pod.setdefault("restartPolicy", "Never")  # so that KubeRay replaces a failed pod, and says why
    drain = math.ceil(request.spec.stop_timeout or _DRAIN_SECONDS)
    for pod in (head, *workers):  # the head commits the last save, and a preemption by Kueue deletes it too
        pod.setdefault("terminationGracePeriodSeconds", drain + 30)
        drain_variable = {"name": _DRAIN_VARIABLE, "value": str(drain)}
        _add_variables(pod, [*_variables(request, name), _NODE_VARIABLE, drain_variable])
        if avoided_nodes:  # only a preference: a ban needs a watcher that can lift it, so moving.py writes that
            pod["affinity"] = affinity_away_from(pod, avoided_nodes)
    return spec


def _name_dashboard_port(head_group: Json) -> None:
    """KubeRay finds the dashboard by its port's name, and adds its default ports only if there are none."""
    container = head_group["template"]["spec"]["containers"][0]
    ports = container.get("ports")
    if not ports or any(port.get("name") == "dashboard" for port in ports):
        return
    start_params = head_group.get("rayStartParams") or {}
    number = start_params.get("dashboard-port", 8265)
    others = [port for port in ports if str(port.get("containerPort")) != str(number)]
    container["ports"] = [*others, {"name": "dashboard", "containerPort": int(number)}]


def _add_variables(pod: Json, variables: list[Json]) -> None:
    """Add variables to the pod's Ray container, except those that it sets itself."""
    container = pod["containers"][0]
    own = container.get("env") or []
    taken = {variable.get("name") for variable in own}
    container["env"] = own + [variable for variable in variables if variable["name"] not in taken]


def _variables(request: JobRequest, secret_name: str) -> list[Json]:
    def variable(name: str, value: str) -> Json:
        if name in _KEYS:
            return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret_name, "key": name}}}
        value = request.runtime_env.get("env_vars", {}).get(name, value)
        return {"name": name, "value": value.replace("$", "$$")}  # Kubernetes would expand $(NAME)

    return [variable(name, value) for name, value in request.storage_variables.items()]
