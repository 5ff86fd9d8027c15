"""Lightning and Hugging Face Transformers. The cluster needs `lightning`, and `transformers` with `accelerate`."""

from airflow.sdk import DAG

from airflow_provider_xtrain import XTrainOperator

with DAG("frameworks", doc_md=__doc__, default_args={"code_dir": "training", "num_workers": 2, "retries": 2}):
    XTrainOperator(task_id="lightning", entrypoint="lightning_digits:train", config={"epochs": 20, "lr": 0.003})
    XTrainOperator(task_id="transformers", entrypoint="transformers_lm:train", config={"steps": 20, "save_steps": 5})
