"""`@task.xtrain` ships a function's source."""

import math

import pytest
from airflow.sdk import DAG, task

from airflow_provider_xtrain.decorators import standalone_source
from airflow_provider_xtrain.run.errors import InputError


def test_the_calls_arguments_become_the_config_and_the_source_runs_alone():
    with DAG("decorated"):

        @task.xtrain(num_workers=2)
        def train(lr, epochs: "Unknown" = 3):  # noqa: F821
            import math

            return [math.sqrt(lr) for _ in range(epochs)]

        operator = train(4, epochs=2).operator

    assert operator._arguments()["config"] == {"lr": 4, "epochs": 2}
    assert operator.multiple_outputs
    namespace = {}
    exec(standalone_source(train.function), namespace)
    assert namespace["train"](4, 2) == [2, 2]


def test_a_name_from_the_dags_file_is_refused_at_parse_time():
    def train():
        return math.pi

    with DAG("leaky"), pytest.raises(InputError, match="uses math from outside itself"):
        task.xtrain(train)()
