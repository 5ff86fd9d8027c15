"""A task with `kuberay`, against a fake Kubernetes. Each test plays the job, KubeRay and Kueue."""

import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException, AirflowTaskTimeout, TaskDeferred

from airflow_provider_xtrain.hooks import KubeRayRef
from airflow_provider_xtrain.launch import stopping
from airflow_provider_xtrain.launch.clusters.kuberay import watch
from airflow_provider_xtrain.launch.watcher import Watch, Watcher
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import NodeLeftOut
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.run.leases.leases import WatcherLease
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.runtime.driver import __main__ as driver
from tests.support.fake_kubernetes import FakeKubernetes
from tests.unit.test_kuberay_status import HEAD, pod
from tests.unit.test_operator import Instance, defer

SETTINGS = {"image": "lm:1"}


@pytest.fixture
def kubernetes(monkeypatch):
    with FakeKubernetes() as server:
        monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_DEFAULT", server.connection())
        yield server


def start_training(kubernetes, task):
    """Returns the run, and the arguments of the task's trigger."""
    handover = defer(task, Instance()).trigger.serialize()[1]
    run = Run(handover["watch"]["run_uri"], Access())
    kubernetes.set_status("Running", jobStatus="RUNNING", rayClusterName="cluster")
    write_heartbeat(run.store, 1, 0, 0)
    return run, handover


def has_ended(run, handover):
    """As a new watcher sees it."""
    return Watcher(Watch.from_json(handover["watch"]), run, KubeRayRef("kubernetes_default").open(), print).poll()


def multikueue(ray_job):
    ray_job["spec"]["managedBy"] = "kueue.x-k8s.io/multikueue"


def test_a_job_that_multikueue_runs_elsewhere_is_followed(kubernetes, operator):
    kubernetes.admit = multikueue
    assert not has_ended(*start_training(kubernetes, operator(kuberay=SETTINGS)))


def test_keys_that_multikueue_would_not_pass_on_are_refused(kubernetes, operator):
    kubernetes.admit = multikueue
    with pytest.raises(AirflowFailException, match=r"MultiKueue.*service_account"):
        operator(kuberay=SETTINGS, forward_credentials=True).execute({"ti": Instance()})
    assert not kubernetes.ray_jobs


def test_kueues_refusal_of_the_autoscaler_names_the_fix(kubernetes, operator):
    def default_queue(ray_job):
        if ray_job["spec"]["rayClusterSpec"].get("enableInTreeAutoscaling"):
            return (
                'admission webhook "vrayjob.kb.io" denied the request: spec.rayClusterSpec.enableInTreeAutoscaling: '
                "Invalid value: true: a kueue managed job should only use autoscaling when workload slicing is enabled"
            )
        return None

    kubernetes.admit = default_queue
    with pytest.raises(AirflowFailException, match=r"Set kuberay\['queue'\]"):
        operator(kuberay=SETTINGS, num_workers=(1, 4)).execute({"ti": Instance()})
    defer(operator(kuberay=SETTINGS | {"queue": "default"}, num_workers=(1, 4)), Instance())


@pytest.mark.parametrize("stage", ["Suspending", "Suspended", "Initializing"])
def test_a_preempted_job_may_commit_until_its_heartbeat_ends(kubernetes, operator, monkeypatch, stage):
    run, handover = start_training(kubernetes, operator(kuberay=SETTINGS))
    kubernetes.set_status(stage)
    assert not has_ended(run, handover)
    assert run.journal.read().is_live(1)

    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    has_ended(run, handover)
    assert run.journal.read().attempt.outcome.cause == "preempted"


def test_the_same_try_queues_a_new_ray_job_after_a_preemption(kubernetes, operator, monkeypatch):
    task = operator(kuberay=SETTINGS)
    run, handover = start_training(kubernetes, task)
    node = {"id": "a1", "host": "worker", "kubernetes_node": "bad"}
    run.journal.append_as(1, lambda _: NodeLeftOut(node, "a GPU fault"))
    kubernetes.set_status("Suspended")
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert has_ended(run, handover)

    with pytest.raises(TaskDeferred):
        task.execute_complete({"ti": Instance()}, {"handover": handover})
    assert [attempt.try_number for attempt in run.journal.read().attempts] == [1, 1]
    assert list(kubernetes.ray_jobs) == [run.journal.state.attempt.job_id]
    assert "'NotIn', 'values': ['bad']" in str(kubernetes.ray_jobs)


def test_a_failed_ray_job_is_noticed_however_slowly_kubernetes_answers(kubernetes, operator, monkeypatch):
    run, handover = start_training(kubernetes, operator(kuberay=SETTINGS))
    kubernetes.set_status("Failed", jobStatus="FAILED")
    slow_clock = iter(range(100, 1000, 10))
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: next(slow_clock)))
    assert has_ended(run, handover)


def test_a_job_that_is_admitted_again_lets_the_first_one_save(kubernetes, operator, monkeypatch):
    run, _ = start_training(kubernetes, operator(kuberay=SETTINGS))
    run.store.write("attempts/1/started", b"by the first job")

    def first_job_ends(_):
        record_outcome(run, 1, Outcome("preempted", "it has saved"))

    monkeypatch.setattr(driver, "time", SimpleNamespace(sleep=first_job_ends))
    assert driver.main(run.uri, 1) == driver.FENCED_EXIT_CODE
    assert run.journal.read().attempt.outcome.message == "it has saved"


@pytest.fixture
def timed_out(kubernetes, operator):
    """The run of a deferred task whose deadline has passed, and a function that wakes the task."""
    task = operator(kuberay=SETTINGS, forward_credentials=True, execution_timeout=timedelta(hours=1))
    run, handover = start_training(kubernetes, task)
    kubernetes.pods = [pod(HEAD)]
    handover["watch"]["deadline"] = time.time() - 1

    def wake(retries=0):
        event = {"handover": handover, "trouble": "timed out", "watched": True}
        with pytest.raises(AirflowTaskTimeout):
            task.execute_complete({"ti": Instance(max_tries=retries)}, event)

    return run, wake


def instead_of_waiting(monkeypatch, action):
    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=time.monotonic, sleep=action))


@pytest.mark.parametrize("retries", [0, 1])
def test_a_time_out_waits_for_the_last_save_and_removes_the_ray_job(kubernetes, timed_out, monkeypatch, retries):
    run, wake = timed_out

    def job_stops(_):
        assert kubernetes.ray_jobs
        assert kubernetes.secrets
        record_outcome(run, 1, Outcome("stopped", "it has saved"))

    instead_of_waiting(monkeypatch, job_stops)
    wake(retries)
    assert run.journal.read().attempt.outcome.message == "it has saved"
    assert (kubernetes.ray_jobs, kubernetes.secrets) == ({}, {})


def test_a_time_out_removes_the_ray_job_of_a_job_that_does_not_stop(kubernetes, timed_out, monkeypatch):
    run, wake = timed_out
    monkeypatch.setattr(stopping, "STOP_WAIT", 0)
    wake()
    assert "execution_timeout" in run.journal.read().attempt.outcome.message
    assert not kubernetes.ray_jobs


def test_a_time_out_leaves_a_job_that_a_later_try_has_taken_over(kubernetes, timed_out, monkeypatch):
    run, wake = timed_out
    monkeypatch.setattr(stopping, "STOP_WAIT", 0.5)
    instead_of_waiting(monkeypatch, lambda _: WatcherLease(run.store, 1))
    wake(retries=1)
    assert run.journal.read().is_live(1)
    assert kubernetes.ray_jobs
