"""The promise on a cluster for each attempt: what is lost, what resumes, and that nothing stays."""

import json
import os
import subprocess
import sys
import time

import pytest
import yaml

from airflow_provider_xtrain.launch import launcher
from airflow_provider_xtrain.launch.clusters.kuberay.api import Namespace
from airflow_provider_xtrain.launch.watcher import ExecutionTimeoutError
from airflow_provider_xtrain.run.errors import InputError
from tests.kuberay.kubelet import IMAGE, SLOW_IMAGE
from tests.kuberay.stand_in import is_head, now
from tests.support.trainings import CODE, NO_TORCH, Trace
from tests.support.waiting import wait_for


class CrashError(Exception):
    """The task's process dies here."""


@pytest.fixture
def pod(kubernetes, namespace):
    return lambda head: next(pod for pod in kubernetes.list("pods", namespace) if is_head(pod) == head)


def waits_at(task, step):
    return task.until(lambda: task.trace.events("waiting", gate=step))


def test_a_lost_worker_is_replaced_and_a_lost_head_resumes_on_a_new_cluster(
    training, kubernetes, kubelet, namespace, pod
):
    task = training(config={"steps": 5, "wait_after": [1, 3], "variables": ["HUB"]}, secret_env={"HUB": "hub"})
    task.secrets = {"HUB": "a-secret-$(HOME)"}
    waits_at(task.start(), 1)
    (ray_job,), (secret,) = kubernetes.list("rayjobs", namespace), kubernetes.list("secrets", namespace)
    assert secret["metadata"]["ownerReferences"][0]["uid"] == ray_job["metadata"]["uid"]
    assert not [value for value in (os.environ["AWS_SECRET_ACCESS_KEY"], "a-secret") if value in json.dumps(ray_job)]
    assert task.trace.events("start")[0]["variables"] == task.secrets

    task.start()
    assert "Attaching to attempt 1" in task.log
    kubelet.end(pod(head=False), "OOMKilled")
    waits_at(task, 3)
    assert "was OOMKilled. Raise kuberay['memory']" in task.log
    assert len(task.state.attempts) == 1

    kubelet.evict(pod(head=True))
    error = task.finish()
    assert not isinstance(error, InputError)
    assert task.state.attempt.outcome.cause == "preempted"
    assert "was evicted: The node was low on resource" in str(error)

    assert task.succeed()["attempt_count"] == 2
    assert task.trace.steps() == [1, 2, 3, 4, 5]
    assert task.state.attempts[0].job_id != task.state.attempts[1].job_id
    assert not [name for name in task.run.store.files() if "/packages/" in name]


def test_a_worker_that_ends_the_attempt_gives_it_its_cause(training, kubelet, pod):
    task = training(config={"steps": 2, "wait_after": [1]}, max_failures=0)
    waits_at(task.start(), 1)
    kubelet.end(pod(head=False), "OOMKilled")

    assert "was OOMKilled" in str(task.finish())
    assert task.state.attempt.outcome.cause == "out_of_memory"


def test_kueue_preempts_and_a_second_start_of_the_attempt_writes_nothing(training, kubernetes, namespace):
    def suspend(value):
        kubernetes.patch("rayjobs", kubernetes.list("rayjobs", namespace)[0], {"spec": {"suspend": value}})

    def stage():
        return [job.get("status", {}).get("jobDeploymentStatus") for job in kubernetes.list("rayjobs", namespace)]

    def admit():
        wait_for(lambda: stage() == ["Suspended"], every=0.5)
        suspend(False)

    task = training(config={"steps": 4, "wait_after": [1, 2]}, kuberay={"image": IMAGE, "queue": "research"}).start()
    admit()
    waits_at(task, 1)
    suspend(True)
    assert "preempted: its RayJob was suspended" in str(task.finish())

    task.start()
    admit()
    waits_at(task, 2)
    suspend(True)  # from here on nobody watches
    admit()
    wait_for(lambda: stage() == ["Failed"], every=0.5)
    assert task.state.attempt.outcome.cause == "preempted"
    assert task.trace.steps() == [1, 2]

    task.start()
    assert "Resuming from step 2" in task.log
    task._supervisor.release()


