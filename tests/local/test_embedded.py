"""With no connection at all. It starts a Ray of its own, so it runs before the tests that share one."""

import json
import os
import subprocess
import sys

import psutil

from tests.support.trainings import CODE, NO_TORCH, Trace
from tests.support.waiting import wait_for

DAG = """
import sys
from airflow.sdk import DAG
from airflow_provider_xtrain import XTrainOperator

with DAG("embedded") as dag:
    XTrainOperator(task_id="train", retries=1, retry_delay=0, **{arguments!r})

if __name__ == "__main__":
    sys.exit(dag.test().state != "success")
"""


def test_a_task_with_no_connection_or_storage_trains_on_an_embedded_ray(tmp_path):
    config = {"trace": str(tmp_path), "steps": 3, "raise_after": [1]}
    arguments = {"entrypoint": "counting:train", "code_dir": str(CODE), "trainer": NO_TORCH, "config": config}
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/embedded.py").write_text(DAG.format(arguments=arguments))
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path)}
    record = tmp_path / "xtrain/ray/cluster.json"
    try:
        for command in (["-m", "airflow", "db", "migrate"], [tmp_path / "dags/embedded.py"]):
            done = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-3000:]
    finally:
        if record.exists():
            keeper = psutil.Process(json.loads(record.read_text())["pid"])
            family = keeper.children(recursive=True)
            os.utime(record, (0, 0))  # as if it had been idle for long
            wait_for(
                lambda: not any(member.is_running() and member.status() != "zombie" for member in [keeper, *family])
            )

    assert "runs on an embedded Ray" in done.stdout + done.stderr
    assert Trace(tmp_path).steps() == [1, 2, 3]
    assert list((tmp_path / "xtrain/runs/embedded").glob("*/train/gen-1/journal/000001.json"))
    assert not record.exists()
