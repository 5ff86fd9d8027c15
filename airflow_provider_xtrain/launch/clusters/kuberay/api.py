"""The requests that go to Kubernetes, with its refusals as errors that name the fix."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any

import urllib3
from kubernetes import client

from ....run.errors import InputError
from ....run.logs import ignoring
from ....run.values import Json
from ...jobs import UnreachableError
from .manifests import OUR_LABEL

ROLE_ADVICE = "Check the namespace's name, and bind the Role of docs/kuberay-role.yaml there."
_TIMEOUT = (5, 20)


def seconds_of(timestamp: str) -> float:
    """One of Kubernetes' timestamps, in Unix seconds."""
    return datetime.strptime(timestamp, "%Y-%m-%dT%H:%M:%S%z").timestamp()


class Namespace:
    """Each method sends its request once, and returns Kubernetes' JSON."""

    def __init__(self, api: client.ApiClient, name: str) -> None:
        self.name = name
        self.host = api.configuration.host
        self._core = client.CoreV1Api(api)
        self._custom = client.CustomObjectsApi(api)
        self._authorization = client.AuthorizationV1Api(api)
        self._ray_jobs = ("ray.io", "v1", name, "rayjobs")
        self._ray_clusters = ("ray.io", "v1", name, "rayclusters")

    def create_ray_job(self, manifest: Json, dry_run: bool = False) -> Json:
        """Returns the RayJob as the admission webhooks have changed it, or nothing if it was there already.

        Safe to repeat: the name is this attempt's alone, so a RayJob that has it is ours.
        """
        options = {"field_validation": "Strict"}
        if dry_run:
            options["dry_run"] = "All"
        return self._ask(self._custom.create_namespaced_custom_object, *self._ray_jobs, manifest, unless=409, **options)

    def ray_job(self, name: str) -> Json | None:
        return self._ask(self._custom.get_namespaced_custom_object, *self._ray_jobs, name, unless=404) or None

    def our_ray_jobs(self) -> list[Json]:
        return self._list(
            self._custom.list_namespaced_custom_object, *self._ray_jobs, label_selector="=".join(OUR_LABEL)
        )

    def patch_ray_job(self, name: str, spec: Json) -> None:
        self._ask(self._custom.patch_namespaced_custom_object, *self._ray_jobs, name, {"spec": spec}, unless=404)

    def delete_ray_job(self, name: str) -> None:
        """Kubernetes then deletes its RayCluster, pods and Secret."""
        self._ask(self._custom.delete_namespaced_custom_object, *self._ray_jobs, name, unless=404)

    def ray_cluster(self, name: str) -> Json | None:
        return self._ask(self._custom.get_namespaced_custom_object, *self._ray_clusters, name, unless=404) or None

    def patch_ray_cluster(self, name: str, changes: Json) -> None:
        self._ask(self._custom.patch_namespaced_custom_object, *self._ray_clusters, name, changes, unless=404)

    def delete_pod(self, name: str) -> None:
        """The pod gets its grace period, in which Ray drains it."""
        self._ask(self._core.delete_namespaced_pod, name, self.name, unless=404)

    def create_secret(self, manifest: Json) -> None:
        self._ask(self._core.create_namespaced_secret, self.name, manifest, unless=409)

    def pods(self, ray_cluster: str) -> list[Json]:
        return self._list(self._core.list_namespaced_pod, self.name, label_selector=f"ray.io/cluster={ray_cluster}")

    def events(self, field_selector: str) -> list[Json]:
        return self._list(self._core.list_namespaced_event, self.name, field_selector=field_selector)

    def quotas(self) -> list[Json]:
        return self._list(self._core.list_namespaced_resource_quota, self.name)

    def has_ray_jobs(self) -> bool:
        """Whether KubeRay's CRD is installed. Everyone may ask that."""
        found = self._ask(self._custom.get_api_resources, "ray.io", "v1", unless=404)
        return any(resource["name"] == "rayjobs" for resource in found.get("resources", []))

    def require(self, permissions: list[tuple[str, str]]) -> None:
        """Raise an error that names all the missing permissions. Each is a verb and a resource."""
        missing = [f"{verb} {resource}" for verb, resource in permissions if not self.may(verb, resource)]
        if missing:
            raise InputError(
                f"In the namespace {self.name!r}, this identity may not: {', '.join(missing)}. {ROLE_ADVICE}"
            )

    def may(self, verb: str, resource: str) -> bool:
        kind, _, group = resource.partition(".")
        review = {
            "spec": {"resourceAttributes": {"namespace": self.name, "verb": verb, "group": group, "resource": kind}}
        }
        answer = self._ask(self._authorization.create_self_subject_access_review, review)
        return bool(answer["status"]["allowed"])

    def _list(self, call: Callable[..., Any], *arguments: object, **options: object) -> list[Json]:
        return list(self._ask(call, *arguments, unless=None, **options)["items"] or [])

    def _ask(self, call: Callable[..., Any], *arguments: object, unless: int | None = None, **options: object) -> Json:
        """Send a request, and return its answer. That is empty if Kubernetes answers with the status `unless`."""
        try:
            reply = call(*arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT)
            status = reply.status
            body = reply.data
        except client.ApiException as error:
            status = error.status or 0
            body = error.body or error.reason or ""
        except (urllib3.exceptions.HTTPError, OSError) as error:
            status = 0
            body = str(error)
        answer: Json = {}
        with ignoring(ValueError, TypeError):
            answer = dict(json.loads(body))
        if 200 <= status < 300 and answer:
            return answer
        text = body.decode(errors="replace") if isinstance(body, bytes) else body
        # A proxy's 404 says nothing of a RayJob. The API server's own is a Status, or this text for an unknown path.
        is_from_kubernetes = answer.get("kind") == "Status" or text.strip() == "404 page not found"
        if status == unless and is_from_kubernetes:
            return {}
        said = str(answer.get("message") or text)[:2000].rstrip(". \n")
        if not is_from_kubernetes:
            status = 0  # as for no answer at all
        raise self._error(status, said)

    def _error(self, status: int, said: str) -> Exception:
        if "CERTIFICATE_VERIFY_FAILED" in said:
            return InputError(
                f"The certificate of Kubernetes at {self.host} is not trusted. Check the kubeconfig's CA."
            )
        if status in (0, 408, 409, 429) or status >= 500 or "exceeded quota" in said:
            return UnreachableError(f"Kubernetes at {self.host} gave no usable answer: {said}.")
        if status == 401:
            return InputError(f"Kubernetes at {self.host} does not accept the credentials. Renew them.")
        if status == 403 and " cannot " in said:
            return InputError(f"Kubernetes refuses: {said}. {ROLE_ADVICE}")
        if status == 404:
            return InputError(f"Kubernetes refuses: {said}. Check the namespace, and that KubeRay is installed.")
        if "enableInTreeAutoscaling" in said and "kueue" in said:
            return InputError(
                f"Kueue manages this namespace's jobs, and refuses a cluster that grows: {said}. Set kuberay['queue'] "
                "to a LocalQueue, such as 'default': the cluster then has its largest size from the start. In a "
                "whole manifest, turn enableInTreeAutoscaling off."
            )
        if "preRunningDeadlineSeconds" in said or "authOptions" in said:
            return InputError(f"Kubernetes refuses the RayJob: {said}. Upgrade KubeRay and its CRDs to 1.7.")
        return InputError(f"Kubernetes refuses the RayJob: {said}. Correct that in `kuberay`.")
