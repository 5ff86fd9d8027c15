"""Storage and the Jobs API going away under a real job."""

import time
from types import SimpleNamespace

from airflow_provider_xtrain.launch.jobs import Jobs
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.store import Access
from tests.support.proxy import Proxy
from tests.support.s3 import client_for
from tests.support.trainings import NO_TORCH, Training


def test_a_minute_without_s3_and_the_jobs_api_costs_no_try(training, sweep, ray, s3):
    tasks = [
        training(trainer=NO_TORCH, num_workers=2, config={"steps": 4, "wait_after": [1]}),
        sweep(search_space={"x": {"grid": [1]}}, config={"steps": 4, "wait_before": [[1, 2]]}),
    ]
    with Proxy(s3.endpoint) as storage, Proxy(ray.address) as dashboard:
        client = client_for(storage.endpoint)
        for task in tasks:
            task.variables = {"AWS_ENDPOINT_URL_S3": storage.endpoint}
            task.access = Access(lambda: client, outage_timeout=0)  # as in the trigger
            task.ray = SimpleNamespace(jobs=Jobs(dashboard.endpoint, ray.token))
            task.start().until(lambda task=task: task.trace.events("waiting"))
        dashboard.fail("throttle")
        with storage.outage():
            for task, gate in zip(tasks, (1, 0), strict=True):
                task.trace.open(gate)
            over = time.monotonic() + 60
            while time.monotonic() < over:
                assert not any(task.watcher.poll() for task in tasks)
                time.sleep(1)
        storage.fail("lose_reply", times=3, method="PUT", path="/journal/")
        storage.fail("throttle", times=5)
        results = [task.finish() for task in tasks]
        for task in tasks:
            task.access = s3.access()

    assert [result["attempt_count"] for result in results] == [1, 1]
    assert [task.trace.steps() for task in tasks] == [[1, 2, 3, 4]] * 2
    assert not any(task.state.attempt.restarts for task in tasks)
    assert sum(request == ("POST", "/api/jobs/") for request in dashboard.requests) == 2


def test_a_folder_that_the_cluster_cannot_see_fails_at_once(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # which makes this path another folder to every other process
    error = Training(ray, "/proc/self/cwd/runs", Access(), tmp_path, entrypoint="counting:train").fail()

    assert isinstance(error, InputError)
    assert "The cluster cannot see" in str(error)


def test_a_dollar_in_a_forwarded_key_arrives_unchanged(training):
    task = training(trainer=NO_TORCH, config={"steps": 1, "variables": ["FORWARDED"], "text": "$HOME; rm x '\""})
    task.variables["FORWARDED"] = "a$HOME$$PATH$"
    task.succeed()

    assert task.trace.events("start")[0]["variables"] == {"FORWARDED": "a$HOME$$PATH$"}
