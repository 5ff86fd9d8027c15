"""Two processes over gloo, with the real session."""

import os
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.loop.ranks import _gloo_group
from airflow_provider_xtrain.results import read_metrics
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.runtime.coordinator.progress import Progress
from airflow_provider_xtrain.runtime.coordinator.stopping import Stopping
from tests.loop.support import (
    attempt,
    attempt_on,
    checkpoints,
    kill_after_commit,
    make_model,
    newest,
    same,
    succeeded,
    train,
)
from tests.support.runs import new_run
from tests.support.waiting import wait_for


def test_two_killed_ranks_end_with_the_same_bits_and_history(tmp_path):
    undisturbed, interrupted = new_run(tmp_path / "undisturbed"), new_run(tmp_path / "interrupted")
    run = partial(
        train, length=40, accumulate=2, every_steps=1, loader={"num_workers": 1, "multiprocessing_context": "fork"}
    )
    expected = succeeded(attempt_on(2, undisturbed, run))
    for point in (4, 6, ("end", 1)):
        assert attempt_on(2, interrupted, partial(run, die_at=point, die=kill_after_commit)) == [None, None]
    for (weights, seen), (expected_weights, _) in zip(
        succeeded(attempt_on(2, interrupted, run)), expected, strict=True
    ):
        assert min(seen) == 9
        assert same(weights, expected_weights)
    assert read_metrics(interrupted.uri) == read_metrics(undisturbed.uri)

    assert "optimizer.part-1.pt" in checkpoints(interrupted)[-1].files
    make_model().load_state_dict(torch.load(newest(interrupted) / "model.pt"))


def test_another_worker_count_skips_and_repeats_no_sample(tmp_path):
    run = partial(train, length=44, epochs=1, every_steps=1)
    _, order = run()
    resized = new_run(tmp_path)
    attempt_on(2, resized, partial(run, die_at=3))
    attempt(resized, partial(run, die_at=6))  # took 2 * 8 samples, then 3 * 4
    rest = [index for _, seen in succeeded(attempt_on(2, resized, run)) for batch in seen.values() for index in batch]
    assert sorted(rest) == sorted([index for batch in order.values() for index in batch][28:])


def _unwrapped(model):
    return model


def test_ranks_with_models_of_their_own_each_get_theirs_back(tmp_path):
    run = partial(train, epochs=1, every_steps=1, wrap=_unwrapped)
    expected = succeeded(attempt_on(2, new_run(tmp_path / "undisturbed"), run))
    interrupted = new_run(tmp_path / "interrupted")
    attempt_on(2, interrupted, partial(run, die_at=3, die=kill_after_commit))
    resumed = succeeded(attempt_on(2, interrupted, run))
    for (weights, seen), (expected_weights, _) in zip(resumed, expected, strict=True):
        assert list(seen) == [3]
        assert same(weights, expected_weights)


def _until_told(folder, **options):
    loop = Loop({"model": make_model()}, **options)
    for _ in loop.epochs(1):
        after = 0
        for _ in loop.batches(DataLoader(range(100_000))):
            (folder / "started").touch()
            time.sleep(0.01)
            done = torch.tensor(int((folder / "enough").exists()))
            dist.broadcast(done, 0)
            after = after + int(done)
            if after == 10:
                break
    return loop.step


def test_a_drain_and_then_a_stop_each_make_all_ranks_save_once(tmp_path):
    run = new_run(tmp_path / "run")

    def stop(job):
        wait_for((tmp_path / "started").exists)
        wait_for(lambda: job.call(Progress.poll, ["node"]) and checkpoints(run))
        job.call(Stopping.save_before_stop, 25)
        saved = len(checkpoints(run))
        (tmp_path / "enough").touch()
        assert saved == 2

    spec = Spec("train:main", keep_checkpoints=100)
    steps = succeeded(attempt_on(2, run, partial(_until_told, tmp_path), spec, meanwhile=stop))
    at_drain, at_stop, at_end = checkpoints(run)
    assert at_drain.step < at_stop.step < at_end.step == steps[0]
    assert {"rank.0.pt", "rank.1.pt"} <= at_stop.files.keys()


def test_rank_0s_clock_decides_for_all(tmp_path):
    run = new_run(tmp_path / "run")

    def watch(_):
        wait_for(lambda: len(checkpoints(run)) >= 2)
        (tmp_path / "enough").touch()

    steps = succeeded(attempt_on(2, run, partial(_until_told, tmp_path, every_seconds=0.1), meanwhile=watch))
    assert checkpoints(run)[-1].index >= 3
    assert steps == [checkpoints(run)[-1].step] * 2


def test_ranks_that_cannot_connect_over_gloo_fail_in_time_and_name_the_setting(monkeypatch):
    def new_group(backend, timeout):
        raise RuntimeError(
            f"Gloo connectFullMesh failed after {timeout.seconds} s on {os.environ['GLOO_SOCKET_IFNAME']}"
        )

    monkeypatch.setattr(dist, "new_group", new_group)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    with pytest.raises(dist.DistNetworkError, match=r"(?s)after 7 s on lo.*set GLOO_SOCKET_IFNAME"):
        _gloo_group(timedelta(seconds=7))
