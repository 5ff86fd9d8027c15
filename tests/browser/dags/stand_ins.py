"""Tasks that leave what a training task leaves, without Ray."""

import logging

from airflow.sdk import DAG, Param, conf, task

from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.failures.outcome import Outcome
from tests.browser.stories import Story

with DAG("digits", params={"fail_once_at_epoch": Param(0, type="integer", title="Fail once at epoch")}):

    @task
    def train(ti=None, params=None):
        spec = Spec("digits:train", {"epochs": 12}, 2, metric="loss")
        story = Story(task_uri(conf.get("xtrain", "storage"), ti.dag_id, ti.run_id, ti.task_id), spec)
        story.attempt = ti.try_number - 1
        story.claim()
        ti.xcom_push("xtrain_run", {"run_uri": story.run.uri, "aws_conn_id": None})
        for epoch in range(story.start_workers() + 1, 13):
            if epoch == params["fail_once_at_epoch"] and story.attempt == 1:
                story.end(Outcome("user_error", f"RuntimeError: Failing once at epoch {epoch}, as asked"))
                raise RuntimeError("as asked")
            story.report(epoch, {"epoch": epoch, "loss": 1 / epoch}, seconds=0, save=True)
        story.append("result", result={})
        # Output of print() can land in the log group "Post Execute", which Airflow's UI shows collapsed.
        logging.getLogger("airflow.task").info("Training finished.")

    train()

with DAG("private"):

    @task
    def publish(run_uri, ti=None):
        ti.xcom_push("xtrain_run", {"run_uri": run_uri, "aws_conn_id": "store"})

    @task
    def run_uris(dag_run=None):
        return dag_run.conf["run_uris"]

    publish.expand(run_uri=run_uris())
