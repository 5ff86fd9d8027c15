"""A whole pipeline: prepare Parquet, tune, train, evaluate checkpoints as they land, fine-tune, publish an asset."""

import os

from airflow.providers.common.compat.sdk import conf
from airflow.sdk import DAG, Asset, Param, task

from airflow_provider_xtrain import XTrainCheckpointSensor, XTrainOperator, XTuneOperator

DATA = (conf.get("xtrain", "storage", fallback=None) or "/tmp").rstrip("/") + "/datasets/digits"
MODEL = Asset("digits-model")

with DAG(
    "digits_pipeline",
    doc_md=__doc__,
    params={
        "trials": Param(4, type="integer", minimum=1, maximum=200),
        "epochs": Param(8, type="integer", minimum=1, maximum=1000),
        "evaluate_at": [2, 6],
        "fail_once_at_epoch": Param(0, type="integer", minimum=0, maximum=1000),
    },
    default_args={
        "code_dir": "training",
        "aws_conn_id": os.environ.get("DIGITS_AWS_CONN_ID"),
        "metric": "accuracy",
        "metric_mode": "max",
        "retries": 2,
        "retry_delay": 15,
    },
):

    @task.xtrain(metric=None, trainer="ray.train.data_parallel_trainer:DataParallelTrainer")
    def prepare(folder):
        import pyarrow.fs
        import pyarrow.parquet
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        table = pyarrow.table({**{f"p{i}": images[:, i] / 16 for i in range(64)}, "label": labels})
        filesystem, path = pyarrow.fs.FileSystem.from_uri(folder)
        filesystem.create_dir(path)
        kept = [row % 5 != 0 for row in range(len(labels))]  # the others are held out
        pyarrow.parquet.write_table(table.filter(kept), f"{path}/train.parquet", filesystem=filesystem)

    @task
    def steps_to_evaluate(params=None):
        return params["evaluate_at"]

    datasets = {"train": f"{DATA}/*.parquet"}
    tune = XTuneOperator(
        task_id="tune",
        entrypoint="digits_data:train",
        datasets=datasets,
        num_workers=1,
        config={"epochs": 2},
        search_space={"lr": {"loguniform": [5e-3, 3e-2]}},
        num_samples="{{ params.trials }}",
    )
    train = XTrainOperator(
        task_id="train",
        entrypoint="digits_data:train",
        datasets=datasets,
        num_workers=2,
        config={
            "tuned": tune.output["best_config"],
            "epochs": "{{ params.epochs }}",
            "fail_once_at_epoch": "{{ params.fail_once_at_epoch }}",
        },
    )
    landed = XTrainCheckpointSensor.partial(
        task_id="landed", external_task_id="train", metric=None, deferrable=True, poke_interval=2
    ).expand(min_step=steps_to_evaluate())
    XTrainOperator.partial(task_id="evaluate", entrypoint="digits_data:evaluate_checkpoint").expand(
        resume_from_checkpoint=landed.output
    )
    XTrainOperator(
        task_id="finetune",
        entrypoint="digits_data:train",
        datasets=datasets,
        config={"epochs": 2, "lr": 1e-3},
        resume_from_checkpoint=train.output["best_checkpoint"],
        outlets=[MODEL],
    )

    prepare(DATA) >> tune >> landed
