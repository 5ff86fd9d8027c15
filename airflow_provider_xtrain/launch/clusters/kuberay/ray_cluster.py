"""Makes the manifest of a RayCluster from the argument `kuberay`."""

import math
import re
from pathlib import Path
from typing import Any

from ....run.arguments.kuberay_checks import bytes_of, settings_or_manifest
from ....run.arguments.resources import resource_demand
from ....run.arguments.spec import Spec
from ....run.errors import InputError
from ....run.ray_versions import OLDEST, check_ray_version
from ....run.values import Json
from ...settings_files import read_settings

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"

_CPUS_PER_GPU = 4
_LEAST_CPUS = 2
"""The fewest CPUs that a pod asks for. Ray's own processes run there too."""

_GIB_PER_GPU = 16
_GIB_PER_CPU = 4
_HEAD_MEMORY = "8Gi"


def ray_cluster_of(given: Json | str, spec: Spec, folder: Path) -> Json:
    """The manifest has no name, and may have no namespace."""
    given = read_kuberay(given, folder)
    if "kind" not in given:
        return _from_settings(given, spec)
    version = given["spec"].get("rayVersion")
    if version:
        check_ray_version(str(version))
    return given


def read_kuberay(given: Json | str, folder: Path) -> Json:
    """The settings or the manifest. A path starts at `folder`."""
    if isinstance(given, dict):
        return given
    path = folder / Path(given).expanduser()
    return settings_or_manifest(_with_octal_modes(read_settings(path)), str(path))


def groups_of(cluster_spec: Json) -> list[Json]:
    """The head's group, and then the workers'."""
    return [cluster_spec["headGroupSpec"], *(cluster_spec.get("workerGroupSpecs") or [])]


def _with_octal_modes(value: Any, key: str = "") -> Any:
    """kubectl reads `defaultMode: 0644` as an octal number, and `read_settings` reads it as text."""
    if isinstance(value, dict):
        return {name: _with_octal_modes(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_octal_modes, value))
    if key in ("mode", "defaultMode") and re.fullmatch(r"0[0-7]+", str(value)):
        return int(value, 8)
    return value


def _from_settings(settings: Json, spec: Spec) -> Json:
    count, each = resource_demand(spec)
    per_pod, resources = _pod_for(each, settings)
    may_read_data = spec.datasets or spec.ray_script
    if may_read_data and resources["CPU"] - per_pod * each.get("CPU", 0) < 1:
        resources["CPU"] += 1  # else Ray Data's tasks would have none, and the workers would wait for their data
    fewest = math.ceil(count / per_pod)
    most = math.ceil(_most_workers(spec) / per_pod)
    scales = (bool(spec.sweep) or isinstance(spec.num_workers, list)) and "queue" not in settings
    if not scales:  # Kueue admits a cluster of one size, and refuses the autoscaler
        fewest = most
    limits = {
        "cpu": str(settings.get("cpus_per_pod") or max(resources["CPU"], _LEAST_CPUS)),
        "memory": _worker_memory(settings, resources, per_pod * each.get("memory", 0)),
    }
    if resources["GPU"]:
        limits["nvidia.com/gpu"] = str(resources["GPU"])
    worker = _pod("ray-worker", settings, limits) | _present(nodeSelector=settings.get("node_selector"))
    head = _pod("ray-head", settings, {"cpu": str(_LEAST_CPUS), "memory": settings.get("head_memory", _HEAD_MEMORY)})
    workers = {
        "groupName": "workers",
        "replicas": fewest,
        "minReplicas": fewest,
        "maxReplicas": most,
        "resources": {name: str(amount) for name, amount in resources.items()},
        "rayStartParams": {},
        "template": {"spec": worker},
    }
    labels = _present(**{QUEUE_LABEL: settings.get("queue")})
    autoscaling = {"enableInTreeAutoscaling": True, "autoscalerOptions": {"version": "v2"}} if scales else {}
    return {
        "kind": "RayCluster",
        "metadata": _present(namespace=settings.get("namespace"), labels=labels),
        "spec": {
            "rayVersion": "{}.{}.0".format(*OLDEST),  # KubeRay only checks with it which features it may use
            **autoscaling,
            "headGroupSpec": {"rayStartParams": {"num-cpus": "0", "num-gpus": "0"}, "template": {"spec": head}},
            "workerGroupSpecs": [workers],
        },
    }


