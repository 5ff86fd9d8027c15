"""Several trainers in a row, and what a program does with their results and errors."""

import os
import sys
import time
from pathlib import Path

import ray.train
from ray.train import CheckpointConfig, RunConfig, UserCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from steps import count, note, once, step_in

trace, steps = sys.argv[1], int(Path(sys.argv[1], "steps").read_text())
if not ray.is_initialized():
    ray.init(num_cpus=1, runtime_env={"env_vars": {"GREETING": "hello"}})


class WritesHistory(UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        with open("history.txt", "a") as file:
            file.write(f"{metrics[0]['step']} ")


def first_loop(config):
    note(trace, "worker", greeting=os.environ["GREETING"], secret=os.environ.get("TOKEN"))
    return count(ray.train, trace, "first", config["steps"], fail_once_at=3)


name = f"first-{time.time_ns()}"
run_config = RunConfig(
    name=name,
    storage_path="/no/such/mount",
    checkpoint_config=CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="loss", checkpoint_score_order="min"),
)
trainer = DataParallelTrainer(first_loop, train_loop_config={"steps": steps, "label": name}, run_config=run_config)
try:
    first = trainer.fit()
except ray.train.TrainingFailedError as error:
    note(trace, "error", raised=repr(error.worker_failures[0]))
    first = trainer.fit()
best = [step_in(checkpoint) for checkpoint, _ in first.best_checkpoints]
note(trace, "first", metrics=first.metrics, latest=step_in(first.checkpoint), best=best, value=first.return_value)
assert ray.train.Result.from_path(f"/no/such/mount/{name}").metrics == first.metrics

named = RunConfig(name="second", callbacks=[WritesHistory()])
DataParallelTrainer(lambda: count(ray.train, trace, "second", 2), run_config=named).fit()
if once(trace, "exit"):
    sys.exit(3)
last = DataParallelTrainer(lambda: count(ray.train, trace, "third", 3), run_config=named).fit()
Path(last.path, "frame.csv").write_text(last.metrics_dataframe.to_csv(index=False))
