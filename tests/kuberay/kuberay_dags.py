"""DAGs around tests/training/counting.py, on KubeRay. The namespace and the image are params."""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_provider_xtrain import XTrainOperator

PARAMS = {"config": {}, "namespace": "", "image": ""}
COMMON = {
    "kuberay": {"image": "{{ params.image }}", "namespace": "{{ params.namespace }}"},
    "kubernetes_conn_id": "kubernetes",
    "aws_conn_id": "s3",
    "forward_credentials": True,
    "trainer": "ray.train.data_parallel_trainer:DataParallelTrainer",
    "retry_delay": timedelta(0),
}
VARIANTS = {
    "kuberay_deferred": {"retries": 2},
    "kuberay_blocking": {"deferrable": False},
    "kuberay_timeout": {"execution_timeout": timedelta(seconds=30)},
}

for name, arguments in VARIANTS.items():
    with DAG(name, params=PARAMS):
        XTrainOperator(
            task_id="train",
            entrypoint="counting:train",
            code_dir="training",
            config="{{ params.config }}",
            **COMMON,
            **arguments,
        )

with DAG("kuberay_decorated", params=PARAMS):

    @task.xtrain(**COMMON)
    def train(lr):
        import ray.train

        ray.train.report({"lr": lr})

    train(0.5)
