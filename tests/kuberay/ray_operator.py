"""Stands in for KubeRay's operator, and for Kueue's suspension of a queued RayJob.

It follows the state machines in rayjob_controller.go and raycluster_controller.go of KubeRay 1.7, for HTTPMode. It has
no autoscaler, and makes no Service.
"""

import calendar
import secrets
import time

import yaml

from airflow_provider_xtrain.launch.jobs import UnreachableError
from tests.kuberay.control_plane import RefusedError
from tests.kuberay.kubelet import OPTIONS_ANNOTATION
from tests.kuberay.stand_in import Controller, is_head, is_ready, now

_FINALIZER = "ray.io/rayjob-finalizer"
STATUS_CHECK_TIMEOUT = 20
"""KubeRay waits 300 s for a dashboard that does not answer."""


class Operator(Controller):
    def __init__(self, kubernetes, kubelet):
        super().__init__(kubernetes)
        self._kubelet = kubelet

    def reconcile(self):
        clusters = {cluster["metadata"]["name"]: cluster for cluster in self.kubernetes.list("rayclusters")}
        pods = self.kubernetes.list("pods")
        for name, cluster in clusters.items():
            self._reconcile_cluster(
                cluster, [pod for pod in pods if pod["metadata"]["labels"]["ray.io/cluster"] == name]
            )
        for job in self.kubernetes.list("rayjobs"):
            status = job.setdefault("status", {})
            if job["metadata"].get("deletionTimestamp"):
                self.kubernetes.patch("rayjobs", job, {"metadata": {"finalizers": []}})
                continue
            changes = self._next_status(job, clusters.get(status.get("rayClusterName")))
            if changes:
                if changes.get("jobDeploymentStatus") in ("Complete", "Failed", "ValidationFailed"):
                    changes["endTime"] = now()
                if any(status.get(key) != value for key, value in changes.items()):
                    self.kubernetes.set_status("rayjobs", job, **changes)

    def _next_status(self, job, cluster):
        spec, status = job["spec"], job["status"]
        stage = status.get("jobDeploymentStatus", "")
        problem = _invalid(spec)
        if problem:
            return (
                None
                if stage
                else _ended("ValidationFailed", f"The RayJob spec is invalid: {problem}", "ValidationFailed")
            )
        if not stage:
            is_new = "startTime" not in status
            queued = {"suspend": True} if is_new and "kueue.x-k8s.io/queue-name" in job["metadata"]["labels"] else {}
            self.kubernetes.patch("rayjobs", job, {"metadata": {"finalizers": [_FINALIZER]}, "spec": queued})
            name = f"{job['metadata']['name']}-{secrets.token_hex(3)[:5]}"
            return {"jobDeploymentStatus": "Initializing", "rayClusterName": name, "startTime": now()}
        if stage in ("Initializing", "Running"):
            age = _age(status["startTime"])
            if spec.get("suspend"):
                return {"jobDeploymentStatus": "Suspending"}
            if age > spec.get("activeDeadlineSeconds", age):
                return _ended("DeadlineExceeded", "The RayJob has passed the activeDeadlineSeconds.")
            if stage == "Initializing" and age > spec.get("preRunningDeadlineSeconds", age):
                return _ended("PreRunningDeadlineExceeded", "The RayJob has passed the preRunningDeadlineSeconds.")
            if cluster is None:
                return self._create_cluster(job)
            changes = {"rayClusterStatus": cluster.get("status", {})}
            if stage == "Running":
                return changes | self._check_job(job, cluster)
            return changes | ({"jobDeploymentStatus": "Running"} if cluster.get("status", {}).get("state") else {})
        if cluster and (stage == "Suspending" or spec.get("shutdownAfterJobFinishes")):
            self.kubernetes.delete("rayclusters", cluster)
        elif stage == "Suspending":
            cleared = dict.fromkeys(("rayClusterName", "rayClusterStatus", "jobStatus", "message"))
            return {"jobDeploymentStatus": "Suspended", **cleared}
        elif stage == "Suspended" and not spec.get("suspend"):
            return {"jobDeploymentStatus": None}
        return None

    def _check_job(self, job, cluster):
        spec, ray = job["spec"], self._kubelet.rays.get(cluster["metadata"]["name"])
        try:
            if ray is None:
                raise UnreachableError
            found = ray.jobs.find(spec["jobId"])
            if found is None:
                body = {"submission_id": spec["jobId"], "entrypoint": spec["entrypoint"], "metadata": spec["metadata"]}
                ray.jobs.submit(body | {"runtime_env": yaml.safe_load(spec["runtimeEnvYAML"])})
                return {}
        except UnreachableError as error:
            since = job["status"].get("jobStatusCheckFailureStartTime", now())
            if _age(since) > STATUS_CHECK_TIMEOUT:
                return _ended("JobStatusCheckTimeoutExceeded", f"Job status checks failed: {error}")
            return {"jobStatusCheckFailureStartTime": since}
        changes = {"jobStatus": found.status, "message": found.message, "jobStatusCheckFailureStartTime": None}
        if found.status == "FAILED":
            return changes | _ended("AppFailed", found.message)
        return changes if found.live else changes | {"jobDeploymentStatus": "Complete"}

    def _create_cluster(self, job):
        inherited = {key: job["metadata"][key] for key in ("labels", "annotations")}
        metadata = {"name": job["status"]["rayClusterName"], **inherited, "ownerReferences": [_owner(job)]}
        body = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata}
        self.kubernetes.create(
            "rayclusters", job["metadata"]["namespace"], body | {"spec": job["spec"]["rayClusterSpec"]}
        )

    def _reconcile_cluster(self, cluster, pods):
        failed = [pod for pod in pods if pod["status"]["phase"] == "Failed"]
        if failed:
            return self._delete_failed(cluster, failed[0])
        was_ready = cluster.get("status", {}).get("state") == "ready"
        keeps_no_head = was_ready and cluster["metadata"]["annotations"].get("ray.io/disable-provisioned-head-restart")
        if keeps_no_head and not any(map(is_head, pods)):
            return None
        groups = [cluster["spec"]["headGroupSpec"] | {"groupName": "headgroup", "replicas": 1}]
        groups += cluster["spec"].get("workerGroupSpecs", [])
        status = {"conditions": []}
        try:
            for group in groups:
                present = [pod for pod in pods if pod["metadata"]["labels"]["ray.io/group"] == group["groupName"]]
                for _ in range(group["replicas"] - len(present)):
                    self._create_pod(cluster, group)
        except RefusedError as error:
            failure = {"type": "ReplicaFailure", "status": "True", "reason": "FailedCreateWorkerPod"}
            message = f"FailedCreateWorkerPod\n{error}"
            status = {"conditions": [failure | {"message": message, "lastTransitionTime": now()}]}
        if sum(map(is_ready, pods)) == sum(group["replicas"] for group in groups):
            status["state"] = "ready"
        return self.kubernetes.set_status("rayclusters", cluster, **status)

    def _delete_failed(self, cluster, pod):
        self.kubernetes.delete("pods", pod, gracePeriodSeconds=0)
        kind, metadata = "head" if is_head(pod) else "worker", pod["metadata"]
        ended = pod["status"].get("containerStatuses", [{}])[0].get("state", {}).get("terminated")
        state = "nil"
        if ended:  # as Go prints it
            state = (
                f"&ContainerStateTerminated{{ExitCode:{ended['exitCode']},Signal:0,Reason:{ended['reason']},Message:,}}"
            )
        message = (
            f"Deleted {kind} Pod {metadata['namespace']}/{metadata['name']}; Pod status: Failed; "
            f"Pod restart policy: Never; Ray container terminated status: {state}"
        )
        self.event("RayCluster", cluster, f"Deleted{kind.title()}Pod", message)

    def _create_pod(self, cluster, group):
        name, kind = cluster["metadata"]["name"], "head" if group["groupName"] == "headgroup" else "worker"
        limits = group["template"]["spec"]["containers"][0].get("resources", {}).get("limits", {})
        given, resources = group.get("rayStartParams", {}), group.get("resources", {})
        cpus = resources.get("CPU") or given.get("num-cpus") or limits.get("cpu", 1)
        gpus = resources.get("GPU") or given.get("num-gpus") or limits.get("nvidia.com/gpu", 0)
        metadata = {
            "generateName": f"{name}-head-" if kind == "head" else f"{name}-{group['groupName']}"[:50] + "-worker-",
            "labels": {"ray.io/cluster": name, "ray.io/node-type": kind, "ray.io/group": group["groupName"]},
            "annotations": {OPTIONS_ANNOTATION: f"--num-cpus={cpus} --num-gpus={gpus}"},
            "ownerReferences": [_owner(cluster)],
        }
        pod = {"metadata": metadata, "spec": group["template"]["spec"]}
        self.kubernetes.create("pods", cluster["metadata"]["namespace"], pod)


def _invalid(spec):
    """The rules of utils/validation.go that a generated manifest could break."""
    cluster = spec["rayClusterSpec"]
    if cluster.get("authOptions") and not cluster.get("rayVersion"):
        return "authOptions.mode is 'token' but RayVersion was not specified"
    for group in cluster.get("workerGroupSpecs", []):
        if group["minReplicas"] > group["maxReplicas"]:
            return f"worker group {group['groupName']} has minReplicas greater than maxReplicas"
        if group.get("resources") and {"num-cpus", "num-gpus", "memory", "resources"} & group["rayStartParams"].keys():
            return "resource fields should not be set in both rayStartParams and Resources"
    return None


def _ended(reason, message, stage="Failed"):
    return {"jobDeploymentStatus": stage, "reason": reason, "message": message}


def _owner(resource):
    identity = {key: resource["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": "ray.io/v1", "kind": resource["kind"], "controller": True, **identity}


def _age(timestamp):
    return time.time() - calendar.timegm(time.strptime(timestamp, "%Y-%m-%dT%H:%M:%SZ"))
