"""Makes, watches and deletes the RayJob of each attempt. It needs Kubernetes' API and the storage, and no more."""

import logging
import time
from functools import partial

from kubernetes.client import ApiClient

from ....lifecycle.finishing import request_stop
from ....run.errors import XTrainError
from ....run.journal.entries import KUBERAY
from ....run.journal.folder import Run
from ....run.journal.state import Attempt
from ....run.logs import ignoring
from ....run.values import Json
from ...jobs import Job, retry_while_unreachable
from ...request import JobRequest
from .. import ClusterProvider, Destination
from . import manifests, preflight
from .affinity import left_out_nodes
from .api import Namespace, seconds_of
from .status import FINISHED, stage_of
from .watch import RayJobWatch

log = logging.getLogger(__name__)

LEFT_OVER_AFTER = 600.0
"""Seconds for which a finished RayJob is left to its own task, which reads from it why the job ended."""

_ATTACH_TIMEOUT = 10.0


class KubeRayCluster(ClusterProvider):
    is_per_attempt = True

    def __init__(self, api: ApiClient, default_namespace: str) -> None:
        self._api = api
        self._default_namespace = default_namespace
        self._watches: dict[str, RayJobWatch] = {}

    def namespace_of(self, ray_cluster: Json) -> Namespace:
        return Namespace(self._api, ray_cluster["metadata"].get("namespace") or self._default_namespace)

    def prepare(self, run: Run, attempt: int, request: JobRequest) -> Destination:
        assert request.ray_cluster is not None
        namespace = self.namespace_of(request.ray_cluster)
        name = manifests.new_name(request.spec, attempt)
        manifest = manifests.ray_job(request, run.uri, attempt, name)
        checks = preflight.checks_before(namespace, manifest, manifests.forwards_keys(request))
        for check in checks.values():
            retry_while_unreachable(check, run.access.outage_timeout)
        _remove_left_over(namespace)
        for package in request.packages:
            run.store.write(manifests.package_path(attempt, package), package.in_one_folder())
        return Destination(KUBERAY + namespace.name, name)

    def submit(self, run: Run, attempt: Attempt, request: JobRequest, secrets_pad: str, deadline: float | None) -> None:
        avoided = left_out_nodes(run.journal.state)
        manifest = manifests.ray_job(request, run.uri, attempt.number, attempt.job_id, secrets_pad, deadline, avoided)
        retry_while_unreachable(partial(self._namespace(attempt).create_ray_job, manifest), run.access.outage_timeout)
        retry_while_unreachable(partial(self._complete, attempt, request, deadline), run.access.outage_timeout)

    def attach(self, run: Run, attempt: Attempt, request: JobRequest, deadline: float | None) -> None:
        try:
            retry_while_unreachable(partial(self._complete, attempt, request, deadline), _ATTACH_TIMEOUT)
        except XTrainError as error:  # the job is alive, so it is watched all the same
            log.warning("The RayJob keeps the deadline of the try that made it: %s", error)

    def find(self, run: Run, attempt: Attempt) -> Job | None:
        if not attempt.cluster.startswith(KUBERAY):
            return None
        if attempt.job_id not in self._watches:
            self._watches = {attempt.job_id: RayJobWatch(self._namespace(attempt), run, attempt)}
        return self._watches[attempt.job_id].job()

    def avoid_left_out_nodes(self, run: Run, attempt: Attempt) -> list[str]:
        watch = self._watches.get(attempt.job_id)
        return watch.avoid_left_out_nodes() if watch else []

    def stop(self, run: Run, attempt: Attempt) -> None:
        """The request goes through the storage, as deleting the RayJob would not wait for the job's last save."""
        request_stop(run, attempt.number)

    def clean_up(self, run: Run, attempt: Attempt) -> None:
        if attempt.cluster.startswith(KUBERAY):
            self._namespace(attempt).delete_ray_job(attempt.job_id)
            run.store.delete(manifests.packages_path(attempt.number))

    def describe(self, attempt: Attempt) -> str:
        return f"the RayJob {attempt.job_id} in the namespace {attempt.cluster.removeprefix(KUBERAY)}"

    def _namespace(self, attempt: Attempt) -> Namespace:
        return Namespace(self._api, attempt.cluster.removeprefix(KUBERAY))

    def _complete(self, attempt: Attempt, request: JobRequest, deadline: float | None) -> None:
        """Give the RayJob its Secret and this try's deadline. The try that made it may have died before that."""
        namespace = self._namespace(attempt)
        ray_job = namespace.ray_job(attempt.job_id)
        if ray_job is None:
            return
        secret = manifests.secret(request, ray_job)
        if secret:
            namespace.create_secret(secret)
        seconds = manifests.active_deadline(request.spec, deadline, attempt.started)
        if seconds != ray_job["spec"].get("activeDeadlineSeconds"):
            namespace.patch_ray_job(attempt.job_id, {"activeDeadlineSeconds": seconds})


def _remove_left_over(namespace: Namespace) -> None:
    """Delete the finished RayJobs of tasks that died. They have no pods, but each keeps its Secret."""
    with ignoring(XTrainError):
        for ray_job in namespace.our_ray_jobs():
            ended = ray_job.get("status", {}).get("endTime") or ray_job["metadata"]["creationTimestamp"]
            age = time.time() - seconds_of(ended)
            if stage_of(ray_job) in FINISHED and age > LEFT_OVER_AFTER:
                namespace.delete_ray_job(ray_job["metadata"]["name"])
