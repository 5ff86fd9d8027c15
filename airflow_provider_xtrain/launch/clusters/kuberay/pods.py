"""Why pods have not started, and why they were lost, from their manifests and from events."""

import re
from dataclasses import dataclass

from ....run.failures.outcome import Outcome, shorten
from ....run.ray_versions import TESTED_RANGE
from ....run.values import Json

_PULL_FAILURES = ("InvalidImageName", "ErrImageNeverPull", "ErrImagePull", "ImagePullBackOff")
_NO_SUCH_IMAGE = re.compile(r"not ?found|manifest unknown|does not exist", re.I)
_NODE_LACKS_SOMETHING = re.compile(r"no match for platform|content digest|executable file not found", re.I)
"""These messages say "not found" about something other than the image."""

_DENIED = re.compile(r"denied|unauthorized|forbidden", re.I)
_IMAGE_ADVICE = "Check the image's name and tag. A private registry needs 'image_pull_secrets'."
_DELETED_BY_KUBERAY = re.compile(r"Deleted (?:head|worker) Pod [^/]+/([^;]+); .*terminated status: (.*)", re.DOTALL)
_PATIENCE = 300.0


@dataclass(frozen=True)
class Wait:
    """Why a cluster is not up."""

    reason: str
    failure: Outcome | None = None
    """The attempt's outcome if the cluster stays like this for `patience` seconds, before its job has started."""

    patience: float = 0.0


def is_head(pod: Json) -> bool:
    return bool(pod["metadata"].get("labels", {}).get("ray.io/node-type") == "head")


def is_head_name(name: str) -> bool:
    """Whether a pod was the head, going by its name, which is all that is left of a pod that is gone."""
    return bool(re.search(r"-head(-\w{5})?$", name))


def has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Failed", "Succeeded") or "terminated" in _ray_container(pod).get("state", {})


def is_unschedulable(pod: Json) -> bool:
    """Whether the scheduler has found no node for the pod."""
    unscheduled = _condition(pod, "PodScheduled", "False")
    return unscheduled is not None and unscheduled.get("reason") == "Unschedulable"


def unready(pods: list[Json]) -> list[Json]:
    """The pods that are on their way up. The head is first, as workers wait for it."""
    coming = [pod for pod in pods if not (has_ended(pod) or pod["metadata"].get("deletionTimestamp"))]
    return sorted((pod for pod in coming if not _condition(pod, "Ready", "True")), key=lambda pod: not is_head(pod))


def wait_of_pods(pods: list[Json], events: list[Json], own_secret: str) -> Wait | None:
    """The reason that tells most, of any pod."""
    # Of reasons that rank the same, the first is shown. A pod without a node tells more than an image being pulled.
    coming = sorted(unready(pods), key=is_unschedulable, reverse=True)
    waits = [_wait_of(pod, pods, _about(pod["metadata"]["name"], events), own_secret) for pod in coming]
    if not waits:
        return None
    return min(
        filter(None, waits),
        key=lambda wait: wait.patience if wait.failure else _PATIENCE + 1,
        default=Wait("Ray is starting in the pods."),
    )


def _wait_of(pod: Json, pods: list[Json], events: list[Json], own_secret: str) -> Wait | None:
    who = "the head pod" if is_head(pod) else "a worker pod"
    unscheduled = _condition(pod, "PodScheduled", "False")
    if unscheduled:
        return Wait(f"Kubernetes cannot place {who}: {unscheduled.get('message') or unscheduled.get('reason')}")
    for container in _container_statuses(pod):
        waiting = container.get("state", {}).get("waiting", {})
        reason = waiting.get("reason")
        message = waiting.get("message", "")
        if reason in _PULL_FAILURES:
            return _wait_of_failed_pull(pod, container, pods, events)
        if reason == "CreateContainerConfigError" and f'"{own_secret}"' in message:
            return Wait("The pods wait for the Secret with the forwarded keys.")
        if reason in ("CreateContainerConfigError", "CreateContainerError", "RunContainerError", "CrashLoopBackOff"):
            text = f"The container {container['name']} of {who} cannot start ({reason}): {message}"
            is_wrong = reason == "CreateContainerConfigError" and "timed out" not in message
            return Wait(text, Outcome("bad_input", text, permanent=is_wrong), 60)
    if pod["status"].get("phase") == "Pending" and events:
        if events[-1]["reason"] in ("FailedMount", "FailedAttachVolume"):
            text = f"A volume of {who} cannot be mounted: {events[-1]['message']}"
            is_missing = '" not found' in text  # a named Secret or ConfigMap, and not one node's storage driver
            return Wait(text, Outcome("bad_input", text, permanent=is_missing), _PATIENCE)
        if events[-1]["reason"] == "Pulling":
            return Wait(f"{events[-1]['message']} for {who}.")
    if pod["status"].get("phase") == "Running":
        return _wait_of_running(pod, who, events)
    return None