def _most_workers(spec: Spec) -> int:
    workers = spec.num_workers or 1
    each = max(workers) if isinstance(workers, list) else workers
    if spec.sweep is None:
        return each
    limits = [limit for limit in (spec.sweep.max_concurrent_trials, spec.sweep.trial_count()) if limit]
    if not limits:
        raise InputError("This sweep's size is not known in advance. Set max_concurrent_trials to limit its cluster.")
    return each * min(limits)


def _pod_for(each: dict[str, float], settings: Json) -> tuple[int, dict[str, int]]:
    """How many workers a pod holds if `each` is what one needs, and the resources that Ray sees there."""
    if "gpus_per_pod" in settings and "GPU" not in each:
        raise InputError("kuberay has 'gpus_per_pod', but the workers use no GPU. Set use_gpu=True.")
    given = {"GPU": settings.get("gpus_per_pod", 0), "CPU": settings.get("cpus_per_pod", 0)}
    main = "GPU" if "GPU" in each else "CPU"
    given[main] = given[main] or math.ceil(each.get(main, 1))
    fitting = {name: int(given[name] / each[name] + 1e-6) for name in given if given[name] and name in each}
    for name, count in fitting.items():
        if count == 0:
            raise InputError(
                f"A worker needs {each[name]:g} {name}s. Raise kuberay['{name.lower()}s_per_pod'] to that."
            )
    per_pod = min(fitting.values(), default=1)
    gpus = given["GPU"]
    cpus = given["CPU"] or max(math.ceil(per_pod * each.get("CPU", 0)), _CPUS_PER_GPU * gpus)
    custom = {name: math.ceil(per_pod * each[name]) for name in each if name not in ("CPU", "GPU", "memory")}
    odd = [name for name in custom if not re.fullmatch(r"[\w.:/-]+", name)]
    if odd:  # KubeRay puts them in a command
        raise InputError(f"With kuberay, a resource's name may hold letters, digits and '._:/-'. Rename {odd[0]!r}.")
    return per_pod, {"CPU": cpus, "GPU": gpus, **custom}


def _worker_memory(settings: Json, resources: dict[str, int], reserved: float) -> str:
    """A worker pod's memory. `reserved` is what the pod's workers ask of Ray, in bytes."""
    memory = settings.get("memory")
    if memory:
        if bytes_of(memory) < reserved:
            raise InputError(f"A pod's workers ask for {reserved / 2**30:g}Gi. Raise kuberay['memory'] to that.")
        return str(memory)
    usual = _GIB_PER_GPU * resources["GPU"] or _GIB_PER_CPU * max(resources["CPU"], _LEAST_CPUS)
    return f"{max(usual, math.ceil(1.5 * reserved / 2**30))}Gi"  # Ray's object store takes up to 30%


def _pod(name: str, settings: Json, limits: Json) -> Json:
    volumes = list(settings.get("volumes", []))
    mounts = list(settings.get("volume_mounts", []))
    if not any(mount.get("mountPath") == "/dev/shm" for mount in mounts):
        # Data loaders and Ray's object store both use it, and a container gets 64 MB. Only what is used counts.
        volumes.append({"name": "xtrain-shm", "emptyDir": {"medium": "Memory", "sizeLimit": limits["memory"]}})
        mounts.append({"name": "xtrain-shm", "mountPath": "/dev/shm"})
    container = {"name": name, "image": settings["image"], "resources": {"requests": dict(limits), "limits": limits}}
    container |= _present(volumeMounts=mounts)
    return _present(
        serviceAccountName=settings.get("service_account"),
        imagePullSecrets=[{"name": secret} for secret in settings.get("image_pull_secrets", [])],
        tolerations=settings.get("tolerations"),
        containers=[container],
        volumes=volumes,
    )


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
