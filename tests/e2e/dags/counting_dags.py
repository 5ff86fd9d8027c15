"""DAGs around tests/training/counting.py. A run's `config` parameter is the function's config.

tests/e2e/test_upgrade.py loads this file with the latest release, so use no name or argument added since.
"""

import json
from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_provider_xtrain import XTrainOperator, XTuneOperator, download_checkpoint, read_metrics

DEFAULTS = {"code_dir": "training", "aws_conn_id": "s3", "retries": 2, "retry_delay": timedelta(0)}
NO_TORCH = {"trainer": "ray.train.data_parallel_trainer:DataParallelTrainer"}
VARIANTS = {
    "deferred": {"num_workers": 2},
    "no_retries": {"retries": 0, **NO_TORCH},
    "blocking": {"deferrable": False, **NO_TORCH},
    "light": NO_TORCH,
    "deferred_timeout": {"execution_timeout": timedelta(seconds=40), "retries": 0, **NO_TORCH},
    "blocking_timeout": {"execution_timeout": timedelta(seconds=40), "retries": 0, "deferrable": False, **NO_TORCH},
    "dagrun_timeout": NO_TORCH,
    "chaos_training": {"num_workers": 2, "retries": 100, "stall_timeout": 40, **NO_TORCH},
}


@task
def load(result):
    folder = download_checkpoint(result, aws_conn_id="s3")
    return {
        "files": {file.name: json.loads(file.read_text()) for file in folder.iterdir()},
        "steps": [row["step"] for row in read_metrics(result, aws_conn_id="s3")],
    }


for name, arguments in VARIANTS.items():
    limit = timedelta(seconds=45) if name == "dagrun_timeout" else None
    with DAG(name, default_args=DEFAULTS, params={"config": {}}, dagrun_timeout=limit):
        train = XTrainOperator(task_id="train", entrypoint="counting:train", config="{{ params.config }}", **arguments)
        if name in ("deferred", "no_retries"):
            load(train.output)

SWEEPS = {
    "sweep": {"search_space": {"x": {"grid": [1]}}, "forward_credentials": True},
    "chaos_sweep": {
        "search_space": {"x": {"grid": [1, 2, 3, 4]}},
        "max_concurrent_trials": 2,
        "stall_timeout": 40,
        "retries": 100,
        "deferrable": False,
    },
}
for name, arguments in SWEEPS.items():
    with DAG(name, default_args=DEFAULTS, params={"config": {}}):
        XTuneOperator(
            task_id="train", entrypoint="sweeping:function", config="{{ params.config }}", metric="loss", **arguments
        )
