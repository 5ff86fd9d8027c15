"""`run_locally` and `xtrain run --local`, as a user's own tests and terminal would use them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from airflow_provider_xtrain.results import download_checkpoint, read_metrics
from airflow_provider_xtrain.run import masking
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.testing import run_locally
from tests.support.docs import ROOT, blocks, run_block
from tests.support.trainings import CODE


def train(config):
    import ray.train

    done = 0
    checkpoint = ray.train.get_checkpoint() if config.get("loads", True) else None
    if checkpoint:
        with checkpoint.as_directory() as folder:
            done = 0 if config.get("forgets_the_step") else int(Path(folder, "step").read_text())
    for step in range(done + 1, 6):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            ray.train.report({"step": step, "loss": abs(step - 4)}, ray.train.Checkpoint.from_directory(folder))


def test_a_function_fails_at_a_step_and_resumes(tmp_path):
    before = os.getcwd(), dict(os.environ), list(sys.path), list(sys.meta_path)

    result = run_locally(train, {}, fail_at_step=3, metric="loss")

    assert [resume["verdict"] for resume in result["resumes"]] == ["exact"]

    assert (result["attempt_count"], result["metrics"]) == (2, {"step": 5, "loss": 1})
    assert [row["step"] for row in read_metrics(result)] == [1, 2, 3, 4, 5]
    assert (download_checkpoint(result["best_checkpoint"], tmp_path) / "step").read_text() == "4"
    assert (os.getcwd(), dict(os.environ), sys.path) == before[:3]
    assert not [finder for finder in sys.meta_path if "xtrain" in type(finder).__module__]


@pytest.mark.parametrize("storage", ["runs", "~/runs", "file://{}/runs"])
def test_storage_may_be_a_path_or_a_uri(tmp_path, monkeypatch, storage):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    assert run_locally(lambda: None, storage=storage.format(tmp_path))["run_uri"] == f"{tmp_path}/runs/gen-1"


@pytest.mark.parametrize(
    ("config", "step", "message"),
    [
        ({"loads": False}, 3, "started over"),
        ({"forgets_the_step": True}, 2, "started over"),
        ({}, 1, "No checkpoint was committed before step 1"),
        ({}, 9, "never reached fail_at_step=9: its last step was 5"),
    ],
)
def test_a_test_of_resuming_does_not_pass_without_a_resume(config, step, message):
    with pytest.raises(AssertionError, match=message):
        run_locally(train, config, fail_at_step=step)


def test_the_functions_own_exception_is_raised():
    with pytest.raises(ZeroDivisionError):
        run_locally(lambda: 1 / 0)
    with pytest.raises(InputError, match="Did you mean 'metric'"):
        run_locally(train, metrik="loss")


def test_a_loop_ends_with_the_same_weights_after_a_failure():
    import ray.train.torch
    import torch

    from airflow_provider_xtrain.loop import Loop

    def with_loop():
        torch.manual_seed(0)
        model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
        optimizer = torch.optim.Adam(model.parameters())
        loop = Loop({"model": model, "optimizer": optimizer}, every_steps=2)
        for _ in loop.epochs(2):
            for batch in loop.batches(torch.utils.data.DataLoader(torch.arange(4.0)[:, None], shuffle=True)):
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                torch.distributed.barrier()
                loop.log(weight=model.weight.item())

    assert read_metrics(run_locally(with_loop, fail_at_step=5)) == read_metrics(run_locally(with_loop))
    assert not ray.is_initialized()
    assert not torch.distributed.is_initialized()


def test_a_function_that_commits_nothing_is_told_what_it_left(capsys):
    run_locally(lambda: Path("model.pt").write_text("weights"))

    assert "no checkpoint was committed, so a retry would start from zero. It wrote model.pt" in capsys.readouterr().out


def test_a_function_that_fits_a_trainer_of_its_own_is_told_to_use_ray_script():
    from ray.train.torch import TorchTrainer

    with pytest.raises(InputError, match="Run the program as it is with ray_script="):
        run_locally(lambda: TorchTrainer(train).fit())


def xtrain(folder, *arguments, typed=""):
    command = [sys.executable, "-m", "airflow_provider_xtrain.cli", *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=folder, env=env, input=typed, capture_output=True, text=True)


def test_breakpoint_works_under_the_command(tmp_path):
    (tmp_path / "model.py").write_text("def train(config):\n    breakpoint()\n    print('went on')\n")

    done = xtrain(
        tmp_path, "run", "model:train", "--local", "--storage=runs", "--set=lr=7", typed="config['lr'] * 6\nc\n"
    )

    assert done.returncode == 0, done.stderr
    assert "42" in done.stdout
    assert "went on" in done.stdout


def test_the_command_resumes_a_script_and_guards_its_args(tmp_path):
    command = [
        "run",
        CODE / "scripts/saver.py",
        "--local",
        "--json",
        "--storage=runs",
        "--with=checkpoint_glob=out/step-*",
    ]
    command += ["--with=resume_args=[--resume, '{checkpoint}']", "--", "--trace", tmp_path, "--end=raise", "--end-at=3"]

    assert "OSError: no space left" in xtrain(tmp_path, *command).stderr
    assert "args.steps was" in xtrain(tmp_path, *command, "--steps=9").stderr
    done = xtrain(tmp_path, *command)

    assert "/out/step-2 with 2 files" in done.stderr
    assert json.loads(done.stdout)["metrics"] == {"step": 4}
    assert "saver.py" in xtrain(tmp_path, "show", "runs/saver").stdout


def test_the_manuals_test_passes_on_its_first_function(tmp_path, monkeypatch):
    (tmp_path / "fit_line.py").write_text(blocks("docs/first-dag.md")[0])
    monkeypatch.syspath_prepend(tmp_path)

    names = run_block("docs/testing.md", 0)
    names["test_it_resumes"]()
    assert names["run_locally"] is run_locally


CATCHES_CTRL_C = """
import pathlib, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    pathlib.Path("step-1.pt").write_text("half")
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("leaving early")
"""


def test_a_script_that_catches_ctrl_c_has_not_finished_and_its_save_is_not_committed(tmp_path):
    (tmp_path / "train.py").write_text(CATCHES_CTRL_C)

    done = xtrain(tmp_path, "run", "train.py", "--local", "--storage=runs", "--with=checkpoint_glob=step-*")

    state = Run.newest(str(tmp_path / "runs/train"), Access()).journal.read()
    assert not state.kept()
    assert state.attempt.outcome.cause == "stopped"
    assert done.returncode
    assert "Traceback" not in done.stderr


SAVES_IN_THE_BACKGROUND = """
import concurrent.futures, threading, time
def save(file):
    time.sleep(1)
    file.write("whole")
    file.close()
