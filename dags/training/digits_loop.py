"""The digits training written with `Loop`: no checkpoint code, and it resumes exactly, also in mid-epoch."""

import ray.train.torch
import torch
from digits import evaluate, load_data, make_model
from torch import nn
from torch.utils.data import DataLoader

from airflow_provider_xtrain.loop import Loop


def train(config):
    torch.manual_seed(0)
    training_set, held_out = load_data()
    model = make_model(config.get("width", 128))
    parallel = ray.train.torch.prepare_model(model) if torch.distributed.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    loader = DataLoader(training_set, batch_size=32, shuffle=True)

    loop = Loop({"model": parallel, "optimizer": optimizer}, every_steps=config.get("every_steps"))
    for _ in loop.epochs(config["epochs"]):
        for images, labels in loop.batches(loader):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(parallel(images), labels)
            loss.backward()
            optimizer.step()
            loop.log(train_loss=loss)
        loop.log(**evaluate(model, *held_out))
