"""An ordinary Ray program: it searches for a learning rate, trains with the best one, and evaluates the model.

The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from digits import evaluate, load_data, make_model
from ray import tune
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--fail-once-in-each-stage", type=int, default=0, metavar="EPOCH")
args = parser.parse_args()


def train_epochs(library, model, lr, epochs, fails_in_attempt):
    """`library` is `ray.tune` or `ray.train`, which report and load checkpoints in the same way."""
    training_set, held_out = load_data()
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    done = 0
    checkpoint = library.get_checkpoint()
    if checkpoint:
        saved = load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]
    for epoch in range(done + 1, epochs + 1):
        if epoch == args.fail_once_in_each_stage and os.environ.get("XTRAIN_ATTEMPT") == str(fails_in_attempt):
            raise RuntimeError(f"Failing once at epoch {epoch}, as asked")
        print(f"Training epoch {epoch} of {epochs} at the rate {lr}")
        for images, labels in DataLoader(training_set, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, Path(folder, "state.pt"))
            metrics = {"epoch": epoch, **evaluate(model, *held_out)}
            library.report(metrics, checkpoint=library.Checkpoint.from_directory(folder))


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(Path(folder, "state.pt"))


grid = tune.Tuner(
    lambda config: train_epochs(tune, make_model(), config["lr"], epochs=3, fails_in_attempt=1),
    param_space={"lr": tune.grid_search([1e-4, 3e-3])},
    tune_config=tune.TuneConfig(metric="accuracy", mode="max"),
).fit()
if grid.errors:
    raise grid.errors[0]

result = ray.train.torch.TorchTrainer(
    lambda config: train_epochs(ray.train, make_model(), config["lr"], args.epochs, fails_in_attempt=2),
    train_loop_config=grid.get_best_result().config,
    run_config=ray.train.RunConfig(
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="accuracy")
    ),
).fit()

best = make_model()
best.load_state_dict(load(result.get_best_checkpoint("accuracy", "max"))["model"])
Path("evaluation.json").write_text(json.dumps(evaluate(best, *load_data()[1])))
