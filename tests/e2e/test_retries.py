"""The promise, on real Airflow components, Ray and S3. Airflow cannot import Ray or torch, and Ray lacks Airflow."""

import re
import sqlite3
import subprocess

from tests.support.trainings import Trace


def test_the_two_sides_really_lack_each_others_packages(airflow, cluster_python, tmp_path):
    def can_import(python, name):
        return subprocess.run([python, "-c", f"import {name}"], cwd=tmp_path, capture_output=True).returncode == 0

    assert not any(can_import(airflow._python, name) for name in ("ray", "torch"))
    assert not any(can_import(cluster_python, name) for name in ("airflow", "airflow_provider_xtrain"))


def test_a_retry_resumes_and_a_downstream_task_loads_the_checkpoint(airflow, ray, tmp_path):
    trace = Trace(tmp_path)
    config = {"trace": str(tmp_path), "steps": 5, "raise_after": [2], "wait_after": [4], "collective": True}
    run = airflow.run("deferred", config=config)
    run.until(lambda: trace.events("waiting") and run.task()["state"] == "deferred")

    job_id = run.stored().journal.state.attempt.job_id
    links = airflow.api("GET", f"{run.path}/taskInstances/train/links")["extra_links"]
    assert links == {"Ray job": f"{ray.address}/#/jobs/{job_id}"}
    run.until(lambda: "rank 1 is at step 4" in run.log())  # shown while the job still runs
    with sqlite3.connect(airflow.home / "airflow.db") as database:
        dump = "\n".join(database.iterdump())
    assert "XTrainTrigger" in dump

    trace.open(4)
    run.finish()
    assert run.task()["try_number"] == 2
    assert trace.steps() == [1, 2, 3, 4, 5]
    shard = {"step": 5, "total": 15}
    assert run.xcom("load") == {"files": {"rank-0": shard, "rank-1": shard}, "steps": [1, 2, 3, 4, 5]}
    assert run.xcom(key="attempt_count") == 2
    assert re.search(r"user error on rank 1 \(\S+\) after step 2: OddError: step 2 went wrong", run.log())
    assert "Resuming from step 2" in run.log()

    store = run.stored().store
    stored = b"".join(store.read(name) for name in store.files()).decode(errors="replace")
    job = ray.jobs._ask("GET", f"/api/jobs/{job_id}").text
    for text in (dump, run.log("*"), stored, job, str(run.xcom())):
        assert not [secret for secret in airflow.secrets if secret in text]


def test_clearing_a_failed_task_resumes_with_the_edited_code(airflow, tmp_path):
    trace = Trace(tmp_path)
    source = airflow.dags / "training" / "counting.py"
    original = source.read_text()
    source.write_text(original.replace("    def told(fault):", "    assert step != 2, 'a bug'\n\n    def told(fault):"))
    try:
        run = airflow.run("no_retries", config={"trace": str(tmp_path), "steps": 4})
        run.finish("failed")
    finally:
        source.write_text(original)
    assert "AssertionError: a bug" in run.log()
    assert run.stored().journal.state.gave_up

    run.clear()
    run.finish()
    assert trace.steps() == [1, 2, 3, 4]
    assert run.xcom("load")["files"] == {"rank-0": {"step": 4, "total": 10}}
    assert len({attempt.code for attempt in run.stored().journal.state.attempts}) == 2

    tab = airflow.http.get("/xtrain/api/dags/no_retries/training", params={"run_id": run.run_id, "task_id": "train"})
    assert [attempt["ending"]["cause"] for attempt in tab.json()["run"]["attempts"]] == ["user_error", "finished"]


def test_the_connections_test_button_tries_the_token(airflow, ray):
    def press(token):
        form = {"connection_id": "tried", "conn_type": "xtrain", "host": ray.address, "password": token}
        return airflow.api("POST", "connections/test", json=form)

    assert press(ray.token)["status"]
    assert "token is wrong" in press("another")["message"]


def test_a_killed_task_process_attaches_to_the_same_job(airflow, tmp_path):
    trace = Trace(tmp_path)
    run = airflow.run("blocking", config={"trace": str(tmp_path), "steps": 3, "wait_after": [1]})
    run.until(lambda: trace.events("waiting"))
    run.process().kill()
    run.until(lambda: "Attaching to attempt 1" in run.log())

    trace.open(1)
    run.finish()
    assert (run.task()["try_number"], run.xcom()["attempt_count"]) == (2, 1)
    assert trace.steps() == [1, 2, 3]
    assert len(trace.events("start")) == 1
