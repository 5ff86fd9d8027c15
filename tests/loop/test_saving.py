"""When Loop saves, what its rows carry, and what its files are."""

import io
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.loop.snapshot import Snapshot
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.history.rows import read_lines
from airflow_provider_xtrain.run.store.folder import FolderStore
from airflow_provider_xtrain.runtime.worker.session import current_session
from tests.loop.support import attempt, checkpoints, history, make_model, newest, train
from tests.support.runs import new_run

KEEP_ALL = Spec("train:main", keep_checkpoints=100)


@pytest.mark.parametrize(
    ("options", "spec", "trial", "steps"),
    [
        ({}, KEEP_ALL, "", [6, 12, 18]),
        ({"every_steps": 4}, KEEP_ALL, "", [4, 8, 12, 16, 18]),
        ({"every_steps": 4, "accumulate": 5}, KEEP_ALL, "", [5, 10, 12, 18]),
        ({"every_seconds": 3600}, KEEP_ALL, "", [18]),
        ({"every_steps": 10}, KEEP_ALL, "a-trial", [6, 10, 12, 18]),
        ({"every_steps": 10}, Spec("train:main", keep_checkpoints=100, metric="validation"), "", [6, 10, 12, 18]),
    ],
)
def test_checkpoints_fall_on_these_steps(tmp_path, options, spec, trial, steps):
    run = new_run(tmp_path)
    attempt(run, partial(train, **options), spec, trial)
    assert [checkpoint.step for checkpoint in checkpoints(run, trial)] == steps


def test_a_snapshot_holds_the_state_of_its_moment_however_late_it_is_read():
    state = {"rate": [0.1], "weight": torch.zeros(2), "parameter": nn.Parameter(torch.zeros(2)), "array": np.zeros(1)}
    snapshot = Snapshot().take(state)
    state["rate"][0] = state["weight"][0] = state["parameter"].data[0] = state["array"][0] = 1
    saved = torch.load(io.BytesIO(snapshot.file()[0]().read()), weights_only=False)
    assert [float(value[0]) for value in (saved["rate"], saved["weight"], saved["array"])] == [0.1, 0, 0]
    assert saved["parameter"].tolist() == [0, 0]


def test_a_report_in_mid_epoch_does_not_carry_the_last_validation(tmp_path):
    run = new_run(tmp_path)
    attempt(run, partial(train, every_steps=4, die_at=10))
    attempt(run, partial(train, every_steps=2))
    lines = [line for line in read_lines(run) if "metrics" in line]
    logged = {
        line["step"]: line["metrics"]["validation"]
        for line in lines
        if line["step"] % 6 == 0 and "validation" in line["metrics"]
    }
    reports = [line["metrics"] for line in lines if line["index"]]
    assert [row["step"] for row in reports] == [4, 6, 8, 10, 12, 14, 16, 18]
    for row in reports:
        assert row["epoch"] == (row["step"] - 1) // 6
        assert row.get("validation") == logged.get(row["step"])
        assert "loss" in row


def test_logged_values_are_those_of_the_moment(tmp_path):
    def count():
        loop, tensor, array = Loop({}), torch.zeros(()), np.zeros(1)
        for _ in loop.epochs(1):
            for _ in loop.batches(DataLoader(range(2))):
                loop.log(tensor=tensor, nested={"array": array})
                tensor += 1
                array += 1

    run = new_run(tmp_path)
    attempt(run, count)
    assert history(run, "tensor", "nested") == [{"tensor": n, "nested": {"array": [n]}} for n in (0, 1)]


def test_training_goes_on_during_an_upload_and_does_not_change_it(tmp_path, monkeypatch):
    released, upload = threading.Event(), FolderStore.upload

    def held_upload(*arguments):
        assert released.wait(60)
        return upload(*arguments)

    def count():
        model = nn.Linear(1, 1)
        loop = Loop({"model": model}, every_steps=2)
        for _ in loop.epochs(1):
            for _ in loop.batches(DataLoader(range(5))):
                nn.init.constant_(model.weight, loop.step)
                if loop.step == 4:
                    assert current_session().is_uploading
                    released.set()

    monkeypatch.setattr(FolderStore, "upload", held_upload)
    run = new_run(tmp_path)
    assert attempt(run, count, KEEP_ALL) is None
    saved = {kept.step: torch.load(Path(run.uri, kept.path, "model.pt"))["weight"].item() for kept in checkpoints(run)}
    assert saved == {2: 2, 4: 4, 5: 5}


