"""From what Kubernetes shows to a job's state, a wait's reason and an attempt's cause."""

import time

import pytest

from airflow_provider_xtrain.launch.clusters.kuberay.status import RayJobStatus
from airflow_provider_xtrain.launch.watcher import outcome_of
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.leases.pod_status import PodStatus, explain_by_lost_pod
from airflow_provider_xtrain.run.store import Access

HEAD, WORKER = "job-abcde-head-11111", "job-abcde-workers-worker-22222"


def ray_job(stage, suspend=False, **status):
    metadata = {"name": "job", "namespace": "ml", "labels": {"kueue.x-k8s.io/queue-name": "research"}}
    status = {"jobDeploymentStatus": stage, "rayClusterName": "job-abcde", **status}
    return {"metadata": metadata, "spec": {"suspend": suspend}, **({"status": status} if stage else {})}


def pod(name, phase="Running", state=None, deleted=False, **status):
    labels = {"ray.io/node-type": "head" if name == HEAD else "worker"}
    containers = [{"name": "ray", "image": "lm:1", "state": state or {"running": {}}}]
    ready = [{"type": "Ready", "status": str(phase == "Running")}]
    return {
        "metadata": {"name": name, "labels": labels, **({"deletionTimestamp": "now"} if deleted else {})},
        "spec": {"nodeName": f"node-of-{name}", "containers": [{"name": "ray", "image": "lm:1"}]},
        "status": {"phase": phase, "containerStatuses": containers, "conditions": ready, **status},
    }


def waiting(reason, message="", name=HEAD):
    return [pod(name, "Pending", {"waiting": {"reason": reason, "message": message}})]


def event(name, reason, message, **more):
    return {"involvedObject": {"name": name}, "reason": reason, "message": message, **more}


def deleted_by_kuberay(name, reason="OOMKilled", code=137):
    state = f"&ContainerStateTerminated{{ExitCode:{code},Signal:0,Reason:{reason},Message:,}}"
    said = f"Pod status: Failed; Pod restart policy: Never; Ray container terminated status: {state}"
    return event(
        "job-abcde", "DeletedWorkerPod", f"Deleted {'head' if name == HEAD else 'worker'} Pod ml/{name}; {said}"
    )


def refused(message):
    failure = {"type": "ReplicaFailure", "status": "True", "message": f'FailedCreateWorkerPod\npods "a-1" is {message}'}
    return ray_job("Initializing", rayClusterStatus={"conditions": [failure]})


def on_another_cluster(job):
    return job | {"spec": job["spec"] | {"managedBy": "kueue.x-k8s.io/multikueue"}}


STARTING, RUNNING = ray_job("Initializing"), ray_job("Running", jobStatus="RUNNING")
UNSCHEDULED = {"type": "PodScheduled", "status": "False", "message": "0/3 nodes are available"}
PREEMPTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "message": "for another"}


