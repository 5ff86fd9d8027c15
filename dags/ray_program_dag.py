"""Run a Ray program as it is: a search, then a training with the best learning rate, then an evaluation.

Trigger it with **Fail once in each stage, at epoch** set to 2 or 3. Each retry goes on where the last try failed.
"""

from datetime import timedelta

from airflow.sdk import DAG, Param

from airflow_provider_xtrain import XTrainOperator

with DAG(
    "ray_program",
    doc_md=__doc__,
    params={
        "epochs": Param(8, type="integer", minimum=1, maximum=1000, title="Epochs"),
        "fail_at": Param(
            0, type="integer", minimum=0, maximum=3, title="Fail once in each stage, at epoch", description="0: never"
        ),
    },
):
    XTrainOperator(
        task_id="train",
        ray_script="training/search_then_train.py",
        args=["--epochs", "{{ params.epochs }}", "--fail-once-in-each-stage", "{{ params.fail_at }}"],
        retries=2,
        retry_delay=timedelta(seconds=2),
    )
