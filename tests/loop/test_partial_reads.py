"""Each rank fetches only its share of a sharded checkpoint, and the weights come out in one call."""

import json
import os
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from airflow_provider_xtrain import cli
from airflow_provider_xtrain.loop import Loop, export_weights, load_weights, weights
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import DamagedCheckpointError, InputError
from airflow_provider_xtrain.run.store.folder import FolderStore
from airflow_provider_xtrain.runtime.worker.session import current_session
from tests.loop.support import attempt, attempt_on, checkpoints, newest, sharded, succeeded
from tests.support.runs import new_run


def make_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 1501))  # 28 MiB


@contextmanager
def counting():
    """The bytes that this process reads from storage, by file name."""
    counts = {}

    def read_range(store, key, start, stop, real=FolderStore.read_range):
        sizes = counts.setdefault(key, [])
        found = real(store, key, start, stop)
        sizes.append(len(found[0]))
        return found

    with mock.patch.object(FolderStore, "read_range", read_range):
        yield counts


def total(counts):
    return sum(map(sum, counts.values()))


def is_model(model, seed):
    whole = {name: getattr(tensor, "full_tensor", tensor.clone)() for name, tensor in model.state_dict().items()}
    return all(torch.equal(whole[name], tensor) for name, tensor in make_model(seed).state_dict().items())