@pytest.mark.parametrize(
    ("job", "pods", "events", "said", "fails_after", "permanent"),
    [
        (ray_job("Suspended", suspend=True), [], [], "Queued in Kueue's queue 'research'", None, None),
        (STARTING, [pod(WORKER, "Pending", conditions=[UNSCHEDULED])], [], "a worker pod: 0/3 nodes", None, None),
        (STARTING, waiting("ContainerCreating"), [event(HEAD, "Pulling", "Pulling image")], "Pulling", None, None),
        (STARTING, waiting("CreateContainerConfigError", 'secret "job" not found'), [], "forwarded keys", None, None),
        (refused("forbidden: exceeded quota: team"), [], [], "quota is used up for now", None, None),
        (refused("forbidden: failed quota: must specify limits.cpu"), [], [], "must specify", 15, True),
        (STARTING, waiting("CreateContainerConfigError", 'secret "hub" not found'), [], '"hub"', 60, True),
        (STARTING, waiting("ErrImagePull", "dial tcp: i/o timeout"), [], "i/o timeout", 300, False),
        (STARTING, waiting("ErrImagePull", "429 Too Many Requests"), [], "429", 300, False),
        (STARTING, waiting("ContainerCreating"), [event(HEAD, "FailedMount", '"c" not found')], "mounted", 300, True),
        (STARTING, waiting("ErrImagePull", "401 Unauthorized"), [], "image_pull_secrets", 60, False),
        (STARTING, waiting("ErrImagePull", "no match for platform in manifest: not found"), [], "platform", 300, False),
        (STARTING, waiting("ErrImagePull", "content digest sha256:1: not found"), [], "digest", 300, False),
        (STARTING, waiting("ErrImagePull", "helper: executable file not found in $PATH"), [], "helper", 300, False),
        (STARTING, [pod(HEAD), *waiting("ErrImagePull", "403 Forbidden", WORKER)], [], f"node-of-{WORKER}", 300, False),
        (STARTING, [pod(HEAD), *waiting("ErrImagePull", "lm:1: not found", WORKER)], [], "node-of", 300, False),
        (STARTING, [pod(HEAD), *waiting("ErrImageNeverPull", name=WORKER)], [], "node-of", 300, False),
        (
            STARTING,
            waiting("ContainerCreating") + waiting("ErrImagePull", "manifest unknown", WORKER),
            [event(HEAD, "Pulling", "Pulling image")],
            "node-of",
            300,
            False,
        ),
        (
            STARTING,
            waiting("ContainerCreating"),
            [event(HEAD, "FailedMount", "driver name efs not found in the list of registered CSI drivers")],
            "CSI",
            300,
            False,
        ),
        (
            STARTING,
            waiting("CreateContainerConfigError", "failed to sync secret cache: timed out"),
            [],
            "sync",
            60,
            False,
        ),
        (on_another_cluster(ray_job("")), [], [], "MultiKueue", None, None),
        (on_another_cluster(STARTING), [], [], "MultiKueue", None, None),
        (ray_job(""), [], [], "KubeRay", 120, False),
        (refused('admission webhook "a" denied the request: no'), [], [], "pods: admission webhook", 15, True),
        (STARTING, [], [event("job", "FailedToCreateRayCluster", "refused", type="Warning")], "refused", 300, False),
        (STARTING, [pod(HEAD, conditions=[])], [event(HEAD, "Unhealthy", "probe failed")], "probe failed", 600, False),
        (STARTING, waiting("ImagePullBackOff"), [event(HEAD, "Pulling", "Pulling again")], "again", None, None),
        (STARTING, [pod(HEAD)], [deleted_by_kuberay(WORKER, "StartError", 128)], "KubeRay is starting", None, None),
    ],
)
def test_a_wait_has_a_reason_and_ends_only_if_nothing_will_change(job, pods, events, said, fails_after, permanent):
    now = 0
    status = RayJobStatus(lambda: now)
    for now in (0, (fails_after or 10**6) - 1):  # noqa: B007
        found = status.job(job, pods, events, has_trained=False)
        assert (found.status, said in found.waiting_for) == ("PENDING", True), found
    now += 1
    outcome = status.job(job, pods, events, has_trained=False).outcome
    assert (outcome and outcome.permanent) == permanent


