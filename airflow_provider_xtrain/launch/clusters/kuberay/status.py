"""Judges the state of an attempt's job by what Kubernetes shows of its RayJob. It sends no request."""

import re
import time
from collections.abc import Callable
from dataclasses import replace

from ....run.failures.outcome import Outcome
from ....run.values import Json
from ...jobs import Job
from .manifests import runs_on_another_cluster
from .pods import (
    Wait,
    has_ended,
    is_head,
    is_head_name,
    lost_pods,
    wait_of_pods,
    wait_of_refused_pods,
    wait_of_warnings,
)
from .ray_cluster import QUEUE_LABEL

FINISHED = ("Complete", "Failed", "ValidationFailed")
_MOST_PODS_LOST_AT_START = 3
_NO_OPERATOR = "KubeRay's operator has not taken up the RayJob. Check that it runs, and watches this namespace."
_OPERATOR_PATIENCE = 120.0


def stage_of(ray_job: Json) -> str:
    """The RayJob's stage, which is empty until KubeRay's operator has seen it."""
    return str(ray_job.get("status", {}).get("jobDeploymentStatus", ""))


class RayJobStatus:
    """Judges one RayJob. It remembers lost pods, and for how long the cluster has been stuck."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lost: dict[str, Outcome] = {}
        self._stuck_since: float | None = None

    def job(
        self, ray_job: Json, pods: list[Json], events: list[Json], has_trained: bool, has_fresh_heartbeat: bool = False
    ) -> Job:
        """The state of the job. `has_trained` says that the attempt's driver has started at some time."""
        stage = stage_of(ray_job)
        status = ray_job.get("status", {})
        if status.get("rayClusterName"):
            telling_pods = [] if stage in FINISHED else pods  # KubeRay itself ends the pods of a finished job
            self._lost |= lost_pods(status["rayClusterName"], telling_pods, events)
        if stage in FINISHED:
            job = self._finished(status)
        elif ray_job["metadata"].get("deletionTimestamp"):
            job = _over(Outcome("lost", "its RayJob was deleted"))
        elif stage == "Running":
            job = self._running(ray_job, pods, events)
        elif has_trained:
            job = _suspended(stage, pods, has_fresh_heartbeat)
        else:
            job = self._starting(ray_job, pods, events)
        return replace(job, lost_pods=dict(self._lost))

    def _finished(self, status: Json) -> Job:
        reason = status.get("reason")
        message = status.get("message", "")
        if status["jobDeploymentStatus"] == "ValidationFailed":
            return _over(
                Outcome("bad_input", f"KubeRay refuses it: {message}. Correct that in `kuberay`.", permanent=True)
            )
        if reason == "PreRunningDeadlineExceeded":
            return _over(Outcome("unschedulable", "its cluster was not up within schedule_timeout"))
        if reason == "DeadlineExceeded":
            return _over(Outcome("stopped", "KubeRay ended it, as the task's execution_timeout had passed"))
        if status.get("jobStatus") in ("SUCCEEDED", "FAILED", "STOPPED"):
            found = re.search(r"failed with exit code (-?\d+)", message)
            exit_code = int(found[1]) if found else None
            return Job(status["jobStatus"], message, exit_code)
        return _over(self._lost_head() or Outcome("lost", f"KubeRay gave the cluster up ({reason}): {message}"))

    def _running(self, ray_job: Json, pods: list[Json], events: list[Json]) -> Job:
        # KubeRay itself takes five minutes to give up. On another cluster, only the heartbeat shows a lost head.
        if not runs_on_another_cluster(ray_job) and not _has_live_head(pods):
            return _over(self._lost_head() or Outcome("lost", "its cluster's head pod is gone"))
        wait = _wait(ray_job, pods, events)
        waiting_for = wait.reason if wait else ""
        if ray_job["status"].get("jobStatus", "") not in ("", "PENDING"):
            return Job("RUNNING", waiting_for=waiting_for)
        return Job(
            "PENDING", waiting_for=waiting_for or "The cluster is up, and Ray is setting up the job's runtime_env."
        )

    def _starting(self, ray_job: Json, pods: list[Json], events: list[Json]) -> Job:
        # KubeRay replaces a pod that fails as it starts, without end. Evictions are no sign of a wrong pod.
        crashed = [outcome for outcome in self._lost.values() if outcome.cause != "preempted"]
        if crashed and (crashed[-1].permanent or len(crashed) >= _MOST_PODS_LOST_AT_START * max(len(pods), 1)):
            return _over(replace(crashed[-1], message=f"as the cluster started, {crashed[-1].message}"))
        wait = _wait(ray_job, pods, events) or Wait("KubeRay is starting the cluster.")
        if wait.failure is None:
            self._stuck_since = None
        else:
            if self._stuck_since is None:
                self._stuck_since = self._clock()
            if self._clock() - self._stuck_since >= wait.patience:
                return _over(wait.failure)
        return Job("PENDING", waiting_for=wait.reason)

    def _lost_head(self) -> Outcome | None:
        return next((outcome for name, outcome in reversed(self._lost.items()) if is_head_name(name)), None)


def _suspended(stage: str, pods: list[Json], has_fresh_heartbeat: bool) -> Job:
    """KubeRay deletes a suspended job's pods. The job saves in their grace period, so it must not be fenced yet.

    The RayJob names those pods only while it is `Suspending`, which is over long before they have ended.
    """
    if has_fresh_heartbeat or (stage == "Suspending" and _has_live_head(pods)):
        return Job("RUNNING", waiting_for="The RayJob was suspended. The job may save until its pods have ended.")
    return _over(Outcome("preempted", "its RayJob was suspended, as Kueue does to make room for another"))


def _has_live_head(pods: list[Json]) -> bool:
    return any(is_head(pod) and not has_ended(pod) for pod in pods)


def _wait(ray_job: Json, pods: list[Json], events: list[Json]) -> Wait | None:
    metadata = ray_job["metadata"]
    if ray_job["spec"].get("suspend"):
        queue = metadata.get("labels", {}).get(QUEUE_LABEL)
        if not queue:
            return Wait("The RayJob is suspended.")
        return Wait(f"Queued in Kueue's queue {queue!r}. `kubectl get workloads -n {metadata['namespace']}` says why.")
    if runs_on_another_cluster(ray_job):
        if stage_of(ray_job) == "Running":
            return None
        return Wait("MultiKueue is starting the cluster on another Kubernetes cluster.")
    if not stage_of(ray_job):
        return Wait("KubeRay is starting the cluster.", Outcome("unschedulable", _NO_OPERATOR), _OPERATOR_PATIENCE)
    conditions = ray_job["status"].get("rayClusterStatus", {}).get("conditions", [])
    holding = [condition for condition in conditions if condition["status"] == "True"]
    refusals = [condition["message"] for condition in holding if condition["type"] == "ReplicaFailure"]
    if not pods and not refusals:
        names = metadata["name"], ray_job["status"].get("rayClusterName")
        return wait_of_warnings([event for event in events if event["involvedObject"].get("name") in names])
    of_pods = wait_of_pods(pods, events, own_secret=metadata["name"])
    if refusals and not (of_pods and of_pods.failure):
        return wait_of_refused_pods(refusals[0])
    return of_pods


def _over(outcome: Outcome) -> Job:
    return Job("FAILED", outcome=outcome)
