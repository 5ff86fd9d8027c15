"""test_real_runs.py puts this beside the example DAGs."""

from airflow.sdk import DAG

from airflow_provider_xtrain import XTrainOperator

with DAG("endless"):
    XTrainOperator(
        task_id="train",
        code_dir="training",
        entrypoint="digits_loop:train",
        config={"epochs": 10**6, "lr": 0.001, "every_steps": 10**9},
        retries=2,
        retry_delay=1,
    )