@pytest.mark.parametrize(
    ("job", "pods", "events", "cause", "permanent"),
    [
        (STARTING, waiting("ErrImagePull", "manifest unknown"), [], "bad_input", True),
        (
            STARTING,
            waiting("ImagePullBackOff") + waiting("ImagePullBackOff", name=WORKER),
            [event(HEAD, "Failed", "Failed to pull: lm:1: not found")],
            "bad_input",
            True,
        ),
        (STARTING, [pod(WORKER, "Pending", containerStatuses=[]), *waiting("InvalidImageName")], [], "bad_input", True),
        (STARTING, [], [deleted_by_kuberay(HEAD, "Error", 127)], "bad_input", True),
        (STARTING, [], [deleted_by_kuberay(f"{WORKER}{number}") for number in range(3)], "out_of_memory", False),
        (STARTING, [], [event("job-abcde", "AutoscalerServiceAccountNotFound", "", type="Warning")], "bad_input", True),
        (RUNNING, [pod(WORKER)], [], "lost", False),
        (RUNNING, [pod(WORKER)], [deleted_by_kuberay(HEAD)], "out_of_memory", False),
        (RUNNING, [], [deleted_by_kuberay(HEAD, "Error"), event(HEAD, "Evicted", "low on disk")], "preempted", False),
        (RUNNING, [pod(HEAD, "Failed", reason="Evicted", message="low on memory")], [], "preempted", False),
        (
            ray_job("Failed", reason="JobStatusCheckTimeoutExceeded"),
            [],
            [deleted_by_kuberay(HEAD)],
            "out_of_memory",
            False,
        ),
        (ray_job("Failed", reason="JobStatusCheckTimeoutExceeded", jobStatus="RUNNING"), [], [], "lost", False),
        (ray_job("Failed", reason="PreRunningDeadlineExceeded"), [], [], "unschedulable", False),
        (ray_job("Failed", reason="DeadlineExceeded", jobStatus="RUNNING"), [], [], "stopped", False),
        (ray_job("Failed", jobStatus="FAILED", message="command failed with exit code 78"), [], [], "storage", True),
        (ray_job("Complete", jobStatus="STOPPED"), [], [], "stopped", False),
        (ray_job("Complete", jobStatus="SUCCEEDED"), [], [], "crashed", False),  # only the journal has results
        (ray_job("ValidationFailed", message="no"), [], [], "bad_input", True),
    ],
)
def test_the_cause_of_a_job_that_is_over(job, pods, events, cause, permanent):
    found = RayJobStatus().job(job, pods, events, has_trained=False)
    assert (found.live, outcome_of(found).cause, outcome_of(found).permanent) == (False, cause, permanent)


@pytest.mark.parametrize("stage", ["Suspending", "Suspended", "", "Initializing"])
def test_a_job_that_has_trained_and_waits_again_was_preempted(stage):
    assert RayJobStatus().job(ray_job(stage), [], [], has_trained=True).outcome.cause == "preempted"


def test_a_suspended_job_may_save_while_its_head_pod_shuts_down():
    assert RayJobStatus().job(ray_job("Suspending", suspend=True), [pod(HEAD, deleted=True)], [], True).live


def test_a_job_on_another_cluster_runs_although_no_pod_is_seen():
    assert RayJobStatus().job(on_another_cluster(RUNNING), [], [], has_trained=True).status == "RUNNING"


def test_a_head_that_is_being_preempted_may_save_and_its_cause_is_remembered():
    status = RayJobStatus()
    assert status.job(RUNNING, [pod(HEAD, deleted=True, conditions=[PREEMPTED])], [], True).live
    assert status.job(RUNNING, [], [], True).outcome.message == f"the pod {HEAD} was preempted: for another"


def test_a_workers_trouble_does_not_end_a_running_job():
    stuck = pod(WORKER, "Pending", {"waiting": {"reason": "ErrImagePull", "message": "not found"}})
    scaled_down = pod("job-abcde-3", "Failed", {"terminated": {"exitCode": 143}}, deleted=True)
    found = RayJobStatus().job(RUNNING, [pod(HEAD), stuck, scaled_down], [deleted_by_kuberay("job-abcde-4")], True)
    assert (found.status, list(found.lost_pods)) == ("RUNNING", ["job-abcde-4"])
    assert "cannot be pulled" in found.waiting_for


def test_a_lost_pod_is_logged_once_and_explains_only_a_failure_that_follows_it(tmp_path, monkeypatch):
    store, lost = Access().open(str(tmp_path)), {WORKER: Outcome("out_of_memory", "it was OOMKilled")}
    assert PodStatus(store, 1).update("a pull", lost) == ["A pod is lost: it was OOMKilled", "Waiting: a pull"]
    assert PodStatus(store, 1).update("", lost) == []

    assert explain_by_lost_pod(store, 1, Outcome("node_lost", "")).cause == "out_of_memory"
    assert explain_by_lost_pod(store, 1, Outcome("user_error", "")).cause == "user_error"
    later = time.time() + 600
    monkeypatch.setattr(time, "time", lambda: later)
    assert explain_by_lost_pod(store, 1, Outcome("node_lost", "")).cause == "node_lost"
