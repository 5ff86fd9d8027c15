"""Train on a Ray cluster that KubeRay makes for this task, and removes after it.

It needs the extra `[kuberay]`, `[xtrain] storage`, and an image with Ray, torch, boto3 and scikit-learn.
"""

from airflow.sdk import DAG, Param

from airflow_provider_xtrain import XTrainOperator

params = {"image": Param(type="string", title="Image"), "namespace": Param("ml", type="string", title="Namespace")}

with DAG("digits_on_kuberay", doc_md=__doc__, params=params):
    XTrainOperator(
        task_id="train",
        code_dir="training",
        entrypoint="digits:train",
        config={"epochs": 20, "lr": 0.003},
        num_workers=2,
        kuberay={"image": "{{ params.image }}", "namespace": "{{ params.namespace }}"},
        retries=3,
    )
