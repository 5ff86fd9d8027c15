"""Search for a learning rate and a width, then train the best of them for longer, on two workers."""

from airflow.sdk import DAG, Param

from airflow_provider_xtrain import XTrainOperator, XTuneOperator

defaults = {"code_dir": "training", "entrypoint": "digits:train", "metric": "loss", "retries": 2, "retry_delay": 5}
params = {"trials": Param(6, type="integer", minimum=1, maximum=200, title="Trials")}

with DAG("digits_tune", doc_md=__doc__, default_args=defaults, params=params):
    tune = XTuneOperator(
        task_id="tune",
        num_workers=1,
        config={"epochs": 12},
        search_space={"lr": {"loguniform": [1e-3, 1e-1]}, "width": {"choice": [32, 128]}},
        num_samples="{{ params.trials }}",
        scheduler={"name": "asha", "max_t": 4, "reduction_factor": 2},
    )
    XTrainOperator(task_id="train", num_workers=2, config=tune.output["best_config"])
