"""Trainings that log to MLflow as docs/pipelines.md shows, or run on TensorFlow, and fail once."""

import os

import ray.train
from tracing import folder_with, once, read


def with_mlflow(config):
    import mlflow

    mlflow.set_tracking_uri(config["tracking_uri"])
    mlflow.set_experiment("digits")
    name = os.environ["XTRAIN_RUN_ID"]
    earlier = mlflow.search_runs(filter_string=f"run_name = '{name}'", output_format="list")
    mlflow.start_run(run_id=earlier[0].info.run_id if earlier else None, run_name=name)
    count(config, lambda step: mlflow.log_metric("loss", 1 / step, step=step))
    print(
        "MLflow has",
        [
            len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss"))
            for run in mlflow.search_runs(output_format="list")
        ],
    )


def with_tensorflow(config):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    count(
        config,
        lambda _: print("replicas:", int(strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), axis=None))),
    )


def count(config, work):
    checkpoint = ray.train.get_checkpoint()
    done = read(checkpoint, "step") if checkpoint else 0
    for step in range(done + 1, 5):
        work(step)
        with folder_with(step=step) as folder:
            ray.train.report({"step": step}, checkpoint=ray.train.Checkpoint.from_directory(folder))
        if step == 2 and once(config, "failure"):
            raise RuntimeError("failing once")
