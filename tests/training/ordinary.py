"""Short functions of the kinds that users write."""

import os
import sys
import time
from pathlib import Path

import ray.train
from ray import tune
from tracing import note


def counts_samples_as_done(config):
    for step in (1, 2, 3):
        ray.train.report({"step": step, "loss": 1 / step, "done": step * 100})


def exits(config):
    tune.report({"loss": config["x"]})
    if config["x"] == 2:
        raise StopIteration("the loader ran out")
    sys.exit(config["x"])


def notes_its_bundles(config):
    note(config, "bundles", bundles=ray.util.get_current_placement_group().bundle_specs)
    tune.report({"loss": 1})


with_helpers = tune.with_resources(
    notes_its_bundles, tune.PlacementGroupFactory([{"CPU": 1}, {"GPU": 1, "licence": 1}])
)
with_drawn_gpus = tune.with_resources(
    lambda config: notes_its_bundles(config),  # a function of its own, as Ray stores the resources on it
    lambda config: {"cpu": config["cpus"], "gpu": config["gpus"]},
)


def fails_in_the_first_attempt(config):
    if os.environ["XTRAIN_ATTEMPT"] == "1":
        raise ValueError("not yet")
    tune.report({"loss": config["x"]})


def saves_a_file():
    print(os.environ["TOKEN"], "has", len(os.environ["TOKEN"]), "characters")
    Path("model.pt").write_text("weights")


def diverges(config):
    for step in range(1, 6):
        tune.report({"step": step, "loss": float("nan") if config["x"] == 2 and step > 1 else 1})


def needs_a_good_gpu(config):
    if os.environ.get("BAD_GPU"):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    time.sleep(3)
    return {"loss": config["x"]}
