"""Run by the frameworks' Python: kills a Loop at every step of real stateful streams, and prints what it resumed."""

import contextlib
import json
import sys
import tempfile

import datasets
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from airflow_provider_xtrain.loop import Loop


def rows():
    return datasets.Dataset.from_dict({"x": list(range(12))}).to_iterable_dataset(num_shards=4)


LOADERS = {
    "torchdata": lambda: StatefulDataLoader([{"x": x} for x in range(12)], batch_size=3, shuffle=True),
    "torchdata-workers": lambda: StatefulDataLoader(rows(), batch_size=3, num_workers=2),
    "torchdata-shuffled": lambda: StatefulDataLoader(rows().shuffle(seed=1, buffer_size=8), batch_size=3),
    "torchdata-shuffled-in-workers": lambda: StatefulDataLoader(
        rows().shuffle(seed=1, buffer_size=4), batch_size=3, num_workers=2, persistent_workers=True
    ),
    "hugging-face": lambda: rows().batch(3),
    "hugging-face-in-a-loader": lambda: DataLoader(rows(), batch_size=3),
    "hugging-face-in-workers": lambda: DataLoader(rows().shuffle(seed=1, buffer_size=4), batch_size=3, num_workers=1),
}


def train(make, folder, seen, die_at=None, per_epoch=None):
    torch.manual_seed(0)
    loader, loop = make(), Loop({}, every_steps=1, folder=folder)
    for _ in loop.epochs(3):
        for batch in loop.batches(loader):
            if loop.step == die_at:
                return
            seen.append(torch.as_tensor(batch["x"]).tolist())
            if per_epoch and loop.step % per_epoch == 0:
                break


def main(name):
    histories = {}
    for per_epoch in (None, 2):
        for die_at in (None, *range(2, 3 * (per_epoch or 4) + 1)):
            seen = []
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
                train(LOADERS[name], folder, seen, die_at, per_epoch)
                train(LOADERS[name], folder, seen, None, per_epoch)
            histories.setdefault(str(per_epoch), {})[str(die_at)] = seen
    print(json.dumps(histories))


if __name__ == "__main__":
    main(sys.argv[1])
