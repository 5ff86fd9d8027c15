"""The rest of a sweep's schedulers and resume modes, on real Ray and S3."""

import signal

import psutil

from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.journal.entries import SWEEP_STATE
from airflow_provider_xtrain.run.leases.heartbeat import read_heartbeat
from tests.support.sweeps import kill_driver_at, steps_by_trial, table_of
from tests.support.trainings import ElsewhereNow, is_idle
from tests.support.waiting import wait_for

TWO = {"x": {"grid": [1, 2]}}


def test_restart_takes_an_errored_trial_from_zero_and_objects_are_made_afresh(sweep):
    config = {"steps": 3, "raise_after": [2], "bad": [1]}
    task = sweep(search_space="sweeping:space_with_objects", config=config, errored_trials="restart")
    task.fail()
    rows = table_of(task, task.succeed())

    assert (task.trace.steps(x=1), task.trace.steps(x=2)) == ([1, 2, 1, 2, 3], [1, 2, 3])
    assert len({row["made_by"] for row in rows}) == len(rows) == 2


def test_ignored_and_skipped_trials_count_as_errored(sweep):
    config = {"steps": 3, "raise_after": [1], "bad": [1], "wait_before": [[2, 2]]}
    task = sweep(entrypoint="sweeping:WithFolder", search_space={"x": {"grid": [1, 2, 3]}}, config=config)
    task.arguments |= {"errored_trials": "ignore", "max_errored_trials": 2, "max_concurrent_trials": 1}
    kill_driver_at(task, 0)
    result = task.succeed(resume_unfinished=False)

    assert [task.trace.steps(x=x) for x in (1, 2, 3)] == [[1], [1], [1, 2, 3]]
    assert (result["best_config"]["x"], result["errored_trial_count"]) == (3, 2)


def test_a_class_with_a_folder_checkpoint_restarts_up_to_max_failures(sweep):
    task = sweep(entrypoint="sweeping:WithFolder", search_space={"x": {"grid": [1]}}, max_failures=1)
    task.succeed(config={"steps": 3, "raise_after": [2]}, keep_artifacts=True)

    assert task.trace.steps() == [1, 2, 3]


def test_hyperband_keeps_its_brackets_and_paused_trials_over_a_kill(sweep):
    task = sweep(
        search_space={"x": {"grid": [5, 4, 3, 1, 2]}},
        scheduler={"name": "hyperband", "max_t": 3, "reduction_factor": 3},
        config={"steps": 9, "wait_before": [[5, 1]]},
        max_concurrent_trials=1,
    )
    kill_driver_at(task, 0)
    task.succeed()

    # The first bracket runs its two trials in full. The second halves its three after one step.
    assert [task.trace.steps(x=x) for x in (5, 4, 3, 1, 2)] == [[1, 2, 3], [1, 2, 3], [1], [1, 2, 3], [1]]


def test_median_stopping_remembers_earlier_trials_and_preset_points_come_first(sweep):
    task = sweep(
        search_space={"x": {"uniform": [5, 6]}},
        searcher={"name": "random", "points_to_evaluate": [{"x": 1.0}, {"x": 2.0}], "seed": 0},
        num_samples=3,
        scheduler={"name": "median", "min_samples_required": 2},
        config={"steps": 4, "wait_before": [[3, 1]]},
        max_concurrent_trials=1,
    )
    kill_driver_at(task, 0)
    task.succeed()

    assert task.trace.steps(x=1.0) == task.trace.steps(x=2.0) == [1, 2, 3, 4]
    assert list(steps_by_trial(task).values())[2] == [1]


def test_the_time_budget_counts_over_attempts(sweep):
    task = sweep(search_space={"x": {"uniform": [0, 1]}}, searcher="optuna", num_samples=-1, time_budget=3600)
    task.start(config={"steps": 3, "wait_before": [[2, 2]]}, max_concurrent_trials=1)
    task.until(lambda: task.trace.events("waiting"))
    first = task.trace.events("start")[0]["time"]
    task.until(lambda: read_heartbeat(task.run.store, 1)["time"] > first + 10)
    task.kill("driver")
    task.finish()
    task.trace.open(0)

    assert task.succeed(time_budget=10)["trial_count"] == 2
    assert task.trace.events(attempt=2) == []


