"""Train a digit classifier on two workers.

Trigger it with **Fail once at epoch** set: the first try fails there, and the retry resumes from the last checkpoint.
"""

import os
from datetime import timedelta

from airflow.sdk import DAG, Param, task

from airflow_provider_xtrain import XTrainOperator, download_checkpoint

BELOW_ONE = r"^(0?\.0*[1-9]\d*|[1-9](\.\d+)?[eE]-0*[1-9]\d?)$"

with DAG(
    "digits",
    doc_md=__doc__,
    params={
        "epochs": Param(12, type="integer", minimum=1, maximum=1000, title="Epochs"),
        # With no `type`, the form has a plain text box. Its boxes for numbers rewrite 2.05e-4 while it is typed.
        "lr": Param(
            "0.003",
            anyOf=[
                {"type": "string", "pattern": BELOW_ONE},
                {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
            ],
            title="Learning rate",
            description="Between 0 and 1, such as 0.001 or 3e-4",
        ),
        "workers": Param(2, type="integer", minimum=1, maximum=64, title="Workers"),
        "use_gpu": Param(False, type="boolean", title="Use GPUs"),
        "fail_once_at_epoch": Param(
            0, type="integer", minimum=0, maximum=1000, title="Fail once at epoch", description="0: never"
        ),
    },
):
    train = XTrainOperator(
        task_id="train",
        code_dir="training",
        entrypoint="digits:train",
        config={
            "epochs": "{{ params.epochs }}",
            "lr": "{{ params.lr | float }}",
            "fail_once_at_epoch": "{{ params.fail_once_at_epoch }}",
        },
        num_workers="{{ params.workers }}",
        use_gpu="{{ params.use_gpu }}",
        metric="accuracy",
        metric_mode="max",
        retries=int(os.environ.get("DIGITS_RETRIES", "2")),
        retry_delay=timedelta(seconds=2),
    )

    @task
    def inspect(checkpoint: str) -> dict[str, int]:
        """Fetch the best checkpoint, as a task that publishes the model would. It needs neither Ray nor torch."""
        return {file.name: file.stat().st_size for file in download_checkpoint(checkpoint).iterdir()}

    inspect(train.output["best_checkpoint"])
