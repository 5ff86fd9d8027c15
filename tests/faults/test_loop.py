"""`Loop` under a real job."""

from airflow_provider_xtrain.run import history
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


def test_loop_resumes_the_digits_example_to_a_good_model(training):
    code = ROOT / "dags/training"
    config = {"epochs": 30, "lr": 0.003, "every_steps": 40}
    task = training(entrypoint="digits_loop:train", code_dir=str(code), num_workers=2, config=config, metric="accuracy")
    task.start().until(lambda: task.state.kept())
    task.kill("driver")
    task.finish()

    assert task.succeed()["metrics"]["accuracy"] > 0.9
    assert "Loaded and verified" in task.log
