"""The digit classifier again, reading its share of a Ray Data dataset, and able to start from another's weights."""

import os
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from digits import evaluate, load_data, make_model


def load_state():
    checkpoint = ray.train.get_checkpoint()
    if checkpoint:
        with checkpoint.as_directory() as folder:
            return torch.load(Path(folder, "state.pt"), map_location="cpu")
    return None


def train(config):
    config = config.get("tuned", {}) | config
    torch.manual_seed(0)
    _, held_out = load_data()
    model = make_model()
    parallel = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])

    done = 0
    saved = load_state()
    if saved:
        model.load_state_dict(saved["model"])
        if os.environ["XTRAIN_START"] == "resume":  # a warm start takes the weights alone
            optimizer.load_state_dict(saved["optimizer"])
            done = saved["epoch"]

    shard = ray.train.get_dataset_shard("train")
    for epoch in range(done + 1, config["epochs"] + 1):
        if epoch == config.get("fail_once_at_epoch") and os.environ["XTRAIN_ATTEMPT"] == "1":
            raise RuntimeError(f"Failing once at epoch {epoch}, as asked")
        for batch in shard.iter_torch_batches(batch_size=32, local_shuffle_buffer_size=512):
            images = torch.stack([batch[f"p{i}"] for i in range(64)], dim=1).float()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(parallel(images), batch["label"]).backward()
            optimizer.step()

        with tempfile.TemporaryDirectory() as folder:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, Path(folder, "state.pt"))
            metrics = {"epoch": epoch, **evaluate(model, *held_out)}
            ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(folder))


def evaluate_checkpoint():
    model = make_model()
    model.load_state_dict(load_state()["model"])
    ray.train.report(evaluate(model, *load_data()[1]))
