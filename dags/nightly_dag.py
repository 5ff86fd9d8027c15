"""Train every night from the last night's best checkpoint, and promote the model if it is the best so far.

The learning rate is the Variable `nightly_lr`, so that it can be changed for a DAG run that exists. Set it to 1 to see
a night diverge and fail. Then lower it, run the `xtrain rewind` command in the task's log, and clear the task.
"""

from airflow.sdk import DAG, Variable, task

from airflow_provider_xtrain import XTrainOperator, protect_checkpoint

with DAG("nightly", doc_md=__doc__, schedule="@daily", max_active_runs=1, is_paused_upon_creation=True):
    train = XTrainOperator(
        task_id="train",
        code_dir="training",
        entrypoint="diabetes:train",
        config={"epochs": 20, "lr": "{{ var.value.get('nightly_lr', 0.001) | float }}"},
        may_change=["lr"],
        metric="val_loss",
        resume_from_checkpoint="previous",
        on_nan="fail",
        keep_every_steps=20,
        keep_runs="{{ var.value.get('nightly_keep_runs', 7) | int }}",
    )

    @task
    def promote(checkpoint: str, metrics: dict) -> bool:
        """The Variable `nightly_model` names the model in use."""
        current = Variable.get("nightly_model", None, deserialize_json=True)
        if current and current["val_loss"] <= metrics["val_loss"]:
            return False
        protect_checkpoint(checkpoint)
        Variable.set("nightly_model", {"checkpoint": checkpoint, "val_loss": metrics["val_loss"]}, serialize_json=True)
        if current:
            protect_checkpoint(current["checkpoint"], undo=True)
        return True

    promote(train.output["best_checkpoint"], train.output["best_metrics"])
