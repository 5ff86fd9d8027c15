"""An ordinary Ray Train function, on scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak)."""

import os
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def load_data():
    """Every fifth image is held out."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    held_out = torch.arange(len(labels)) % 5 == 0
    return TensorDataset(images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def make_model(width=128):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


@torch.no_grad()
def evaluate(model, images, labels):
    device = next(model.parameters()).device
    scores = model(images.to(device)).cpu()
    accuracy = (scores.argmax(dim=1) == labels).float().mean()
    return {"loss": nn.functional.cross_entropy(scores, labels).item(), "accuracy": accuracy.item()}


def train(config):
    torch.manual_seed(0)
    training_set, held_out = load_data()
    model = make_model(config.get("width", 128))
    parallel = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    loader = ray.train.torch.prepare_data_loader(DataLoader(training_set, batch_size=32, shuffle=True))

    done = 0
    checkpoint = ray.train.get_checkpoint()
    if checkpoint:
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]

    for epoch in range(done + 1, config["epochs"] + 1):
        if epoch == config.get("fail_once_at_epoch") and os.environ.get("XTRAIN_ATTEMPT") == "1":
            raise RuntimeError(f"Failing once at epoch {epoch}, as asked")
        if ray.train.get_context().get_world_size() > 1:
            loader.sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(images), labels).backward()
            optimizer.step()

        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
                torch.save(state, Path(folder, "state.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"epoch": epoch, **evaluate(model, *held_out)}, checkpoint=checkpoint)
