"""Real Airflow, which knows Kubernetes and S3 by connections, and has no address of any Ray."""

import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.kuberay.kubelet import IMAGE, SLOW_IMAGE
from tests.kuberay.stand_in import is_head
from tests.support.deployment import Deployment
from tests.support.trainings import Trace
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, kubernetes, s3):
    connection = {"conn_type": "kubernetes", "extra": {"kube_config": Path(kubernetes.kubeconfig()).read_text()}}
    deployment = Deployment(
        tmp_path_factory.mktemp("airflow"), None, s3, {"AIRFLOW_CONN_KUBERNETES": json.dumps(connection)}
    )
    shutil.copy(Path(__file__).with_name("kuberay_dags.py"), deployment.dags)
    with deployment:
        yield deployment


@pytest.fixture
def trigger(airflow, namespace, tmp_path):
    def run(dag_id, image=IMAGE, **config):
        return airflow.run(dag_id, namespace=namespace, image=image, config={"trace": str(tmp_path), **config})

    return run


def test_a_deferred_task_loses_its_cluster_and_the_retry_resumes_on_a_new_one(
    trigger, airflow, kubernetes, kubelet, namespace, tmp_path
):
    trace, run = Trace(tmp_path), trigger("kuberay_deferred", steps=4, wait_after=[2])
    run.until(lambda: trace.events("waiting") and "rank 0 is at step 2" in run.log())
    assert run.task()["state"] == "deferred"
    tab = airflow.http.get(f"/xtrain/api/dags/{run.dag_id}/training", params={"run_id": run.run_id, "task_id": "train"})
    assert tab.json()["run"]["status"] == "running"
    with sqlite3.connect(airflow.home / "airflow.db") as database:
        dump = "\n".join(database.iterdump())
    airflow.restart("triggerer")

    kubelet.end(next(filter(is_head, kubernetes.list("pods", namespace))), "OOMKilled")
    run.finish()
    assert (run.task()["try_number"], trace.steps()) == (2, [1, 2, 3, 4])
    assert "was OOMKilled. Raise kuberay['head_memory']" in run.log()
    assert run.stored().journal.state.claimed_spec.orphan_timeout == 1800
    assert not [secret for secret in (*airflow.secrets, kubernetes.tokens["airflow"]) if secret in dump + run.log()]


def test_a_clear_keeps_the_cluster_and_marking_the_task_failed_removes_it(trigger, kubernetes, namespace, tmp_path):
    trace, run = Trace(tmp_path), trigger("kuberay_deferred", steps=10_000, pause=1)
    run.until(lambda: trace.steps() and run.task()["state"] == "deferred")
    run.clear()
    run.until(lambda: "rank 0 is at step" in run.log().partition("Attaching to attempt 1")[2])  # from the new trigger
    assert len(kubernetes.list("rayjobs", namespace)) == 1

    run.mark("failed")
    wait_for(lambda: not kubernetes.list("rayjobs", namespace), every=1)
    assert run.stored().journal.state.attempt.outcome.cause == "stopped"


@pytest.mark.parametrize("dag_id", ["kuberay_deferred", "kuberay_blocking"])
def test_marking_a_task_failed_removes_a_cluster_that_is_not_up(trigger, kubernetes, namespace, dag_id):
    run = trigger(dag_id, SLOW_IMAGE)
    run.until(lambda: "Pulling image" in run.log())
    run.mark("failed")
    wait_for(lambda: not kubernetes.list("rayjobs", namespace), every=1)
    assert run.stored().journal.state.attempt.outcome.cause == "stopped"


def test_a_time_out_removes_a_cluster_that_is_not_up(trigger):
    run = trigger("kuberay_timeout", SLOW_IMAGE)
    run.finish("failed")
    assert "execution_timeout passed" in run.log()


def test_a_wrong_image_spends_no_retry(trigger):
    run = trigger("kuberay_deferred", "registry.example/typo:1")
    run.finish("failed")
    assert run.task()["try_number"] == 1
    assert "The image registry.example/typo:1 cannot be pulled" in run.log()


def test_the_decorator_ships_its_function(trigger):
    run = trigger("kuberay_decorated")
    run.finish()
    assert run.xcom(key="metrics")["lr"] == 0.5