file = open("step-1.pt", "w")
"""


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=save, args=[file]).start()",
        "pool = concurrent.futures.ThreadPoolExecutor()\npool.submit(save, file)",
    ],
)
def test_a_script_ends_only_when_its_threads_have_saved(tmp_path, start):
    script = tmp_path / "train.py"
    script.write_text(SAVES_IN_THE_BACKGROUND + start)

    result = run_locally(script=script, checkpoint_glob="step-*")

    assert (download_checkpoint(result["checkpoint"], tmp_path / "got") / "step-1.pt").read_text() == "whole"


def test_a_secret_in_an_error_does_not_reach_the_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "_masked", [])
    monkeypatch.setenv("TOKEN", "hf_local")

    with pytest.raises(ValueError, match="hf_local"):
        run_locally(lambda: int(os.environ["TOKEN"]), secret_env={"TOKEN": "hub"}, storage=tmp_path)

    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hf_local" in path.read_bytes()]


def test_the_model_of_a_function_that_makes_no_checkpoint_is_kept_and_nothing_outside_its_folder(tmp_path):
    (tmp_path / "private").write_text("not the function's")

    def saves_only_at_the_end():
        Path("model.pt").write_text("weights")
        Path("link").symlink_to(tmp_path / "private")
        os.chdir(tmp_path)

    folder = download_checkpoint(run_locally(saves_only_at_the_end)["artifacts"])

    assert {file.name: file.read_text() for file in folder.iterdir()} == {"model.pt": "weights"}


def test_a_script_that_reads_an_ignored_file_is_told_which_rule_left_it_out(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.bin").touch()
    (tmp_path / ".gitignore").write_text("data/*.bin\n")
    (tmp_path / "train.py").write_text("import os\nopen(os.path.abspath('data/train.bin'))\n")
    done = xtrain(tmp_path, "run", "train.py", "--local", "--storage=runs")

    assert done.returncode == 1
    assert "data/train.bin was not shipped: the rule 'data/*.bin' in .gitignore" in done.stdout + done.stderr
