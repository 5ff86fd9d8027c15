"""A `Loop` of 1,000 steps that by default saves only when it must."""

import time
from pathlib import Path

import torch
from tracing import note

from airflow_provider_xtrain.loop import Loop


def train(config):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    loop = Loop({"model": model}, every_steps=config.get("every_steps", 10**9))
    for _ in loop.epochs(config["epochs"]):
        for batch in loop.batches(torch.utils.data.DataLoader(range(1, 1001))):
            note(config, "step", is_last=True, step=batch.item())
            loop.log(loss=config.get("x", 1) / batch.item())
            if not Path(config["trace"], "open-hurry").exists():
                time.sleep(config.get("pause", 0))
