"""Loop on CUDA. Needs torch and boto3, but neither Airflow nor Ray."""

import io
import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.loop.snapshot import Snapshot
from tests.loop.support import (
    Killed,
    attempt,
    attempt_on,
    checkpoints,
    distributed,
    history,
    kill_after_commit,
    make_model,
    same,
    sharded,
    succeeded,
    train,
)
from tests.support.runs import new_run

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a device for each rank")


def on_device(**options):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    try:
        return train(device="cuda", **options)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("point", [4, 7, ("end", 1)])
def test_dropout_on_the_device_resumes_exactly(tmp_path, point):
    run = partial(on_device, every_steps=1, folder=tmp_path, loader={"pin_memory": True})
    with pytest.raises(Killed):
        run(die_at=point)
    assert same(run()[0], on_device()[0])


@pytest.mark.parametrize(
    ("wrap", "ranks", "backend"),
    [
        (distributed, 1, "nccl"),
        (distributed, 2, "gloo"),
        (sharded, 1, "nccl"),
        pytest.param(distributed, 2, "nccl", marks=needs_two),
        pytest.param(sharded, 2, "nccl", marks=needs_two),
    ],
)
def test_ddp_and_fsdp_on_the_device_resume_exactly(tmp_path, wrap, ranks, backend):
    run = partial(on_device, wrap=wrap, length=40, accumulate=2, every_steps=1)
    expected = succeeded(attempt_on(ranks, new_run(tmp_path / "undisturbed"), run, backend=backend))
    interrupted = new_run(tmp_path / "interrupted")
    attempt_on(ranks, interrupted, partial(run, die_at=8, die=kill_after_commit), backend=backend)
    weights, seen = succeeded(attempt_on(ranks, interrupted, run, backend=backend))[0]
    assert min(seen) == 7
    assert same(weights, expected[0][0])


def test_a_snapshot_goes_to_pinned_memory_once_other_streams_are_done():
    weight, snapshot = torch.zeros(1 << 24, device="cuda"), Snapshot()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(100):
            weight += 1
    source, _ = snapshot.take({"weight": weight}).file()
    weight.zero_()
    with source() as stream:
        saved = torch.load(io.BytesIO(stream.read()))["weight"]
    assert saved.is_cpu
    assert (saved == 100).all()
    assert [buffer.tensor.is_pinned() for buffer in snapshot._buffers] == [True]


def test_batches_arrive_on_the_device_and_its_values_are_logged(tmp_path):
    def count():
        loop = Loop({"model": make_model().cuda()})
        for _ in loop.epochs(1):
            for batch in loop.batches(DataLoader(range(3))):
                loop.log(value=batch.sum(), on_device=batch.is_cuda)

    run = new_run(tmp_path)
    attempt(run, count)
    assert history(run, "value", "on_device") == [{"value": n, "on_device": True} for n in range(3)]


def _rank_1_hangs():
    model = DistributedDataParallel(make_model().cuda())
    loop = Loop({"model": model}, every_steps=1)
    for _ in loop.epochs(1):
        for rows in loop.batches(DataLoader(torch.randn(40, 4), batch_size=4)):
            if loop.step == 3 and dist.get_rank() == 1:
                time.sleep(45)  # well past the time-out
                os._exit(1)
            model(rows).sum().backward()
            torch.cuda.synchronize()
    return "finished"


@needs_two
def test_an_nccl_time_out_ends_the_ranks_and_keeps_the_checkpoint(tmp_path):
    run = new_run(tmp_path)
    assert "finished" not in attempt_on(2, run, _rank_1_hangs, backend="nccl", timeout=15)
    assert checkpoints(run)[-1].step == 2