def _save():
    model = sharded(make_model(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    for _ in Loop({"model": model, "optimizer": optimizer}).steps([0], 1):
        model(torch.ones(1, 2048)).sum().backward()
        optimizer.step()


def _resume():
    model = sharded(make_model(2))
    with counting() as counts:
        Loop({"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)})
    return total(counts), is_model(model, 1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run = new_run(tmp_path_factory.mktemp("saved"))
    succeeded(attempt_on(2, run, _save))
    return run


@pytest.mark.parametrize(("ranks", "slack"), [(2, 1.01), (3, 1.3)])  # the slack is blocks at the edges of tensors
def test_a_rank_of_loop_fetches_its_share(saved, ranks, slack):
    share = checkpoints(saved)[-1].size / ranks
    for fetched, is_right in succeeded(attempt_on(ranks, saved, _resume, own_nodes=True)):
        assert is_right
        assert 0.99 * share < fetched < slack * share


def _with_dcp(tmp_path):
    import torch.distributed.checkpoint as dcp

    from airflow_provider_xtrain.dcp import StorageReader

    model = sharded(make_model(1 if os.environ["XTRAIN_START"] == "fresh" else 2))
    if os.environ["XTRAIN_START"] == "fresh":
        with pytest.raises(InputError, match="no checkpoint to load yet"):
            StorageReader()
        folder = tempfile.mkdtemp(dir=tmp_path)
        dcp.save(model.state_dict(), checkpoint_id=f"{folder}/state")
        return current_session().report({}, folder)
    with pytest.raises(InputError, match=r"subfolder.*state"):
        StorageReader()
    with counting() as counts:
        dcp.load(model.state_dict(), storage_reader=StorageReader("state"))
    return total(counts), is_model(model, 1)


def test_a_rank_of_dcp_fetches_its_share(tmp_path):
    run = new_run(tmp_path / "run")
    succeeded(attempt_on(2, run, partial(_with_dcp, tmp_path)))
    for fetched, is_right in succeeded(attempt_on(2, run, partial(_with_dcp, tmp_path), own_nodes=True)):
        assert (is_right, fetched < 0.51 * checkpoints(run)[-1].size) == (True, True)


def flip_a_byte(path):
    with path.open("r+b") as file:
        at = path.stat().st_size // 2
        file.seek(at)
        os.pwrite(file.fileno(), bytes([file.read(1)[0] ^ 1]), at)


def _two_steps():
    model = sharded(make_model(1))
    loop = Loop({"model": model}, every_steps=1)
    return loop.step, [loop.step for _ in loop.steps([dist.get_rank(), 5], 2)]


def _load_with_dcp(tmp_path):
    import torch.distributed.checkpoint as dcp

    from airflow_provider_xtrain.dcp import StorageReader

    state = {"step": torch.zeros(1 << 22)}
    if os.environ["XTRAIN_START"] == "resume":
        dcp.load(state, storage_reader=StorageReader())
        return state["step"].unique().tolist()
    for step in (1, 2):
        folder = tempfile.mkdtemp(dir=tmp_path)
        dcp.save({"step": state["step"] + step}, checkpoint_id=folder)
        current_session().report({}, folder)
    return None


def test_damage_that_one_rank_finds_in_mid_load_sends_all_to_the_checkpoint_before(tmp_path):
    run = new_run(tmp_path)
    succeeded(attempt_on(2, run, _two_steps))
    damaged = newest(run)
    flip_a_byte(damaged / "model.part-1.pt")
    assert succeeded(attempt_on(2, run, _two_steps)) == [(1, [2])] * 2
    assert [run.uri_of(path) for path in run.journal.read().damaged] == [str(damaged)]


def test_damage_inside_dcp_load_falls_back_too(tmp_path):
    run = new_run(tmp_path / "run")
    assert attempt(run, partial(_load_with_dcp, tmp_path)) is None
    flip_a_byte(newest(run) / "__0_0.distcp")
    assert attempt(run, partial(_load_with_dcp, tmp_path)) == [1]


def test_the_weights_come_out_whole_without_the_optimizer(saved):
    with counting() as counts:
        state = load_weights({"checkpoint": str(newest(saved))})
    assert sorted(counts) == ["model.part-0.pt", "model.part-1.pt", "model.pt"]
    model = make_model(2)
    model.load_state_dict(state)
    assert is_model(model, 1)


def test_a_warm_start_can_take_the_weights_alone(saved, tmp_path):
    def start():
        import ray.train

        from airflow_provider_xtrain.runtime.worker.ray_checkpoints import latest_checkpoint

        with counting() as counts:
            load_weights(latest_checkpoint(current_session(), ray.train.Checkpoint))
        current_session().report({})
        return sorted(counts)

    warm = Spec("a:b", resume_from_checkpoint=str(newest(saved)))
    assert attempt(new_run(tmp_path), start, warm) == ["model.part-0.pt", "model.part-1.pt", "model.pt"]


def test_a_large_export_is_split_as_transformers_expects(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "FILE_SIZE", 17 << 20)
    folder = export_weights(newest(saved), tmp_path / "out", config={"model_type": "any"})
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert sorted(set(index.values())) == [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    model = make_model(2)
    model.load_state_dict({key: load_file(folder / file)[key] for key, file in index.items()})
    assert is_model(model, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--name", "modle"], "Did you mean 'model'?"),
        (["--name", "optimizer"], "is not a model"),
        (["--config", "absent.json"], "Cannot read the config"),
        (["--step", "7"], "These steps are: 1"),
    ],
)
def test_a_bad_export_names_the_fix_and_leaves_no_files(saved, tmp_path, capsys, options, words):
    assert cli.main(["export", saved.uri, str(tmp_path / "out"), *options]) == 2
    assert (words in " ".join(capsys.readouterr().err.split()), list(tmp_path.iterdir())) == (True, [])


def test_a_plain_folder_is_exported_and_a_damaged_checkpoint_is_not(tmp_path):
    def save(**options):
        list(Loop({"model": torch.nn.Linear(200, 200)}, **options).epochs(1))

    save(folder=tmp_path / "plain")
    assert cli.main(["export", str(tmp_path / "plain/checkpoint-000001"), str(tmp_path / "out")]) == 0
    assert sorted(load_file(tmp_path / "out/model.safetensors")) == ["bias", "weight"]

    run = new_run(tmp_path / "run")
    attempt(run, save)
    flip_a_byte(Path(newest(run), "model.pt"))
    with pytest.raises(DamagedCheckpointError):
        load_weights(newest(run))
