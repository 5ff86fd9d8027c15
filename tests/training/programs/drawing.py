"""A sweep over `sample_from` in which one trial fails once, and then a trainer whose callback raises."""

import random
import sys

import ray.train
from ray import tune
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from steps import count, note

trace = sys.argv[1]


class Failing(ray.train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        raise KeyError("in the callback")


def train(config):
    note(trace, "drawn", scale=config["scale"], width=config["width"])
    count(tune, trace, f"scale {config['scale']}", 3, 2 if config["scale"] == 1 else None)


space = {"scale": tune.grid_search([1, 5]), "width": tune.sample_from(lambda _: random.random())}
for result in tune.Tuner(train, param_space=space, run_config=tune.RunConfig(name="search")).fit():
    note(trace, "drawn", scale=result.config["scale"], width=result.config["width"])

run_config = ray.train.RunConfig(name="first", callbacks=[Failing()])
try:
    DataParallelTrainer(lambda: count(ray.train, trace, "first", 5), run_config=run_config).fit()
except KeyError:
    note(trace, "caught")
DataParallelTrainer(lambda: count(ray.train, trace, "last", 1)).fit()
