"""Ray programs, unedited, on a real cluster and S3."""

import json
import re
from collections import Counter
from pathlib import Path

import psutil
import pytest

from airflow_provider_xtrain.checkpoint.ref import CheckpointRef
from airflow_provider_xtrain.lifecycle.finishing import request_stop
from airflow_provider_xtrain.lifecycle.reopening import rewind
from airflow_provider_xtrain.lifecycle.summary import stages_of
from airflow_provider_xtrain.run.errors import InputError
from tests.support.trainings import CODE, is_idle
from tests.support.waiting import wait_for

EXAMPLES = Path(__file__).parents[2] / "dags" / "training"


@pytest.fixture
def program(training):
    """The script is in a subfolder of what is shipped, and imports a module beside it."""

    def make(name, **arguments):
        task = training(entrypoint=None, ray_script=f"programs/{name}", **arguments)
        task.arguments.setdefault("args", [str(task.trace.folder)])
        return task

    return make


def artifacts_of(task, uri):
    folder = task.trace.folder / f"download-{task.tries}"
    CheckpointRef.find(uri, task.access).download_to_empty_folder(task.access, folder)
    return folder


def steps_of(task, name):
    return [event["step"] for event in task.trace.events("step", name=name)]


def test_the_example_fails_once_in_each_stage_and_trains_no_step_twice(training):
    task = training(entrypoint=None, ray_script="search_then_train.py", code_dir=str(EXAMPLES))
    task.arguments["args"] = ["--epochs", 4, "--fail-once-in-each-stage", 3]

    assert "Failing once at epoch 3" in str(task.fail())
    assert "Failing once at epoch 3" in str(task.fail())
    result = task.succeed()

    searched = [(epoch, "3", rate) for epoch in "123" for rate in ("0.0001", "0.003")]
    trained = [(epoch, "4", "0.003") for epoch in "1234"]
    assert Counter(re.findall(r"Training epoch (\d) of (\d) at the rate (\S+)", task.log)) == Counter(
        searched + trained
    )
    assert "Stage 1 (Tuner) has finished, so fit() returns its stored result" in task.log
    assert "Stage 2 (TorchTrainer) resumes from step 2" in task.log
    assert "in place of the program's" in task.log
    assert "without the fork server" not in task.log
    assert [(stage["kind"], stage["status"]) for stage in stages_of(task.run)] == [
        ("sweep", "finished"),
        ("training", "finished"),
    ]
    evaluation = json.loads((artifacts_of(task, result["artifacts"]) / "evaluation.json").read_text())
    assert result["metrics"]["epoch"] == 4
    assert evaluation["accuracy"] == result["best_metrics"]["accuracy"] > 0.8


@pytest.mark.slow
def test_trainers_return_and_raise_what_rays_do_and_a_changed_stage_follows_on_change(program):
    task = program("trainers.py", secret_env={"TOKEN": "hub"})
    task.secrets = {"TOKEN": "very-secret-token"}
    (task.trace.folder / "steps").write_text("4")

    assert "the program exited with code 3" in str(task.fail())
    result = task.succeed()

    assert task.trace.events("error")[0]["raised"] == "ValueError('first fails at step 3')"
    assert task.trace.events("worker", greeting="hello", secret="very-secret-token")
    returned = {"metrics": {"step": 4, "loss": 2}, "latest": 4, "best": [2], "value": "first returned"}
    assert len(task.trace.events("first", **returned)) == 2
    assert [steps_of(task, name) for name in ("first", "second", "third")] == [[1, 2, 3, 4], [1, 2], [3]]
    folder = artifacts_of(task, result["artifacts"])
    assert (folder / "history.txt").read_text() == "1 2 3 "
    assert (folder / "ray_results/stage-3/frame.csv").read_text() == "step,loss\n3,1\n"

    rewind(task.run, 2, stage=1)
    (task.trace.folder / "steps").write_text("5")
    refusal = task.fail()
    assert isinstance(refusal, InputError)
    assert "config.steps was 4, is 5" in str(refusal)

    task.succeed(may_change=["steps"])
    assert steps_of(task, "first") == [1, 2, 3, 4, 3, 4, 5]


