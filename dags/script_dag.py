"""Run a script that was written for `torchrun`, with no edit, on two workers.

Trigger it with **Fail once at step** set, say to 1900. The retry finds the script's last save in its working folder.
"""

from datetime import timedelta

from airflow.sdk import DAG, Param

from airflow_provider_xtrain import XTrainOperator

with DAG(
    "digits_script",
    doc_md=__doc__,
    params={
        "steps": Param(3000, type="integer", minimum=100, maximum=100_000, title="Steps"),
        "fail_at": Param(0, type="integer", minimum=0, title="Fail once at step", description="0: never"),
    },
):
    XTrainOperator(
        task_id="train",
        script="training/digits_torchrun.py",
        args=["--steps", "{{ params.steps }}", "--fail-once-at", "{{ params.fail_at }}"],
        metric_patterns={"loss": r"train loss (\S+)", "accuracy": r"accuracy (\S+)"},
        metric="accuracy",
        num_workers=2,
        retries=2,
        retry_delay=timedelta(seconds=2),
    )
