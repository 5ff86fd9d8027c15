"""Rewinding, continuing and warm-starting real torch code, on the real journal."""

import tempfile
from pathlib import Path

import pytest
import torch

from airflow_provider_xtrain import cli, download_checkpoint, list_runs, read_metrics
from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.testing import run_locally


def with_loop(config):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=config.get("lr", 0.1))
    loop = Loop({"model": model, "optimizer": optimizer}, every_steps=2, warm_start=config.get("warm_start"))
    for _ in loop.epochs(config["epochs"]):
        for batch in loop.batches(torch.utils.data.DataLoader(torch.arange(4.0)[:, None], shuffle=True)):
            optimizer.zero_grad()
            loss = model(batch).square().sum()
            loss.backward()
            optimizer.step()
            loop.log(loss=loss, lr=optimizer.param_groups[0]["lr"])


def by_hand(config):
    import ray.train

    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=config["lr"])
    checkpoint = ray.train.get_checkpoint()
    if checkpoint:
        with checkpoint.as_directory() as folder:
            optimizer.load_state_dict(torch.load(Path(folder, "optimizer.pt")))
    optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(optimizer.state_dict(), Path(folder, "optimizer.pt"))
        ray.train.report({}, ray.train.Checkpoint.from_directory(folder))


def test_a_continued_run_equals_one_that_had_more_epochs_from_the_start(tmp_path):
    first = run_locally(with_loop, {"epochs": 1}, storage=tmp_path / "run")
    second = run_locally(
        with_loop, {"epochs": 3}, storage=tmp_path / "run", on_finished="resume", may_change=["epochs"]
    )

    assert read_metrics(second) == read_metrics(run_locally(with_loop, {"epochs": 3}))
    assert download_checkpoint(first, tmp_path / "first")


def test_a_finished_run_is_rewound_to_the_middle_of_an_epoch_and_goes_on_at_a_new_rate(tmp_path):
    given = {"storage": tmp_path / "run", "keep_every_steps": 6, "may_change": ["lr"]}
    first = run_locally(with_loop, {"epochs": 3}, **given)
    history = read_metrics(first)

    assert cli.main(["rewind", first["run_uri"], "--step=6"]) == 0
    assert list_runs(str(tmp_path))[0]["status"] == "stopped"
    assert read_metrics(run_locally(with_loop, {"epochs": 3}, **given)) == history

    assert cli.main(["rewind", first["run_uri"], "--step=6"]) == 0
    slower = read_metrics(run_locally(with_loop, {"epochs": 3, "lr": 0.01}, **given))
    assert [(row["step"], row["lr"]) for row in slower] == [(step, 0.1 if step <= 6 else 0.01) for step in range(1, 13)]
    assert download_checkpoint(first, tmp_path / "first")


def test_a_loop_keeps_the_codes_learning_rate_when_its_warm_start_loads_the_optimizer():
    first = run_locally(with_loop, {"epochs": 1})
    second = run_locally(
        with_loop, {"epochs": 1, "lr": 0.01, "warm_start": ["model", "optimizer"]}, resume_from_checkpoint=first
    )

    assert second["metrics"]["lr"] == 0.01


def test_a_warm_start_that_the_function_ignores_fails_and_is_not_recorded_as_its_source(tmp_path):
    def ignores_it():
        import ray.train

        Path("weights").write_text("1")
        ray.train.report({}, ray.train.Checkpoint.from_directory("."))

    first = run_locally(by_hand, {"lr": 0.1}, storage=tmp_path / "first")
    run_locally(by_hand, {"lr": 0.1}, resume_from_checkpoint=first, storage=tmp_path / "used")
    with pytest.raises(InputError, match="without having loaded that one"):
        run_locally(ignores_it, resume_from_checkpoint=first, storage=tmp_path / "ignored")

    assert [run["source_checkpoint"] for run in list_runs(str(tmp_path))] == [None, first["checkpoint"], None]
