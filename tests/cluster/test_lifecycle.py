"""Ending early and going on, on real Ray and S3."""

import os
import subprocess
import sys

import pytest

from airflow_provider_xtrain.run.history.rows import read_lines, surviving
from tests.support.sweeps import table_of
from tests.support.trainings import is_idle
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_a_loop_ends_early_with_a_last_save_and_goes_on_when_asked(training, ray, s3):
    task = training(
        entrypoint="looping:train",
        config={"epochs": 1, "pause": 0.2},
        max_train_time=2,
        on_finished="resume",
        keep_artifacts=True,
        use_gpu=True,
        trainer_options={"backend": "gloo"},
        resources_per_worker={"GPU": 0.5},
    )
    first = task.succeed()
    assert (first["ended_early"], first["artifacts"]) == (True, task.run.uri_of("attempts/1/artifacts"))
    assert 0 < first["best_step"] == first["metrics"]["step"] < 1000
    assert 0.5 * 2 <= first["gpu_hours"] * 3600 < 0.5 * first["seconds"]
    assert "Ending the training early: it has trained for 2 s (max_train_time)" in task.log

    task.cleared().start(max_train_time=None).until(lambda: len(task.trace.steps(attempt=2)) > 2)
    command = [sys.executable, "-m", "airflow_provider_xtrain.cli", "stop", task.uri, "--finish"]
    subprocess.run(command, env=os.environ | {"AWS_ENDPOINT_URL": s3.endpoint}, check=True)
    second = task.finish()
    assert task.trace.steps(attempt=2)[0] == first["best_step"] + 1
    assert second["ended_early"]
    assert first["best_step"] + 2 <= second["best_step"] < 1000
    assert "`xtrain stop --finish` asked for it" in task.log

    task.trace.open("hurry")
    assert not task.cleared().succeed()["ended_early"]
    assert sorted({row.step for row in surviving(read_lines(task.run))[""]}) == list(range(1, 1001))
    assert len(task.stored_checkpoints()) == 3  # those of the three results
    wait_for(lambda: is_idle(ray))


@pytest.mark.slow
def test_a_finished_grid_draws_more_samples(sweep):
    task = sweep(search_space={"x": {"grid": [1, 2]}}, config={"steps": 1}, on_finished="resume")
    task.succeed()
    rows = table_of(task, task.cleared().succeed(num_samples=2))

    assert sorted(row["config/x"] for row in rows) == [1, 1, 2, 2]
    assert len(task.trace.events("step")) == 4


@pytest.mark.slow
def test_a_finished_search_draws_more_samples_and_knows_the_earlier_results(sweep):
    task = sweep(search_space={"x": {"uniform": [0, 1]}}, config={"steps": 1}, max_concurrent_trials=1)
    searcher = {"name": "sweeping:telling_optuna", "trace": str(task.trace.folder)}
    task.succeed(searcher=searcher, num_samples=2, on_finished="resume")

    assert task.cleared().succeed(num_samples=4)["trial_count"] == 4
    assert [event["known"] for event in task.trace.events("suggest")] == [0, 1, 2, 3]
    assert len(task.trace.events("step")) == 4
