"""The check of the argument `kuberay`. Kubernetes checks the lists that go into the pods as they are."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import InputError, suggest
from ..values import Json
from .checks import Check, dict_of, mapping, names, text, whole

_LEAST_BYTES = 1 << 30
_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40}


def kuberay(value: Any, name: str) -> Json | str:
    """Accepts settings, a RayCluster's manifest, or the path of a file that holds either."""
    return text(value, name) if isinstance(value, str) else settings_or_manifest(value, name)


def settings_or_manifest(value: Any, name: str) -> Json:
    given = mapping(value, name)
    if "kind" in given:
        return _manifest(given, name)
    unknown = sorted(given.keys() - _SETTINGS.keys())
    if unknown:
        raise InputError(
            f"{name} has no setting {unknown[0]!r}. {suggest(unknown[0], _SETTINGS)} "
            "For anything else, give a whole RayCluster manifest."
        )
    settings = {key: _SETTINGS[key](item, f"{name}[{key!r}]") for key, item in given.items() if item is not None}
    if "image" not in settings:
        raise InputError(f"{name} needs an 'image' that has Ray, boto3 and your training's packages.")
    return settings


def bytes_of(memory: str) -> float:
    """Converts an amount of memory such as '64Gi' to bytes. Returns zero for any other text."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([MGT]i?)", memory)
    return float(found[1]) * _UNITS[found[2]] if found else 0


def _manifest(given: Json, name: str) -> Json:
    if given["kind"] != "RayCluster":
        raise InputError(f"{name} takes a RayCluster, not a {given['kind']}. The task makes the RayJob around it.")
    metadata = mapping(given.get("metadata"), f"{name}: metadata")
    spec = mapping(given.get("spec"), f"{name}: spec")
    worker_groups = _dicts(spec.get("workerGroupSpecs") or [], f"{name}: spec.workerGroupSpecs")
    _check_group(spec.get("headGroupSpec"), f"{name}: spec.headGroupSpec")
    for index, group in enumerate(worker_groups):
        _check_group(group, f"{name}: spec.workerGroupSpecs[{index}]")
    kept = {key: mapping(metadata.get(key), f"{name}: metadata.{key}") for key in ("labels", "annotations")}
    if metadata.get("namespace") is not None:
        kept["namespace"] = _namespace(metadata["namespace"], f"{name}: metadata.namespace")
    return {"kind": "RayCluster", "metadata": kept, "spec": spec}


def _check_group(group: Any, where: str) -> None:
    template = mapping(group, where).get("template")
    pod = mapping(template, f"{where}.template").get("spec")
    listed = mapping(pod, f"{where}.template.spec").get("containers")
    where += ".template.spec.containers"
    containers = _dicts(listed or [], where)
    if not containers:
        raise InputError(f"{where} must list the container that runs Ray.")
    for key in ("env", "ports"):
        _dicts(containers[0].get(key) or [], f"{where}[0].{key}")


def _matching(pattern: str, what: str) -> Check:
    def check(value: Any, name: str) -> str:
        given = text(value, name)
        if not re.fullmatch(pattern, given, re.ASCII):
            raise InputError(f"{name} must be {what}, not {given[:200]!r}.")
        return given

    return check


def _memory(value: Any, name: str) -> str:
    given = str(value).strip()
    if bytes_of(given) < _LEAST_BYTES:
        raise InputError(f"{name} must be an amount such as '64Gi', and at least '1Gi', not {value!r}.")
    return given


def _dicts(value: Any, name: str) -> list[Json]:
    if not isinstance(value, list) or not all(isinstance(item, Mapping) for item in value):
        raise InputError(f"{name} must be a list of dicts, as in a pod's manifest.")
    return value


def _label(value: Any, name: str) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


_namespace = _matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a name of lower-case letters, digits and '-'")
_name = _matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a name of lower-case letters, digits, '-' and '.'")
_SETTINGS: dict[str, Check] = {
    "image": _matching(r"(?!.*://)\w[\w.:/@-]*", "an image such as 'registry.example/lm:1.4'"),
    "namespace": _namespace,
    "queue": _name,
    "gpus_per_pod": whole(1, 1024),
    "cpus_per_pod": whole(1, 4096),
    "memory": _memory,
    "head_memory": _memory,
    "service_account": _name,
    "image_pull_secrets": names,
    "node_selector": dict_of(_label),
    "tolerations": _dicts,
    "volumes": _dicts,
    "volume_mounts": _dicts,
}
