"""Three nights of the example DAG, as it is shipped, with OpenLineage writing to a file."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from airflow_provider_xtrain.run.history.rows import read_lines, surviving
from tests.support.deployment import Deployment
from tests.support.waiting import wait_for


@pytest.fixture
def airflow(tmp_path, ray, s3):
    env = {
        "AWS_ENDPOINT_URL": s3.endpoint,
        "AWS_SECRET_ACCESS_KEY": os.environ["AWS_SECRET_ACCESS_KEY"],
        "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(
            {"type": "file", "log_file_path": str(tmp_path / "lineage.jsonl"), "append": True}
        ),
    }
    with Deployment(tmp_path, ray, s3, env) as deployment:
        yield deployment


@pytest.mark.timeout(1200)
def test_three_nights(airflow, s3, tmp_path):
    def set_variable(key, value):
        airflow.api(
            "PATCH",
            "variables",
            json={
                "actions": [
                    {"action": "create", "action_on_existence": "overwrite", "entities": [{"key": key, "value": value}]}
                ]
            },
        )

    def xtrain(*arguments):
        command = [sys.executable, "-m", "airflow_provider_xtrain.cli", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, env=os.environ | {"AWS_ENDPOINT_URL": s3.endpoint}))

    def protected():
        return [uri for run in xtrain("list", airflow.storage) for uri in run["protected"]]

    set_variable("nightly_keep_runs", "2")
    wait_for(lambda: airflow.http.get("/api/v2/dags/nightly").is_success, 240, every=1)
    airflow.api("PATCH", "dags/nightly", json={"is_paused": False})  # its schedule has no run before midnight
    first = airflow.run("nightly")
    first.finish()
    assert "this one starts fresh" in first.log()
    assert protected() == [first.xcom(key="best_checkpoint")]

    set_variable("nightly_lr", "1")
    second = airflow.run("nightly")
    second.finish("failed")
    assert second.stored().journal.state.source == first.xcom(key="best_checkpoint")
    diverged_at = int(re.search(r"diverged at step (\d+)", second.log())[1])
    _, rewind, run_uri, _, offered = shlex.split(re.findall(r"`(xtrain rewind .*?)`", second.log())[-1])
    assert 20 <= int(offered) < diverged_at

    xtrain(rewind, run_uri, "--step=20")
    set_variable("nightly_lr", "0.003")
    second.clear()
    second.finish()
    assert "Resuming from step 20, as it was rewound" in second.log()
    rows = surviving(read_lines(second.stored()))[""]
    assert [row.step for row in rows if row.index is None and "val_loss" not in row.metrics] == list(range(1, 201))
    assert second.xcom("promote") is True
    assert protected() == [second.xcom(key="best_checkpoint")]

    set_variable("nightly_lr", "0")
    third = airflow.run("nightly")
    third.finish()
    assert third.xcom("promote") is False
    assert protected() == [second.xcom(key="best_checkpoint")]
    assert [run["run_uri"] for run in xtrain("list", airflow.storage)] == [third.xcom(key="run_uri"), run_uri]
    assert not s3.access().open(first.xcom(key="run_uri")).files()

    tab = airflow.http.get("/xtrain/api/dags/nightly/training", params={"run_id": third.run_id, "task_id": "train"})
    assert tab.json()["run"]["source"] == second.xcom(key="best_checkpoint")
    listed = airflow.http.get("/xtrain/api/dags/nightly/trainings").json()["runs"]
    assert [(row["run_id"], row["settings"]["config.lr"]) for row in listed] == [
        (third.run_id, 0),
        (second.run_id, 0.003),
    ]

    events = map(json.loads, (tmp_path / "lineage.jsonl").read_text().splitlines())
    ends = [event for event in events if (event["job"]["name"], event["eventType"]) == ("nightly.train", "COMPLETE")]
    last = ends[-1]
    assert [
        [f"{dataset['namespace']}/{dataset['name']}" for dataset in last[side]] for side in ("inputs", "outputs")
    ] == [[night.xcom(key="best_checkpoint")] for night in (second, third)]
