"""What Airflow users do with any operator."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_mapping_the_decorator_a_setup_task_and_sensors_work_under_dag_test(ray, tmp_path):
    (tmp_path / "dags").mkdir()
    dag_file = shutil.copy(Path(__file__).with_name("habits_dag.py"), tmp_path / "dags")
    env = os.environ | {
        "AIRFLOW_HOME": str(tmp_path),
        "HABITS_STORAGE": str(tmp_path / "runs"),
        "HABITS_RAY": ray.address,
        "HABITS_OUTPUT": str(tmp_path / "output.json"),
    }
    add_connection = ["connections", "add", "in_database", "--conn-type=xtrain", f"--conn-password={ray.token}"]
    for arguments in (["-m", "airflow", "db", "migrate"], ["-m", "airflow", *add_connection], [dag_file]):
        done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-3000:]

    results, run, checkpoint = json.loads((tmp_path / "output.json").read_text())
    assert [result["metrics"] for result in results] == [{"scaled": 10}, {"scaled": 20}]
    assert [result["run_uri"].split("/")[-3:] for result in results] == [
        ["scale", "0", "gen-1"],
        ["scale", "1", "gen-1"],
    ]
    assert run == results[1]
    assert Path(checkpoint["checkpoint"], "value").read_text() == "1"
