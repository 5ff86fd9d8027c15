"""The examples' trainings, run in the task's own process, and tasks that only leave what a training task leaves."""

import logging
import time

from airflow.sdk import DAG, Variable, conf, task

from airflow_provider_xtrain.cli.demo import example_dags
from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from tests.browser.stories import Story


def example(name):
    """The DAG that one of the example files builds. Airflow finds only those in this file's globals."""
    names = {}
    source = (example_dags() / f"{name}_dag.py").read_text()
    exec(source.replace("with DAG(", "with DAG(auto_register=False, dag_id=").replace("\n):", "\n) as dag:"), names)
    return names["dag"]


def publish_folder(ti):
    folder = task_uri(conf.get("xtrain", "storage"), ti.dag_id, ti.run_id, ti.task_id)
    ti.xcom_push("xtrain_run", {"run_uri": f"{folder}/gen-1", "aws_conn_id": None})
    return folder


def train_here(ti, *function_and_config, **arguments):
    from airflow_provider_xtrain.testing import run_locally

    run_locally(*function_and_config, code_dir=example_dags() / "training", storage=publish_folder(ti), **arguments)
    # Output of print() can land in the log group "Post Execute", which Airflow's UI shows collapsed.
    logging.getLogger("airflow.task").info("Training finished.")


with DAG("digits", params=example("digits").params):

    @task(task_id="train")
    def train_digits(ti=None, params=None):
        train_here(ti, "digits:train", {**params, "lr": float(params["lr"])}, metric="accuracy")

    train_digits()

with DAG("digits_script", params=example("script").params):

    @task(task_id="train", retries=1, retry_delay=1)
    def train_script(ti=None, params=None):
        args = ["--steps", str(params["steps"]), "--fail-once-at", str(params["fail_at"])]
        patterns = example("script").get_task("train").metric_patterns
        train_here(ti, script="digits_torchrun.py", args=args, metric_patterns=patterns, metric="accuracy")

    train_script()

with DAG("nightly"):

    @task(task_id="train")
    def train_nightly(ti=None):
        config = {"epochs": 20, "lr": float(Variable.get("nightly_lr"))}
        train_here(
            ti, "diabetes:train", config, may_change=["lr"], metric="val_loss", on_nan="fail", keep_every_steps=20
        )

    @task
    def promote():
        print("It runs only if the rewind has cleared it too.")

    train_nightly() >> promote()

with DAG("endless"):

    @task(task_id="train", retries=2, retry_delay=1)
    def heed_requests(ti=None):
        """Only a job on a cluster reads the requests to stop and to finish, so this task plays that job."""
        story = Story(publish_folder(ti), Spec("endless:train"))
        story.attempt = ti.try_number - 1
        story.claim()
        step = story.start_workers()
        attempt = story.run.journal.state.attempt
        while not attempt.stop_requested and not attempt.finish_requested:
            step += 1
            story.report(step, {"step": step, "train_loss": 1 / step}, seconds=0.2)
            story.flush()
            write_heartbeat(story.run.store, story.attempt, 0, 0)
            time.sleep(0.2)
            story.run.journal.read()
        story.report(step + 1, {"step": step + 1}, seconds=0, save=True)
        if attempt.stop_requested:
            story.end(Outcome("stopped", "its job was asked to stop"))
            raise RuntimeError("stopped")
        story.append("result", result={"ended_early": True})

    heed_requests()

with DAG("private"):

    @task
    def publish(run_uri, ti=None):
        ti.xcom_push("xtrain_run", {"run_uri": run_uri, "aws_conn_id": "store"})

    @task
    def run_uris(dag_run=None):
        return dag_run.conf["run_uris"]

    publish.expand(run_uri=run_uris())
