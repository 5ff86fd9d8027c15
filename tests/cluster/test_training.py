"""Trainings on real Ray and S3, without Airflow. Slower faults are in tests/faults."""

import os
import re
import signal
from pathlib import Path

import pytest

from airflow_provider_xtrain.cli.summary import in_full
from airflow_provider_xtrain.run.errors import InputError
from tests.support.docs import blocks
from tests.support.runs import stored_entries
from tests.support.trainings import NO_TORCH, ElsewhereNow, is_idle
from tests.support.waiting import wait_for


def test_workers_get_what_was_asked_for_and_faults_are_healed_inside_the_job(training):
    task = training(
        num_workers=2,
        use_gpu=True,
        resources_per_worker={"GPU": 0.5, "licence": 1},
        runtime_env={"env_vars": {"GREETING": 7}},
        trainer_options={"backend": "gloo", "timeout_s": 90, "callbacks": ["counting:Recorder"]},
        config={"steps": 6, "best_step": 2, "exit_after": [3], "collective": True, "variables": ["GREETING", "HOME"]},
        metric="loss",
        keep_artifacts=True,
    )
    result = task.succeed()

    assert task.trace.steps() == [1, 2, 3, 4, 5, 6]
    start = task.trace.events("start")[0]
    assert (len(start["gpus"]), start["variables"]) == (1, {"GREETING": "7", "HOME": str(Path.home())})
    # Its peer's "connection closed" is an effect, and must not pass for the user's error.
    assert [restart.cause for restart in task.state.attempt.restarts] == ["crashed"]
    assert result["attempt_count"] == 1

    assert [checkpoint.step for checkpoint in task.state.kept()] == [2, 5, 6]
    assert task.stored_checkpoints() == [checkpoint.path for checkpoint in task.state.kept()]
    assert result["best_checkpoint"] == task.run.uri_of(task.state.kept()[0].path)
    assert "callback: 2 ranks, total 21" in task.log
    spent = in_full(task.run)["time_spent"]
    assert spent["starting"] > 0 < spent["useful_share"] < 1
    assert "% useful: starting" in task.log
    assert task.run.store.read("attempts/1/artifacts/left-by-1.txt") == b"hello\n"


def test_max_failures_counts_restarts_and_a_retry_falls_back_from_a_damaged_checkpoint(training):
    task = training(trainer=NO_TORCH, num_workers=2, max_failures=1, config={"steps": 5, "raise_after": [1, 3]})
    error = task.fail()

    assert re.search(r"user error on rank 1 \(\S+\) after step 3: OddError: step 3 went wrong", str(error))
    assert 'File "counting.py"' in str(error)
    assert not isinstance(error, InputError)

    newest = task.state.kept()[-1]
    task.run.store.write(f"{newest.path}/rank-1", task.run.store.read(f"{newest.path}/rank-1").replace(b"3", b"4"))
    result = task.succeed(num_workers=1)
    assert "checksum differs" in task.log
    assert task.trace.steps() == [1, 2, 3, 3, 4, 5]
    assert result["metrics"]["total"] == 15


def test_a_training_outlives_the_loss_of_its_node(training, ray):
    spare = {"spare": 1}
    lost = ray.grow(cpus=0, resources=spare)
    task = training(trainer=NO_TORCH, resources_per_worker={"CPU": 0, **spare}, config={"steps": 3, "wait_after": [2]})
    task.start().until(lambda: task.trace.events("waiting"))

    ray.kill(lost)
    task.trace.open(2)
    other = ray.grow(cpus=0, resources=spare)
    try:
        assert task.finish()["attempt_count"] == 1
    finally:
        ray.kill(other)

    assert [restart.cause for restart in task.state.attempt.restarts] == ["node_lost"]
    assert task.trace.steps() == [1, 2, 3]


def test_a_stale_job_is_fenced_and_exits(training, ray):
    task = training(trainer=NO_TORCH, config={"steps": 4, "wait_after": [2]})
    task.start().until(lambda: task.trace.events("waiting"))
    driver, worker = task.process("driver"), task.trace.events("start")[0]["pid"]
    for pid in (driver.pid, worker):
        os.kill(pid, signal.SIGSTOP)
    task.trace.open(2)

    task.ray = ElsewhereNow(ray, task.attempt.job_id)
    result = task.succeed()
    kept = task.run.store.files(result["checkpoint"].removeprefix(f"{result['run_uri']}/"))
    os.kill(worker, signal.SIGCONT)  # first, so that only the journal can stop it
    wait_for(lambda: task.trace.steps(attempt=1) != [1, 2])
    wait_for(lambda: not task.process("controller", attempt=1))
    driver.resume()
    wait_for(lambda: is_idle(ray))

    commits = [(entry["attempt"], entry["step"]) for entry in stored_entries(task.run) if entry["kind"] == "checkpoint"]
    assert commits == [(1, 1), (1, 2), (2, 3), (2, 4)]
    assert task.run.store.files(task.state.kept()[-1].path) == kept != {}


@pytest.mark.slow
def test_a_job_stopped_in_rays_dashboard_is_not_green_and_resumes(training, ray):
    task = training(trainer=NO_TORCH, config={"steps": 3, "wait_after": [1]})
    task.start().until(lambda: task.trace.events("waiting"))
    ray.jobs.stop(task.attempt.job_id)

    assert "Cause: stopped" in str(task.finish())
    wait_for(lambda: is_idle(ray))
    task.trace.open(1)
    task.succeed()
    assert task.trace.steps() == [1, 2, 3]


def test_a_misspelt_function_fails_before_any_worker_starts(training):
    task = training(entrypoint="counting.py:trian", trainer=NO_TORCH)
    error = task.fail()

    assert isinstance(error, InputError)
    assert "Did you mean 'train'?" in str(error)
    assert "RayTrainWorker" not in task.log


@pytest.mark.slow
def test_more_gpus_than_exist_fail_at_schedule_timeout(training, ray):
    task = training(trainer=NO_TORCH, num_workers=3, use_gpu=True, schedule_timeout=5, config={"steps": 1})

    assert "Asked for 3 x (1 GPU); the cluster has 2 GPU" in str(task.fail())
    assert task.state.attempt.outcome.cause == "unschedulable"
    wait_for(lambda: is_idle(ray))


def test_the_first_function_of_the_manual_learns(training, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fit_line.py").write_text(blocks("docs/first-dag.md")[0])
    task = training(entrypoint="fit_line:train", code_dir=str(tmp_path / "code"), config={"lr": 0.2, "epochs": 20})

    assert task.succeed()["metrics"]["loss"] < 0.01


def test_a_function_gets_its_secret_and_is_warned_of_its_files(training):
    task = training(entrypoint="ordinary:saves_a_file", trainer=NO_TORCH, secret_env={"TOKEN": "hub"})
    task.secrets = {"TOKEN": "hf_a-function's"}
    task.succeed()

    assert "*** has 15 characters" in task.log
    assert "no checkpoint was committed, so a retry would start from zero. It wrote model.pt" in task.log
