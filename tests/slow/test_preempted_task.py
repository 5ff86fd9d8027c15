"""A deferred task in a real Airflow is preempted, and its triggerer sends metrics. The test plays the Ray job."""

import json
import socket

from airflow_provider_xtrain.cli.local_airflow import LocalAirflow
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.store import Access
from tests.support.fake_ray import FakeRay
from tests.support.waiting import wait_for
from tests.unit.test_operator import finish
from tests.unit.test_preemption import preempt
from tests.unit.test_stats import StatsdServer, restart

DAG = """
from airflow.sdk import DAG
from airflow_provider_xtrain import XTrainOperator

with DAG("dag"):
    XTrainOperator(task_id="train", entrypoint="a:b", retries=0)
"""


def test_the_one_try_resumes_and_the_triggerer_counts_each_event_once(tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/dag.py").write_text(DAG)
    with FakeRay() as ray, socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        settings = {
            "AIRFLOW_CONN_XTRAIN_DEFAULT": json.dumps({"conn_type": "xtrain", "host": ray.address}),
            "AIRFLOW__XTRAIN__STORAGE": str(tmp_path / "runs"),
            "AIRFLOW__METRICS__STATSD_ON": "True",
            "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
            "AIRFLOW__METRICS__STATSD_PORT": str(listener.getsockname()[1]),
            "AIRFLOW__METRICS__METRICS_ALLOW_LIST": "xtrain",
        }
        with LocalAirflow(tmp_path / "airflow", tmp_path / "dags", settings) as airflow:
            run_id = airflow.trigger("dag")

            def task():
                return airflow.api("GET", f"dags/dag/dagRuns/{run_id}/taskInstances/train")

            def wait_for_deferral(count):
                """Airflow fails a task that wakes before the executor has reported the end of its earlier process."""
                scheduler_log = airflow.services["scheduler"].log
                wait_for(lambda: scheduler_log.read_text().count("Received executor event") == count, every=1)
                assert (task()["state"], len(ray.jobs)) == ("deferred", count)

            wait_for_deferral(1)
            (first,) = ray.jobs.values()
            restart(Run(first["metadata"]["xtrain_run_uri"], Access()), 1, "gpu_fault")
            preempt(first)
            wait_for_deferral(2)
            finish(list(ray.jobs.values())[-1])
            wait_for(lambda: task()["state"] in ("success", "failed"), every=1)
            assert (task()["state"], task()["try_number"]) == ("success", 1)

        received = StatsdServer(listener, None).received()
    counters = [line for line in received if line.endswith("|c")]
    assert counters == ["restarts.dag.train.gpu_fault:1|c", "failed_attempts.dag.train.preempted:1|c"]
    assert received[-1] == "seconds_since_commit.dag.train:0.0|g"
