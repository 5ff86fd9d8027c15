"""Other people's training code, unchanged."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.runs import stored_entries

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("entrypoint", "workers", "config", "steps"),
    [
        ("lightning_digits:train", 2, {"epochs": 40, "lr": 0.003}, list(range(23, 921, 23))),
        ("transformers_lm:train", 1, {"steps": 6, "save_steps": 2}, [2, 4, 6]),
    ],
)
def test_an_example_is_killed_and_resumes(training, entrypoint, workers, config, steps):
    task = training(entrypoint=entrypoint, code_dir=str(ROOT / "dags/training"), num_workers=workers, config=config)
    task.start().until(lambda: task.state.kept(), timeout=400)
    task.kill("driver")
    task.finish()
    task.succeed()

    commits = [entry for entry in stored_entries(task.run) if entry["kind"] == "checkpoint"]
    assert [entry["step"] for entry in commits] == steps
    assert {entry["attempt"] for entry in commits} == {1, 2}
    assert commits[-1]["metrics"]["loss"] < commits[0]["metrics"]["loss"]


def test_tensorflow_trains_and_restarts(training):
    task = training(entrypoint="tracked:with_tensorflow", trainer="ray.train.tensorflow:TensorflowTrainer")

    assert task.succeed(num_workers=2, max_failures=1)["metrics"] == {"step": 4}
    assert "replicas: 2" in task.log
    assert "verified the checkpoint of step 2" in task.log


def test_mlflow_shows_one_run_over_two_attempts(training, tmp_path):
    task = training(entrypoint="tracked:with_mlflow", config={"tracking_uri": f"sqlite:///{tmp_path}/mlflow.db"})
    task.fail()
    task.succeed()

    assert "MLflow has [4]" in task.log


def test_rays_mlflow_logger_gets_each_trial_of_a_sweep(sweep, tmp_path):
    logger = {"name": "ray.air.integrations.mlflow:MLflowLoggerCallback", "experiment_name": "sweep"}
    task = sweep(search_space={"x": {"grid": [1, 2]}}, config={"steps": 3})
    task.succeed(callbacks=[{**logger, "tracking_uri": f"sqlite:///{tmp_path}/mlflow.db"}])

    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        counts = database.execute("select count(*) from metrics where key = 'loss' group by run_uuid").fetchall()
    assert counts == [(3,), (3,)]