def test_a_trial_whose_process_never_starts_counts_as_errored(sweep):
    task = sweep(search_space=TWO, config={"steps": 1}, max_failures=0, max_concurrent_trials=1)
    error = task.fail(
        runtime_env={
            "env_vars": {"DIE_ONCE_AS_A_TRIAL": str(task.trace.folder)},
            "worker_process_setup_hook": "sweeping.die_once_as_a_trial",
        }
    )

    assert "1 of 2 trials failed" in str(error)
    assert task.succeed()["trial_count"] == 2


def test_a_metric_that_comes_late_and_distributions_inside_a_choice(sweep):
    space = {"x": {"choice": [{"uniform": [1, 2]}]}}
    result = sweep(entrypoint="sweeping:validates_at_the_end", search_space=space).succeed()

    assert 1 < result["best_config"]["x"] == result["metrics"]["loss"] < 2


def test_with_no_valid_state_the_sweep_fails_rather_than_start_over(sweep):
    task = sweep(search_space=TWO, config={"steps": 2, "wait_before": [[2, 2]]}, max_concurrent_trials=1)
    kill_driver_at(task, 0)
    for snapshot in task.state.kept(SWEEP_STATE):
        for name in snapshot.files:
            task.run.store.write(f"{snapshot.path}/{name}", b"cut")
    error = task.fail()

    assert isinstance(error, InputError)
    assert "will not start over by itself" in str(error)
    assert task.trace.events(attempt=2) == []


def test_a_stale_sweep_cannot_touch_the_live_one(sweep, ray):
    task = sweep(search_space=TWO, config={"steps": 3, "wait_before": [[1, 2]]}, max_concurrent_trials=1)
    (waiting,) = task.start().until(lambda: task.trace.events("waiting"))
    driver, trial = task.process("driver"), psutil.Process(waiting["pid"])
    driver.suspend()
    trial.suspend()
    task.trace.open(0)
    task.ray = ElsewhereNow(ray, task.attempt.job_id)
    task.succeed()
    length, files = task.state.length, task.run.store.files("attempts/2")

    trial.send_signal(signal.SIGCONT)
    wait_for(lambda: task.process("controller", attempt=1) is None)
    driver.resume()
    wait_for(lambda: is_idle(ray))
    assert task.trace.steps(attempt=1) == [1, 2]
    assert (task.state.length, task.run.store.files("attempts/2")) == (length, files)


def test_a_stopped_sweep_is_never_green(sweep, ray):
    task = sweep(search_space=TWO, config={"steps": 2, "wait_before": [[2, 2]]}, max_concurrent_trials=1)
    task.start().until(lambda: task.trace.events("waiting"))
    ray.jobs.stop(task.attempt.job_id)

    assert "Cause: stopped" in str(task.finish())
    assert task.state.result is None


def test_a_trial_with_no_valid_checkpoint_spends_no_retries(sweep):
    task = sweep(search_space={"x": {"grid": [1]}}, config={"steps": 2, "raise_after": [1]})
    assert not isinstance(task.fail(), InputError)
    task.run.store.delete(task.state.kept()[0].path)
    error = task.fail()

    assert isinstance(error, InputError)
    assert "No valid checkpoint" in str(error)


def test_a_callbacks_exception_fails_the_attempt_and_no_trial(sweep):
    task = sweep(search_space={"x": {"grid": [1]}}, config={"steps": 2})
    assert "the tracker is down" in str(task.fail(callbacks="sweeping:FailsAtTheEnd"))
    assert not task.state.attempt.restarts

    task.succeed(callbacks=None)
    assert list(steps_by_trial(task).values()) == [[1, 2]]


def test_a_trial_that_diverges_fails_alone(sweep):
    task = sweep(entrypoint="ordinary:diverges", search_space={"x": {"grid": [1, 2]}}, max_errored_trials=1)
    result = task.succeed(on_nan="fail")

    assert [(trial["status"], trial["params"]) for trial in result["trials"]] == [
        ("finished", {"x": 1}),
        ("errored", {"x": 2}),
    ]
    assert "NaN or infinite since step 2" in result["trials"][1]["error"]
