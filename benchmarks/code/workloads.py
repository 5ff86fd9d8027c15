"""Ordinary Ray Train and Tune functions. Both sides of each comparison run these very functions."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import ray.train

MIB = 1 << 20
STEP_SECONDS = 0.25


def note(config, kind, **fields):
    with open(Path(config["trace"], "trace.jsonl"), "a") as file:
        file.write(json.dumps({"kind": kind, "time": time.time(), "pid": os.getpid(), **fields}) + "\n")


def report(config, metrics, folder=None):
    """Seconds that `report()` took. A hand-tuned script uploads in the background, and Ray then deletes the folder."""
    checkpoint = folder and ray.train.Checkpoint.from_directory(folder)
    mode = ray.train.CheckpointUploadMode.ASYNC if config.get("async") else ray.train.CheckpointUploadMode.SYNC
    began = time.perf_counter()
    ray.train.report(metrics, checkpoint=checkpoint, checkpoint_upload_mode=mode)
    took = time.perf_counter() - began
    if folder and not config.get("async"):
        shutil.rmtree(folder)
    return took


def make_model():
    import ray.train.torch
    import torch

    model = ray.train.torch.prepare_model(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        model(torch.ones(8, 512)).square().mean().backward()
        optimizer.step()

    return model, step


def sleeping_step(config, step, number):
    """The CPU waits, as it does for a GPU. Only the wait counts as useful."""
    step()
    time.sleep(STEP_SECONDS)
    note(config, "step", rank=ray.train.get_context().get_world_rank(), step=number, seconds=STEP_SECONDS)


def restart(config):
    """Two DDP workers that take steps until they are killed, and end after the restart."""
    _, step = make_model()
    is_restart = Path(config["trace"], "killed").exists()
    step()
    note(config, "step", rank=ray.train.get_context().get_world_rank())
    while not is_restart:
        step()
        time.sleep(0.05)


def stalls(config):
    import torch

    is_first = ray.train.get_context().get_world_rank() == 0
    state = torch.rand(256 * MIB // 4)
    time.sleep(5)  # until the job's other processes have finished starting
    for _ in range(9):
        time.sleep(0.05)
        torch.distributed.barrier()
        took = report(config, {"loss": 1.0})
        if is_first:
            note(config, "report", seconds=took)
    for _ in range(5):
        time.sleep(6)
        torch.distributed.barrier()
        folder, began = tempfile.mkdtemp() if is_first else None, time.perf_counter()
        if is_first:
            torch.save(state, Path(folder, "state.pt"))
        saving = time.perf_counter() - began
        took = report(config, {"loss": 1.0}, folder)
        if is_first:
            note(config, "checkpoint", seconds=took, saving=saving)


def goodput(config):
    """Steps without end, with a 64 MiB checkpoint every 5 s."""
    import torch

    model, step = make_model()
    rank = ray.train.get_context().get_world_rank()
    state = {"model": model.state_dict(), "ballast": torch.rand(64 * MIB // 4), "step": 0}
    checkpoint = ray.train.get_checkpoint()
    if checkpoint:
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
    saved_at = time.monotonic()
    while True:
        state["step"] += 1
        sleeping_step(config, step, state["step"])
        due = torch.tensor(float(time.monotonic() - saved_at >= 5))
        torch.distributed.broadcast(due, 0)
        if due:
            saved_at, folder = time.monotonic(), tempfile.mkdtemp() if rank == 0 else None
            if folder:
                torch.save(state, Path(folder, "state.pt"))
            report(config, {"step": state["step"]}, folder)


def goodput_with_loop(config):
    import torch

    from airflow_provider_xtrain.loop import Loop

    model, step = make_model()
    ballast = torch.nn.Module()
    ballast.values = torch.nn.Parameter(torch.rand(64 * MIB // 4))  # a buffer would be saved once for each rank
    loop = Loop({"model": model, "ballast": ballast}, every_seconds=5)
    for _ in loop.epochs(1):
        for _ in loop.batches(torch.utils.data.DataLoader(range(10**6))):
            sleeping_step(config, step, loop.step)


def short_trial(config):
    import torch
    from ray import tune

    for step in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            torch.save(torch.tensor(step), Path(folder, "state.pt"))
            tune.report({"loss": config["x"] / step}, checkpoint=tune.Checkpoint.from_directory(folder))
    note(config, "trial")