def test_plain_torch_loads_the_weights_of_a_compiled_model(tmp_path):
    def compiled(model):
        model[0] = torch.compile(model[0], backend="eager")
        return torch.compile(model, backend="eager")

    def save():
        model = make_model()
        nn.init.constant_(model[0].bias, 7)
        list(Loop({"model": compiled(model)}).epochs(1))

    def load():
        model = make_model()
        Loop({"model": compiled(model)})
        return model[0].bias[0].item()

    run = new_run(tmp_path)
    attempt(run, save)
    assert attempt(run, load) == 7
    script = (
        "import sys; sys.modules['airflow_provider_xtrain'] = None; import torch\n"
        "weights = torch.load(sys.argv[1]); print(*weights, weights['0.bias'][0].item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, newest(run) / "model.pt"], text=True)
    assert printed.split() == [*make_model().state_dict(), "7.0"]


@pytest.mark.slow
def test_a_snapshot_streams_to_s3_in_parts(s3, s3_uri):
    weight, store = torch.randn(5_000_000), s3.access().open(s3_uri)
    store.upload("model.pt", *Snapshot().take({"weight": weight}).file())
    assert torch.load(io.BytesIO(store.read("model.pt")))["weight"].equal(weight)


def _read(file):
    source, size = file
    with source() as stream:
        data = stream.read()
    assert len(data) == size
    return torch.load(io.BytesIO(data), weights_only=False)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).bfloat16(),
        torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last),
        torch.arange(100)[5:50:3],
        torch.ones(1).expand(3, 3),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
        torch.empty(0, 3),
        torch.tensor(3),
        torch.eye(3).to_sparse(),
        nn.Parameter(torch.ones(2)),
        torch.ones(2, requires_grad=True) * 2,
        torch.ones(2).as_subclass(Tagged),
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.shape)}",
)
def test_a_snapshot_holds_any_tensor(tensor):
    state, snapshot = {"first": torch.ones(2), "it": [tensor], "last": torch.zeros(2)}, Snapshot()
    for _ in range(2):
        torch.testing.assert_close(_read(snapshot.take(state).file()), state, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
def test_a_snapshot_holds_a_stand_in_without_a_warning():
    stand_in = _read(Snapshot().take(torch.empty(2, 3, device="meta")).file())
    assert (stand_in.is_meta, stand_in.shape) == (True, (2, 3))


def test_a_snapshot_reuses_its_memory_and_stores_tied_weights_once():
    weight, snapshot = torch.zeros(100_000), Snapshot()
    first = snapshot.take({"a": weight, "b": weight.detach()}).file()
    weight += 1
    assert first[1] < 1.1 * weight.nbytes
    assert _read(first)["b"].sum() == 0
    snapshot.take({"a": weight, "b": weight.detach()})
    assert _read(first)["b"].sum() == 100_000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Loop(make_model()), "takes a dict"),
        (lambda: Loop({"best": 0.5}), "state_dict"),
        (lambda: Loop({"../model": make_model()}), "will name a file"),
        (lambda: Loop({}, every_steps=0), "every_steps"),
        (lambda: Loop({}, every_steps="5"), "every_steps"),
        (lambda: Loop({}, every_seconds=float("nan")), "every_seconds"),
        (lambda: Loop({}, folder="s3://bucket/runs"), "local path"),
        (lambda: Loop({"model": make_model()}, warm_start=["modle"]), "Did you mean 'model'"),
        (lambda: Loop({}).epochs(2.5), "number of epochs"),
        (lambda: Loop({}).batches(DataLoader(range(2))), "inside"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_second_loop_in_one_training_is_refused(tmp_path):
    assert "one Loop" in attempt(new_run(tmp_path), lambda: (Loop({}), Loop({}))).message


def test_the_digits_example_learns(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "dags" / "training")
    import digits_loop

    run = new_run(tmp_path)
    attempt(run, partial(digits_loop.train, {"epochs": 3, "lr": 0.01, "every_steps": 50}))
    assert checkpoints(run)[-1].metrics["accuracy"] > 0.9
