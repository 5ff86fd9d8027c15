"""A small regression with `Loop`. Its learning rate warms up, so one that is too high diverges after a good start."""

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from airflow_provider_xtrain.loop import Loop

WARM_UP_STEPS = 100


def train(config):
    torch.manual_seed(0)
    x, y = (torch.tensor(values, dtype=torch.float32) for values in load_diabetes(return_X_y=True))
    x, y = x / x.std(0), ((y - y.mean()) / y.std())[:, None]
    loader = DataLoader(TensorDataset(x[:320], y[:320]), batch_size=32, shuffle=True)
    model = nn.Linear(10, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / WARM_UP_STEPS, 1))

    loop = Loop({"model": model, "optimizer": optimizer, "schedule": schedule})
    for _ in loop.epochs(config["epochs"]):
        for inputs, targets in loop.batches(loader):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            schedule.step()
            loop.log(loss=loss)
        with torch.no_grad():
            loop.log(val_loss=nn.functional.mse_loss(model(x[320:]), y[320:]))