def test_xtrain_run_outlasts_a_preemption_and_its_pods_know_their_node(kubernetes, namespace, tmp_path):
    def queued():
        ray_jobs = kubernetes.list("rayjobs", namespace)
        return [job for job in ray_jobs if job.get("status", {}).get("jobDeploymentStatus") == "Suspended"]

    def admit(attempt):
        (ray_job,) = wait_for(
            lambda: [job for job in queued() if f"-{attempt}-" in job["metadata"]["name"]], 300, every=1
        )
        return kubernetes.patch("rayjobs", ray_job, {"spec": {"suspend": False}})

    trace = Trace(tmp_path / "trace")
    command = [sys.executable, "-m", "airflow_provider_xtrain.cli", "run", "counting:train", "--storage=runs", "--json"]
    command += [f"--kuberay={{image: '{IMAGE}', queue: research}}", f"--code-dir={CODE}", f"--with=trainer={NO_TORCH}"]
    command += [f"--set=trace={trace.folder}", "--set=steps=3", "--set=wait_after=[1]"]
    command += ["--set=variables=[XTRAIN_KUBERNETES_NODE]"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            first = admit(1)
            wait_for(lambda: trace.events("waiting", gate=1), 300)
            kubernetes.patch("rayjobs", first, {"spec": {"suspend": True}})
            admit(2)
            result = json.loads(process.communicate(timeout=300)[0])
        finally:
            process.kill()
    assert (result["attempt_count"], trace.steps()) == (2, [1, 2, 3])
    assert trace.events("start")[0]["variables"] == {"XTRAIN_KUBERNETES_NODE": "node"}


def test_a_crash_between_any_two_writes_leaves_one_cluster_and_then_none(training, kubernetes, namespace, monkeypatch):
    def crash_at(method, action):
        def crash(*arguments, **options):
            if not options.get("dry_run"):
                raise CrashError

        with monkeypatch.context() as patch:
            patch.setattr(Namespace, method, crash)
            with pytest.raises(CrashError):
                action()

    monkeypatch.setattr(launcher, "SUBMIT_WAIT", 2)
    task = training(config={"steps": 2})
    crash_at("create_ray_job", task.start)
    assert (len(task.state.attempts), kubernetes.list("rayjobs", namespace)) == (1, [])

    crash_at("create_secret", task.start)
    wait_for(lambda: "CreateContainerConfigError" in json.dumps(kubernetes.list("pods", namespace)), every=0.5)
    task.start()
    assert "Attaching to attempt 2" in task.log

    crash_at("delete_ray_job", task.finish)
    wait_for(lambda: not kubernetes.list("pods", namespace), every=0.5)
    assert len(kubernetes.list("rayjobs", namespace)) == 1
    assert task.succeed()["attempt_count"] == 2
    assert task.trace.steps() == [1, 2]


def test_without_airflow_the_pods_end_and_a_later_task_removes_the_rest(training, kubernetes, namespace):
    def ray_jobs():
        return {job["metadata"]["name"]: job for job in kubernetes.list("rayjobs", namespace)}

    task = training(config={"steps": 10_000, "pause": 0.5}, orphan_timeout=10).start()
    task.until(task.trace.steps)
    wait_for(lambda: not kubernetes.list("pods", namespace), every=1)
    assert "orphan_timeout" in task.state.attempt.outcome.message
    assert len(kubernetes.list("secrets", namespace)) == 1

    live = training(kuberay={"image": SLOW_IMAGE}).start()
    assert task.attempt.job_id in ray_jobs()  # its own task may still want to read it
    kubernetes.set_status("rayjobs", ray_jobs()[task.attempt.job_id], endTime=now(-3600))
    later = training(kuberay={"image": SLOW_IMAGE}).start()
    wait_for(lambda: ray_jobs().keys() == {live.attempt.job_id, later.attempt.job_id})
    for unfinished in (live, later):
        unfinished._supervisor.release()


def test_a_time_out_removes_the_ray_job_and_its_secret(training, kubernetes, namespace):
    task = training(config={"steps": 10_000, "pause": 0.5}).start()
    task.until(task.trace.steps)
    task.start(deadline=time.time() + 5)
    with pytest.raises(ExecutionTimeoutError):
        task.finish()
    task._supervisor.release()
    task._supervisor.clean_up_after_timeout()

    assert "execution_timeout" in task.state.attempt.outcome.message
    wait_for(lambda: not kubernetes.list("rayjobs", namespace) and not kubernetes.list("secrets", namespace), every=1)


def test_an_api_server_that_hangs_costs_nothing(training, kubernetes):
    task = training(config={"steps": 2, "wait_after": [1]})
    waits_at(task.start(), 1)
    kubernetes.pause()
    try:
        task.until(lambda: "That does not mean that the job is dead" in task.log)
    finally:
        kubernetes.resume()
    task.trace.open(1)
    assert task.finish()["attempt_count"] == 1


def test_xtrain_run_with_a_manifest_is_stopped_from_elsewhere_and_resumes(namespace, tmp_path):
    """The storage is a folder, as on a volume that all pods mount. `xtrain stop` has no access to Kubernetes."""
    pod = {"spec": {"containers": [{"name": "ray", "image": IMAGE, "resources": {"limits": {"cpu": 1}}}]}}
    manifest = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "mine", "namespace": namespace}}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(manifest | {"spec": {"headGroupSpec": {"template": pod}}}))
    trace, xtrain = Trace(tmp_path / "trace"), [sys.executable, "-m", "airflow_provider_xtrain.cli"]
    command = [*xtrain, "run", "counting:train", "--kuberay=cluster.yaml", "--storage=runs", "--name=one", "--json"]
    command += [f"--code-dir={CODE}", f"--with=trainer={NO_TORCH}", f"--set=trace={trace.folder}", "--on-change=resume"]

    with subprocess.Popen([*command, "--set=steps=10000", "--set=pause=0.5"], cwd=tmp_path) as first:
        wait_for(lambda: len(trace.steps()) > 1 or first.poll() is not None)
        stop = [*xtrain, "stop", "runs/one", "--json"]
        stopped = subprocess.check_output(stop, cwd=tmp_path, env=os.environ | {"KUBECONFIG": os.devnull})
        assert (json.loads(stopped)["cause"], first.wait(60)) == ("stopped", 1)
    assert "its job was asked to stop" in subprocess.check_output(
        [*xtrain, "show", "runs/one"], cwd=tmp_path, text=True
    )

    last = trace.steps()[-1] + 1
    result = json.loads(subprocess.check_output([*command, f"--set=steps={last}"], cwd=tmp_path))
    assert (result["attempt_count"], result["metrics"]["total"]) == (2, sum(range(last + 1)))
    assert trace.events("start")[-1]["step"] >= last - 2


def test_a_sweep_runs_on_a_cluster_that_may_grow(training, kubernetes, namespace):
    task = training(
        sweep=True,
        entrypoint="sweeping:function",
        trainer=None,
        metric="loss",
        config={"steps": 1},
        search_space={"x": {"grid": [1, 2]}},
    ).start()
    assert kubernetes.list("rayjobs", namespace)[0]["spec"]["rayClusterSpec"]["enableInTreeAutoscaling"]
    assert task.finish()["best_config"]["x"] == 1
