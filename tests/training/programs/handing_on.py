"""The second stage learns the first one's result from a file, so its own code and settings never change."""

import sys
from pathlib import Path

import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from steps import count

trace = sys.argv[1]
config = {"steps": int(Path(trace, "steps").read_text())}
first = DataParallelTrainer(lambda config: count(ray.train, trace, "first", config["steps"]), train_loop_config=config)
file = Path("reached.txt").absolute()
file.write_text(str(first.fit().metrics["step"]))
DataParallelTrainer(lambda: count(ray.train, trace, "second", int(file.read_text()))).fit()
