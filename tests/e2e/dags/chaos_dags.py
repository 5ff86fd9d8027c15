"""The storm's script and Ray program, both tests/training/hanging.py. They keep the default `stall_timeout`."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_xtrain import XTrainOperator

DEFAULTS = {
    "code_dir": "training",
    "aws_conn_id": "s3",
    "retries": 100,
    "retry_delay": timedelta(0),
    "runtime_env": {"env_vars": {"XTRAIN_HANG_FLOOR": 30}},
}
ARGS = ["{{ params.config | tojson | string }}"]

with DAG("chaos_script", default_args=DEFAULTS, params={"config": {}}):
    patterns = {"total": r"step (?P<step>\d+) total (\d+)"}
    XTrainOperator(task_id="train", script="hanging.py", args=ARGS, num_workers=2, metric_patterns=patterns)

with DAG("chaos_program", default_args=DEFAULTS, params={"config": {}}):
    XTrainOperator(task_id="train", ray_script="hanging.py", args=ARGS)