def _wait_of_failed_pull(pod: Json, container: Json, pods: list[Json], events: list[Json]) -> Wait:
    """The failure is permanent only if the image does not exist. `container` is the status of the one that waits."""
    waiting = container["state"]["waiting"]
    image = _images(pod).get(container["name"]) or container["image"]
    failures = [event["message"] for event in events if event["message"].startswith("Failed to pull")]
    said = waiting.get("message", "")
    if failures:
        said = failures[-1]
    said = said.rstrip(".")
    text = f"The image {image} cannot be pulled: {said}. {_IMAGE_ADVICE}"
    may_exist = any(_has_or_is_pulling(other, image) for other in pods)
    if not may_exist and _says_no_such_image(waiting["reason"], said):
        return Wait(text, Outcome("bad_input", text, permanent=True))
    if events and events[-1]["reason"] == "Pulling":  # the container keeps its reason while the node tries again
        return Wait(f"{events[-1]['message']}, after a pull that failed.")
    if may_exist:
        node = pod["spec"].get("nodeName")
        text = f"The image {image} cannot be pulled on the node {node}, though other pods have not failed to: {said}."
        return Wait(text, Outcome("crashed", text), _PATIENCE)
    if _DENIED.search(said):
        return Wait(text, Outcome("bad_input", text), 60)
    return Wait(text, Outcome("bad_input", text), _PATIENCE)


def _says_no_such_image(reason: str, message: str) -> bool:
    if reason in ("InvalidImageName", "ErrImageNeverPull"):
        return True
    return bool(_NO_SUCH_IMAGE.search(message)) and not _NODE_LACKS_SOMETHING.search(message)


def _has_or_is_pulling(pod: Json, image: str) -> bool:
    statuses = _container_statuses(pod)  # a pod that is on no node has none
    if not statuses or image not in _images(pod).values():
        return False
    reasons = [status.get("state", {}).get("waiting", {}).get("reason") for status in statuses]
    return not any(reason in _PULL_FAILURES for reason in reasons)


def _images(pod: Json) -> dict[str, str]:
    """Each container's image, by the container's name. A status may spell the same image in another way."""
    containers = [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]
    return {container["name"]: container["image"] for container in containers if "image" in container}


