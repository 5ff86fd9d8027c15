"""A killed training ends as an undisturbed one does."""

import json
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.results import read_metrics
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.store.folder import FolderStore
from tests.loop.support import Killed, Noisy, attempt, checkpoints, history, make_model, newest, same, train
from tests.support.runs import Job, new_run, report

ANYWHERE = [*range(1, 13), ("end", 0), ("end", 1)]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("accumulate", "every_steps"), [(1, 1), (4, 1), (4, None)])
def test_a_kill_anywhere_changes_no_bit(tmp_path, accumulate, every_steps):
    expected, _ = train(epochs=2, accumulate=accumulate)
    for number, point in enumerate(ANYWHERE):
        run = partial(train, epochs=2, accumulate=accumulate, every_steps=every_steps, folder=tmp_path / str(number))
        with pytest.raises(Killed):
            run(die_at=point)
        assert same(run()[0], expected), point


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_augment_the_same_after_a_kill(tmp_path, persistent):
    run = partial(train, every_steps=2, folder=tmp_path, loader={"num_workers": 2, "persistent_workers": persistent})
    with pytest.raises(Killed):
        run(die_at=10)
    weights, seen = run()
    assert min(seen) == 9
    assert same(weights, train()[0])


def test_many_kills_leave_one_history(tmp_path):
    undisturbed, interrupted = new_run(tmp_path / "undisturbed"), new_run(tmp_path / "interrupted")
    expected, _ = attempt(undisturbed, partial(train, every_steps=4))
    for point in (2, 6, ("end", 0), 11, 13, ("end", 2)):
        assert "Killed" in attempt(interrupted, partial(train, die_at=point, every_steps=4)).message
    weights, _ = attempt(interrupted, partial(train, every_steps=4))
    assert same(weights, expected)
    assert read_metrics(interrupted.uri) == read_metrics(undisturbed.uri)
    assert [row["step"] for row in history(interrupted)] == list(range(1, 19))


def test_a_finished_run_has_its_final_state_and_trains_nothing_more(tmp_path):
    run = new_run(tmp_path)
    weights, _ = attempt(run, partial(train, every_steps=1000))
    rows = history(run)
    assert same({name: tensor.numpy() for name, tensor in torch.load(newest(run) / "model.pt").items()}, weights)
    again, seen = attempt(run, train)
    assert (seen, history(run)) == ({}, rows)
    assert same(again, weights)


def test_more_epochs_go_on_from_a_finished_run(tmp_path):
    train(epochs=2, folder=tmp_path)
    weights, seen = train(epochs=3, folder=tmp_path)
    assert min(seen) == 13
    assert same(weights, train(epochs=3)[0])


def test_code_between_two_phases_takes_effect_once(tmp_path, capsys):
    def run(folder, die_at=None):
        optimizer = torch.optim.SGD(make_model().parameters(), lr=8.0)
        loop = Loop({"optimizer": optimizer}, folder=folder)
        for count in (2, 4, 6):
            for epoch in loop.epochs(count):
                if epoch == die_at:
                    raise Killed
            optimizer.param_groups[0]["lr"] /= 2
        return optimizer.param_groups[0]["lr"]

    for epoch in range(6):
        with pytest.raises(Killed):
            run(tmp_path / str(epoch), die_at=epoch)
        assert run(tmp_path / str(epoch)) == 1, epoch
    assert "learning rate" not in capsys.readouterr().out


def test_skipped_samples_are_not_read_again(tmp_path):
    def run(data, die_at=None):
        loop = Loop({}, every_steps=1, folder=tmp_path)
        for _ in loop.epochs(1):
            for _ in loop.batches(DataLoader(data, batch_size=4)):
                if loop.step == die_at:
                    return

    run(Noisy(), die_at=4)
    data = Noisy()
    run(data)
    assert data.read == list(range(12, 22))


def test_the_top_of_an_epoch_takes_effect_once(tmp_path):
    def run(die_at=None):
        optimizer = torch.optim.SGD(make_model().parameters(), lr=1.0)
        loop = Loop({"optimizer": optimizer}, every_steps=1, folder=tmp_path)
        for _ in loop.epochs(2):
            optimizer.param_groups[0]["lr"] /= 2
            for _ in loop.batches(DataLoader(range(5))):
                if loop.step == die_at:
                    return None
                optimizer.step()
        return optimizer.param_groups[0]["lr"]

    run(die_at=3)
    assert run() == 0.25


