"""The examples in Ray's own wheel that need no download or service, unedited, as a `ray_script`."""

import pytest

from airflow_provider_xtrain.launch.clusters.local_ray import LocalRay
from airflow_provider_xtrain.run.history.rows import read_lines
from tests.support.docs import ROOT

SMOKE = ["--smoke-test"]
WITHOUT_RESUME = {
    "train.examples.pytorch.torch_linear_example": SMOKE,
    "tune.examples.async_hyperband_example": SMOKE,
    "tune.examples.ax_example": SMOKE,
    "tune.examples.bayesopt_example": SMOKE,
    "tune.examples.hyperopt_conditional_search_space_example": SMOKE,
    "tune.examples.lightgbm_example": [],
    "tune.examples.logging_example": SMOKE,
    "tune.examples.nevergrad_example": SMOKE,
    "tune.examples.optuna_define_by_run_example": SMOKE,
    "tune.examples.optuna_example": SMOKE,
    "tune.examples.optuna_multiobjective_example": SMOKE,
    "tune.examples.tune_basic_example": SMOKE,
    "tune.examples.xgboost_example": [],
}
LOADING_CHECKPOINTS = {
    "tune.examples.bohb_example": [],
    "tune.examples.custom_checkpointing_with_callback": SMOKE,
    "tune.examples.custom_func_checkpointing": SMOKE,
    "tune.examples.hyperband_example": SMOKE,
    "tune.examples.hyperband_function_example": SMOKE,
    "tune.examples.pb2_example": SMOKE,
    "tune.examples.pbt_example": SMOKE,
    "tune.examples.pbt_function": SMOKE,
    "tune.examples.xgboost_dynamic_resources_example": [],
}


@pytest.fixture(scope="session")
def ray(tmp_path_factory):
    """It runs in the environment that `make test-ray-examples` builds."""
    python = str(ROOT / ".venv-ray-examples/bin/python")
    with LocalRay(tmp_path_factory.mktemp("ray"), ["--num-cpus=4"], python=python) as cluster:
        yield cluster


@pytest.mark.parametrize("module", WITHOUT_RESUME)
def test_an_example_runs(training, module):
    task = training(entrypoint=None, ray_script=f"-m ray.{module}", args=WITHOUT_RESUME[module])

    result = task.succeed()

    assert task.state.stages
    assert all(stage.result for stage in task.state.stages)
    assert result["metrics"]


@pytest.mark.parametrize("module", LOADING_CHECKPOINTS)
def test_an_example_is_killed_midway_and_resumes(training, module):
    task = training(entrypoint=None, ray_script=f"-m ray.{module}", args=LOADING_CHECKPOINTS[module])
    task.start().until(lambda: task.state.kept())
    task.kill("driver")
    task.finish()
    before = task.state

    result = task.succeed()

    assert "Stage 1 (Tuner) resumes" in task.log
    assert result["checkpoint"]
    assert before.trials.keys() <= task.state.trials.keys()
    for checkpoint in before.kept():
        assert task.state.trials[checkpoint.trial].iterations >= checkpoint.index
    unfinished = {checkpoint.trial for checkpoint in before.kept()} - {
        trial.id for trial in before.trials.values() if trial.status == "finished"
    }
    starts = [line for line in read_lines(task.run) if "resumed" in line and line["attempt"] == 2]
    assert all(line["resumed"] for line in starts if line["trial"] in unfinished)