@pytest.mark.slow
def test_a_stage_that_reads_an_earlier_result_from_a_file_trains_again_when_that_changes(program):
    task = program("handing_on.py")
    (task.trace.folder / "steps").write_text("2")
    task.succeed()

    rewind(task.run, 1, stage=1)
    (task.trace.folder / "steps").write_text("3")

    assert task.succeed(may_change=["steps"])["metrics"]["step"] == 3


@pytest.mark.slow
def test_a_program_restores_its_own_sweep_and_the_trainer_inside_a_trial_resumes(program, ray):
    task = program("restoring.py")

    assert "1 of 2 trials failed, and max_errored_trials is 0" in str(task.fail())
    result = task.succeed()

    first, second = task.trace.events("grid")
    assert (first["errors"], second["errors"]) == ([True], [])
    assert len(task.trace.events("restored")) == 1
    assert steps_of(task, "scale 1") == steps_of(task, "scale 5") == [1, 2, 3, 4]
    assert second["iterations"] == second["steps"] == [1, 2, 3, 4]
    assert (second["scales"], second["saved"]) == ([1, 5], 4)
    assert result["best_config"]["scale"] == 1
    assert (artifacts_of(task, result["checkpoint"]) / "step").read_text() == "4"
    wait_for(lambda: is_idle(ray))


@pytest.mark.slow
def test_a_program_catches_its_callbacks_error_and_its_trials_keep_what_sample_from_drew(program):
    task = program("drawing.py")

    assert "1 of 2 trials failed" in str(task.fail())
    task.succeed()

    assert len(task.trace.events("caught")) == 2
    assert len({(event["scale"], event["width"]) for event in task.trace.events("drawn")}) == 2


@pytest.mark.slow
def test_a_program_without_fit_is_stopped_with_its_task_and_its_folder_is_kept(program):
    task = program("own_actors.py", secret_env={"TOKEN": "hub"})
    task.secrets = {"TOKEN": "very-secret-token"}
    (learning,) = task.start().until(lambda: task.trace.events("learning", secret="very-secret-token"))

    request_stop(task.run, 1)
    task.finish()

    assert task.state.attempt.outcome.cause == "stopped"
    assert "a retry starts it over" in task.log
    assert (artifacts_of(task, task.run.uri_of("attempts/1/artifacts")) / "policy.txt").read_text() == "so far"
    wait_for(lambda: not psutil.pid_exists(learning["pid"]))


@pytest.mark.slow
def test_a_ray_program_given_as_a_script_is_told_to_use_ray_script(training):
    task = training(entrypoint=None, script="restoring.py", code_dir=str(CODE / "programs"))

    error = task.fail(args=[str(task.trace.folder)])

    assert isinstance(error, InputError)
    assert "ray_script='restoring.py'" in str(error)
    assert not task.trace.events("step")


@pytest.mark.slow
@pytest.mark.parametrize("way_in", ["ray_script", "trainer"])
@pytest.mark.parametrize(("library", "trainer"), [("xgboost", "XGBoostTrainer"), ("lightgbm", "LightGBMTrainer")])
def test_boosted_trees_resume(training, library, trainer, way_in):
    task = training(entrypoint=None, ray_script="boosting.py", args=[library], code_dir=str(CODE / "programs"))
    if way_in == "trainer":
        task.arguments |= {"ray_script": None, "args": [], "entrypoint": f"boosting:with_{library}", "num_workers": 2}
        task.arguments |= {"trainer": f"ray.train.{library}:{trainer}", "datasets": {"train": "boosting:rows"}}

    assert "failing once" in str(task.fail())
    result = task.succeed()

    assert re.findall(r"Rounds left: (\d)", task.log) == ["6", "6", "3", "3"]
    assert result["checkpoint"]
