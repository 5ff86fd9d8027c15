"""Killed, stuck and noisy processes, on real Ray and S3."""

import os
import re
import signal

import psutil
import pytest

from airflow_provider_xtrain.run.errors import InputError
from tests.support.sweeps import steps_by_trial
from tests.support.trainings import NO_TORCH, is_idle
from tests.support.waiting import wait_for


def coordinator_of(ray):
    living = (process for process in ray.nodes[0].family() if process.status() != "zombie")
    (found,) = (process for process in living if process.name().startswith("ray::Coordinator"))
    return found


@pytest.mark.parametrize("victim", ["worker", "controller", "coordinator", "driver"])
def test_a_kill_during_a_save_resumes_from_the_save_before(training, ray, s3, victim):
    task = training(trainer=NO_TORCH, num_workers=2, config={"steps": 4, "wait_after": [2]})
    task.start().until(lambda: len(task.trace.events("waiting")) == 2)
    worker = task.trace.events("start")[0]["pid"]
    pid = (
        worker if victim == "worker" else (coordinator_of(ray) if victim == "coordinator" else task.process(victim)).pid
    )
    s3.service.process.send_signal(signal.SIGSTOP)
    try:
        task.trace.open(2)
        wait_for(lambda: 4 in task.trace.steps())  # so step 3 is reported, and its upload hangs
        os.kill(pid, signal.SIGKILL)
        wait_for(
            lambda: (
                victim == "coordinator" or not psutil.pid_exists(worker) or psutil.Process(worker).status() == "zombie"
            )
        )
    finally:
        s3.service.process.send_signal(signal.SIGCONT)
    outcome = task.finish()
    result = task.succeed() if victim == "driver" else outcome

    assert result["attempt_count"] == (2 if victim == "driver" else 1)
    assert [start["step"] for start in task.trace.events("start", rank=0)] == [0, 2]
    assert result["metrics"]["total"] == 10
    assert task.stored_checkpoints() == [checkpoint.path for checkpoint in task.state.kept()]
    wait_for(lambda: is_idle(ray))


@pytest.mark.parametrize("victim", ["trial", "controller"])
def test_a_sweep_heals_a_killed_process_inside_the_job(sweep, victim):
    task = sweep(search_space={"x": {"grid": [1, 2]}}, config={"steps": 3, "wait_before": [[2, 3]]})
    (waiting,) = task.start(max_concurrent_trials=1).until(lambda: task.trace.events("waiting"))
    os.kill(waiting["pid"] if victim == "trial" else task.process("controller").pid, signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(waiting["pid"]))
    task.trace.open(0)

    assert task.finish()["attempt_count"] == 1
    assert list(steps_by_trial(task).values()) == [[1, 2, 3]] * 2


@pytest.mark.parametrize("collective", [False, True])
def test_a_sleeping_rank_is_named_as_a_stall_with_its_stack(training, collective):
    config = {"steps": 4, "hang_after": [2], "collective": collective}
    task = training(num_workers=2, trainer=None if collective else NO_TORCH, config=config, stall_timeout=8)
    error = str(task.fail(max_failures=0))

    assert "Cause: stall" in error
    assert "sleep_for_ever" in error.partition("--- Rank 1")[2]
    assert task.succeed(trainer=NO_TORCH, config={**config, "collective": False}, may_change="collective")
    assert task.trace.steps() == [1, 2, 3, 4]


def test_a_stalled_trial_is_restarted(sweep):
    task = sweep(search_space={"x": {"grid": [1]}}, config={"steps": 3, "wait_before": [[1, 3]]}, stall_timeout=6)
    task.start().until(lambda: task.state.attempt.restarts)
    task.trace.open(0)

    assert task.finish()["attempt_count"] == 1
    assert task.state.attempt.restarts[0].cause == "stall"
    assert "wait_at" in task.log
    assert task.trace.steps() == [1, 2, 3]


def test_a_sweep_that_cannot_be_placed_fails_at_schedule_timeout(sweep, ray):
    task = sweep(search_space={"x": {"grid": [1, 2]}}, resources_per_trial={"GPU": 4}, schedule_timeout=5)

    assert "4 GPU); the cluster has" in str(task.fail())
    wait_for(lambda: is_idle(ray))


def test_200_mb_of_bad_bytes_leave_memory_bounded_and_the_traceback_shown(training):
    task = training(
        trainer=NO_TORCH, config={"steps": 2, "flood_after": [1], "flood_megabytes": 200, "raise_after": [1]}
    )
    task._log_line = task.lines.append
    driver = task.start().until(lambda: task.process("driver"))
    peak = 0
    while not task.watcher.poll():
        peak = max([peak, *(process.memory_info().rss for process in [driver] if process.is_running())])

    assert "OddError: step 1 went wrong" in str(task.finish())
    assert "noise" in task.log
    assert 0 < peak < 250 << 20


def test_the_same_error_at_the_same_step_stops_spending_retries(training):
    task = training(trainer=NO_TORCH, config={"steps": 3, "always_raise_at": 2})

    assert [isinstance(task.fail(), InputError) for _ in range(3)] == [False, False, True]


def test_running_out_of_memory_is_its_own_cause(training):
    task = training(trainer=NO_TORCH, config={"steps": 2, "run_out_of_memory_after": [1]})
    task.fail()

    assert task.state.attempt.outcome.cause == "out_of_memory"


def test_a_module_that_raises_on_import_fails_with_that_exception(training):
    assert "RuntimeError: this module cannot even be imported" in str(training(entrypoint="broken_import:train").fail())


def test_workers_that_die_as_they_start_count_towards_max_failures(training, ray):
    task = training(trainer="counting:DyingTrainer", max_failures=1)

    assert re.search(r"Cause: crashed on rank \d \(.+\): as the workers started", str(task.fail()))
    assert len(task.state.attempt.restarts) == 1
    wait_for(lambda: is_idle(ray))


def test_a_runtime_env_that_cannot_be_set_up_says_so(training):
    error = training(runtime_env={"py_modules": ["gcs://_ray_pkg_absent.zip"]}).fail()

    assert "Cause: bad input: Ray could not set up the job's runtime_env" in str(error)


def test_a_job_that_nobody_watches_stops_at_orphan_timeout(training, ray):
    task = training(trainer=NO_TORCH, config={"steps": 2, "wait_after": [1]}, orphan_timeout=12)
    task.start().until(lambda: task.trace.events("waiting"))

    assert "orphan_timeout" in wait_for(lambda: task.state.attempt.outcome).message
    wait_for(lambda: is_idle(ray))
    assert [checkpoint.step for checkpoint in task.state.kept()] == [1]
