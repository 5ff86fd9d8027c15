"""`Loop` under a real job."""

from airflow_provider_xtrain.run.history import rows as history
from tests.support.docs import ROOT


def test_a_stopped_loop_saves_where_it_is_and_leaves_one_whole_history(training, ray):
    task = training(entrypoint="looping:train", config={"epochs": 1, "pause": 0.1})
    task.start().until(lambda: task.trace.steps())
    ray.jobs.stop(task.attempt.job_id)
    assert "Cause: stopped" in str(task.finish())
    (saved,) = task.state.kept()

    task.trace.open("hurry")
    task.succeed()
    assert task.trace.steps(attempt=2) == list(range(saved.step + 1, 1001))
    rows = history.one_for_each_step(history.surviving(history.read_lines(task.run))[""])
    assert [row.step for row in rows] == list(range(1, 1001))


def test_loop_runs_in_a_sweep(sweep):
    task = sweep(entrypoint="looping:train", search_space={"x": {"grid": [2, 1]}}, config={"epochs": 2})
    result = task.succeed()

    assert (result["best_config"]["x"], result["metrics"]["step"]) == (1, 2000)


def test_a_loop_sweep_that_is_killed_goes_on_in_mid_epoch(sweep):
    config = {"epochs": 1, "pause": 0.05, "every_steps": 20}
    task = sweep(entrypoint="looping:train", search_space={"x": {"grid": [1]}}, config=config, num_workers=1)
    task.start().until(lambda: task.state.kept())
    task.kill("driver")
    task.finish()
    saved = task.state.kept()[-1].step

    task.trace.open("hurry")
    task.succeed()
    assert task.trace.steps(attempt=2) == list(range(saved + 1, 1001))


def test_the_digits_example_ends_with_the_same_bits_after_a_kill(training):
    config = {"epochs": 30, "lr": 0.003, "every_steps": 40}
    arguments = {"entrypoint": "digits_loop:train", "code_dir": str(ROOT / "dags/training"), "num_workers": 2}
    undisturbed, killed = (training(**arguments, config=config, metric="accuracy") for _ in range(2))
    killed.start().until(lambda: killed.state.kept())
    killed.kill("driver")
    killed.finish()

    assert killed.succeed()["metrics"] == undisturbed.succeed()["metrics"]
    assert "Loaded and verified" in killed.log
    assert killed.state.result["metrics"]["accuracy"] > 0.9
    assert killed.state.kept()[-1].files["model.pt"] == undisturbed.state.kept()[-1].files["model.pt"]