def test_breaking_out_ends_the_run_with_a_checkpoint(tmp_path):
    def stop_early():
        loop, trained = Loop({"model": make_model()}, every_steps=1000), []
        for epoch in loop.epochs(10):
            trained.append(epoch)
            list(loop.batches(DataLoader(range(3))))
            loop.log(score=epoch)
            if epoch == 1:
                break
        return trained

    run = new_run(tmp_path)
    assert attempt(run, stop_early) == [0, 1]
    assert checkpoints(run)[-1].metrics == {"score": 1, "step": 6, "epoch": 1}
    assert attempt(run, stop_early) == []


def test_finish_ends_both_loops(tmp_path):
    for expected in ([1, 2, 3, 4], []):
        loop, steps = Loop({}, folder=tmp_path), []
        for _ in loop.epochs(5):
            for _ in loop.batches(DataLoader(range(3))):
                steps.append(loop.step)
                if loop.step == 4:
                    loop.finish()
        assert steps == expected


def test_an_epoch_that_feeds_itself_is_one_step(tmp_path):
    def count(die_at=None):
        loop = Loop({})
        loop.log(before=True)
        for epoch in loop.epochs(3):
            loop.log(value=epoch)
            if epoch == die_at:
                raise Killed
        loop.log(after=True)

    run = new_run(tmp_path)
    attempt(run, partial(count, 1))
    attempt(run, count)
    attempt(run, count)
    assert [(row["step"], row["value"]) for row in history(run, "step", "value")] == [(0, None), (1, 0), (2, 1), (3, 2)]
    assert Counter(row.get("after") for row in read_metrics(run.uri))[True] == 1


def test_a_save_that_breaks_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    train(epochs=1, folder=tmp_path)
    upload = FolderStore.upload

    def fill_the_disk(store, key, *rest):
        if key.endswith("optimizer.pt"):
            raise OSError("No space left on device")
        return upload(store, key, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "upload", fill_the_disk)
        with pytest.raises(OSError, match="No space"):
            train(folder=tmp_path)
    assert same(train(folder=tmp_path)[0], train()[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-000002", "checkpoint-000003"]


def test_a_plain_process_keeps_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(train(every_steps=1)[1]) == 18
    assert not list(tmp_path.iterdir())


def test_a_warm_start_takes_the_weights_alone(tmp_path):
    upstream = new_run(tmp_path / "upstream")
    weights, _ = attempt(upstream, train)

    def finetune():
        model, head = make_model(), torch.nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
        loop = Loop({"model": model, "head": head, "optimizer": optimizer}, warm_start=["model"])
        assert same({name: tensor.numpy() for name, tensor in model.state_dict().items()}, weights)
        return loop.step, len(optimizer.state), optimizer.param_groups[0]["lr"], list(loop.epochs(2))

    spec = Spec("train:main", resume_from_checkpoint=str(newest(upstream)))
    assert attempt(new_run(tmp_path / "next"), finetune, spec) == (0, 0, 0.5, [0, 1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("state.pt", {}, "has no model.pt. It holds: state.pt"),
        ("model.pt", make_model(), "is not a state_dict"),
        ("model.pt", torch.nn.Linear(2, 2).state_dict(), "does not fit this Sequential"),
    ],
)
def test_a_warm_start_that_cannot_be_read_names_the_way_out(tmp_path, name, content, message):
    (tmp_path / "given").mkdir()
    torch.save(content, tmp_path / "given" / name)
    outcome = attempt(
        new_run(tmp_path / "run"), train, Spec("train:main", resume_from_checkpoint=str(tmp_path / "given"))
    )
    assert outcome.permanent
    assert message in outcome.message
    assert "warm_start=[]" in outcome.message


def test_a_checkpoint_of_other_code_is_not_resumed(tmp_path):
    run = new_run(tmp_path)
    Job(run).train(lambda session: report(session, {"step": 1}, weights="1"))
    assert "Loop did not write it" in attempt(run, train).message


def test_a_checkpoint_that_no_longer_fits_is_refused(tmp_path):
    train(epochs=1, folder=tmp_path)
    with pytest.raises(ValueError, match="Did you mean 'model'"):
        Loop({"modl": make_model()}, folder=tmp_path)
    with pytest.raises(ValueError, match="does not fit this Linear"):
        Loop({"model": torch.nn.Linear(1, 1)}, folder=tmp_path)
    progress = tmp_path / "checkpoint-000001" / "loop.json"
    progress.write_text(json.dumps({**json.loads(progress.read_text()), "format": 2}))
    with pytest.raises(ValueError, match="newer Loop"):
        Loop({}, folder=tmp_path)
