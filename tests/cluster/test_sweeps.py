"""Sweeps on real Ray and S3, failed and killed."""

import shutil
from collections import Counter

import pytest

from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.journal.entries import SWEEP_STATE
from airflow_provider_xtrain.run.store import Access
from tests.support.docs import ROOT
from tests.support.sweeps import STORED_SEARCH, STORED_SWEEP, kill_driver_at, steps_by_trial, table_of
from tests.support.trainings import NO_TORCH, Training


def test_trials_that_raise_twice_are_finished_by_retries_with_no_step_run_twice(sweep):
    task = sweep(search_space={"x": {"grid": [1, 2]}}, config={"steps": 6, "raise_after": [2, 4]}, keep_checkpoints=2)
    task.arguments["callbacks"] = ["ray.tune.logger:TBXLoggerCallback", {"name": "sweeping:Counter", "word": "seen"}]
    assert "2 x ValueError: no step 3" in str(task.fail())
    assert "2 x ValueError: no step 5" in str(task.fail(resources_per_trial={"GPU": 0.5}))
    result = task.succeed()

    assert list(steps_by_trial(task).values()) == [[1, 2, 3, 4, 5, 6]] * 2
    assert [[checkpoint.step for checkpoint in task.state.kept(trial)] for trial in task.state.trials] == [[5, 6]] * 2
    assert len([path for path in task.stored_checkpoints() if SWEEP_STATE not in path]) == 4
    assert result["best_config"]["x"] == 1
    assert result["best_config"]["steps"] == 6
    assert result["metrics"]["greeting"] == "hello"
    assert [(row["config/x"], row["status"]) for row in table_of(task, result)] == [(1, "finished"), (2, "finished")]
    assert "Trials: 2 finished" in task.log
    assert "seen 12 results" in task.log  # the callback's state is restored too
    for attempt in (1, 3):
        logged = task.run.store.files(f"attempts/{attempt}/loggers")
        assert {name.split("/")[-2] for name in logged if "tfevents" in name} == set(task.state.trials)


def test_a_killed_grid_ends_with_exactly_its_trials_though_a_state_file_is_empty(sweep):
    task = sweep(
        search_space={"x": {"grid": [1, 2, 3]}, "y": {"grid": [1, 2, 3]}},
        num_samples=3,
        config={"steps": 2, "wait_before": [[8, 2]]},
        max_concurrent_trials=2,
        runtime_env={"env_vars": {"TUNE_MAX_PENDING_TRIALS_PG": 4}},  # so that the kill finds the grid half drawn
    )
    kill_driver_at(task, 0)
    finished = {trial.id for trial in task.state.trials.values() if trial.status == "finished"}
    task.run.store.write(f"{task.state.kept(SWEEP_STATE)[-1].path}/state.zip", b"")
    rows = table_of(task, task.succeed())

    assert "damaged, so another is tried" in task.log
    assert Counter(row["config/x"] for row in rows) == Counter(row["config/y"] for row in rows) == {1: 9, 2: 9, 3: 9}
    assert len(finished) >= 6
    assert not finished & {event["trial"] for event in task.trace.events("step", attempt=2)}
    held = task.trace.events("waiting")[0]["trial"]
    assert steps_by_trial(task)[held] == [1, 2]


def test_asha_stops_the_same_trials_at_the_same_rungs_after_a_kill(sweep):
    task = sweep(
        search_space={"x": {"grid": [2, 1, 3, 4]}},
        scheduler={"name": "asha", "max_t": 4, "reduction_factor": 2},
        config={"steps": 9, "wait_before": [[2, 3]]},
        max_concurrent_trials=1,
    )
    kill_driver_at(task, 0)
    task.succeed()

    # A scheduler that had forgotten its rungs would let x=3 run on.
    assert {x: task.trace.steps(x=x) for x in (2, 1, 3, 4)} == {2: [1, 2, 3, 4], 1: [1, 2, 3, 4], 3: [1], 4: [1]}


@pytest.mark.slow
def test_optuna_knows_the_results_from_before_a_kill(sweep, tmp_path):
    task = sweep(search_space={"x": {"uniform": [0, 1]}}, num_samples=4, max_concurrent_trials=1)
    searcher = {"name": "sweeping:telling_optuna", "trace": str(task.trace.folder)}
    task.arguments |= {"searcher": searcher, "config": {"steps": 2, "wait_before": [[3, 2]]}}
    kill_driver_at(task, 0)
    result = task.succeed()

    assert [event["known"] for event in task.trace.events("suggest")] == [0, 1, 2, 3]
    assert list(steps_by_trial(task).values()) == [[1, 2]] * 4
    assert result["best_config"]["x"] == min(event["x"] for event in task.trace.events("step"))


