"""Pods move off a node that the run has left out, as the real scheduler places them. No Ray starts here."""

import pytest

from airflow_provider_xtrain.launch.clusters.kuberay import moving
from airflow_provider_xtrain.launch.clusters.kuberay.pods import is_unschedulable
from airflow_provider_xtrain.run.journal.entries import NodeLeftOut
from tests.kuberay.kubelet import SLOW_IMAGE
from tests.kuberay.stand_in import is_head
from tests.support.waiting import wait_for


@pytest.fixture
def add_node(kubernetes):
    added = []

    def add(name):
        room = {"cpu": "64", "memory": "512Gi", "pods": "100"}
        metadata = {"name": name, "labels": {"pool": "test"}}
        status = {"capacity": room, "allocatable": room}
        added.append(kubernetes.create("nodes", None, {"metadata": metadata, "status": status}))

    yield add
    for node in added:
        kubernetes.delete("nodes", node)


@pytest.fixture
def workers(kubernetes, namespace):
    """A function that gives the node of each worker pod that has one, by the pod's name."""

    def placed():
        pods = [pod for pod in kubernetes.list("pods", namespace) if not is_head(pod) and pod["spec"].get("nodeName")]
        return {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in pods}

    return placed


@pytest.fixture
def task(add_node, training, workers):
    """Its one worker pod is on the node `bad`, which its job has just left out."""
    add_node("bad")
    task = training(kuberay={"image": SLOW_IMAGE, "node_selector": {"pool": "test"}}).start()
    (pod,) = task.until(workers)
    node = {"id": "a1", "host": pod, "kubernetes_node": "bad"}
    task.run.journal.append_as(1, lambda _: NodeLeftOut(node, "a GPU fault"))
    yield task
    task._supervisor.release()


def test_the_pod_waits_for_another_node_and_later_attempts_avoid_the_bad_one(
    task, add_node, workers, kubernetes, namespace
):
    (first,) = workers()
    task.until(lambda: any(map(is_unschedulable, kubernetes.list("pods", namespace))))
    assert f"Replacing the pod {first}, as its node bad was left out." in task.log
    add_node("good")
    (second,) = task.until(workers)
    assert workers() == {second: "good"}

    task.start(kuberay=task.arguments["kuberay"] | {"memory": "2Gi"})
    wait_for(lambda: workers() and second not in workers())
    assert (task.attempt.number, list(workers().values())) == (2, ["good"])


def test_the_node_is_used_if_no_other_has_room_also_by_a_later_watcher(task, workers, monkeypatch):
    monkeypatch.setattr(moving, "PLACEMENT_WAIT", 3)
    said = "The node bad was left out, but is used"
    task.start().until(lambda: said in task.log)
    placed = task.until(workers)
    assert list(placed.values()) == ["bad"]

    task.start().until(lambda: task.log.count(said) == 2)
    assert workers() == placed


def test_with_the_role_of_an_earlier_release_the_pod_stays_and_the_log_says_why(task, kubernetes, namespace, workers):
    (role,) = kubernetes.list("roles", namespace)
    kubernetes.patch("roles", role, {"rules": [rule for rule in role["rules"] if rule["verbs"] != ["delete"]]})
    wait_for(lambda: not task.cluster().namespace_of({"metadata": {}}).may("delete", "pods"))
    placed = workers()
    task.until(lambda: "this identity may not: delete pods" in task.log)
    assert workers() == placed
    assert "affinity" not in str(kubernetes.list("rayclusters", namespace)[0]["spec"])
