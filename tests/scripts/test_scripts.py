"""Scripts that know nothing of Ray, on two nodes. Each is killed while it saves step 6."""

import os
import signal

import pytest
import torch

from airflow_provider_xtrain.checkpoint.ref import CheckpointRef
from airflow_provider_xtrain.run.history import read_lines, surviving
from tests.support.runs import stored_entries
from tests.support.trainings import CODE


@pytest.fixture
def killed_in_a_save(training, tmp_path):
    def run(script, args, **arguments):
        pause = tmp_path / "paused"
        task = training(
            entrypoint=None,
            script=script,
            args=args.split(),
            code_dir=str(CODE / "scripts"),
            num_workers=2,
            keep_artifacts=True,
            runtime_env={"env_vars": {"PAUSE_FILE": str(pause), "PAUSE_AT": 6}},
            **arguments,
        )
        task.start().until(lambda: pause.exists() and pause.read_text().endswith("\n"), timeout=400)
        os.kill(int(pause.read_text()), signal.SIGKILL)
        task.result = task.finish()
        assert isinstance(task.result, dict), task.result
        assert [restart.cause for restart in task.state.attempt.restarts] == ["crashed"]
        assert "Ranks on each node: 1, 1." in task.log
        assert "Loaded and verified the checkpoint of step 4" in task.log
        return task

    return run


def download(task, key, folder):
    CheckpointRef.find(task.result[key], task.access).download_to_empty_folder(task.access, folder / key)
    return folder / key


def committed_steps(task):
    return [entry["step"] for entry in stored_entries(task.run) if entry["kind"] == "checkpoint"]


def logged_steps(task):
    return sorted({row.step for row in surviving(read_lines(task.run))[""] if "loss" in row.metrics})


def assert_weights_of_an_undisturbed_run(task, folder):
    model = torch.load(download(task, "artifacts", folder) / "out/model.pt")
    task.result = task.succeed()  # a new generation, which is not paused
    undisturbed = torch.load(download(task, "artifacts", folder / "undisturbed") / "out/model.pt")
    assert all(torch.equal(model[name], undisturbed[name]) for name in undisturbed)


def test_plain_ddp_ends_with_the_weights_of_an_undisturbed_run(killed_in_a_save, tmp_path):
    resuming = {"checkpoint_glob": "out/checkpoint-*", "resume_args": ["--resume", "{checkpoint}"]}
    task = killed_in_a_save("plain_ddp.py", "--output_dir out", **resuming)

    assert "rank 1 begins after step 4" in task.log
    assert {"state.pt", "rng-0.pt", "rng-1.pt"} < {*os.listdir(download(task, "checkpoint", tmp_path))}
    assert_weights_of_an_undisturbed_run(task, tmp_path)


def test_accelerate_ends_with_the_weights_of_an_undisturbed_run(killed_in_a_save, tmp_path):
    resuming = {"checkpoint_glob": "out/step_*", "resume_args": ["--resume", "{checkpoint}"]}
    task = killed_in_a_save("with_accelerate.py", "", **resuming)

    assert "rank 1 of 2 begins after step 4" in task.log
    assert {"model.safetensors", "random_states_0.pkl", "random_states_1.pkl"} < {
        *os.listdir(download(task, "checkpoint", tmp_path))
    }
    assert_weights_of_an_undisturbed_run(task, tmp_path)


def test_a_transformers_trainer_that_keeps_one_checkpoint(killed_in_a_save, tmp_path):
    task = killed_in_a_save(
        "with_transformers.py",
        "--output_dir out --use_cpu --max_steps 8 --save_steps 2 --save_total_limit 1 --logging_steps 1",
        checkpoint_glob="out/checkpoint-*",
        resume_args=["--resume_from_checkpoint", "{checkpoint}"],
        metric="loss",
    )

    assert committed_steps(task) == [2, 4, 6, 8]
    assert logged_steps(task) == list(range(1, 9))
    assert {"optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} < {
        *os.listdir(download(task, "checkpoint", tmp_path))
    }
    assert {"config.json", "model.safetensors"} < {*os.listdir(download(task, "artifacts", tmp_path) / "out")}
    assert {"loss", "train_loss"} < task.result["metrics"].keys()


def test_a_lightning_trainer(killed_in_a_save, tmp_path):
    resuming = {"checkpoint_glob": "out/*.ckpt", "resume_args": ["--ckpt_path", "{checkpoint}"]}
    task = killed_in_a_save("with_lightning.py", "--nodes 2", metric="loss", **resuming)

    assert committed_steps(task) == [2, 4, 6, 8]
    assert logged_steps(task) == list(range(1, 9))
    (file,) = download(task, "checkpoint", tmp_path).glob("*.ckpt")
    model = torch.load(download(task, "artifacts", tmp_path) / "out/model.pt")
    assert torch.equal(model["layer.weight"], torch.load(file)["state_dict"]["layer.weight"])
