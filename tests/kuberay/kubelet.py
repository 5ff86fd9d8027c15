"""Stands in for the kubelet: a scheduled pod becomes a real Ray node, with only the variables of its container.

An image is a name for how the pod behaves. Limits and volumes have no effect.
"""

import base64
import os
import threading
from unittest import mock

from airflow_provider_xtrain.launch.jobs import UnreachableError
from tests.kuberay.stand_in import Controller, is_head, is_ready
from tests.support.nodes import SMALL, GrowingRay, kill_all

IMAGE, SLOW_IMAGE, IMAGE_WITHOUT_RAY = (f"registry.example/{name}:1" for name in ("ray", "slow", "plain"))
OPTIONS_ANNOTATION = "test/ray-start"
_OF_THIS_MACHINE = ("PATH", "AWS_EC2_METADATA_DISABLED", "AWS_ENDPOINT_URL", "RAY_worker_niceness")


class PodRay(GrowingRay):
    def _is_ready(self):
        """So that `start` does not wait."""
        return True


class Kubelet(Controller):
    def __init__(self, kubernetes, folder, python):
        super().__init__(kubernetes)
        self.rays = {}
        """By the RayCluster's name."""
        self.services = {}
        """By the pod's name."""
        self._folder, self._python = folder, python
        self._lock = threading.Lock()

    def __exit__(self, *error):
        try:
            super().__exit__(*error)
        finally:
            for ray in self.rays.values():
                ray.stop()

    def end(self, pod, reason="Error", code=137, **status):
        """The pod's container ends at once, as when the kernel kills it."""
        with self._lock:
            self._kill(pod["metadata"]["name"])
            self._set(pod, "Failed", {"terminated": {"reason": reason, "exitCode": code}}, **status)

    def evict(self, pod):
        """As for a node that is short of disk."""
        message = "The node was low on resource: ephemeral-storage."
        self.event("Pod", pod, "Evicted", message)
        with self._lock:
            self._kill(pod["metadata"]["name"])
            self.kubernetes.set_status("pods", pod, phase="Failed", reason="Evicted", message=message, conditions=[])

    def reconcile(self):
        with self._lock:
            pods = self.kubernetes.list("pods")
            for name in self.services.keys() - {pod["metadata"]["name"] for pod in pods}:
                self._kill(name)
            for name in self.rays.keys() - {pod["metadata"]["labels"]["ray.io/cluster"] for pod in pods}:
                self.rays.pop(name).stop()
            for pod in pods:
                if pod["metadata"].get("deletionTimestamp"):
                    self._kill(pod["metadata"]["name"])
                    self.kubernetes.delete("pods", pod, gracePeriodSeconds=0)
                elif pod["spec"].get("nodeName") and pod["status"]["phase"] != "Failed":
                    self._run_pod(pod)

    def _run_pod(self, pod):
        image, name = pod["spec"]["containers"][0]["image"], pod["metadata"]["name"]
        if image == IMAGE_WITHOUT_RAY:
            self._set(pod, "Failed", {"terminated": {"reason": "Error", "exitCode": 127}})
        elif image != IMAGE:
            self._pull(pod, image)
        elif name not in self.services:
            self._start(pod)
        elif (code := self.services[name].process.poll()) is not None:
            self._kill(name)
            self._set(pod, "Failed", {"terminated": {"reason": "Error", "exitCode": abs(code)}})
        elif not is_ready(pod) and self._has_joined(pod):
            self._set(pod, "Running", {"running": {}}, conditions=[{"type": "Ready", "status": "True"}])

    def _pull(self, pod, image):
        if pod["status"].get("containerStatuses"):
            return
        self.event("Pod", pod, "Pulling", f'Pulling image "{image}"')
        waiting = {"reason": "ContainerCreating"}
        if image != SLOW_IMAGE:
            said = f'rpc error: code = NotFound desc = failed to resolve reference "{image}": {image}: not found'
            self.event("Pod", pod, "Failed", f'Failed to pull image "{image}": {said}')
            waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{image}"'}
        self._set(pod, "Pending", {"waiting": waiting})

    def _start(self, pod):
        name, cluster = pod["metadata"]["name"], pod["metadata"]["labels"]["ray.io/cluster"]
        variables = self._variables(pod)
        if variables is None:
            return
        options = [*pod["metadata"]["annotations"][OPTIONS_ANNOTATION].split(), SMALL, f"--node-name={name}"]
        if is_head(pod):
            self.rays[cluster] = ray = PodRay(self._folder / cluster, options, variables, self._python)
            ray.start()
            self.services[name] = ray.nodes[0]
            return
        ray = self.rays.get(cluster)
        if ray and self._nodes(ray):  # KubeRay's init container waits for the head
            with mock.patch.object(ray, "_env", variables):
                self.services[name] = ray.add_node(*options)

    def _variables(self, pod):
        """None while a Secret is missing."""
        secrets = {
            secret["metadata"]["name"]: secret
            for secret in self.kubernetes.list("secrets", pod["metadata"]["namespace"])
        }
        variables = {name: os.environ[name] for name in _OF_THIS_MACHINE}
        for variable in pod["spec"]["containers"][0].get("env", []):
            source = variable.get("valueFrom", {}).get("secretKeyRef")
            field = variable.get("valueFrom", {}).get("fieldRef", {})  # the API server adds an apiVersion to it
            if field.get("fieldPath") == "spec.nodeName":
                variables[variable["name"]] = pod["spec"]["nodeName"]
            elif source is None:
                variables[variable["name"]] = variable.get("value", "").replace("$$", "$")
            elif source["name"] in secrets:
                variables[variable["name"]] = base64.b64decode(secrets[source["name"]]["data"][source["key"]]).decode()
            else:
                message = f'secret "{source["name"]}" not found'
                self._set(pod, "Pending", {"waiting": {"reason": "CreateContainerConfigError", "message": message}})
                return None
        return variables

    def _has_joined(self, pod):
        ray = self.rays[pod["metadata"]["labels"]["ray.io/cluster"]]
        return pod["metadata"]["name"] in [node["node_name"] for node in self._nodes(ray)]

    def _nodes(self, ray):
        try:
            return ray.jobs.nodes()
        except UnreachableError:
            return []

    def _kill(self, name):
        service = self.services.pop(name, None)
        if service:
            kill_all(service)

    def _set(self, pod, phase, state, conditions=(), **status):
        container = pod["spec"]["containers"][0]
        about = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
        statuses = [about | {"ready": bool(conditions), "state": state}]
        self.kubernetes.set_status(
            "pods", pod, phase=phase, containerStatuses=statuses, conditions=conditions, **status
        )
