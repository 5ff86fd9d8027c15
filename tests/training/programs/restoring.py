"""A sweep whose trials each run a trainer, with the code for restoring that Ray's manual gives."""

import os
import sys

import ray.train
from ray import tune
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.tune.integration.ray_train import TuneReportCallback
from steps import count, note, step_in

trace = sys.argv[1]


def train_driver(config):
    scale = config["scale"]
    run_config = ray.train.RunConfig(name=f"t-{tune.get_context().get_trial_id()}", callbacks=[TuneReportCallback()])
    fail_at = 3 if scale == 1 else None
    loop = lambda: count(ray.train, trace, f"scale {scale}", 4, fail_at, scale)  # noqa: E731
    DataParallelTrainer(loop, run_config=run_config).fit()


path = os.path.join("/no/such/mount", "search")
if tune.Tuner.can_restore(path):
    note(trace, "restored")
    tuner = tune.Tuner.restore(path, train_driver, resume_errored=True)
else:
    tuner = tune.Tuner(
        train_driver,
        param_space={"scale": tune.grid_search([1, 5]), "shape": (2, 3)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", max_concurrent_trials=2),
        run_config=tune.RunConfig(name="search", storage_path="/no/such/mount"),
    )
grid = tuner.fit()
best = grid.get_best_result()
assert best.config == {"scale": 1, "shape": (2, 3)}, best.config
note(
    trace,
    "grid",
    errors=[isinstance(error, ray.train.TrainingFailedError) for error in grid.errors],
    iterations=best.metrics_dataframe["training_iteration"].tolist(),
    steps=best.metrics_dataframe["step"].tolist(),
    scales=sorted(grid.get_dataframe()["config/scale"].tolist()),
    saved=step_in(ray.train.Checkpoint(f"s3://{best.metrics['checkpoint_path']}")),
)
