"""A cluster of several nodes, which come and go."""

from unittest import mock

import psutil

from airflow_provider_xtrain.cli.summary import in_full
from tests.support.checker import total_of
from tests.support.environments import python_without
from tests.support.proxy import Proxy
from tests.support.sweeps import steps_by_trial
from tests.support.trainings import NO_TORCH, is_idle
from tests.support.waiting import wait_for


def test_a_job_waits_for_its_first_nodes_and_outlives_the_loss_of_one(training, ray):
    task = training(num_workers=2, config={"steps": 6, "wait_after": [3], "collective": True}, keep_checkpoints=2)
    task.start().until(lambda: "Asked for 2 x (1 CPU); the cluster has 0 CPU" in task.log)
    nodes = {ray.grow(), ray.grow()}
    task.until(lambda: len(task.trace.events("waiting")) == 2)
    assert {start["node"] for start in task.trace.events("start")} == nodes

    ray.kill(task.trace.events("start", rank=1)[0]["node"])
    task.trace.open(3)
    ray.grow()
    assert task.finish()["attempt_count"] == 1
    assert [restart.cause for restart in task.state.attempt.restarts] == ["node_lost"]
    assert task.trace.steps() == [1, 2, 3, 4, 5, 6]
    assert task.stored_checkpoints() == [checkpoint.path for checkpoint in task.state.kept()]
    assert [checkpoint.step for checkpoint in task.state.kept()] == [5, 6]


def test_a_node_keeps_its_checkpoint_for_a_restart_and_nothing_once_the_job_has_ended(training, ray, s3, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    ray.grow(tmpdir=disk)
    task = training(trainer=NO_TORCH, config={"steps": 4, "exit_after": [2], "wait_after": [3]})
    with Proxy(s3.endpoint) as proxy:
        task.variables = {"AWS_ENDPOINT_URL_S3": proxy.endpoint}
        task.start().until(lambda: task.trace.events("waiting"))
        assert list(disk.glob("xtrain-*/job-*/**/rank-0"))
        task.trace.open(3)
        assert task.finish()["metrics"]["total"] == total_of(4)

    assert len(task.state.attempt.restarts) == 1
    assert [path for method, path in proxy.requests if method == "GET" and "/checkpoints/" in path] == []
    assert list(disk.glob("xtrain-*/*")) == []


def test_loop_saves_at_once_when_its_node_is_drained(training, ray):
    node = ray.grow()
    task = training(entrypoint="looping:train", config={"epochs": 1, "pause": 0.1})
    task.start().until(lambda: task.trace.steps())
    ray.drain(node, seconds=10)
    (saved,) = task.until(lambda: task.state.kept())
    task.until(lambda: task.state.attempt.restarts)
    ray.kill(node)
    task.trace.open("hurry")
    ray.grow()

    assert task.finish()["attempt_count"] == 1
    assert [restart.cause for restart in task.state.attempt.restarts] == ["preempted"]
    last_pid = task.trace.events("step")[-1]["pid"]
    assert task.trace.steps(pid=last_pid) == list(range(saved.step + 1, 1001))


def test_elastic_workers_shrink_and_grow_with_the_cluster(training, ray):
    nodes = [ray.grow(), ray.grow()]
    task = training(trainer=NO_TORCH, num_workers=(1, 2), config={"steps": 10**6, "pause": 0.2})
    task.start(trainer_options={"elastic_resize_monitor_interval_s": 2})

    def train_with(size):
        def has_committed():
            start = next(iter(task.trace.events("start", rank=0)[::-1]), {})
            return (
                start.get("size") == size
                and any(checkpoint.step > start["step"] for checkpoint in task.state.kept())
                and start
            )

        return task.until(has_committed)

    train_with(2)
    ray.kill(nodes[1])
    shrunk = train_with(1)
    ray.grow()
    grown = train_with(2)

    assert 0 < shrunk["step"] < grown["step"]
    assert grown["total"] == total_of(grown["step"])


def test_each_rank_gets_its_own_share_of_the_gpus(training, ray):
    ray.grow(gpus=2), ray.grow(gpus=2)
    for each, workers, devices in ((0.5, 4, 2), (1, 4, 4), (2, 2, 4)):
        task = training(trainer=NO_TORCH, num_workers=workers, use_gpu=True, resources_per_worker={"GPU": each})
        task.succeed(config={"steps": 1})
        held = [(start["node"], gpu) for start in task.trace.events("start") for gpu in start["gpus"]]
        assert len(held) == workers * max(each, 1)
        assert len(set(held)) == devices
        assert all(held.count(device) * min(each, 1) <= 1 for device in held)


def test_a_sweep_outlives_a_lost_node_and_a_restarted_head(sweep, ray):
    node = ray.grow()
    task = sweep(search_space={"x": {"grid": [1, 2]}}, config={"steps": 3, "wait_before": [[1, 2], [2, 3]]})
    task.start().until(lambda: task.trace.events("waiting", gate=0))
    ray.kill(node)
    task.trace.open(0)
    ray.grow()
    task.until(lambda: task.trace.events("waiting", gate=1))
    assert [restart.cause for restart in task.state.attempt.restarts] == ["node_lost"]

    ray.restart_head()
    assert "Cause: lost" in str(task.finish())
    task.trace.open(1)
    ray.grow()
    task.succeed()
    assert list(steps_by_trial(task).values()) == [[1, 2, 3]] * 2
    wait_for(lambda: is_idle(ray))


def test_rays_memory_monitor_kills_a_forked_worker_on_a_node_that_joined_later(training, ray):
    task = training(entrypoint="starting:fills_memory", trainer=NO_TORCH, config={"gib": 4}).start()
    task.until(lambda: "Waiting for resources" in task.log)
    memory = psutil.virtual_memory()
    ray.grow(RAY_memory_usage_threshold=str((memory.total - memory.available + 3 * 2**30) / memory.total))

    assert "Ray killed the worker" in str(task.finish())
    assert "without the fork server" not in task.log
    assert in_full(task.run)["time_spent"]["waiting"] > 5


def test_a_node_with_another_python_on_its_path_forks_workers_from_rays_own(training, ray, tmp_path):
    other = python_without(tmp_path / "other", ["ray"])
    with mock.patch.object(ray, "environment", lambda usual=ray.environment: usual() | {"PATH": f"{other[:-7]}:/bin"}):
        ray.grow()
    task = training(trainer=NO_TORCH, config={"steps": 1})
    task.succeed()

    assert "without the fork server" not in task.log
