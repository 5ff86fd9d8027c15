"""Fine-tune distilgpt2 with FSDP2 on streamed text, then export it and generate. The cluster needs `transformers`."""

import os

from airflow.sdk import DAG, Param

from airflow_provider_xtrain import XTrainOperator

MODEL = "distilbert/distilgpt2"

with DAG(
    "language_model",
    doc_md=__doc__,
    params={
        "steps": Param(30, type="integer", minimum=1, maximum=1_000_000),
        "kill_a_worker_at_step": Param(0, type="integer", minimum=0, description="Try 23. With 0, none is killed."),
    },
    default_args={"code_dir": "training", "aws_conn_id": os.environ.get("DIGITS_AWS_CONN_ID"), "retries": 2},
):
    train = XTrainOperator(
        task_id="train",
        entrypoint="streamed_lm:train",
        num_workers=2,
        config={
            "model": MODEL,
            "lr": 2e-4,
            "steps": "{{ params.steps }}",
            "save_every": 10,
            "kill_at": "{{ params.kill_a_worker_at_step }}",
        },
        may_change=["lr", "steps"],
    )
    XTrainOperator(
        task_id="export",
        entrypoint="streamed_lm:export",
        config={"model": MODEL, "checkpoint": train.output["checkpoint"]},
    )
