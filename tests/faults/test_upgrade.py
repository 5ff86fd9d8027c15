"""Upgrading the provider in mid-training, on real Airflow, Ray and S3."""

import pytest

from airflow_provider_xtrain.run.journal.entries import FORMAT
from tests.support import released
from tests.support.trainings import Trace


def restart_with(airflow, env):
    airflow.env = env
    for component in ("scheduler", "triggerer"):
        airflow.restart(component)


def test_a_task_that_the_release_deferred_is_completed_while_its_job_runs_on(airflow, tmp_path, monkeypatch):
    if not released.unpack(released.LATEST, tmp_path / "release"):
        pytest.skip(f"this checkout lacks the commit {released.LATEST}")
    trace, current = Trace(tmp_path / "trace"), airflow.env
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path / "release")  # `python -m airflow` imports from the working folder first
        restart_with(airflow, {**current, "PYTHONPATH": str(tmp_path / "release")})
    try:
        run = airflow.run("light", config={"trace": str(trace.folder), "steps": 30, "wait_after": [25, 27]})
        run.until(lambda: trace.events("waiting") and run.task()["state"] == "deferred")
    finally:
        restart_with(airflow, current)
    assert run.stored().journal.read().attempt.format < FORMAT, "the release has claimed it"

    trace.open(25)
    run.until(lambda: "rank 0 is at step 27" in run.log())  # only the new triggerer can have shown it
    trace.open(27)
    run.finish()
    assert (run.task()["try_number"], run.xcom()["attempt_count"], run.xcom()["metrics"]["step"]) == (1, 1, 30)
    assert trace.steps() == list(range(1, 31))
    assert len(trace.events("start")) == 1
