"""Real Airflow components, unable to import Ray or torch, wired to the tests' Ray and S3 by connections alone."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from airflow_provider_xtrain.cli.local_airflow import LocalAirflow
from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.journal.folder import Run
from tests.support.environments import python_without
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
HUB_TOKEN = "hf_for-the-workers-only"


class Deployment(LocalAirflow):
    def __init__(self, folder, ray, s3, env=None, endpoint=None):
        self.s3 = s3
        self.storage = f"s3://{s3.bucket}/airflow"
        self.dags = folder / "dags"
        shutil.copytree(ROOT / "dags", self.dags)
        shutil.copytree(ROOT / "tests/e2e/dags", self.dags, dirs_exist_ok=True)
        shutil.copytree(ROOT / "tests/training", self.dags / "training", dirs_exist_ok=True)
        self.secrets = [*([ray.token] if ray else []), os.environ["AWS_SECRET_ACCESS_KEY"], HUB_TOKEN]
        aws = {
            "conn_type": "aws",
            "login": os.environ["AWS_ACCESS_KEY_ID"],
            "password": os.environ["AWS_SECRET_ACCESS_KEY"],
            "extra": {"endpoint_url": endpoint or s3.endpoint},
        }
        settings = {
            "AIRFLOW_CONN_HUB": json.dumps({"conn_type": "generic", "password": HUB_TOKEN}),
            "AIRFLOW_CONN_S3": json.dumps(aws),
            "AIRFLOW__XTRAIN__STORAGE": self.storage,
            "AIRFLOW__XTRAIN__POLL_INTERVAL": "1",
            "AIRFLOW__CORE__FERNET_KEY": "",  # so that a test can read the trigger rows
            "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "3",
            "AWS_SECRET_ACCESS_KEY": "not-the-connection-s",
            "DIGITS_AWS_CONN_ID": "s3",
        }
        if ray:
            connection = {"conn_type": "xtrain", "host": ray.address, "password": ray.token}
            settings["AIRFLOW_CONN_XTRAIN_DEFAULT"] = json.dumps(connection)
        python = python_without(folder / "env", ("ray", "torch"))
        super().__init__(folder / "home", self.dags, settings | (env or {}), python)

    def run(self, dag_id, **conf):
        return DagRun(self, dag_id, self.trigger(dag_id, conf))

    def restart(self, component):
        self.services[component].stop(grace=0)
        self.start_component(component)


class DagRun:
    def __init__(self, airflow, dag_id, run_id):
        self.airflow, self.dag_id, self.run_id = airflow, dag_id, run_id
        self.path = f"dags/{dag_id}/dagRuns/{run_id}"

    def task(self, task_id="train"):
        return self.airflow.api("GET", f"{self.path}/taskInstances/{task_id}")

    def xcom(self, task_id="train", key="return_value", map_index=-1):
        path = f"{self.path}/taskInstances/{task_id}/xcomEntries/{key}"
        return self.airflow.api("GET", path, params={"map_index": map_index})["value"]

    def stored(self, task_id="train"):
        return Run.newest(task_uri(self.airflow.storage, self.dag_id, self.run_id, task_id), self.airflow.s3.access())

    def log(self, task_id="train"):
        files = (self.airflow.home / "logs").glob(
            f"dag_id={self.dag_id}/run_id={self.run_id}/task_id={task_id}/**/*.log"
        )
        return "".join(file.read_text() for file in sorted(files))

    def ended(self):
        state = self.airflow.api("GET", self.path)["state"]
        return state if state in ("success", "failed") else None

    def finish(self, expected="success", timeout=500):
        assert wait_for(self.ended, timeout, every=1) == expected, self.log("*")[-8000:]

    def until(self, condition, timeout=240):
        def holds():
            value = condition()
            assert value or not self.ended(), self.log("*")[-8000:]
            return value

        return wait_for(holds, timeout, every=1)

    def clear(self, task_id="train"):
        body = {"dry_run": False, "dag_run_id": self.run_id, "task_ids": [task_id], "only_failed": False}
        self.airflow.api("POST", f"dags/{self.dag_id}/clearTaskInstances", json={**body, "include_downstream": True})

    def mark(self, state, task_id="train"):
        self.airflow.api("PATCH", f"{self.path}/taskInstances/{task_id}", json={"new_state": state})

    def process(self, task_id="train"):
        """The process that executes the task right now, if one does."""
        task = self.task(task_id)
        with suppress(psutil.Error):
            return psutil.Process(task["pid"]) if task["state"] == "running" and task["pid"] else None
        return None
