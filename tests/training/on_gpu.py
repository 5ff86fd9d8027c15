"""Training functions that need a real CUDA device."""

import os
import signal
from pathlib import Path

import ray.train.torch
import torch

from airflow_provider_xtrain.loop import Loop


def train(config):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(0.3), torch.nn.Linear(64, 1))
    model = ray.train.torch.prepare_model(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    loop = Loop({"model": model, "optimizer": optimizer}, every_steps=5)
    for _ in loop.epochs(2):
        for rows in loop.batches(torch.utils.data.DataLoader(torch.randn(80, 8), batch_size=4, shuffle=True)):
            if loop.step == config.get("killed_at") and os.environ["XTRAIN_START"] == "fresh":
                ray.train.get_checkpoint()  # waits for the commit
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            loss = model(rows).square().mean()
            loss.backward()
            optimizer.step()
            loop.log(loss=loss, on_gpu=loss.is_cuda)


def runs_out_of_memory():
    torch.empty(1 << 44, dtype=torch.uint8, device="cuda")


def indexes_out_of_range():
    torch.nn.Embedding(4, 4).cuda()(torch.tensor([9], device="cuda")).sum().item()


def describe_start(config):
    is_forked = "forkserver" in Path(f"/proc/{os.getppid()}/cmdline").read_text()
    ray.train.report({"is_forked": is_forked, "sum": int(torch.ones(3, device="cuda").sum())})