def _container_statuses(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _wait_of_running(pod: Json, who: str, events: list[Json]) -> Wait | None:
    for container in pod["status"].get("containerStatuses", []):
        ended = container.get("state", {}).get("terminated")
        if ended:  # a sidecar, such as the autoscaler
            text = f"The container {container['name']} of {who} has ended: {ended.get('reason')}."
            return Wait(text, Outcome("crashed", text), 60)
    probes = [event["message"] for event in events if event["reason"] == "Unhealthy"]
    if probes:
        text = f"Ray is not ready in {who}: {shorten(probes[-1], 300).strip()}"
        return Wait(text, Outcome("crashed", f"{text}. Check that the image has {TESTED_RANGE}."), 2 * _PATIENCE)
    return None


def wait_of_warnings(events: list[Json]) -> Wait | None:
    """Why there is no pod yet, going by the events of a RayJob and its RayCluster."""
    warnings = _oldest_first([event for event in events if event.get("type") == "Warning"])
    if not warnings:
        return None
    reason = warnings[-1]["reason"]
    text = f"KubeRay cannot make the cluster: {warnings[-1]['message']}"
    if reason == "AutoscalerServiceAccountNotFound" or reason.startswith("InvalidRayCluster"):
        return Wait(text, Outcome("bad_input", text, permanent=True))
    return Wait(text, Outcome("unschedulable", text), _PATIENCE)


def wait_of_refused_pods(message: str) -> Wait:
    """`message` is why Kubernetes did not let KubeRay create a pod."""
    without_heading = message.split("\n", 1)[-1]
    said = re.sub(r'(?s)^.*?[pP]ods? "[^"]*" is ', "", without_heading).rstrip(".")  # the pod's name differs each time
    if "exceeded quota" in said:
        return Wait(f"The namespace's quota is used up for now: {said}.")
    text = f"Kubernetes refuses the cluster's pods: {said}."
    if said.startswith(("forbidden", "invalid")) or "denied the request" in said:
        # KubeRay makes the autoscaler's service account a moment before it tries again.
        return Wait(text, Outcome("bad_input", f"{text} Correct that in `kuberay`.", permanent=True), 15)
    return Wait(text)


def lost_pods(ray_cluster: str, pods: list[Json], events: list[Json]) -> dict[str, Outcome]:
    """The lost pods whose cause is known. KubeRay deletes a failed pod at once, and then only its event tells."""
    lost = {}
    for event in events:
        deletion = _DELETED_BY_KUBERAY.match(event["message"])
        if deletion:
            name, printed_state = deletion.groups()
            lost[name] = _exit(name, _parse_state(printed_state))
    for pod in pods:
        ended = _ray_container(pod).get("state", {}).get("terminated")
        if ended and not pod["metadata"].get("deletionTimestamp"):  # the autoscaler deletes idle pods
            lost[pod["metadata"]["name"]] = _exit(pod["metadata"]["name"], ended)
    for event in events:
        name = event["involvedObject"].get("name", "")
        if event["reason"] in ("Evicted", "Preempted") and name.startswith(ray_cluster):
            lost[name] = _disruption(name, event["reason"], event["message"])
    for pod in pods:
        name = pod["metadata"]["name"]
        cause = _condition(pod, "DisruptionTarget", "True")
        if not cause and pod["status"].get("reason") == "Evicted":
            cause = pod["status"]
        if cause:
            lost[name] = _disruption(name, cause.get("reason", ""), cause.get("message", ""))
    return lost


def _parse_state(printed: str) -> Json:
    """The state of a container that has ended, from the text in which Go prints it."""
    code = re.search(r"ExitCode:([\w-]*)", printed)
    reason = re.search(r"Reason:([\w-]*)", printed)
    message = printed.partition("Message:")[2].partition(",StartedAt:")[0]
    return {"exitCode": code and int(code[1]), "reason": reason and reason[1], "message": message}


def _exit(pod: str, ended: Json) -> Outcome:
    """Why a pod was lost, going by `ended`, the state of its Ray container."""
    code = ended.get("exitCode")
    reason = ended.get("reason")
    said = shorten(ended.get("message", ""), 500)
    if reason == "OOMKilled":
        setting = "head_memory" if is_head_name(pod) else "memory"
        return Outcome("out_of_memory", f"the pod {pod} was OOMKilled. Raise kuberay[{setting!r}].")
    if code in (126, 127) or "executable file not found" in said:
        message = f"the pod {pod} could not run `ray start` (exit code {code}). Its image needs bash and ray[default]."
        return Outcome("bad_input", message, permanent=True)
    how = "" if code is None else f" with exit code {code}"
    return Outcome("node_lost", f"the pod {pod} ended{how}. {said}".strip())


def _disruption(pod: str, reason: str, message: str) -> Outcome:
    how = "preempted" if "Preempt" in reason else "evicted"
    return Outcome("preempted", f"the pod {pod} was {how}: {message}")


def _about(name: str, events: list[Json]) -> list[Json]:
    return _oldest_first([event for event in events if event["involvedObject"].get("name") == name])


def _oldest_first(events: list[Json]) -> list[Json]:
    return sorted(events, key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")


def _ray_container(pod: Json) -> Json:
    name = pod["spec"]["containers"][0]["name"]
    statuses = pod["status"].get("containerStatuses", [])
    return next((status for status in statuses if status["name"] == name), {})


def _condition(pod: Json, kind: str, status: str) -> Json | None:
    for condition in pod["status"].get("conditions", []):
        if condition["type"] == kind and condition["status"] == status:
            return dict(condition)
    return None