def test_pbt_copies_the_better_trial_and_keeps_the_mutation_over_a_kill(sweep):
    pbt = {"perturbation_interval": 2, "synch": True, "resample_probability": 0, "quantile_fraction": 0.5}
    task = sweep(
        search_space={"x": {"grid": [1.0, 100.0]}},
        scheduler={"name": "pbt", "hyperparam_mutations": {"x": {"uniform": [0, 200]}}, **pbt},
        config={"steps": 4, "wait_before": [[2, 4]]},
        stop={"training_iteration": 4},
        max_concurrent_trials=1,
    )
    kill_driver_at(task, 0)
    task.succeed()

    paths = sorted(trial.metrics["path"] for trial in task.state.trials.values())
    assert [1.0] * 4 in paths
    assert [1.0, 1.0, 0.8, 0.8] in paths or [1.0, 1.0, 1.2, 1.2] in paths
    assert list(steps_by_trial(task).values()) == [[1, 2, 3, 4]] * 2


@pytest.mark.slow
def test_fail_fast_leaves_a_class_sweep_that_resumes(sweep):
    task = sweep(
        entrypoint="sweeping:WithDict",
        search_space={"x": {"grid": [1, 2]}},
        config={"raise_after": [2], "bad": [1]},
        stop={"training_iteration": 4},
        max_concurrent_trials=1,
        fail_fast=True,
    )
    assert "fail_fast is on" in str(task.fail())
    assert task.trace.steps(x=2) == []
    task.succeed()

    assert task.trace.steps(x=1) == task.trace.steps(x=2) == [1, 2, 3, 4]


@pytest.mark.slow
def test_distributed_trials_resume_and_never_starve_their_workers(sweep):
    task = sweep(
        entrypoint="counting:train",
        num_workers=2,
        resources_per_worker={"CPU": 2},  # each trial's workers take the whole cluster
        trainer=NO_TORCH,
        search_space={"x": {"grid": [1, 2]}},
        config={"steps": 9, "raise_after": [2]},
        stop={"step": 4},
        keep_artifacts=True,
    )
    assert "2 x OddError: step 2 went wrong" in str(task.fail())
    result = task.succeed()

    assert task.trace.steps(x=1) == task.trace.steps(x=2) == [1, 2, 3, 4]
    assert result["metrics"]["total"] == 10
    assert len([name for name in task.run.store.files("attempts/2/artifacts") if name.endswith(".txt")]) == 4


def test_a_metric_that_is_never_reported_is_warned_of_at_once_and_fails_at_the_end(sweep):
    task = sweep(
        search_space={"x": {"uniform": [0, 1]}}, num_samples=2, config={"steps": 1}, metric="los", metric_mode="min"
    )
    error = task.fail(max_concurrent_trials=1)

    assert isinstance(error, InputError)
    assert "Did you mean 'loss'?" in str(error)
    assert "has not reported yet. Did you mean 'loss'?" in task.log
    assert task.trace.steps() == [1, 1]


@pytest.mark.parametrize("number", [1])
def test_a_stored_sweep_resumes(ray, tmp_path, number):
    """Ray 2.58 wrote the first. Never change one: a new format gets a new folder."""
    folder = shutil.copytree(ROOT / f"tests/fixtures/format-{number}-sweep", tmp_path / "task")
    task = Training(ray, str(folder), Access(), tmp_path, sweep=True, **STORED_SWEEP)
    trials = task.succeed()["trials"]

    assert {trial["params"]["x"]: trial["metrics"]["taken_in"] for trial in trials} == {
        1: [1] * 3,
        2: [1, 1, 2],
        3: [2] * 3,
    }


@pytest.mark.parametrize("number", [1])
def test_a_stored_sweep_resumes_with_its_searcher_and_its_scheduler(ray, tmp_path, number):
    folder = shutil.copytree(ROOT / f"tests/fixtures/format-{number}-search", tmp_path / "task")
    task = Training(ray, str(folder), Access(), tmp_path, sweep=True, **STORED_SEARCH)
    trials = task.succeed()["trials"]
    taken_in = {trial["params"]["x"]: trial["metrics"]["taken_in"] for trial in trials}

    # A new Optuna would try x=1 and x=2 again, and a new ASHA would let x=0.5 go on.
    assert len(taken_in) == len(trials) == 4
    assert [taken_in[x] for x in (1, 2, 0.5)] == [[1, 1, 1], [1, 1, 2], [2]]
