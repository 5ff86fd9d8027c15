"""A DAG around tests/training/scripts/saver.py."""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_provider_xtrain import XTrainOperator, download_checkpoint

DEFAULTS = {"code_dir": "training", "aws_conn_id": "s3", "retries": 2, "retry_delay": timedelta(0)}


@task
def read_model(artifacts):
    return (download_checkpoint(artifacts, aws_conn_id="s3") / "out/model.txt").read_text()


with DAG("script", default_args=DEFAULTS, params={"trace": ""}):
    train = XTrainOperator(
        task_id="train",
        script="scripts/saver.py",
        args=["--trace", "{{ params.trace }}", "--end-at", 3, "--end", "raise", "--print", "HUB_TOKEN"],
        checkpoint_glob="out/step-*",
        resume_args=["--resume", "{checkpoint}"],
        secret_env={"HUB_TOKEN": "hub"},
        keep_artifacts=True,
        num_workers=2,
    )
    read_model(train.output["artifacts"])
